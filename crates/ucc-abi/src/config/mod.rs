//! The configuration handles: UCC's variables, as captured from `ucc.conf` and the environment.

mod file;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeMap;
use std::ffi::c_uint;

use crate::abi::*;
use crate::client::Client;
use crate::failure::{Result, entry, invalid, required};
use crate::handle::{Handle, Out, Owned, Text};
use crate::library::Library;

/// Values by their names without `UCC_`.
type Variables = BTreeMap<String, String>;

/// Both `ucc_lib_config_h` and `ucc_context_config_h`.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub client: Client,
    prefix: Option<String>,
    /// The file that the program named.
    file: Option<String>,
    variables: Variables,
    /// Those that the program set.
    modified: Variables,
    /// The sections of `ucc.conf` that hold for some team sizes: those sizes, and their variables.
    sections: Vec<(String, Variables)>,
    warnings: Vec<String>,
}

impl Config {
    /// Captures the variables as they are now.
    pub fn read(client: Client, prefix: Option<String>, file: Option<String>) -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment: Vec<_> =
            std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect();
        let mut config =
            Self { client, prefix: prefix.filter(|prefix| !prefix.is_empty()), file, ..Self::default() };
        let environment = config.ours(&environment);
        if let Some((path, contents)) = file::find(config.file.as_ref().or(environment.get("CONFIG_FILE")))? {
            config.add_file(&path, &contents);
        }
        config.overlay(environment);
        Ok(config)
    }

    /// Picks out `UCC_X` and, overriding it, `PREFIX_UCC_X`.
    fn ours(&self, variables: &[(String, String)]) -> Variables {
        let starts = ["UCC_".to_owned()].into_iter().chain(self.prefix.iter().map(|it| format!("{it}_UCC_")));
        let mut ours = BTreeMap::new();
        for start in starts {
            for (name, value) in variables {
                if let Some(name) = name.strip_prefix(&start) {
                    ours.insert(name.to_owned(), value.trim().to_owned());
                }
            }
        }
        ours
    }

    /// Sets variables that win over the file, its sections included.
    fn overlay(&mut self, variables: Variables) {
        for (_, section) in &mut self.sections {
            section.retain(|name, _| !variables.contains_key(name));
        }
        self.variables.extend(variables);
    }

    fn modify(&mut self, component: Option<&str>, name: &str, value: &str) {
        let name = match component {
            Some(component) => format!("{}_{name}", component.replace('/', "_")),
            None => name.to_owned(),
        };
        self.modified.insert(name.to_ascii_uppercase(), value.trim().to_owned());
        self.overlay(self.modified.clone());
    }

    /// Captures the variables anew, keeping what the program itself has chosen.
    pub fn reread(&self, file: Option<String>) -> Result<Self> {
        let mut config = Self::read(self.client, self.prefix.clone(), file.or_else(|| self.file.clone()))?;
        config.modified = self.modified.clone();
        config.overlay(self.modified.clone());
        Ok(config)
    }

    fn describe(&self, title: &str, flags: c_uint) -> String {
        let mut lines = String::new();
        if flags & CONFIG_PRINT_HEADER != 0 {
            lines += &format!("#\n# {title}\n#\n");
        }
        if flags & CONFIG_PRINT_CONFIG != 0 {
            lines.extend(self.variables.iter().map(|(name, value)| format!("UCC_{name}={value}\n")));
            let settings = self.translate().map(|translated| translated.settings.list()).unwrap_or_default();
            lines.extend(settings.iter().map(|setting| format!("{}={}\n", setting.name, setting.value)));
        }
        lines
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_read(prefix: Text, file: Text, out: Out<Box<Config>>) -> Status {
    entry("ucc_lib_config_read", |client| {
        let (prefix, out) = (prefix.read(), out.place("place for the configuration")?);
        *client = Client::identify(prefix.as_deref());
        out.write(Box::new(Config::read(*client, prefix, file.read())?));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_read(library: Handle<Library>, file: Text, out: Out<Box<Config>>) -> Status {
    entry("ucc_context_config_read", |client| {
        let (out, config) = (out.place("place for the configuration")?, &library.get("library")?.config);
        *client = config.client;
        out.write(Box::new(config.reread(file.read())?));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_modify(config: Option<&mut Config>, name: Text, value: Text) -> Status {
    ucc_context_config_modify(config, Text::NULL, name, value)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_modify(
    config: Option<&mut Config>,
    component: Text,
    name: Text,
    value: Text,
) -> Status {
    entry("modifying a configuration", |_| {
        let (Some(config), Some(name), Some(value)) = (config, name.read(), value.read()) else {
            invalid!("the configuration, the name or the value is NULL");
        };
        config.modify(component.read().as_deref(), &name, &value);
        Ok(OK)
    })
}

/// Null, or an open stream.
#[repr(transparent)]
struct Stream(*mut libc::FILE);

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_print(config: Handle<Config>, stream: Stream, title: Text, flags: c_uint) {
    entry("printing a configuration", |_| {
        required(stream.0, "stream")?;
        let lines = config.get("configuration")?.describe(&title.read().unwrap_or_default(), flags);
        // SAFETY: the stream is open, and the string has that many bytes.
        unsafe { libc::fwrite(lines.as_ptr().cast(), 1, lines.len(), stream.0) };
        Ok(OK)
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_print(config: Handle<Config>, stream: Stream, title: Text, flags: c_uint) {
    ucc_lib_config_print(config, stream, title, flags)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_release(_config: Owned<Config>) {}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_release(_config: Owned<Config>) {}
