//! The parsers of the settings' values. Each error says what to write instead.

use std::ops::RangeInclusive;
use std::time::Duration;

use allhands_algorithms::Tuning;

use crate::NetworkKind;
use crate::log::Level;

/// Reads on or off, in any of their spellings.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "yes" | "y" | "true" | "1" => Ok(true),
        "off" | "no" | "n" | "false" | "0" => Ok(false),
        _ => Err("write on or off".into()),
    }
}

pub fn automatic(text: &str) -> Result<Option<bool>, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    switch(text).map(Some).map_err(|_| "write on, off or auto".into())
}

pub fn network(text: &str) -> Result<Option<NetworkKind>, String> {
    let kinds = [None, Some(NetworkKind::Ucx), Some(NetworkKind::Tcp)];
    let is_named = |kind: &Option<_>| kind.map_or("auto", NetworkKind::name).eq_ignore_ascii_case(text);
    kinds.into_iter().find(is_named).ok_or_else(|| "write auto, ucx or tcp".into())
}

pub fn ports(text: &str) -> Result<Option<RangeInclusive<u16>>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low @ 1..), Ok(high)) if low <= high => Ok(Some(low..=high)),
        _ if text.is_empty() => Ok(None),
        _ => Err("write a rising range of ports from 1 to 65535, such as 7800-7863".into()),
    }
}

pub fn optional(text: &str) -> Result<Option<String>, String> {
    Ok(Some(text.to_owned()).filter(|text| !text.is_empty()))
}

/// An empty list is kept, so that the transport can refuse it with the names of what exists.
pub fn list(text: &str) -> Result<Option<String>, String> {
    Ok(Some(text.split(',').map(str::trim).collect::<Vec<_>>().join(",")))
}

pub fn number<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| "write a whole number that is not negative".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes =
        parse_size::Config::new().with_binary().parse_size(text).ok().and_then(|it| it.try_into().ok());
    // `65.536` is more likely a separator of thousands than a fraction of a byte.
    let is_fraction = text.contains('.') && !text.contains(char::is_alphabetic);
    bytes.filter(|_| !is_fraction).ok_or_else(|| "write a size such as 4096, 64k or 1 MiB".into())
}

pub fn window(text: &str) -> Result<usize, String> {
    Some(size(text)?)
        .filter(|it| (4 << 10..=1 << 30).contains(it))
        .ok_or_else(|| "stay within 4 KiB and 1 GiB".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("ms", 1e-3), ("", 1.0), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let unit = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit));
    let seconds = amount.trim().parse::<f64>().ok().zip(unit).map(|(amount, (_, unit))| amount * unit);
    let time = seconds.filter(|&it| it > 0.0).map(|it| Duration::from_secs_f64(it.min(YEAR)));
    time.ok_or_else(|| "write a time above zero, such as 500ms, 30s or 2m".into())
}

pub fn limit(text: &str) -> Result<Option<Duration>, String> {
    if switch(text) == Ok(false) {
        Ok(None)
    } else {
        duration(text).map(Some).map_err(|hint| hint + ", or off")
    }
}

pub fn level(text: &str) -> Result<Level, String> {
    let levels = [("off", Level::Off), ("warn", Level::Warn), ("info", Level::Info)];
    let level = levels.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    level.map(|(_, level)| *level).ok_or_else(|| "write off, warn or info".into())
}

pub fn tuning(text: &str) -> Result<Tuning, String> {
    Tuning::parse(text).map_err(|error| error.to_string())
}
