//! Programs that leave many operations outstanding, and check their results. The benchmark times the same ones.

use std::time::{Duration, Instant};

use allhands::{Allreduce, RecvFrom, Request, SendTo, Sum, Team};

use crate::common::{by_network, processor_time};

/// The tag of a message that only says how far its sender is.
const MARKER: u64 = u64::MAX;

pub type Sums = Vec<Request<Allreduce<Vec<f32>, Sum>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Forward,
    Reversed,
}

impl Order {
    pub fn of<T>(self, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        let mut items: Vec<T> = items.into_iter().collect();
        if self == Self::Reversed {
            items.reverse();
        }
        items.into_iter()
    }
}

pub fn duplicates(world: &Team, count: usize) -> Vec<Team> {
    (0..count).map(|_| world.duplicate().unwrap()).collect()
}

/// Holds rank 1 back until rank 0 has come here, and until all of rank 0's earlier messages have arrived.
pub fn let_rank_1_go(world: &Team) {
    match world.rank() {
        0 => world.send(&[0u8], 1, MARKER).unwrap(),
        1 => _ = world.recv(&mut [0u8], 0, MARKER).unwrap(),
        _ => {}
    }
}

/// Starts allreduces of 16 `f32`. Each has other values, which go by its number.
pub fn start_sums(team: &Team, numbers: std::ops::Range<usize>) -> Sums {
    numbers.map(|it| team.start(Allreduce::new(vec![(it + team.rank()) as f32; 16], Sum)).unwrap()).collect()
}

/// Awaits the allreduces with the numbers from zero on.
pub fn await_sums(requests: Sums, ranks: usize, order: Order) {
    for (number, request) in order.of(requests.into_iter().enumerate()) {
        assert_eq!(request.wait().unwrap(), [(number * ranks + ranks * (ranks - 1) / 2) as f32; 16]);
    }
}

/// `count` allreduces, shared out among duplicates of the world. Rank 1 begins once rank 0 has started all, and goes
/// through the teams in `order`. All ranks await them in that order.
pub fn collectives(world: &Team, teams: &[Team], count: usize, order: Order) {
    let (each, is_late) = (count / teams.len(), world.rank() == 1);
    let own_order = if is_late { order } else { Order::Forward };
    let start = |(index, team): (usize, &Team)| start_sums(team, index * each..(index + 1) * each);
    if is_late {
        let_rank_1_go(world);
    }
    let requests = own_order.of(own_order.of(teams.iter().enumerate()).map(start)).flatten().collect();
    if !is_late {
        let_rank_1_go(world);
    }
    await_sums(requests, world.size(), order);
}

/// Starts a receive of so many `u64` from the other of two ranks, for each tag.
pub fn start_receives(
    world: &Team,
    tags: impl Iterator<Item = u64>,
    length: usize,
) -> Vec<Request<RecvFrom<Vec<u64>>>> {
    tags.map(|tag| world.start(RecvFrom::new(vec![MARKER; length], 1 - world.rank(), tag)).unwrap()).collect()
}

/// Awaits receives of messages that are filled with their tags.
fn await_receives(requests: Vec<Request<RecvFrom<Vec<u64>>>>, tags: impl Iterator<Item = u64>) {
    for (request, tag) in requests.into_iter().zip(tags) {
        let (data, status) = request.wait().unwrap();
        assert!(status.tag == tag && data.iter().all(|&it| it == tag), "tag {tag}: {status:?}");
    }
}

/// Starts a send of so many `u64` to the other of two ranks, for each tag.
pub fn start_sends(
    world: &Team,
    tags: impl Iterator<Item = u64>,
    length: usize,
) -> Vec<Request<SendTo<Vec<u64>>>> {
    tags.map(|tag| world.start(SendTo::new(vec![tag; length], 1 - world.rank(), tag)).unwrap()).collect()
}

pub fn await_sends(requests: Vec<Request<SendTo<Vec<u64>>>>) {
    requests.into_iter().for_each(|request| drop(request.wait().unwrap()));
}

/// Rank 0 posts `count` receives with different tags. Then rank 1 sends their messages in `order`.
pub fn receives(world: &Team, count: u64, order: Order) {
    if world.rank() == 0 {
        let requests = start_receives(world, 0..count, 1);
        let_rank_1_go(world);
        await_receives(requests, 0..count);
    } else {
        let_rank_1_go(world);
        order.of(0..count).for_each(|tag| world.send(&[tag], 0, tag).unwrap());
    }
}

/// Rank 0 starts `count` sends with different tags. Once all have arrived, rank 1 posts their receives in `order`.
pub fn unexpected_messages(world: &Team, count: u64, order: Order) {
    if world.rank() == 0 {
        let requests = start_sends(world, 0..count, 1);
        let_rank_1_go(world);
        await_sends(requests);
    } else {
        let_rank_1_go(world);
        await_receives(start_receives(world, order.of(0..count), 1), order.of(0..count));
    }
}

/// How much of a core this process uses while `work` runs.
pub fn share_of_a_core(work: impl FnOnce()) -> f64 {
    let (start, before) = (Instant::now(), processor_time());
    work();
    (processor_time() - before).div_duration_f64(start.elapsed())
}

/// The share of a core that this rank uses while it is blocked for `time` in a receive that nothing matches.
fn share_while_blocked(alone: &Team, time: Duration) -> f64 {
    alone.set_timeout(Some(time));
    share_of_a_core(|| {
        assert!(matches!(alone.recv(&mut [0u8], 0, 0), Err(allhands::Error::Timeout { .. })));
    })
}

/// Gives rank 1 `count` pending collectives, as many receives, and as many unexpected messages, and has it block for
/// `time` once the traffic has died down. There it returns the share of a core that it used meanwhile.
pub fn blocked_with_work_pending(world: &Team, teams: &[Team], count: usize, time: Duration) -> Option<f64> {
    let (each, tags) = (count / teams.len(), 0..count as u64);
    let start_all = || -> Sums {
        teams.iter().zip(0..).flat_map(|(team, it)| start_sums(team, it * each..(it + 1) * each)).collect()
    };
    let alone = world.subset(&[world.rank()]).unwrap();
    if world.rank() == 0 {
        let sends = start_sends(world, tags.clone(), 1);
        let_rank_1_go(world);
        world.barrier().unwrap();
        await_sums(start_all(), 2, Order::Forward);
        await_sends(start_sends(world, tags.map(|tag| tag + count as u64), 1));
        await_sends(sends);
        return None;
    }
    let later_tags = count as u64..2 * count as u64;
    let (sums, receives) = (start_all(), start_receives(world, later_tags.clone(), 1));
    let_rank_1_go(world);
    let mut sent = None;
    let traffic = || {
        ["shm_messages", by_network("ucx_messages", "tcp_messages")]
            .map(|name| world.context().statistics().get(name).unwrap())
    };
    while sent.replace(traffic()) != sent {
        share_while_blocked(&alone, Duration::from_millis(300));
    }
    let share = share_while_blocked(&alone, time);
    world.barrier().unwrap();
    await_sums(sums, 2, Order::Forward);
    await_receives(receives, later_tags);
    await_receives(start_receives(world, tags.clone(), 1), tags);
    Some(share)
}
