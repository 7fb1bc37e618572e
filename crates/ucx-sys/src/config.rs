//! The user's UCX settings: the `UCX_*` variables, and the `ucx.conf` files that they override.
//!
//! We read the files ourselves, because UCX cannot tell a value that was set from its default, and because a job
//! on one host needs `UCX_TLS` without loading UCX. The syntax is that of UCX's INI parser, which differs from
//! those of the INI crates in its comments and continuation lines.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use libloading::os::unix::Library;

/// The keys that limit a section to some hosts, and the function that gives UCX this host's value for each.
const FILTERS: [(&str, &str); 3] = [
    ("CPU vendor", "ucs_cpu_vendor_name"),
    ("CPU model", "ucs_cpu_model_name"),
    ("Product name", "ucs_sys_dmi_product_name"),
];

/// This host's value for each filter. A UCX that lacks a filter ignores its lines.
pub(crate) type Host = HashMap<&'static str, String>;
type FileSettings = HashMap<String, UserSetting>;

/// UCX reads the files once, when it is loaded. These are their settings at that time.
static AT_LOAD: OnceLock<FileSettings> = OnceLock::new();

/// A value that the user has given to one of UCX's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserSetting {
    /// The text of the value.
    pub value: String,
    /// The file that sets it, or `None` for an environment variable.
    pub file: Option<PathBuf>,
}

impl UserSetting {
    /// What a message puts after the setting: ` in FILE`, or nothing for a variable.
    pub fn origin(&self) -> String {
        self.file.as_ref().map(|file| format!(" in {}", file.display())).unwrap_or_default()
    }
}

/// The value of `UCX_<name>` in the environment, or else in a `ucx.conf`. It does not load UCX.
pub fn user_setting(name: &str) -> Option<UserSetting> {
    let name = format!("UCX_{name}");
    match (env::var(&name), AT_LOAD.get()) {
        (Ok(value), _) => Some(UserSetting { value, file: None }),
        (_, Some(settings)) => settings.get(&name).cloned(),
        (_, None) => read_files(crate::load::expected_folder().as_deref(), &host_without_ucx()).remove(&name),
    }
}

/// Reads the files of the UCX that has just been loaded from `libucp`.
pub(crate) fn read_at_load(libucp: &Path, host: &Host) {
    AT_LOAD.get_or_init(|| read_files(libucp.parent(), host));
}

pub(crate) fn host_of(libucp: &Library) -> Host {
    // SAFETY: in each UCX that has them, these functions take nothing and return null or a static C string.
    let value = |function: &str| unsafe {
        let text = libucp.get::<unsafe extern "C" fn() -> *const c_char>(function.as_bytes()).ok()?();
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    };
    FILTERS.into_iter().filter_map(|(key, function)| Some((key, value(function)?))).collect()
}

/// Only UCX knows its names for CPU models, so a section for one model does not apply until UCX is loaded.
fn host_without_ucx() -> Host {
    let lines = fs::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let first_lines: String = lines.take(2).map_while(Result::ok).collect();
    let vendor = ["Intel", "AMD"].into_iter().find(|vendor| first_lines.contains(vendor));
    let product = fs::read_to_string("/sys/devices/virtual/dmi/id/product_name").unwrap_or_default();
    let values = [vendor.unwrap_or_default(), "", product.trim()];
    FILTERS.into_iter().zip(values).map(|((key, _), value)| (key, value.into())).collect()
}

/// The folders that may hold a `ucx.conf`, for a libucp in `library_folder`. A later one overrides an earlier one.
fn folders(library_folder: Option<&Path>) -> Vec<PathBuf> {
    // UCX's first folder is fixed when it is built: /etc/ucx in a distribution's package, else under its prefix.
    let is_packaged = |folder: &Path| {
        ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].into_iter().any(|system| folder.starts_with(system))
    };
    let system = library_folder.is_none_or(is_packaged).then(|| "/etc/ucx".into());
    let installed = ["../etc/ucx", "../etc"].map(|path| library_folder.map(|folder| folder.join(path)));
    let chosen = ["HOME", "UCX_CONFIG_DIR"].map(|name| env::var_os(name).map(PathBuf::from));
    [system].into_iter().chain(installed).chain(chosen).flatten().chain([".".into()]).collect()
}

