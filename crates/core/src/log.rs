//! The few lines that the library prints: through `tracing` if the application uses it, else to stderr.

use std::fmt::Display;
use std::io::Write;

/// How much is printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing.
    Off,
    /// Degraded surroundings and long waits.
    #[default]
    Warn,
    /// Also the transports in use and each choice of algorithm.
    Info,
}

impl Level {
    /// Prints a warning, if this level shows them.
    #[cold]
    pub fn warn(self, line: impl Display) {
        self.print(Self::Warn, &line);
    }

    /// Prints a note, if this level shows them.
    #[cold]
    pub fn info(self, line: impl Display) {
        self.print(Self::Info, &line);
    }

    fn print(self, level: Self, line: &dyn Display) {
        match level {
            _ if self < level => {}
            Self::Warn if tracing::dispatcher::has_been_set() => tracing::warn!(target: "allhands", "{line}"),
            _ if tracing::dispatcher::has_been_set() => tracing::info!(target: "allhands", "{line}"),
            // One write, so that the lines of several ranks do not mix. A closed stderr is no error of ours.
            _ => drop(std::io::stderr().write_all(format!("allhands: {line}\n").as_bytes())),
        }
    }
}
