//! The transport by itself, between ends in one process and in several.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use allhands_tl_shm::{Address, LivenessLock, Transport};
use allhands_transport::{
    HEADER, Hints, InPlace, Link, Payload, PeerState, ReadError, Rts, Staged, Transfer, Transport as _,
};

/// Runs `body` while peers see the owner of `lock` as alive.
fn while_alive(lock: LivenessLock, body: impl FnOnce()) {
    lock.hold(|held| {
        held.unwrap();
        body();
    });
}

fn add(end: &mut Transport, peer: Address) -> Result<Link, String> {
    end.add_peer(0, bytemuck::bytes_of(&peer))
}

/// Attaches two ends to each other, and returns the link of each.
fn connect(a: &mut Transport, b: &mut Transport) -> (Link, Link) {
    (add(a, b.address()).unwrap(), add(b, a.address()).unwrap())
}

/// Sends bytes of a shared buffer by rendezvous. These ends do not use cross-memory attach.
fn send_rts(end: &mut Transport, to: Link, bytes: *const [u8]) -> Transfer {
    let hints = Hints { single_receiver: true, busy: true, read_in_place: true, oversubscribed: false };
    assert!(end.wants_rendezvous(to, bytes, hints) && !end.wants_rendezvous(to, &[0; 20_000][..], hints));
    let only_copied = Hints { read_in_place: false, ..hints };
    assert!(!end.wants_rendezvous(to, bytes, only_copied));
    assert!(end.wants_rendezvous(to, bytes, Hints { oversubscribed: true, ..only_copied }));
    // SAFETY: the tests keep the buffer unchanged for as long as the receiver reads it.
    unsafe { end.send_rendezvous(to, &[0; HEADER], bytes, hints) }.unwrap()
}

fn receive_rts(end: &mut Transport, from: Link) -> Rts {
    let Some((_, Payload::Rendezvous(rts))) = end.peek(from) else { panic!("no RTS has arrived") };
    end.pop(from);
    rts
}

#[test]
fn a_message_in_a_shared_buffer_is_read_without_the_kernel_until_it_is_withdrawn() {
    let [(mut sender, lock), (mut receiver, _)] = [1, 2].map(|id| Transport::new(unique(id), false).unwrap());
    while_alive(lock, || {
        let (to, from) = connect(&mut sender, &mut receiver);
        let (_other, buffer) = (sender.allocate(5000).unwrap(), sender.allocate(20_000).unwrap());
        // SAFETY: the buffer has this many bytes, and outlives the slice.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.base().as_ptr(), 20_000) };
        bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
        let sent = send_rts(&mut sender, to, &bytes[100..]);
        let (rts, mut got) = (receive_rts(&mut receiver, from), [0u8; 9000]);
        assert!(!receiver.can_read(from));
        receiver.read(from, &rts, 7, &mut got[..]).unwrap();
        assert_eq!(got, bytes[107..9107]);
        assert!(sender.cancel(sent));
        assert!(matches!(receiver.read(from, &rts, 7, &mut got[..]), Err(ReadError::Withdrawn)));
    });
}

/// An id that no other test or process has.
fn unique(number: u32) -> u64 {
    (rustix::thread::gettid().as_raw_nonzero().get() as u64) << 32 | u64::from(number)
}

/// This test binary, about to run the current test again with `ROLE` set.
fn rerun(mut command: Command, role: &str) -> Command {
    command.arg(std::env::current_exe().unwrap()).env("ROLE", role);
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command
}

/// Each call replaces the process's last one, so naming the launcher would narrow what an MPI or UCX has allowed.
#[test]
fn the_ptracer_is_the_launcher_unless_an_mpi_or_ucx_has_admitted_all() {
    if let Ok(role) = std::env::var("ROLE") {
        Transport::new(unique(1), role == "single copy").unwrap();
        return;
    }
    for (role, library, expected) in [
        ("single copy", "libuct.so.0", [1, 1]),
        ("single copy", "", [1, 0]),
        ("two copies", "libuct.so.0", [0, 0]),
    ] {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-e", "trace=prctl", "-E", &format!("LD_PRELOAD={library}")]);
        let output = rerun(strace, role).output().expect("this test needs strace");
        let trace = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{trace}");
        let calls = ["prctl(PR_SET_PTRACER", "PR_SET_PTRACER_ANY"].map(|call| trace.matches(call).count());
        assert_eq!(calls, expected, "{trace}");
    }
}

fn end(number: u32) -> Transport {
    Transport::new(unique(number), false).unwrap().0
}

/// Sends 1,000 equal bytes, which go in a ping-pong buffer if there is one.
fn send(end: &mut Transport, to: Link, byte: u8) -> bool {
    end.send(to, &[byte; HEADER], &[byte; 1000], None)
}

/// Takes the next message, and returns its byte.
fn receive(end: &mut Transport, from: Link) -> Option<u8> {
    let (&[byte, ..], Payload::Eager(bytes)) = end.peek(from)? else { panic!("an RTS has arrived") };
    assert_eq!(bytes, [byte; 1000]);
    end.pop(from);
    Some(byte)
}

