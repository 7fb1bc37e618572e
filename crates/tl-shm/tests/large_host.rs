//! One rank among many on its host. It is a test binary of its own, since it measures the whole process.

use allhands_tl_shm::{CHUNK, Transport};
use allhands_transport::{HEADER, InPlace, Link, Payload, Transport as _};

const PEERS: usize = 255;

/// The bytes of address space that this process has.
fn address_space() -> usize {
    let length = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().map(|line| length(line).unwrap()).sum()
}

fn add(end: &mut Transport, peer: &Transport) -> Link {
    end.add_peer(0, bytemuck::bytes_of(&peer.address())).unwrap()
}

#[test]
fn a_peer_takes_under_8_mib_of_address_space_and_64_stopped_ones_hold_up_no_other() {
    let create = |number: usize| Transport::new(u64::from(std::process::id()) << 32 | number as u64, false);
    let mut own = create(0).unwrap().0;
    let mut peers: Vec<_> = (1..=PEERS).map(|number| create(number).unwrap().0).collect();
    let back: Vec<_> = peers.iter_mut().map(|peer| add(peer, &own)).collect();

    let before = address_space();
    let links: Vec<_> = peers.iter().map(|peer| add(&mut own, peer)).collect();
    for &stopped in &links[..64] {
        while own.send(stopped, &[0; HEADER], &[0; 1000], None) {}
    }
    for ((peer, &to), &from) in peers.iter_mut().zip(&links).zip(&back).skip(64) {
        for round in 0..20 {
            assert!(own.send(to, &[0; HEADER], &[round; CHUNK], None));
            assert!(matches!(peer.peek(from), Some((_, Payload::Eager(bytes))) if bytes == [round; CHUNK]));
            peer.pop(from);
        }
    }
    let each = (address_space() - before) / PEERS;
    println!("{each} bytes for each peer");
    assert!(each < 8 << 20, "{each}");

    drop(own);
    assert!(address_space() < before);
}
