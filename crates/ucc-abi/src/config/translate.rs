//! Turns UCC's variables into our settings. An `ALLHANDS_*` variable wins over its counterpart.

use allhands_core::algorithms::Tuning;
use allhands_core::log::Level;
use allhands_core::{Origin, Settings};

use super::{Config, Variables};
use crate::failure::Result;

/// Variables that are settings of ours under another name. The later of two for one setting wins.
const RENAMED: [(&str, &str); 8] = [
    ("NET_DEVICES", "DEVICES"),
    ("UCX_NET_DEVICES", "DEVICES"),
    ("UCX_TLS", "TRANSPORTS"),
    ("TL_UCP_PRECONNECT", "PRECONNECT"),
    ("TL_UCP_SERVICE_WORKER", "SERVICE_WORKER"),
    ("TL_UCP_SERVICE_THROTTLING_THRESH", "SERVICE_THROTTLE"),
    ("TL_UCP_SERVICE_TLS", "SERVICE_TRANSPORTS"),
    ("TL_UCP_SERVICE_NET_DEVICES", "SERVICE_DEVICES"),
];

/// Each radix variable and the calls that it is for, in falling priority.
pub(super) const RADICES: [(&str, &str); 14] = [
    ("TL_UCP_KN_RADIX", "when=knomial"),
    ("TL_UCP_ALLGATHER_KN_RADIX", "allgather:when=knomial"),
    ("TL_UCP_ALLREDUCE_KN_RADIX", "allreduce:when=knomial"),
    ("TL_UCP_ALLREDUCE_SRA_KN_RADIX", "allreduce:when=sra_knomial"),
    ("TL_UCP_BARRIER_KN_RADIX", "barrier:when=knomial"),
    ("TL_UCP_BCAST_KN_RADIX", "bcast:when=knomial"),
    ("TL_UCP_BCAST_SAG_KN_RADIX", "bcast:when=sag_knomial"),
    ("TL_UCP_FANIN_KN_RADIX", "fanin:when=knomial"),
    ("TL_UCP_FANOUT_KN_RADIX", "fanout:when=knomial"),
    ("TL_UCP_GATHER_KN_RADIX", "gather:when=knomial"),
    ("TL_UCP_REDUCE_KN_RADIX", "reduce:when=knomial"),
    ("TL_UCP_REDUCE_SCATTER_KN_RADIX", "reduce_scatter:when=knomial"),
    ("TL_UCP_REDUCE_SRG_KN_RADIX", "reduce:when=srg"),
    ("TL_UCP_SCATTER_KN_RADIX", "scatter:when=knomial"),
];

/// Variables that need no translation: the file is read already, and the hints we work out ourselves.
const NOT_NEEDED: [&str; 4] = ["CONFIG_FILE", "ESTIMATED_NUM_EPS", "ESTIMATED_NUM_PPN", "NODE_LOCAL_ID"];

pub struct Translated {
    pub settings: Settings,
    /// One for each variable or rule that has no effect.
    pub warnings: Vec<String>,
    /// Whether errors too are left unprinted.
    pub quiet: bool,
    /// Whether a rule asks for UCC's one-sided alltoallv, whose displacements mean something else.
    pub one_sided: bool,
}

impl Config {
    /// Fails only for a mistake in an `ALLHANDS_*` variable.
    pub fn translate(&self) -> Result<Translated> {
        self.translate_onto(Settings::from_env()?)
    }

    pub(super) fn translate_onto(&self, settings: Settings) -> Result<Translated> {
        let quiet = settings.log() == Level::Off;
        let mut result = Translated { settings, warnings: self.warnings.clone(), quiet, one_sided: false };
        for (sizes, section) in &self.sections {
            let mut rest = section.clone();
            result.take_rules(&mut rest, &format!("[{sizes}]:"));
            for name in rest.keys() {
                result.ignore(name, "a team_size section can hold only rules and radices");
            }
        }
        let mut rest = self.variables.clone();
        rest.retain(|name, value| !value.is_empty() && !NOT_NEEDED.contains(&name.as_str()));
        result.take_rules(&mut rest, "");
        result.take_logging(&mut rest);
        for (name, setting) in RENAMED {
            if let Some(value) = rest.remove(name).filter(|value| value != "all") {
                result.set(name, setting, &value);
            }
        }
        for (name, value) in rest {
            if !asks_for_nothing_else(&name, &value) {
                result.ignore(&name, "allhands has no such setting");
            }
        }
        Ok(result)
    }
}

