//! A job with one `allhands run` on each of several hosts.

use std::io;
use std::ops::Range;
use std::time::Duration;

use allhands_core::Settings;
use allhands_oob::launcher::{Launchers, check_inherited_size, join_launchers};

use super::count;
use super::signals::{self, Signals};

#[derive(clap::Args, Clone, Debug)]
pub struct Hosts {
    /// Form one job with the `allhands run` of each of H hosts. Ranks are numbered host by host
    #[arg(long = "hosts", value_name = "H", value_parser = count, required = false)]
    #[arg(requires = "index", conflicts_with = "nodes")]
    count: usize,

    /// Which of those hosts this is, from 0
    #[arg(long = "host-index", value_name = "I", required = false, requires = "count")]
    pub index: usize,

    /// Where host 0 listens for the others [default: ALLHANDS_RENDEZVOUS]
    #[arg(long, value_name = "HOST:PORT", requires = "count")]
    rendezvous: Option<String>,
}

impl Hosts {
    /// The options that give this value.
    pub fn arguments(&self) -> impl Iterator<Item = String> {
        let rendezvous = self.rendezvous.as_ref().map(|address| format!("--rendezvous={address}"));
        [format!("--hosts={}", self.count), format!("--host-index={}", self.index)]
            .into_iter()
            .chain(rendezvous)
    }

    /// Waits for the other hosts. Returns the channel to them, and each host's ranks.
    pub fn join(
        &self,
        ranks: usize,
        keep_going: bool,
        signals: &Signals,
    ) -> io::Result<(Launchers, Vec<Range<usize>>)> {
        let Hosts { count, index, .. } = *self;
        if index >= count {
            let last = count - 1;
            return Err(io::Error::other(format!(
                "there is no --host-index {index}; {count} hosts are 0 to {last}"
            )));
        }
        let timeout = Settings::from_env().map_err(io::Error::other)?.bootstrap_timeout();
        let pause = || match signals.next(Some(Duration::from_millis(2)))? {
            Some(caught)
                if signals::ENDING.contains(&caught.signal) || caught.signal == signals::ORPHANED =>
            {
                Err(io::Error::other("interrupted while waiting for the other hosts"))
            }
            _ => Ok(()),
        };
        let own = [&(ranks as u32).to_le_bytes()[..], &[keep_going.into()]].concat();
        let (launchers, all) =
            join_launchers(self.rendezvous.as_deref(), (index, count), &own, timeout, pause)?;

        let (mut layout, mut size) = (Vec::new(), 0);
        for (host, &[ranks @ .., keeps_going]) in all.as_chunks::<5>().0.iter().enumerate() {
            if keeps_going != u8::from(keep_going) {
                return Err(io::Error::other(format!(
                    "only one of hosts {index} and {host} has --keep-going; give it to all or none"
                )));
            }
            let first = size;
            size += u32::from_le_bytes(ranks) as usize;
            layout.push(first..size);
        }
        check_inherited_size(size)?;
        Ok((launchers, layout))
    }
}
