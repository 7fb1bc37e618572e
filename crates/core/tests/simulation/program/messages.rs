//! Tagged and active messages.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::super::buffer::{Buffer, word};
use super::super::rank::Request;
use super::super::scenario::pick;
use super::super::team::{Guard, Team};
use super::super::world;
use super::{LONGEST, Step};
use crate::buffer::RawCell;
use crate::p2p::{Event, Trigger};
use crate::transfer::{Destination, RecvArgs, SendArgs, TransferArgs};
use crate::{Result, Status};

/// What a message holds, which follows from its status.
fn content(Status { source, tag, bytes }: Status) -> Vec<u32> {
    (0..bytes / 4).map(|index| word(tag ^ (source as u64) << 40 ^ (bytes as u64) << 20, index)).collect()
}

/// Starts a tagged message, or an active one whose header has so many of its words.
pub(super) fn send<'a>(
    team: &Team<'a>,
    to: usize,
    tag: u64,
    header: Option<usize>,
    len: usize,
) -> Result<Request<'a>> {
    let mut buffer = Buffer::of(&content(Status { source: team.own, tag, bytes: 4 * len }));
    let (all, split) = (buffer.input(), 4 * header.unwrap_or(0));
    let send = SendArgs {
        to,
        tag,
        header: header.map(|_| all.slice(0, split)),
        data: all.skip(split),
        synchronous: false,
    };
    team.transfer(TransferArgs::Send(send), false, vec![buffer])
}

/// Starts a receive with room for so many words. `check` is given its status, once its bytes have been checked.
pub(super) fn receive<'a>(
    team: &Team<'a>,
    (from, tag): (Option<usize>, Option<u64>),
    room: usize,
    blocking: bool,
    check: impl FnOnce(Status) + 'static,
) -> Result<Request<'a>> {
    let (mut buffer, mut place) = (Buffer::new(room), Buffer::new(size_of::<Status>() / 4));
    let status = place.as_ptr().cast::<Status>();
    // SAFETY: the buffer is large enough and aligned, and stays allocated until the run has ended.
    let cell = unsafe { RawCell::new(status) };
    let receive =
        RecvArgs { from, tag, into: Destination::Buffer(buffer.output()), element: 4, status: cell };
    Ok(team.transfer(TransferArgs::Receive(receive), blocking, vec![buffer, place])?.checking(
        move |buffers| {
            // SAFETY: as above, and any bytes are a valid status.
            let status = unsafe { status.read() };
            assert!(from.is_none_or(|it| it == status.source) && tag.is_none_or(|it| it == status.tag));
            buffers[0].expect(0, &content(status), "a tagged message");
            check(status);
        },
    ))
}

/// Checks that a rank gets its messages once each, and those of one sender in order.
struct Arrivals {
    expected: Vec<Status>,
    /// By the order of the receives.
    received: Vec<Option<Status>>,
}

impl Arrivals {
    fn new(mut expected: Vec<Status>) -> Self {
        expected.sort_by_key(|status| status.source);
        Self { received: vec![None; expected.len()], expected }
    }

    fn note(&mut self, index: usize, status: Status) {
        self.received[index] = Some(status);
        if let Some(mut all) = self.received.iter().copied().collect::<Option<Vec<_>>>() {
            all.sort_by_key(|status| status.source);
            assert_eq!(all, self.expected, "messages were lost, repeated or reordered");
        }
    }
}

impl Step<'_, '_> {
    /// Draws some messages, and returns each one's receiver and status. Many have one sender and one receiver.
    fn draw_messages(&mut self, mut tag: impl FnMut(u64) -> u64) -> Vec<(usize, Status)> {
        let (size, mut ends) = (self.team.size(), (0, 0));
        let draw = |index| {
            if index == 0 || self.rng.bool() {
                ends = (self.rng.usize(..size), self.rng.usize(..size));
            }
            (ends.1, Status { source: ends.0, tag: tag(index), bytes: 4 * self.length() })
        };
        (0..12).map(draw).collect::<Vec<_>>().into_iter().take(pick(&mut self.rng, &[1, 3, 6, 12])).collect()
    }
}

