//! The application's code where the library runs it: closures, wakers and destructors.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use allhands::{Allreduce, Barrier, Context, Custom, RecvFrom, wait_any};

use crate::assert_fails;
use crate::common::{Job, Net, lookup, publish, shared_file, wait_until};

#[test]
fn a_closure_cannot_take_the_buffer_of_a_running_operation() {
    Job::new(2, Net::Shm).run(|world| {
        let team = world.duplicate().unwrap();
        let receive = Mutex::new(world.start(RecvFrom::new(vec![0u8], world.rank(), 0)).unwrap());
        let meddle =
            Custom::commutative(|a: u8, _| a + u8::from(receive.lock().is_ok_and(|mut it| it.test())));
        assert_fails!(team.allreduce(&mut [0], meddle), PeerFailed, "closure panicked");
        world.send(&[7u8], world.rank(), 0).unwrap();
        let receive = receive.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner());
        assert_eq!(receive.wait().unwrap().0, [7]);
    });
}

#[test]
fn a_waker_that_panics_does_not_unwind_through_another_call() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("on purpose");
        }
    }
    Job::new(1, Net::Shm).run(|world| {
        let mut receive = world.start(RecvFrom::new(vec![0u8], 0, 0)).unwrap();
        let waker = Waker::from(Arc::new(Broken));
        assert!(Pin::new(&mut receive).poll(&mut task::Context::from_waker(&waker)).is_pending());
        world.send(&[7u8], 0, 0).unwrap();
        assert_eq!(receive.wait().unwrap().0, [7]);
    });
}

#[test]
fn a_dropped_operation_may_hold_the_last_handle_of_its_context() {
    let library_runs = || {
        let name = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).ok();
        std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flatten()
            .filter_map(name)
            .any(|it| it.starts_with("allhands"))
    };
    for away in [true, false] {
        Job::new(2, Net::Shm).limit(Duration::from_secs(60)).run_bare(|rank| {
            let world = Context::from_env().unwrap().world();
            let team = world.clone();
            let sum = Allreduce::new(vec![1], Custom::commutative(move |a: usize, b| (a + b) % team.size()));
            if rank == 1 {
                lookup("dropped");
                assert_eq!(world.run(sum).unwrap(), [0]);
                publish("summed", "");
                // Long enough for the other rank's close to go to sleep.
                std::thread::sleep(Duration::from_millis(100));
                world.barrier().unwrap();
                return world.context().close().unwrap();
            }
            drop(world.start(sum).unwrap());
            let mut barrier = [world.start(Barrier::new()).unwrap()];
            if away {
                drop(world);
                publish("dropped", "");
            } else {
                publish("dropped", "");
                // These calls advance nothing, and keep the progress thread away.
                while !shared_file("summed").exists() {
                    world.set_timeout(None);
                }
                drop(world);
                assert_eq!(wait_any(&mut barrier), Some(0));
            }
            wait_until(|| !library_runs());
        });
    }
}

#[test]
fn a_receive_never_clones_an_element() {
    #[derive(Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(transparent)]
    struct Unclonable(u32);
    #[allow(clippy::non_canonical_clone_impl, reason = "safe code may do this")]
    impl Clone for Unclonable {
        fn clone(&self) -> Self {
            panic!("the library has cloned an element")
        }
    }
    Job::new(1, Net::Shm).run(|world| {
        let mut receive = world.prepare(allhands::RecvVec::<Unclonable>::new(0, 0)).unwrap();
        receive.buffers().reserve(3);
        world.send(&[1u32, 2, 3], 0, 0).unwrap();
        receive.start().unwrap().wait().unwrap();
        assert_eq!(bytemuck::cast_slice::<_, u32>(receive.buffers()), [1, 2, 3]);
    });
}

#[test]
fn a_handler_may_close_while_a_long_message_waits_for_it() {
    Job::new(1, Net::Shm).run(|world| {
        let (team, (closed, closes)) = (world.clone(), std::sync::mpsc::channel());
        let handler = move |_: allhands::ActiveMessage| {
            let _send = team.start(allhands::SendActive::new(vec![0u8], vec![0u8; 8 << 20], 0, 0)).unwrap();
            closed.send(team.context().close()).unwrap();
        };
        let _handler = world.on_message(0, handler).unwrap();
        world.send_active(b"", b"", 0, 0).unwrap();
        closes.recv().unwrap().unwrap();
    });
}