fn kibibytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn one_end_meets_any_number_of_peers_in_turn_with_flat_memory() {
    // It measures the process, so it needs one of its own.
    if std::env::var_os("ROLE").is_none() {
        return assert!(rerun(Command::new("env"), "alone").status().unwrap().success());
    }
    let (mut us, mut first, mut before) = (end(0), None, [0; 2]);
    let memory = || ["VmSize:", "VmRSS:"].map(kibibytes);
    for number in 1..=21_000 {
        let (mut peer, lock) = Transport::new(unique(number), false).unwrap();
        let (to, back) = connect(&mut us, &mut peer);
        assert_eq!((*first.get_or_insert(to), us.ping_pong_buffers(to), us.has_sent(to)), (to, 8, false));
        while_alive(lock, || {
            let buffer = peer.allocate(8192).unwrap();
            send_rts(&mut peer, back, std::ptr::slice_from_raw_parts(buffer.base().as_ptr(), 8192));
            let rts = receive_rts(&mut us, to);
            us.read(to, &rts, 0, &mut [0u8; 8][..]).unwrap();
        });
        // The peer goes with ping-pong buffers and a chunk of ours, and leaves a message unread.
        assert!(send(&mut us, to, 1) && send(&mut us, to, 2) && send(&mut peer, back, 3));
        assert!(us.send(to, &[4; HEADER], &[4; 1000], Some(&mut Staged::default())));
        assert_eq!(receive(&mut peer, back), Some(1));
        match number % 3 {
            0 => (drop(peer), us.remove_peer(to)),
            1 => (us.remove_peer(to), drop(peer)),
            _ => (peer.remove_peer(back), us.remove_peer(to)),
        };
        if number == 100 {
            before = memory();
        }
    }
    us.tick();
    assert!(
        memory().iter().zip(before).all(|(&after, before)| after < before + 512),
        "{before:?}, {:?}",
        memory()
    );
}

#[test]
fn a_slot_and_its_chunks_are_not_reused_while_the_detached_peer_can_touch_them() {
    let ((mut us, lock), mut old, mut new) = (Transport::new(unique(0), false).unwrap(), end(1), end(2));
    while_alive(lock, || {
        let (to_old, from_old) = connect(&mut us, &mut old);
        assert!(send(&mut old, from_old, 0) && send(&mut us, to_old, 1) && send(&mut us, to_old, 2));
        assert_eq!(old.peer_state(from_old), PeerState::Up);
        us.remove_peer(to_old);
        assert_eq!((old.peer_state(from_old), us.peer_state(to_old)), (PeerState::Closed, PeerState::Closed));
        assert!(add(&mut us, old.address()).is_err());

        let (to_new, from_new) = connect(&mut us, &mut new);
        assert!((0..20).all(|_| send(&mut us, to_new, 7)));
        // The old peer reads what we sent, and answers in our own ping-pong buffer.
        assert_eq!([0; 3].map(|_| receive(&mut old, from_old)), [Some(1), Some(2), None]);
        assert!(send(&mut old, from_old, 3) && !send(&mut us, to_old, 3));
        assert_eq!((receive(&mut us, to_old), receive(&mut us, to_new)), (None, None));
        assert!((0..20).all(|_| receive(&mut new, from_new) == Some(7)));

        // It attaches us again before we have seen that it detached.
        old.remove_peer(from_old);
        let (again, back) = connect(&mut old, &mut us);
        assert_eq!((back, receive(&mut us, back)), (to_old, None));
        assert!(send(&mut old, again, 5));
        assert_eq!(receive(&mut us, back), Some(5));
    });
}

#[test]
fn a_killed_peer_is_freed_at_once() {
    if let Ok(address) = std::env::var("ROLE") {
        let words: Vec<u64> = address.split(' ').map(|word| word.parse().unwrap()).collect();
        let (mut end, lock) = Transport::new(unique(1), false).unwrap();
        end.add_peer(0, bytemuck::cast_slice(&words)).unwrap();
        return while_alive(lock, || {
            bytemuck::cast::<_, [u64; 3]>(end.address()).iter().for_each(|word| eprintln!("{word}"));
            // This ends if the test does.
            std::io::stdin().read_line(&mut String::new()).unwrap();
        });
    }
    let mut us = end(0);
    let address = bytemuck::cast::<_, [u64; 3]>(us.address()).map(|word| word.to_string()).join(" ");
    let mut child =
        rerun(Command::new("env"), &address).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let address: Address =
        bytemuck::cast([0; 3].map(|_| lines.next().unwrap().unwrap().parse::<u64>().unwrap()));
    let link = add(&mut us, address).unwrap();
    assert!(send(&mut us, link, 1));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(us.peer_state(link), PeerState::Dead);
    us.remove_peer(link);
    assert!(add(&mut us, address).is_err(), "its segment still exists");
    assert_eq!(add(&mut us, end(1).address()).unwrap(), link);
}

#[test]
fn a_region_keeps_its_bytes_until_its_last_mapping_goes_and_no_other_gets_them() {
    let (mut owner, mut peer) = (end(0), end(1));
    let (_kept, region) = (owner.allocate_region(8).unwrap(), owner.allocate_region(8).unwrap());
    region.set_generation(5);
    let (segment, offset) = region.location();
    for (offset, len, generation) in
        [(offset, 8, 6), (offset, 9, 5), (0, 8, 5), (offset + 1, 8, 5), (1 << 40, 8, 5)]
    {
        assert!(peer.attach_region((segment, offset), len, generation).is_none());
    }
    let mapped = peer.attach_region((segment, offset), 8, 5).unwrap();
    // SAFETY: each region has eight bytes, and only this thread touches them.
    unsafe {
        region.bytes().write(1);
        region.set_generation(0);
        drop(region);
        // The peer checked the generation before the region ended, and accesses it only now.
        let next = owner.allocate_region(8).unwrap();
        assert_eq!((mapped.bytes().replace(2), mapped.generation()), (1, 0));
        assert_eq!((next.location().0, next.bytes().read()), (segment, 0));
    }
    assert!(peer.attach_region((segment, offset), 8, 5).is_none());
}
