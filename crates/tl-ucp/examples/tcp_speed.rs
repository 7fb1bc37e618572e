//! Times the transport against a plain socket, between two processes on loopback.
//!
//! `cargo run --release -p allhands-tl-ucp --example tcp_speed`
//!
//! Both ends spin. The socket receives straight into the destination; the transport copies there from UCX's
//! buffer. The two take turns, and each figure is the median of the turns, in microseconds for one way.

use std::env;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Instant;

use allhands_tl_ucp::{Config, Transport};
use allhands_transport::{HEADER, Header, Lane, Link, Rts, Sent, Sink, Transport as _};

const SIZES: [usize; 7] = [8, 1 << 10, 8 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20];
const TURNS: usize = 7;

/// Sends `outgoing` while it receives `incoming`. Either may be empty.
trait Swap {
    fn swap(&mut self, outgoing: &[u8], incoming: &mut [u8]);
}

impl Swap for TcpStream {
    fn swap(&mut self, mut outgoing: &[u8], mut incoming: &mut [u8]) {
        let moved = |result: io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            other => other.ok().filter(|&bytes| bytes > 0).expect("the other process is gone"),
        };
        while !outgoing.is_empty() || !incoming.is_empty() {
            if !outgoing.is_empty() {
                outgoing = &outgoing[moved(self.write(outgoing))..];
            }
            if !incoming.is_empty() {
                let bytes = moved(self.read(incoming));
                incoming = &mut incoming[bytes..];
            }
        }
    }
}

struct Ucp {
    transport: Transport,
    /// What a peer that is one step ahead has already sent.
    unexpected: Vec<u8>,
}

struct RecvBuffer<'a> {
    rest: &'a mut [u8],
    unexpected: &'a mut Vec<u8>,
}

impl Sink for RecvBuffer<'_> {
    fn message(&mut self, _: u64, _: &Header, payload: &[u8]) {
        match self.rest.split_off_mut(..payload.len()) {
            Some(place) => place.copy_from_slice(payload),
            None => self.unexpected.extend(payload),
        }
    }

    fn rendezvous(&mut self, _: u64, _: &Header, _: Rts) {}

    fn failed(&mut self, _: u32, cause: &str) {
        assert!(self.rest.is_empty(), "{cause}");
    }
}

impl Swap for Ucp {
    fn swap(&mut self, outgoing: &[u8], incoming: &mut [u8]) {
        let (arrived, rest) = incoming.split_at_mut(self.unexpected.len().min(incoming.len()));
        arrived.copy_from_slice(&self.unexpected[..arrived.len()]);
        self.unexpected.drain(..arrived.len());
        let mut buffer = RecvBuffer { rest, unexpected: &mut self.unexpected };
        let mut pieces = outgoing.chunks(self.transport.max_payload()).peekable();
        while pieces.peek().is_some() || !buffer.rest.is_empty() {
            if let Some(piece) = pieces.peek() {
                match self.transport.try_send(Link(0), Lane::Data, &[0; HEADER], piece) {
                    Sent::Done => _ = pieces.next(),
                    Sent::Busy => {}
                    Sent::Failed => panic!("the other process is gone"),
                }
            }
            self.transport.poll(&mut buffer);
        }
    }
}

fn time(channel: &mut dyn Swap, first: bool, two_way: bool, outgoing: &[u8], incoming: &mut [u8]) -> f64 {
    let repeats = ((16 << 20) / outgoing.len()).clamp(2, 500);
    channel.swap(&[0], &mut [0]);
    let start = Instant::now();
    for step in 0..2 * repeats {
        match (two_way, first == (step % 2 == 0)) {
            (true, _) => channel.swap(outgoing, incoming),
            (false, true) => channel.swap(outgoing, &mut []),
            (false, false) => channel.swap(&[], incoming),
        }
    }
    let elapsed = start.elapsed();
    // Both leave together, so that neither holds the tail of a message while it uses the other channel.
    (0..2).for_each(|_| channel.swap(&[0], &mut [0]));
    assert!(incoming == outgoing);
    incoming.fill(0);
    elapsed.as_secs_f64() * 1e6 / (2 * repeats) as f64
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut socket, child) = match env::args().nth(1) {
        Some(address) => (TcpStream::connect(address)?, None),
        None => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let child = Command::new(env::current_exe()?).arg(listener.local_addr()?.to_string()).spawn()?;
            (listener.accept()?.0, Some(child))
        }
    };
    let first = child.is_some();
    let (transports, devices) = (Some("tcp".into()), Some("lo".into()));
    let mut transport =
        Transport::new(&Config { id: first.into(), transports, devices, ..Config::default() })?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    let mut address = transport.address().to_vec();
    socket.swap(transport.address(), &mut address);
    transport.add_peer(0, &address)?;
    let mut ucp = Ucp { transport, unexpected: Vec::new() };

    let report = |line: String| first.then(|| println!("{line}"));
    report(format!("{:>9} {:>20} {:>20}", "bytes", "ping-pong ucp/socket", "exchange ucp/socket"));
    for size in SIZES {
        let (outgoing, mut incoming): (Vec<_>, _) =
            ((0..size).map(|at| (at % 251) as u8).collect(), vec![0; size]);
        let mut line = format!("{size:>9}");
        for two_way in [false, true] {
            let mut turns = [Vec::new(), Vec::new()];
            for _ in 0..TURNS {
                turns[0].push(time(&mut ucp, first, two_way, &outgoing, &mut incoming));
                turns[1].push(time(&mut socket, first, two_way, &outgoing, &mut incoming));
            }
            for mut times in turns {
                times.sort_by(f64::total_cmp);
                line += &format!(" {:>9.1}", times[TURNS / 2]);
            }
            line += " ";
        }
        report(line);
    }
    drop(ucp);
    if let Some(mut child) = child {
        assert!(child.wait()?.success());
    }
    Ok(())
}
