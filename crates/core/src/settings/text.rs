//! Turns a file, as editors and people leave it, into text that a TOML parser takes.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The largest settings file.
const LIMIT: usize = 1 << 20;

/// Reads a file as text whose lines end in `\n`. The error goes after the file's name.
pub fn read(path: &Path) -> Result<String, String> {
    let unreadable = |cause| format!("cannot be read: {cause}. Every rank must find it under that name");
    // Opening a pipe would otherwise wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(unreadable)?;
    if !file.metadata().map_err(unreadable)?.is_file() {
        return Err("is a folder, a device or a pipe; name an ordinary file".into());
    }
    let mut bytes = Vec::new();
    file.take(LIMIT as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > LIMIT {
        return Err(format!("is larger than the limit of {} MiB; is it the right file?", LIMIT >> 20));
    }
    let text = decode(&bytes);
    // Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    let text = text.trim_end_matches(['\0', '\x1a']).replace('\u{feff}', "");
    if text.contains('\0') {
        return Err("is not text in UTF-8 or UTF-16; save it as UTF-8".into());
    }
    Ok(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"))
}

/// Bytes of another encoding become replacement characters, which do no harm in a comment.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
}

/// Mends what TOML forbids but can mean only one thing: values with no quotes, such as `64k` and `On`, and a
/// word processor's quotes and spaces. Lines keep their numbers.
pub fn mend(text: &str) -> String {
    let text = text.replace(['“', '”', '„'], "\"").replace(['‘', '’'], "'");
    let text = text.replace(['\u{a0}', '\u{202f}'], " ").replace('\u{200b}', "");
    let mut in_long_string = false;
    let lines = text.split('\n').map(|line| {
        let quoted = if in_long_string { None } else { quote_value(line) };
        in_long_string ^= (line.matches("\"\"\"").count() + line.matches("'''").count()) % 2 == 1;
        quoted.unwrap_or_else(|| line.to_owned())
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn quote_value(line: &str) -> Option<String> {
    let (key, rest) = line.split_once('=')?;
    // A `#` within a word separates tuning rules.
    let is_comment = |&at: &usize| rest[..at].ends_with([' ', '\t']);
    let end = rest.match_indices('#').map(|(at, _)| at).find(is_comment).unwrap_or(rest.len());
    let value = rest[..end].trim();
    let is_key = key.trim().chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it));
    let is_bare = !value.is_empty() && !value.starts_with(['[', '{']) && !value.contains(['"', '\'']);
    (is_key && is_bare).then(|| format!("{key}= '{value}'"))
}
