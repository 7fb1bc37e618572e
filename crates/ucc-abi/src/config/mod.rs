//! The configuration handles: UCC's variables, as captured from `ucc.conf` and the environment.

mod file;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeMap;
use std::ffi::{c_char, c_uint};

use crate::abi::*;
use crate::client::Client;
use crate::failure::{Result, borrow, entry, invalid, required, text};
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
unsafe extern "C" fn ucc_lib_config_read(
    prefix: *const c_char,
    file: *const c_char,
    out: *mut *mut Config,
) -> Status {
    entry("ucc_lib_config_read", |client| {
        required(out, "place for the configuration")?;
        // SAFETY: the caller passes strings or null, and a place for the handle.
        unsafe {
            let prefix = text(prefix);
            *client = Client::identify(prefix.as_deref());
            out.write(Box::into_raw(Box::new(Config::read(*client, prefix, text(file))?)));
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_config_read(
    library: *const Library,
    file: *const c_char,
    out: *mut *mut Config,
) -> Status {
    entry("ucc_context_config_read", |client| {
        required(out, "place for the configuration")?;
        // SAFETY: the caller passes a live library, a string or null, and a place for the handle.
        unsafe {
            let config = &borrow(library, "library")?.config;
            *client = config.client;
            out.write(Box::into_raw(Box::new(config.reread(text(file))?)));
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_lib_config_modify(
    config: *mut Config,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the arguments are the same.
    unsafe { ucc_context_config_modify(config, std::ptr::null(), name, value) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_config_modify(
    config: *mut Config,
    component: *const c_char,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    entry("modifying a configuration", |_| {
        // SAFETY: the caller passes a live configuration and strings, or nulls.
        let (config, component, name, value) =
            unsafe { (config.as_mut(), text(component), text(name), text(value)) };
        let (Some(config), Some(name), Some(value)) = (config, name, value) else {
            invalid!("the configuration, the name or the value is NULL");
        };
        config.modify(component.as_deref(), &name, &value);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_lib_config_print(
    config: *const Config,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: c_uint,
) {
    entry("printing a configuration", |_| {
        required(stream, "stream")?;
        // SAFETY: the caller passes a live configuration, an open stream and a string or null.
        unsafe {
            let lines = borrow(config, "configuration")?.describe(&text(title).unwrap_or_default(), flags);
            libc::fwrite(lines.as_ptr().cast(), 1, lines.len(), stream);
        }
        Ok(OK)
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_config_print(
    config: *const Config,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: c_uint,
) {
    // SAFETY: the arguments are the same.
    unsafe { ucc_lib_config_print(config, stream, title, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_lib_config_release(config: *mut Config) {
    if !config.is_null() {
        // SAFETY: the caller gives up a handle that a `read` made.
        drop(unsafe { Box::from_raw(config) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_config_release(config: *mut Config) {
    // SAFETY: the argument is the same.
    unsafe { ucc_lib_config_release(config) }
}