/// Some messages, with one kind of wildcard. Some receives are dropped, and posted again.
pub(super) async fn tagged(mut step: Step<'_, '_>) -> Result<()> {
    let (team, first_tag) = (Rc::clone(&step.team), step.rng.u64(..1 << 20) << 8);
    let (any_source, any_tag) = (step.rng.u8(..3) == 0, step.rng.u8(..3) == 0);
    let same_tag = any_source && !any_tag || step.rng.bool();
    let mut messages = step.draw_messages(|index| first_tag + if same_tag { 0 } else { index });
    // A receive from any rank fails once all others have left, though this rank might yet send to itself.
    messages.retain(|(to, status)| !any_source || *to != status.source);
    let mut incoming: Vec<Status> =
        messages.iter().filter(|(to, _)| *to == team.own).map(|it| it.1).collect();
    if !same_tag && !any_tag {
        world::with(|world| world.rng.shuffle(&mut incoming));
    }

    let send_all = |step: &mut Step<'_, '_>| {
        for &(to, Status { tag, bytes, .. }) in messages.iter().filter(|it| it.1.source == team.own) {
            let request = send(&step.team, to, tag, None, bytes / 4)?;
            step.keep_or_drop(request);
        }
        Ok::<_, crate::Error>(())
    };
    let (rank, sends_first) = (team.rank, team.rank.once_in(2));
    if sends_first {
        send_all(&mut step)?;
    }
    let arrivals = Rc::new(RefCell::new(Arrivals::new(incoming.clone())));
    let first_receive = step.phase.outstanding.len();
    for (index, status) in incoming.into_iter().enumerate() {
        let pattern = ((!any_source).then_some(status.source), (!any_tag).then_some(status.tag));
        if rank.once_in(5) {
            let dropped = receive(&team, pattern, if rank.once_in(2) { LONGEST } else { 2 }, false, drop)?;
            rank.pause(Duration::from_micros(300)).await;
            world::with(|world| world.count("dropped receives"));
            drop(dropped);
        }
        let (arrivals, blocking) = (Rc::clone(&arrivals), sends_first && rank.once_in(3));
        let check = move |status| {
            if !world::with(|world| world.may_have_timed_out()) {
                arrivals.borrow_mut().note(index, status)
            }
        };
        // After a time-out it may get another receive's message, so it has room for any.
        let request = receive(&team, pattern, LONGEST, blocking, check)?;
        if blocking { drop(request.wait().await?) } else { step.phase.outstanding.push(request) }
    }
    if !sends_first {
        send_all(&mut step)?;
    }
    // These receives would also take the messages of later steps.
    if any_source && any_tag {
        while let Some(request) =
            (step.phase.outstanding.len() > first_receive).then(|| step.phase.outstanding.pop())
        {
            request.expect("there is one").wait().await?;
        }
        team.barrier().await?;
    }
    Ok(())
}

/// Some synchronous sends, none of which may end before its receive has been posted.
pub(super) async fn synchronous(mut step: Step<'_, '_>) -> Result<()> {
    let (team, first_tag) = (Rc::clone(&step.team), step.rng.u64(1 << 60..1 << 61));
    let messages = step.draw_messages(|index| first_tag + index);
    for &(to, status) in messages.iter().filter(|(_, status)| status.source == team.own) {
        let (mut buffer, key) = (Buffer::of(&content(status)), (team.name(), status.tag));
        let send = SendArgs { to, tag: status.tag, header: None, data: buffer.input(), synchronous: true };
        step.keep_or_drop(team.transfer(TransferArgs::Send(send), false, vec![buffer])?.checking(
            move |_| {
                world::with(|world| {
                    // After a time-out another receive may have taken it.
                    let is_matched = world.ledger.receives.contains(&key) || world.may_have_timed_out();
                    assert!(is_matched, "a synchronous send has ended before its receive was posted");
                    world.count("synchronous sends");
                })
            },
        ));
    }
    team.rank.pause(Duration::from_micros(300)).await;
    for &(_, status) in messages.iter().filter(|(to, _)| *to == team.own) {
        world::with(|world| world.ledger.receives.insert((team.name(), status.tag)));
        let pattern = (Some(status.source), Some(status.tag));
        step.phase
            .outstanding
            .push(receive(&team, pattern, LONGEST, false, move |it| assert_eq!(it, status))?);
    }
    Ok(())
}

