//! The settings file: TOML with a version, settings by name, and tuning rules.

use std::ops::Range;
use std::path::Path;

use allhands_algorithms::{Collective, Tuning};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{FILE, Origin, Settings, TABLE, canonical, text};
use crate::Error;

/// The newest version of the format. Every later release reads all earlier ones.
const VERSION: u32 = 1;

/// More mistakes than this mean that it is some other kind of file.
const MOST_MISTAKES: usize = 20;

/// The keys of a rule, and what goes around each one's value in a rule of `TUNE`.
const RULE_KEYS: [(&str, &str, &str); 7] = [
    ("collective", "", ""),
    ("ranks", "[", "]"),
    ("bytes", "", ""),
    ("algorithm", "@", ""),
    ("radix", "radix=", ""),
    ("segment", "segment=", ""),
    ("depth", "depth=", ""),
];

/// An offset in the text, and what is wrong there.
type Mistake = (usize, String);

/// The defaults as the file changes them, and the mistakes that were skipped.
pub(super) fn load(path: &Path) -> (Settings, Vec<Error>) {
    let subject = format!("the settings file {}", path.display());
    let mut text = match text::read(path) {
        Ok(text) => text,
        Err(cause) => return (Settings::default(), vec![Error::settings(format!("{subject} {cause}"))]),
    };
    if DeTable::parse(&text).is_err() {
        text = text::mend(&text);
    }
    let mut reader = Reader::default();
    let outcome = reader.document(&text);
    reader.note(outcome);
    reader.mistakes.sort();
    let errors = reader.mistakes.iter().take(MOST_MISTAKES).map(|(at, cause)| {
        let line = 1 + text.bytes().take(*at).filter(|&byte| byte == b'\n').count();
        Error::settings(format!("{subject}, line {line}: {cause}"))
    });
    (Settings { file_rules: reader.rules, ..reader.settings }, errors.collect())
}

#[derive(Default)]
struct Reader {
    settings: Settings,
    rules: Tuning,
    mistakes: Vec<Mistake>,
}

impl Reader {
    fn note(&mut self, outcome: Result<(), Mistake>) {
        self.mistakes.extend(outcome.err());
    }

    fn document(&mut self, text: &str) -> Result<(), Mistake> {
        let document = DeTable::parse(text).map_err(|error| syntax(text, error.span(), error.message()))?;
        let entries = entries(document.get_ref());
        let mut versions = entries.iter().filter(|entry| entry.key == "version").peekable();
        versions.peek().ok_or((0, format!("it has no version; begin it with `version = {VERSION}`")))?;
        versions.try_for_each(check_version)?;
        for entry in &entries {
            let outcome = match (entry.key.as_str(), entry.value) {
                ("version", _) => Ok(()),
                ("settings", DeValue::Table(table)) => {
                    self.section(table);
                    Ok(())
                }
                ("rules", DeValue::Array(rules)) => {
                    self.rules(rules);
                    Ok(())
                }
                ("settings" | "rules" | "rule", _) | (_, DeValue::Table(_)) => Err(entry.mistake(
                    "the sections are one [settings], and a [[rules]] for each rule, with those brackets",
                )),
                _ => self.setting(entry),
            };
            self.note(outcome);
        }
        Ok(())
    }

    fn section(&mut self, table: &DeTable) {
        for entry in entries(table) {
            let outcome = self.setting(&entry);
            self.note(outcome);
        }
    }

    fn setting(&mut self, entry: &Entry) -> Result<(), Mistake> {
        let name = canonical(&entry.key);
        let index = TABLE.iter().position(|definition| definition.name == name);
        if name == FILE {
            return Err(entry.mistake("a settings file cannot load another; copy its lines here"));
        }
        if index.is_some_and(|index| self.settings.written[index].1 == Origin::File) {
            return Err(entry.repeated());
        }
        let value = entry.text(if name == "TUNE" { "#" } else { "," })?;
        self.settings.assign(&name, &value, Origin::File).map_err(|error| entry.mistake(error))
    }

    fn rules(&mut self, rules: &[Spanned<DeValue>]) {
        for item in rules {
            let outcome = rule(item).map(|rule| self.rules = std::mem::take(&mut self.rules).then(rule));
            self.note(outcome);
        }
    }
}

fn syntax(text: &str, span: Option<Range<usize>>, cause: &str) -> Mistake {
    let at = span.map_or(0, |span| span.start);
    let start = text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line: String = text[start..].chars().take_while(|&it| it != '\n').take(80).collect();
    (
        at,
        format!(
            "{:?} is not TOML: {cause}. A line reads like `window = \"8 MiB\"`, and a comment starts with #",
            line.trim()
        ),
    )
}

