//! The few lines that the library prints: through `tracing` if the application uses it, else to stderr.

use std::fmt::Display;

use crate::foreign::contain;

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
        if self < level {
            return;
        }
        if tracing::dispatcher::has_been_set() {
            contain(|| match level {
                Self::Warn => tracing::warn!(target: "allhands", "{line}"),
                _ => tracing::info!(target: "allhands", "{line}"),
            });
        } else {
            // One write, so that the lines of several ranks do not mix, and past Rust's lock on the stream,
            // which the application may hold. A closed stderr is no error of ours.
            let _ = rustix::io::write(std::io::stderr(), format!("allhands: {line}\n").as_bytes());
        }
    }
}