/// Some active messages, whose handler is now and then removed and installed again.
pub(super) async fn active(mut step: Step<'_, '_>) -> Result<()> {
    let (team, id) = (Rc::clone(&step.team), step.rng.u32(..));
    let (rank, trigger) = (team.rank, Trigger::Message(id));
    let messages = step.draw_messages(|_| id.into());
    for &(to, Status { source, tag, bytes }) in &messages {
        let header = pick(&mut step.rng, &[0, 2, 1100]).min(bytes / 4);
        if source == team.own {
            let request = send(&team, to, tag, Some(header), bytes / 4)?;
            step.keep_or_drop(request);
        }
    }
    // A tagged message follows each, so that its receiver has an operation to wait for.
    let (last_tag, mut markers) = (u64::from(id) << 32, Vec::new());
    for &(to, _) in messages.iter().filter(|(_, status)| status.source == team.own) {
        let request = send(&team, to, last_tag, None, 0)?;
        step.keep_or_drop(request);
    }
    let incoming: Vec<Status> = messages.iter().filter(|(to, _)| *to == team.own).map(|it| it.1).collect();
    for status in &incoming {
        markers.push(receive(&team, (Some(status.source), Some(last_tag)), LONGEST, false, drop)?);
    }

    let (mut arrivals, mut count) = (Arrivals::new(incoming), 0);
    let install = || {
        let closure = Arc::new(());
        rank.checked(rank.engine(|it| {
            it.update(|sub, _| sub.p2p.add_handler(&mut sub.base, team.slot, trigger, closure))
        }))?;
        Ok::<_, crate::Error>(Guard(rank, |engine: &mut crate::engine::Engine| {
            engine.update(|sub, _| sub.p2p.remove_handler(&mut sub.base, team.id, trigger))
        }))
    };
    let mut handler = install()?;
    loop {
        let is_due = || rank.engine(|engine| engine.handlers().due() > 0);
        rank.until(|| markers.last().is_none_or(Request::test) || is_due()).await;
        if rank.once_in(4) {
            drop(handler);
            rank.pause(Duration::from_micros(300)).await;
            handler = install()?;
        }
        if let Some(status) = run_handler(&team).await? {
            arrivals.note(count, status);
            count += 1;
        } else if markers.last().is_none_or(Request::test) && !is_due() {
            let Some(marker) = markers.pop() else { break };
            marker.wait().await?;
        }
    }
    // A revoked team's messages are discarded.
    rank.checked(rank.engine(|it| it.update(|sub, _| sub.base.admit(team.slot, || "progress"))))?;
    assert_eq!(count, arrivals.expected.len(), "active messages were lost");
    Ok(())
}

/// Takes the next active message as the handlers' thread does, and checks its bytes.
async fn run_handler(team: &Team<'_>) -> Result<Option<Status>> {
    let (rank, mut bytes) = (team.rank, Vec::new());
    let next =
        rank.engine(|it| it.update(|sub, _| sub.p2p.next_call(&mut sub.base, &mut bytes, &mut Vec::new())));
    let Some((_, event)) = next else { return Ok(None) };
    let Event::Message { arrival, fetch } = event else { panic!("a handler was called without a message") };
    if fetch.is_some() {
        Request::new(rank, Ok(fetch), Vec::new())?.wait().await?;
        bytes.extend(rank.engine(|engine| engine.handlers().take_fetched()));
    }
    let status = Status { bytes: bytes.len(), ..arrival.status };
    assert!(bytes == bytemuck::cast_slice(&content(status)), "an active message has the wrong bytes");
    world::with(|world| world.count("active messages"));
    Ok(Some(status))
}
