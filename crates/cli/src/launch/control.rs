//! Carries the ends of a supervisor's ranks to the job's coordinator, and the coordinator's actions back.

use std::io;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use allhands_oob::launcher::{Contact, Launchers, Received, RespawnPort, Server, rank_variables};
use serde::{Deserialize, Serialize};

use super::Job;
use super::coordinator::{Action, Coordinator};
use super::signals::Signals;
use super::status::Cause;

/// What supervisors send each other.
#[derive(Serialize, Deserialize)]
enum Notice {
    /// To host 0, with the status that `wait` gave. Host 0 sends those of its own ranks to the others.
    Ended { rank: usize, status: i32, cause: Cause },
    /// To host 0: the sender has got a signal that ends the job.
    Interrupted,
    /// From host 0.
    Do(Action),
}

pub struct Control {
    /// The channel to the other hosts, if there are any and host 0 has not been lost.
    launchers: Option<Launchers>,
    /// Each host's ranks.
    layout: Vec<Range<usize>>,
    host: usize,
    contact: Contact,
    /// On any host but 0 it tracks the local ranks and host 0's, and makes decisions only if host 0 is lost.
    coordinator: Coordinator,
    respawn_port: Option<RespawnPort>,
    is_finished: bool,
}

impl Control {
    /// Opens the ranks' rendezvous, or with `--hosts` waits for the other hosts.
    pub fn new(job: &Job, signals: &Signals) -> io::Result<Control> {
        let (host, layout, contact, server, launchers) = match &job.hosts {
            Some(hosts) => {
                let (launchers, layout) = hosts.join(job.ranks, job.keep_going, signals)?;
                (hosts.index, layout, launchers.contact(), launchers.server(), Some(launchers))
            }
            None => {
                let server = Server::on_loopback().map_err(|error| {
                    io::Error::other(format!(
                        "cannot listen on 127.0.0.1 for the ranks: {error}; is loopback up?"
                    ))
                })?;
                (0, Vec::from_iter(Some(0..job.ranks)), server.contact(), Some(Arc::new(server)), None)
            }
        };
        let followed = (0..layout.len()).filter(|&other| host == 0 || other == 0 || other == host);
        let coordinator =
            Coordinator::new(server, followed.flat_map(|host| layout[host].clone()), job.keep_going);
        let respawn_port = job.respawn.map(|_| RespawnPort::new(&contact)).transpose()?;
        Ok(Control { launchers, layout, host, contact, coordinator, respawn_port, is_finished: false })
    }

    pub fn local_ranks(&self) -> Range<usize> {
        self.layout[self.host].clone()
    }

    /// The variables by which a rank joins the job. A replacement starts as a job of its own.
    pub fn rank_variables(&self, rank: usize) -> impl IntoIterator<Item = (&'static str, String)> {
        let replaces = self.coordinator.is_replaced(rank).then_some(rank);
        let (rank, size) = replaces.map_or((rank, self.layout[self.layout.len() - 1].end), |_| (0, 1));
        let respawn = self.respawn_port.iter().flat_map(move |port| port.variables(replaces));
        rank_variables(&self.contact, rank, size).into_iter().chain(respawn)
    }

    /// Returns whether a rank that has failed is to be replaced, which happens at most so many times.
    pub fn replaces(&mut self, rank: usize, status: ExitStatus, times: usize) -> bool {
        self.note_admissions();
        self.coordinator.replace(rank, status, times)
    }

    fn note_admissions(&mut self) {
        self.respawn_port
            .iter()
            .flat_map(RespawnPort::admitted)
            .for_each(|rank| self.coordinator.admitted(rank));
    }

    pub fn is_one_machine(&self) -> bool {
        self.layout.len() == 1 || self.launchers.as_ref().is_some_and(Launchers::is_on_loopback)
    }

    /// Whether [`poll`](Self::poll) can have something new though no local rank has ended.
    pub fn needs_polling(&self) -> bool {
        self.launchers.is_some() || !self.coordinator.is_idle()
    }

    pub fn rank_ended(&mut self, rank: usize, status: ExitStatus, cause: Cause) {
        self.coordinator.rank_ended(rank, status, cause);
        self.send(&Notice::Ended { rank, status: status.into_raw(), cause });
    }

    /// Has all hosts start their grace period.
    pub fn interrupt(&mut self) {
        self.coordinator.stop(Cause::Stopped);
        if self.host != 0 {
            self.send(&Notice::Interrupted);
        }
    }

    /// Counts the hosts that this one still waits for as lost.
    pub fn give_up_on_other_hosts(&mut self) {
        let awaited = if self.host == 0 { 1..self.layout.len() } else { 0..1 };
        awaited.for_each(|host| self.lose(host));
    }

    fn lose(&mut self, host: usize) {
        if host == 0 {
            self.launchers = None;
            self.coordinator.forget_lines();
        }
        if let Some(ranks) = self.layout.get(host).filter(|_| host != self.host) {
            self.coordinator.host_lost(host, ranks.clone());
        }
    }

    fn send(&mut self, notice: &Notice) {
        if let Some(launchers) = &mut self.launchers {
            launchers.send(serde_json::to_vec(notice).expect("a notice holds only numbers and text"));
        }
    }

    /// What this host's supervisor is to do now. Nothing follows [`Action::Finish`].
    pub fn poll(&mut self) -> Vec<Action> {
        self.note_admissions();
        let mut actions = Vec::new();
        while !self.is_finished
            && let Some(received) = self.launchers.as_mut().and_then(Launchers::receive)
        {
            match received {
                Received::Lost(host) => self.lose(host),
                Received::Notice(bytes) => match serde_json::from_slice(&bytes) {
                    Ok(Notice::Ended { rank, status, cause }) => {
                        self.coordinator.rank_ended(rank, ExitStatus::from_raw(status), cause);
                    }
                    Ok(Notice::Interrupted) => self.coordinator.stop(Cause::Stopped),
                    Ok(Notice::Do(action)) => self.take(action, &mut actions),
                    Err(_) => actions.push(Action::Print(
                        "another host's launcher sent an unreadable message; use one version on all hosts"
                            .into(),
                    )),
                },
            }
        }
        if self.is_finished {
            return actions;
        }
        if self.host == 0 || self.launchers.is_none() {
            for action in self.coordinator.decide() {
                self.send(&Notice::Do(action.clone()));
                self.take(action, &mut actions);
            }
        } else if self.coordinator.is_stopping() {
            // A local failure starts the grace period even if host 0 does not answer.
            actions.push(Action::Stop(Cause::Stopped));
        }
        actions
    }

    fn take(&mut self, action: Action, actions: &mut Vec<Action>) {
        self.is_finished |= matches!(action, Action::Finish(..));
        actions.push(action);
    }
}
