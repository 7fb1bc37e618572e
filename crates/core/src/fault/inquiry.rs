//! Asking peers what they are doing: all of them for `allhands status`, and those that a blocked rank waits for in
//! search of a deadlock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Faults;
use super::report::known_ranks;
use crate::channel::PeerId;
use crate::dispatch::Subsystems;
use crate::fabric::Route;
use crate::log::Level;
use crate::status::{Answer, Job, Report};
use crate::wire::Control;
use crate::{Map, Set};

/// How many ranks an inquiry of all asks in one tick.
const ASKED_PER_TICK: usize = 128;
/// A search asks so many ranks at a time. Once it has met more, it leaves the rest to any blocked one with a lower
/// id. Ids are random, so in a long cycle nearly all searches end early.
const SEARCHED_BY_ALL: usize = 8;
/// A rank with more pending operations does not search, since its report walks them all and it must stay idle.
const MOST_PENDING: usize = 4096;
/// The least time between two searches for a deadlock, and so the least that one may take.
const SEARCH_EVERY: Duration = Duration::from_secs(2);

/// Answers, each with the id of the context that it is about.
pub(crate) type Answers = Vec<(u64, Answer)>;

#[derive(Default)]
struct Inquiry {
    unasked: VecDeque<u64>,
    unanswered: Set<u64>,
    answers: Answers,
}

/// An inquiry that follows the ranks that this one waits for, and those that they wait for.
struct Search {
    number: u32,
    job: Job,
    numbers: Map<u64, usize>,
    met: Set<u64>,
}

#[derive(Default)]
pub(super) struct Inquiries {
    open: Map<u32, Inquiry>,
    last_number: u32,
    search: Option<Search>,
    next_search: Option<Instant>,
    /// The deadlock that was logged last.
    logged: String,
    /// Whether the transports are closing, so that nothing may be sent.
    is_shut: bool,
}

impl Inquiries {
    fn open(&mut self, unasked: VecDeque<u64>) -> u32 {
        self.last_number = self.last_number.wrapping_add(1);
        self.open.insert(self.last_number, Inquiry { unasked, ..Inquiry::default() });
        self.last_number
    }
}

impl Faults {
    /// Starts an inquiry of all ranks that this one knows. Returns its number, and those ranks.
    pub fn inquire_of_all(&mut self, sub: &Subsystems) -> (u32, Job) {
        let job = known_ranks(sub);
        (self.inquiries.open(job.ranks.iter().map(|rank| rank.id).collect()), job)
    }

    /// Asks the next few ranks. Returns the answers that have come since the last call, and whether those were all.
    pub fn advance_inquiry(&mut self, sub: &mut Subsystems, number: u32) -> (Answers, bool) {
        self.ask(sub, number, ASKED_PER_TICK);
        self.take_answers(sub, number)
    }

    fn take_answers(&mut self, sub: &Subsystems, number: u32) -> (Answers, bool) {
        let Some(Inquiry { unasked, unanswered, answers }) = self.inquiries.open.get_mut(&number) else {
            return (Answers::new(), true);
        };
        unanswered.retain(|&id| {
            let answer = match sub.base.channel.find(id).map(|peer| &sub.base.channel[peer]) {
                Some(peer) if !peer.is_silent() && !matches!(peer.route, Route::Unknown) => return true,
                Some(peer) if peer.has_crashed() => {
                    Answer::Lost(peer.gone().map(|gone| gone.cause.clone()).unwrap_or_default())
                }
                _ => Answer::Closed,
            };
            answers.push((id, answer));
            false
        });
        (std::mem::take(answers), unasked.is_empty() && unanswered.is_empty())
    }

    pub fn end_inquiry(&mut self, number: u32) {
        self.inquiries.open.remove(&number);
    }

    /// Nothing is asked or answered from now on.
    pub fn shut_inquiries(&mut self) {
        self.inquiries.is_shut = true;
    }

    fn ask(&mut self, sub: &mut Subsystems, number: u32, count: usize) {
        let Some(mut inquiry) = self.inquiries.open.remove(&number) else { return };
        for id in inquiry.unasked.drain(..count.min(inquiry.unasked.len())) {
            if id == sub.fabric.id() {
                inquiry.answers.push((id, Answer::Report(self.report(sub, sub.base.now()))));
                continue;
            }
            inquiry.unanswered.insert(id);
            if let Some(peer) = sub.base.channel.find(id) {
                self.send_for_inquiry(sub, peer, Control::Inquiry(number));
            }
        }
        self.inquiries.open.insert(number, inquiry);
    }

