//! Byte streams between two ranks.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::pin::Pin;
use std::thread;

use futures_io::{AsyncRead, AsyncWrite};

use crate::assert_fails;
use crate::common::{Job, Net, TOKEN, listen, listener_address, lookup, publish, stranger};

fn text(rank: usize) -> Vec<u8> {
    (0..700_000).map(|index| ((index + rank) % 251) as u8).collect()
}

/// The streams are longer than the window.
fn job(net: Net) -> Job {
    Job::new(2, net).env("ALLHANDS_WINDOW", "128k")
}

#[test]
fn threads_read_and_write_a_stream_in_pieces_of_any_size() {
    for net in [Net::Shm, Net::Tcp] {
        job(net).run(|world| {
            let (peer, mut read) = (1 - world.rank(), vec![0; 3]);
            assert_fails!(world.stream(2, 0), InvalidArgument, "no rank 2");
            let stream = world.stream(peer, 5).unwrap();
            thread::scope(|threads| {
                threads.spawn(|| {
                    assert_eq!((&stream).write(&[]).unwrap(), 0);
                    let pieces = text(world.rank());
                    pieces
                        .chunks([999, 100_000][world.rank()])
                        .for_each(|it| (&stream).write_all(it).unwrap());
                    stream.shutdown().unwrap();
                    assert_eq!((&stream).write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
                });
                (&stream).read_exact(&mut read).unwrap();
                (&stream).read_to_end(&mut read).unwrap();
            });
            assert!(read == text(peer));
            assert_eq!((&stream).read(&mut [0]).unwrap(), 0);
        });
    }
}

#[test]
fn a_task_echoes_a_stream() {
    for net in [Net::Shm, Net::Tcp] {
        job(net).run(|world| {
            let mut stream = world.stream(1 - world.rank(), 0).unwrap();
            if world.rank() == 0 {
                let mut echo = Vec::new();
                thread::scope(|threads| {
                    threads.spawn(|| (&stream).write_all(&text(0)).and_then(|()| stream.shutdown()).unwrap());
                    (&stream).read_to_end(&mut echo).unwrap();
                });
                return assert!(echo == text(0));
            }
            let (mut stream, mut buffer) = (Pin::new(&mut stream), vec![0; 20_000]);
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                while let len @ 1.. =
                    poll_fn(|task| stream.as_mut().poll_read(task, &mut buffer)).await.unwrap()
                {
                    let written = poll_fn(|task| stream.as_mut().poll_write(task, &buffer[..len])).await;
                    assert_eq!(written.unwrap(), len);
                }
                poll_fn(|task| stream.as_mut().poll_close(task)).await.unwrap();
            });
        });
    }
}

#[test]
fn a_reader_tells_the_end_of_a_stream_from_the_loss_of_its_writer() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(4, net).dies(2).dies(3).env("RUST_BACKTRACE", 0).run_bare(|rank| {
            let context = stranger();
            if rank > 0 {
                let mut stream = context.connect(&listener_address(), TOKEN).unwrap().stream(0, 0).unwrap();
                stream.write_all(&[rank as u8; 50_000]).unwrap();
                lookup(&format!("accepted-{rank}"));
                return match rank {
                    1 => {}
                    2 => std::process::abort(),
                    _ => panic!("in the middle of a stream"),
                };
            }
            let listener = listen(&context);
            for _ in 1..4 {
                let (mut stream, mut read) =
                    (listener.accept().unwrap().stream(1, 0).unwrap(), vec![0; 50_000]);
                stream.read_exact(&mut read).unwrap();
                publish(&format!("accepted-{}", read[0]), "");
                let end = stream.read(&mut [0]).map_err(|error| error.kind());
                assert_eq!(end, if read[0] == 1 { Ok(0) } else { Err(ErrorKind::ConnectionReset) });
                assert_eq!(stream.read(&mut []).unwrap(), 0);
                let error = std::iter::repeat_with(|| stream.write(b"anybody?")).find_map(Result::err);
                assert_eq!(error.unwrap().kind(), ErrorKind::BrokenPipe);
            }
        });
    }
}