/// Whether this is a list of UCC's components that admits those whose work we do.
fn asks_for_nothing_else(name: &str, list: &str) -> bool {
    let names =
        |wanted: &[&str]| list.trim_start_matches('^').split(',').any(|item| wanted.contains(&item.trim()));
    match name {
        "CLS" => names(&["basic", "hier", "all"]),
        "TLS" | "CL_BASIC_TLS" | "CL_HIER_TLS" => names(&["ucp", "all"]) != list.starts_with('^'),
        _ => false,
    }
}

impl Translated {
    fn ignore(&mut self, name: &str, reason: impl std::fmt::Display) {
        self.warnings.push(format!("UCC_{name} is ignored, and the default applies: {reason}"));
    }

    fn set(&mut self, name: &str, setting: &str, value: &str) {
        let full_name = format!("ALLHANDS_{setting}");
        if !self.settings.list().iter().any(|it| it.name == full_name && it.origin == Origin::Environment)
            && let Err(error) = self.settings.set(setting, value)
        {
            self.ignore(name, error);
        }
    }

    fn take_logging(&mut self, variables: &mut Variables) {
        let mut levels = Vec::new();
        for name in ["LOG_LEVEL", "TL_UCP_LOG_LEVEL", "COLL_TRACE"] {
            let Some(level) = variables.remove(name) else { continue };
            match level.to_ascii_lowercase().as_str() {
                "fatal" => levels.push((0, "off")),
                "error" => levels.push((1, "off")),
                "warn" | "diag" => levels.push((2, "warn")),
                "info" | "debug" | "trace" | "req" | "data" | "async" | "func" | "poll" => {
                    levels.push((3, "info"))
                }
                _ => {
                    self.ignore(name, format_args!("`{level}` is none of fatal, error, warn, info and debug"))
                }
            }
        }
        if let Some((verbosity, level)) = levels.into_iter().max() {
            self.quiet |= verbosity == 0;
            self.set("LOG_LEVEL", "LOG", level);
        }
    }

    /// Adds the rules that the variables stand for, each with `condition` in front.
    fn take_rules(&mut self, variables: &mut Variables, condition: &str) {
        if let Some(rules) = variables.remove("TL_UCP_TUNE") {
            for rule in rules.split('#').filter(|rule| !rule.trim().is_empty()) {
                self.one_sided |= rule.split(':').any(|field| ["@onesided", "@2"].contains(&field.trim()));
                self.add_rule("TL_UCP_TUNE", &format!("{condition}{rule}"));
            }
        }
        for (name, calls) in RADICES {
            let Some(list) = variables.remove(name) else { continue };
            // An item is a radix, after an optional range of bytes and memory type. One with a range wins.
            let mut items: Vec<_> =
                list.split(',').map(|item| item.rsplit_once(':').unwrap_or(("", item))).collect();
            items.sort_by_key(|(range, _)| range.is_empty());
            for (range, radix) in items {
                if !["auto", "0", ""].contains(&radix.trim()) {
                    self.add_rule(name, &format!("{condition}{calls}:{range}:radix={radix}"));
                }
            }
        }
    }

    fn add_rule(&mut self, name: &str, rule: &str) {
        match Tuning::parse(rule) {
            Ok(rules) if rules.to_string().contains("@onesided") => self.warnings.push(format!(
                "part of UCC_{name} is ignored, and the default applies: `onesided` needs the Rust API's windows"
            )),
            Ok(rules) => self.settings.tune_further(rules),
            Err(error) => {
                self.warnings.push(format!("part of UCC_{name} is ignored, and the default applies: {error}"))
            }
        }
    }
}
