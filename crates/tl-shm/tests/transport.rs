//! The transport by itself, between ends in one process and in several.

use std::process::Command;

use allhands_tl_shm::{Body, HEADER, LinkId, Offer, Presence, ReadError, Transport};

/// Runs `body` while peers see the owner of `presence` as alive.
fn present(presence: Presence, body: impl FnOnce()) {
    presence.hold(|held| {
        held.unwrap();
        body();
    });
}

/// Attaches two ends to each other, and returns the link of each.
fn connect(a: &mut Transport, b: &mut Transport) -> (LinkId, LinkId) {
    (a.attach(&b.address()).unwrap(), b.attach(&a.address()).unwrap())
}

fn receive_offer(end: &mut Transport, from: LinkId) -> Offer {
    let Some((_, Body::Offer(offer))) = end.peek(from) else { panic!("no offer has arrived") };
    end.pop(from);
    offer
}

#[test]
fn an_offer_in_a_shared_buffer_is_read_without_the_kernel_until_it_is_withdrawn() {
    let [(mut sender, presence), (mut receiver, _)] =
        [1, 2].map(|id| Transport::new(unique(id), false).unwrap());
    present(presence, || {
        let (to, from) = connect(&mut sender, &mut receiver);
        let (_other, buffer) = (sender.allocate(5000).unwrap(), sender.allocate(20_000).unwrap());
        // SAFETY: the buffer has this many bytes, and outlives the slice.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.base().as_ptr(), 20_000) };
        bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
        let sent = sender.offer(to, &[0; HEADER], &bytes[100..], false).unwrap();
        let (offer, mut got) = (receive_offer(&mut receiver, from), [0u8; 9000]);
        assert!(offer.is_shared());
        // SAFETY: `got` is writable.
        unsafe { receiver.read(from, &offer, 7, &mut got[..]) }.unwrap();
        assert_eq!(got, bytes[107..9107]);
        sender.withdraw(to, sent);
        // SAFETY: as above.
        assert!(matches!(unsafe { receiver.read(from, &offer, 7, &mut got[..]) }, Err(ReadError::Withdrawn)));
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

/// Each call replaces the process's last one, so any other argument would narrow what an MPI or UCX has allowed.
#[test]
fn the_only_ptracer_that_is_ever_set_is_any() {
    if let Ok(role) = std::env::var("ROLE") {
        Transport::new(unique(1), role == "single copy").unwrap();
        return;
    }
    for (role, expected) in [("single copy", 1), ("two copies", 0)] {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-e", "trace=prctl"]);
        let output = rerun(strace, role).output().expect("this test needs strace");
        let trace = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{trace}");
        let calls = ["prctl(PR_SET_PTRACER", "PR_SET_PTRACER_ANY"].map(|call| trace.matches(call).count());
        assert_eq!(calls, [expected; 2], "{trace}");
    }
}