    fn send_for_inquiry(&self, sub: &mut Subsystems, to: PeerId, control: Control) {
        if !self.inquiries.is_shut && !matches!(sub.base.channel[to].route, Route::Unknown) {
            sub.base.channel.send_control(to, control);
            self.repeat_fin(&mut sub.base, to);
        }
    }

    pub(super) fn answer_inquiry(&self, sub: &mut Subsystems, from: PeerId, number: u32) {
        if let Ok(payload) = postcard::to_allocvec(&self.report(sub, sub.base.now())) {
            self.send_for_inquiry(sub, from, Control::Report { number, payload });
        }
    }

    pub(super) fn receive_report(&mut self, sub: &mut Subsystems, from: PeerId, number: u32, payload: &[u8]) {
        let id = sub.base.channel[from].context_id();
        if let Some(inquiry) = self.inquiries.open.get_mut(&number)
            && let Ok(report) = postcard::from_bytes::<Report>(payload)
            && inquiry.unanswered.remove(&id)
        {
            inquiry.answers.push((id, Answer::Report(report)));
            self.advance_search(sub);
        }
    }

    /// An operation has waited for `long_wait`. Starts a search for a deadlock, unless one was started lately.
    pub(super) fn search_for_deadlock(&mut self, sub: &mut Subsystems, now: Instant, long_wait: Duration) {
        let is_wanted = sub.base.settings.log >= Level::Warn && sub.base.requests.pending() <= MOST_PENDING;
        if !is_wanted || self.inquiries.next_search.is_some_and(|at| now < at) {
            return;
        }
        self.inquiries.next_search = now.checked_add(long_wait.max(SEARCH_EVERY));
        // One that still waits for a silent rank is evaluated without that rank.
        self.end_search(sub);
        let (own, job) = (sub.fabric.id(), known_ranks(sub));
        let number = self.inquiries.open([own].into());
        self.inquiries.search =
            Some(Search { number, numbers: job.numbers(), job, met: Set::from_iter([own]) });
        self.advance_search(sub);
    }

    /// Takes in the search's answers, and asks the ranks that they name.
    fn advance_search(&mut self, sub: &mut Subsystems) {
        let Some(mut search) = self.inquiries.search.take() else { return };
        let own = sub.fabric.id();
        loop {
            let asked = self.inquiries.open.get(&search.number).map_or(0, |it| it.unanswered.len());
            self.ask(sub, search.number, SEARCHED_BY_ALL.saturating_sub(asked));
            let (answers, is_complete) = self.take_answers(sub, search.number);
            if answers.is_empty() {
                self.inquiries.search = Some(search);
                if is_complete {
                    self.end_search(sub);
                }
                return;
            }
            for (id, answer) in answers {
                let Some(&rank) = search.numbers.get(&id) else { continue };
                search.job.ranks[rank].answer = answer;
                let waits = search.job.ranks[rank].waits();
                let is_blocked = waits.iter().any(|wait| wait.blocks);
                if is_blocked && id < own && search.met.len() > SEARCHED_BY_ALL || !is_blocked && id == own {
                    return self.end_inquiry(search.number);
                }
                let named = waits.iter().filter(|wait| wait.is_stuck()).flat_map(|wait| {
                    // A wildcard of a large team does not list its members.
                    let all =
                        if wait.is_wildcard && wait.more_awaited > 0 { &search.job.ranks[..] } else { &[] };
                    wait.awaited.iter().copied().chain(all.iter().map(|rank| rank.id))
                });
                let new = named.filter(|id| search.numbers.contains_key(id) && search.met.insert(*id));
                self.inquiries.open.entry(search.number).or_default().unasked.extend(new);
            }
        }
    }

    /// Logs a deadlock that the search has found, if this is the rank with the lowest id in it.
    fn end_search(&mut self, sub: &mut Subsystems) {
        let Some(Search { number, job, numbers, .. }) = self.inquiries.search.take() else { return };
        self.end_inquiry(number);
        let own = sub.fabric.id();
        if let Some(deadlock) = numbers.get(&own).and_then(|&rank| job.deadlock_of(rank))
            && deadlock.culprits.iter().all(|&rank| job.ranks[rank].id >= own)
            && deadlock.text != self.inquiries.logged
        {
            sub.base.log(Level::Warn, |_| deadlock.text.clone());
            self.inquiries.logged = deadlock.text;
        }
    }
}
