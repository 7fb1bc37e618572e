//! Which descriptors of the process the transport changes.

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::thread;

use allhands_transport::{Lane, Sent};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{getpeername, getsockname};

use crate::support::*;

fn is_inherited(descriptor: impl AsFd) -> bool {
    !fcntl_getfd(descriptor).unwrap().contains(FdFlags::CLOEXEC)
}

/// A socket that has a peer's listen address at its far end need not be this transport's. Its owner may close it
/// at any time, and the number then goes to some other file.
#[test]
fn descriptors_that_another_thread_owns_and_reuses_are_not_changed() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        let listener = getsockname(tcp_sockets()[0]).unwrap();
        channel.put(std::net::SocketAddr::try_from(listener).unwrap().to_string().as_bytes());
        rank.exchange_message(0);
        rank.until_signal(channel);
    });
    alone(&[], || {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
        let listener = String::from_utf8(other.channel.get()).unwrap();
        rank.exchange_message(1);
        thread::scope(|scope| {
            let application = scope.spawn(|| {
                for _ in 0..200 {
                    let socket = TcpStream::connect(&listener).unwrap();
                    fcntl_setfd(&socket, FdFlags::empty()).unwrap();
                    thread::sleep(std::time::Duration::from_micros(200));
                    assert!(is_inherited(socket), "the application's socket was changed");
                    let file = File::open("/dev/null").unwrap();
                    fcntl_setfd(&file, FdFlags::empty()).unwrap();
                    thread::yield_now();
                    assert!(is_inherited(file), "the file that took its number was changed");
                }
            });
            while !application.is_finished() {
                rank.transport.adjust_sockets();
            }
        });
        rank.transport.adjust_sockets();
        assert!(tcp_sockets().into_iter().any(|socket| getpeername(socket).is_ok()));
        assert!(!tcp_sockets().into_iter().any(is_inherited));
        other.channel.signal();
        other.join();
    });
}

#[test]
fn ticks_adjust_sockets_after_new_connections_and_at_no_other_time() {
    /// Whether these ticks adjusted the sockets, which it first makes inheritable.
    fn adjusts_within(rank: &mut Rank, ticks: usize) -> bool {
        tcp_sockets().into_iter().for_each(|socket| fcntl_setfd(socket, FdFlags::empty()).unwrap());
        (0..ticks).for_each(|_| rank.transport.tick());
        let inherited: Vec<_> = tcp_sockets().into_iter().map(is_inherited).collect();
        assert!(inherited.iter().all(|&it| it == inherited[0]), "only some were adjusted: {inherited:?}");
        !inherited[0]
    }
    fn assert_adjusts_twice(rank: &mut Rank) {
        assert_eq!([1, 19, 1, 100].map(|ticks| adjusts_within(rank, ticks)), [true, false, true, false]);
    }
    role(1, |channel| {
        let mut rank = Rank::joined(&with_service(1), 0, channel);
        for _ in 0..2 {
            rank.until_signal(channel);
            assert_eq!(rank.send(0, Lane::Data, 0, 8), Sent::Done);
        }
        rank.until_signal(channel);
    });
    alone(&[], || {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
        assert_adjusts_twice(&mut rank);

        other.channel.signal();
        rank.until(|rank| rank.seen.messages.len() == 1);
        assert_adjusts_twice(&mut rank);
        other.channel.signal();
        rank.until(|rank| rank.seen.messages.len() == 2);
        assert!(!adjusts_within(&mut rank, 100));

        assert_eq!(rank.send(1, Lane::Service, 0, 8), Sent::Done);
        rank.until(|rank| !rank.transport.has_backlog());
        assert_adjusts_twice(&mut rank);
        other.channel.signal();
        other.join();
    });
}