fn read_files(library_folder: Option<&Path>, host: &Host) -> FileSettings {
    let mut settings = FileSettings::new();
    for file in folders(library_folder).into_iter().map(|folder| folder.join("ucx.conf")) {
        // As in UCX, a file that cannot be read is skipped.
        let Ok(bytes) = fs::read(&file) else { continue };
        for (name, value) in parse(&String::from_utf8_lossy(&bytes), host) {
            settings.insert(name.into(), UserSetting { value: value.into(), file: Some(file.clone()) });
        }
    }
    settings
}

/// The assignments of a file that apply to `host`, in order. As in UCX, a malformed line is skipped.
fn parse<'a>(text: &'a str, host: &Host) -> Vec<(&'a str, &'a str)> {
    let mut assignments = Vec::new();
    let (mut section, mut previous_name, mut applies) = ("", None, true);
    for line in text.trim_start_matches('\u{feff}').lines() {
        let content = line.trim_ascii();
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        }
        let (name, value) = if let Some(name) = previous_name.filter(|_| !line.starts_with(content)) {
            // An indented line replaces the value of the line above it.
            (name, content)
        } else if let Some(heading) = content.strip_prefix('[') {
            if let Some((name, _)) = heading.split_once(']') {
                applies |= name != section;
                (section, previous_name) = (name, None);
            }
            continue;
        } else if let Some((name, value)) = without_comment(content).split_once(['=', ':']) {
            (name.trim_ascii(), value.trim_ascii())
        } else {
            continue;
        };
        previous_name = Some(name);
        match host.get(name) {
            Some(actual) => applies &= matches(value, actual),
            None if applies => assignments.push((name, value)),
            None => {}
        }
    }
    assignments
}

/// A semicolon after white space starts a comment.
fn without_comment(line: &str) -> &str {
    let start = line.as_bytes().windows(2).position(|pair| pair[0].is_ascii_whitespace() && pair[1] == b';');
    &line[..start.unwrap_or(line.len())]
}

/// A filter is a shell pattern that ignores case.
fn matches(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both arguments are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those that `ucx_info -c` of UCX 1.22 prints for each text.
    #[test]
    fn a_file_means_what_it_means_to_ucx() {
        let host = Host::from([("CPU vendor", "AMD".into())]);
        for (text, expected) in [
            ("UCX_TLS=tcp\nUCX_TLS=self\n", Some("self")),
            ("\u{feff}UCX_TLS = tcp \r\n", Some("tcp")),
            ("  UCX_TLS: tcp ; why", Some("tcp")),
            ("UCX_TLS=tcp # why\n", Some("tcp # why")),
            ("UCX_TLS=\"tcp\"\n", Some("\"tcp\"")),
            ("UCX_TLS=\n", Some("")),
            ("UCX_TLS=tcp,\n self\n", Some("self")),
            ("# UCX_TLS=tcp\n;UCX_TLS=tcp\nucx_tls=tcp\nexport UCX_TLS=tcp\n", None),
            ("A title\n[broken\nUCX_TLS=tcp\n", Some("tcp")),
            ("[a]\nCPU vendor=a*\nUCX_TLS=tcp\n", Some("tcp")),
            ("[a]\nCPU vendor=Intel\nUCX_TLS=tcp\n", None),
            ("[a]\nUCX_TLS=tcp\nCPU vendor=Intel\n", Some("tcp")),
            ("[a]\nCPU vendor=Intel\n[a]\nUCX_TLS=tcp\n", None),
            ("[a]\nCPU vendor=Intel\n[b]\n  UCX_TLS=tcp\n", Some("tcp")),
        ] {
            let value = parse(text, &host).into_iter().rfind(|(name, _)| *name == "UCX_TLS");
            assert_eq!(value.map(|(_, value)| value), expected, "{text:?}");
        }
    }

    #[test]
    fn only_a_packaged_ucx_reads_the_system_folder_and_the_working_directory_comes_last() {
        let [packaged, own] = ["/usr/lib64", "/opt/ucx/lib"].map(|folder| folders(Some(Path::new(folder))));
        assert_eq!(packaged[0], Path::new("/etc/ucx"));
        assert_eq!(own[0], Path::new("/opt/ucx/lib/../etc/ucx"));
        assert_eq!(own.last().unwrap(), Path::new("."));
    }
}
