//! Listening, connecting and accepting.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use allhands::{Context, Sum, Team, Threads, Transport};

use crate::assert_fails;
use crate::common::{
    Job, Net, TOKEN, count, descriptors, kibibytes, listen, listener_address, lookup, publish, segments,
    stranger, wanted,
};

fn connect(context: &Context) -> Team {
    context.connect(&listener_address(), TOKEN).unwrap()
}

fn assert_pair_works(pair: &Team, rank: usize) {
    let mut values = vec![rank + 1; 50_000];
    pair.allreduce(&mut values, Sum).unwrap();
    assert_eq!((pair.rank(), pair.size(), values[49_999]), (rank, 2, 3));
}

#[test]
fn any_two_contexts_connect_by_the_best_transport() {
    for net in Net::ALL {
        // The ranks of the job are served by rank 0, and so are a lone rank and a context with no channel on each.
        Job::new(3, net).run(|world| {
            let clients =
                || [stranger(), Context::builder().oob(Threads::group(1).remove(0)).build().unwrap()];
            if world.rank() == 0 {
                let listener = listen(&world.context());
                (0..6).for_each(|_| assert_pair_works(&listener.accept().unwrap(), 0));
            } else {
                for context in clients().into_iter().chain([world.context()]) {
                    let pair = connect(&context);
                    assert_pair_works(&pair, 1);
                    let is_local = matches!(pair.transport(0).unwrap(), Transport::SharedMemory { .. });
                    assert_eq!(is_local, net == Net::Shm);
                }
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn what_was_sent_before_a_close_arrives_before_the_end() {
    const LENGTHS: [usize; 4] = [0, 100, 20_000, 3];
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).run_bare(|rank| {
            let context = stranger();
            if rank > 0 {
                let pair = connect(&context);
                LENGTHS.iter().for_each(|&len| pair.send(&vec![7u8; len], 0, 0).unwrap());
                // One client only drops its team, and the other closes its context with the team still there.
                if rank == 1 {
                    drop(pair)
                } else {
                    context.clone().close().unwrap()
                }
                publish(&format!("left-{rank}"), "");
                return drop(lookup("served"));
            }
            let listener = listen(&context);
            drop((lookup("left-1"), lookup("left-2")));
            for _ in 0..2 {
                let pair = listener.accept().unwrap();
                LENGTHS
                    .iter()
                    .for_each(|&len| assert_eq!(pair.recv_vec::<u8>(1, 0).unwrap().0, vec![7; len]));
                assert_fails!(pair.recv_vec::<u8>(1, 0), PeerFailed, "rank 1 has ");
                assert_fails!(pair.send(&[1], 1, 0), PeerFailed, "rank 1 has ");
                assert_eq!(pair.failed(), [0; 0]);
            }
            publish("served", "");
        });
    }
}

#[test]
fn a_killed_server_restarts_on_its_port_at_once() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).dies(0).run_bare(|rank| match rank {
            0 => {
                let pair = listen(&stranger()).accept().unwrap();
                let _again = pair.context().listen(&listener_address(), TOKEN).unwrap();
                pair.send(b"last words", 1, 0).unwrap();
                lookup("heard");
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                    .unwrap();
            }
            1 => {
                let pair = connect(&stranger());
                pair.probe(0, 0).unwrap();
                publish("heard", "");
                assert_fails!(pair.recv_vec::<u8>(0, 1), PeerFailed, "rank 0 died");
                assert_eq!(
                    (pair.failed(), pair.recv_vec(0, 0).unwrap().0),
                    (vec![0], b"last words".to_vec())
                );
                // Its shared memory shows the death before the kernel has closed its sockets.
                while TcpStream::connect(listener_address()).is_ok() {
                    thread::yield_now();
                }
                publish("dead", "");
                lookup("restarted");
                assert_pair_works(&connect(&pair.context()), 1);
            }
            _ => {
                lookup("dead");
                let listener = stranger().listen(&listener_address(), TOKEN).unwrap();
                publish("restarted", "");
                assert_pair_works(&listener.accept().unwrap(), 0);
            }
        });
    }
}

#[test]
fn many_connections_are_awaited_on_one_thread() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(1, net).run_bare(|_| {
            let (server, client) = (stranger(), stranger());
            let (listener, address) = (listen(&server), listener_address());
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
            runtime.block_on(async {
                assert!(
                    tokio::time::timeout(Duration::from_millis(5), listener.accept_async()).await.is_err()
                );
                let clients = (0..20u8).map(|number| {
                    let (client, address) = (client.clone(), address.clone());
                    tokio::spawn(
                        async move { client.connect_async(&address, TOKEN).await?.send(&[number], 0, 0) },
                    )
                });
                let (clients, mut numbers): (Vec<_>, _) = (clients.collect(), Vec::new());
                for _ in 0..20 {
                    let pair = listener.accept_async().await.unwrap();
                    numbers.extend(pair.start(allhands::RecvVec::<u8>::new(1, 0)).unwrap().await.unwrap().0);
                }
                numbers.sort();
                assert_eq!(numbers, Vec::from_iter(0..20));
                for client in clients {
                    client.await.unwrap().unwrap();
                }
                let (accepted, closed) = tokio::join!(biased; listener.accept_async(), server.close_async());
                assert_fails!(accepted, Closed, "closed");
                closed.unwrap();
            });
            assert_fails!(client.connect(&address, TOKEN), Bootstrap, "no listener is there", "refused");
        });
    }
}