fn check_version(entry: &Entry) -> Result<(), Mistake> {
    let text = entry.text(",")?;
    match text.strip_suffix(".0").unwrap_or(&text).parse::<u32>() {
        Ok(1..=VERSION) => Ok(()),
        Ok(newer @ 1..) => Err(entry.mistake(format!(
            "it has version {newer}, and this release of allhands reads up to version {VERSION}; upgrade \
             allhands, or write the file again with this release"
        ))),
        _ => Err(entry.mistake(format!("{text:?} is not a version; write `version = {VERSION}`"))),
    }
}

/// Spells a rule as `TUNE` would have it, and parses that.
fn rule(item: &Spanned<DeValue>) -> Result<Tuning, Mistake> {
    let at = item.span().start;
    let DeValue::Table(table) = item.get_ref() else {
        return Err((at, "a rule is a table; begin each with a line [[rules]]".into()));
    };
    let entries = entries(table);
    if let Some(stray) = entries.iter().find(|entry| RULE_KEYS.iter().all(|(key, ..)| *key != entry.key)) {
        let keys = RULE_KEYS.map(|(key, ..)| key).join(", ");
        return Err(stray.mistake(format!(
            "a rule has no key `{}`; its keys are {keys}, and settings go under [settings]",
            stray.key
        )));
    }
    let mut spelt = String::new();
    for (key, before, after) in RULE_KEYS {
        let mut found = entries.iter().filter(|entry| entry.key == key);
        let Some(entry) = found.next() else { continue };
        if let Some(again) = found.next() {
            return Err(again.repeated());
        }
        let value = entry.text(",")?.replace(['–', '—'], "-");
        let invalid = |cause: &str| entry.mistake(format!("{key} = {value:?} is not valid: {cause}"));
        check_field(key, &value).map_err(|cause| invalid(&cause))?;
        spelt += &format!("{before}{}{after}:", value.trim_start_matches('@'));
        // With a score it is a whole rule at each step, so a mistake is found on its own line.
        if let Err(error) = Tuning::parse(&format!("{spelt}inf")) {
            let message = error.to_string();
            return Err(invalid(message.split_once("inf`: ").map_or(&message, |(_, cause)| cause)));
        }
    }
    Tuning::parse(&spelt)
        .ok()
        .filter(|rule| !rule.is_empty())
        .ok_or((at, "this rule has no effect; give it an algorithm, a radix, a segment or a depth".into()))
}

/// Refuses a value that the grammar of `TUNE` would take for some other field.
fn check_field(key: &str, value: &str) -> Result<(), String> {
    match key {
        _ if value.is_empty() || value.contains([':', '#']) => Err("give one value, with no : or #".into()),
        "collective" => value.split(',').try_for_each(|name| name.trim().parse::<Collective>().map(drop)),
        "bytes" if !value.contains('-') || !value.starts_with(|first: char| first.is_ascii_digit()) => {
            Err("write a range such as 0-4k or 1m-inf".into())
        }
        _ => Ok(()),
    }
}

/// A key in lower case, where it stands, and its value.
struct Entry<'a> {
    key: String,
    at: usize,
    value: &'a DeValue<'a>,
}

/// A table's entries, in the file's order.
fn entries<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let entry = |(key, value): (&Spanned<std::borrow::Cow<str>>, &'a Spanned<DeValue<'a>>)| Entry {
        key: key.get_ref().trim().to_ascii_lowercase(),
        at: key.span().start,
        value: value.get_ref(),
    };
    let mut entries: Vec<_> = table.iter().map(entry).collect();
    entries.sort_by_key(|entry| entry.at);
    entries
}

impl Entry<'_> {
    fn mistake(&self, cause: impl ToString) -> Mistake {
        (self.at, cause.to_string())
    }

    fn repeated(&self) -> Mistake {
        self.mistake(format!("`{}` is set twice; remove one", self.key))
    }

    /// The value as a variable would have it, with `separator` between the items of a list.
    fn text(&self, separator: &str) -> Result<String, Mistake> {
        let text = match self.value {
            DeValue::Array(items) => {
                let items: Option<Vec<_>> = items.iter().map(|item| scalar(item.get_ref())).collect();
                items.map(|items| items.join(separator))
            }
            value => scalar(value),
        };
        match text {
            None => Err(self.mistake(format!("`{}` takes a word, a number or text in quotes", self.key))),
            Some(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.mistake(format!("the value of `{}` is not UTF-8; save the file as UTF-8", self.key)))
            }
            Some(text) => Ok(text),
        }
    }
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.replace('\u{a0}', " ").trim().to_owned()),
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(switch) => Some(switch.to_string()),
        _ => None,
    }
}