#[test]
fn a_full_backlog_refuses_further_clients_until_one_is_accepted() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let (listener, client) = (listen(&stranger()), stranger());
        let _waiting: Vec<Team> = (0..1024).map(|_| connect(&client)).collect();
        assert_fails!(client.connect(&listener_address(), TOKEN), Bootstrap, "1024 others wait there");
        listener.accept().unwrap();
        connect(&client);
    });
}

/// `CLIENTS=10000` makes this a soak.
#[test]
fn memory_and_descriptors_stay_flat_over_many_clients() {
    let (batch, clients) = (50, wanted("CLIENTS", 200));
    for net in [Net::Shm, Net::Tcp] {
        let job = Job::new(2, net).limit(Duration::from_secs(150 + clients / 10));
        let outcome = job.run_bare(|rank| {
            if rank == 1 {
                return (0..clients).for_each(|_| connect(&stranger()).send(&[0u8; 1000], 0, 0).unwrap());
            }
            let (context, mut first) = (stranger(), None);
            let listener = listen(&context);
            for served in 1..=clients {
                listener.accept().unwrap().recv_vec::<u8>(1, 0).unwrap();
                if served != batch && served % (clients / 4) != 0 {
                    continue;
                }
                let began = Instant::now();
                while served == clients && count(&context.world(), "peers") > 1 {
                    assert!(began.elapsed().as_secs() < 60, "the clients' peers are never freed");
                    thread::sleep(Duration::from_millis(5));
                }
                let memory = kibibytes("/proc/self/status", "RssAnon:");
                let (descriptors, maps) = (descriptors(), segments());
                println!(
                    "{net:?}, {served} clients: {memory} KiB, {descriptors} descriptors, {maps} segments"
                );
                let first = *first.get_or_insert((memory, descriptors));
                if served == clients {
                    // The tombstones of 4,096 teams take a part of that.
                    assert!(memory < first.0 + 4096 && descriptors <= first.1 + 2 && maps <= 1);
                }
            }
        });
        outcome.inspect(|outcome| print!("{}", outcome.outputs[0]));
    }
}

#[test]
fn a_wrong_token_garbage_and_silence_are_turned_away_and_disturb_nobody() {
    let outcome = Job::new(1, Net::Shm).run_bare(|_| {
        let (server, client) = (stranger(), stranger());
        let (listener, address) = (listen(&server), listener_address());
        let told = |mut socket: TcpStream| {
            let mut bytes = Vec::new();
            drop(socket.read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let (early, accepted) = (connect(&client), listener.accept().unwrap());

        assert_fails!(client.connect(&address, "a guess"), Settings, address, "another token");
        assert_fails!(client.join(&address, ""), Settings, "another token");
        let mut garbage = TcpStream::connect(&address).unwrap();
        garbage.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        assert!(told(garbage).contains("does not speak the protocol"));
        // More than a listener lets wait at one time.
        let mut silent: Vec<_> = (0..140).map(|_| TcpStream::connect(&address).unwrap()).collect();
        connect(&client).send(b"late", 0, 0).unwrap();
        assert!(told(silent.remove(0)).contains("has proved no token within"));

        early.send(b"early", 0, 0).unwrap();
        assert_eq!(accepted.recv_vec::<u8>(1, 0).unwrap().0, b"early");
        assert_eq!(listener.accept().unwrap().recv_vec::<u8>(1, 0).unwrap().0, b"late");
    });
    if let Some(outcome) = outcome {
        let output = &outcome.outputs[0];
        assert!(output.contains("because its token is wrong"), "{output}");
        assert!(output.matches("turned away").count() <= 8, "{output}");
    }
}

#[test]
fn mistakes_in_listening_and_connecting_name_their_cause() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let (server, builder) = (stranger(), || Context::builder().without_oob());
        let (listener, address) = (listen(&server), listener_address());
        assert_fails!(server.listen(&address, TOKEN), Bootstrap, address, "in use");
        assert_fails!(server.listen("127.0.0.1", TOKEN), InvalidArgument, "host:port");
        assert_fails!(server.listen("0.0.0.0:0", ""), InvalidArgument, "needs a token");
        assert_fails!(server.connect("127.0.0.1:0", TOKEN), InvalidArgument, "host:port");
        assert_fails!(server.connect(&address, TOKEN), Bootstrap, "its own listener");
        let checking = builder().check(true).build().unwrap();
        assert_fails!(checking.connect(&address, TOKEN), Bootstrap, "ALLHANDS_CHECK differs");
        assert_fails!(checking.join(&address, TOKEN), Bootstrap, "ALLHANDS_CHECK differs");

        let short_timeout = builder().bootstrap_timeout(Duration::from_millis(300)).build().unwrap();
        assert_fails!(short_timeout.join(&address, TOKEN), Bootstrap, "ALLHANDS_BOOTSTRAP_TIMEOUT");
        let other = TcpListener::bind("127.0.0.1:0").unwrap();
        let elsewhere = other.local_addr().unwrap().to_string();
        assert_fails!(short_timeout.connect(&elsewhere, TOKEN), Bootstrap, "no listener has answered");
        thread::spawn(move || {
            other.incoming().take(2).for_each(|it| drop(it.unwrap().write_all(b"SSH-2.0\r\n")))
        });
        assert_fails!(server.connect(&elsewhere, TOKEN), Bootstrap, "does not speak");

        let unaccepted = connect(&stranger());
        listener.close();
        assert_fails!(listener.accept(), Closed, address);
        assert_fails!(unaccepted.recv_vec::<u8>(0, 0), PeerFailed, "dropped the team");
        server.clone().close().unwrap();
        assert_fails!(server.listen("127.0.0.1:0", TOKEN), Closed, "after its context was closed");
    });
}
