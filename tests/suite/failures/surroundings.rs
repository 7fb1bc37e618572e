//! Containers, limits, other users, forks and signals.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use allhands::{Context, Sum, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::assert_fails;
use crate::common::{Outcome, by_network, count, descriptors, shared_file, skip};
use crate::model::{Case, Collective};

const UNSHARE: [&str; 3] = ["unshare", "--user", "--map-root-user"];
const NEEDS: &str = "it needs the right to make user namespaces";

/// Starts a rank in new namespaces, after a script. `None` if the system does not allow that.
fn unshared(job: Job, rank: usize, kinds: &[&str], script: &str) -> Option<Job> {
    let script = format!("{script} && exec \"$@\"");
    let words = [&UNSHARE[..], kinds, &["sh", "-c", &script, "sh"]].concat();
    let allowed =
        || Command::new(words[0]).args(&words[1..]).arg("true").output().is_ok_and(|it| it.status.success());
    (!crate::common::is_parent() || allowed()).then(|| job.wrap(rank, &words))
}

fn move_large_messages(world: &Team) {
    for collective in [Collective::Allreduce, Collective::Bcast, Collective::Alltoall] {
        Case::new(collective, 100_003).check(world);
    }
}

#[track_caller]
fn assert_one_warning(outcome: Option<Outcome>, about: &str) {
    if let Some(outcome) = outcome {
        let lines = warnings(&outcome.outputs);
        assert!(matches!(lines[..], [line] if line.contains(about)), "{lines:?}");
    }
}

#[test]
fn a_small_private_dev_shm_does_no_harm() {
    let mount = "mount -t tmpfs -o size=64k tmpfs /dev/shm";
    let job = Job::new(16, Net::Shm).env("ALLHANDS_SINGLE_COPY", "off");
    let Some(job) = (0..16).try_fold(job, |job, rank| unshared(job, rank, &["--mount"], mount)) else {
        return skip(NEEDS);
    };
    let outcome = job.run(|world| {
        Case::new(Collective::Alltoall, 16 << 10).check(world);
        Net::Shm.assert_connects(world);
    });
    outcome.inspect(|outcome| assert_eq!(warnings(&outcome.outputs), [""; 0]));
}

#[test]
fn a_rank_without_the_others_shared_memory_uses_the_network() {
    for (script, about) in
        [("true", "cannot share memory"), ("echo 4096 >/proc/sys/kernel/shmmax", "not available")]
    {
        let Some(job) = unshared(Job::new(3, Net::Shm), 2, &["--ipc"], script) else { return skip(NEEDS) };
        let outcome = job.run(|world| {
            move_large_messages(world);
            assert!(
                world.rank() == 2
                    || matches!(world.transport(2), Ok(Transport::Ucx { .. } | Transport::Tcp { .. }))
            );
        });
        assert_one_warning(outcome, about);
    }
}

#[test]
fn a_rank_in_its_own_pid_namespace_shares_memory_and_is_missed() {
    let job = unshared(Job::new(3, Net::Shm).dies(1), 1, &["--pid", "--fork", "--kill-child"], "true");
    let Some(job) = job else { return skip(NEEDS) };
    let outcome = job.run(|world| {
        move_large_messages(world);
        Net::Shm.assert_connects(world);
        meet(world, "moved");
        if world.rank() == 1 {
            stamp("death");
            std::process::exit(3);
        }
        assert_lost(world.barrier(), 1);
    });
    assert_one_warning(outcome, "copied twice");
}

/// Denies all threads of this process the calls that copy between processes, as containers do.
fn deny_cross_process_copy() {
    use libc::*;
    let step = |code: u32, skip, k| sock_filter { code: code as u16, jt: skip, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 2, SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_process_vm_writev as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which is whole.
    let status =
        unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) };
    assert_eq!(status, 0);
}

#[test]
fn cross_process_copy_may_be_denied_on_one_rank_at_any_time() {
    let outcome = Job::new(3, Net::Shm).run_bare(|rank| {
        (rank == 1).then(deny_cross_process_copy);
        move_large_messages(&Context::from_env().unwrap().world());
    });
    assert_one_warning(outcome, "rank 1 may not read");
    Job::new(3, Net::Shm).run(|world| {
        (world.rank() == 1).then(deny_cross_process_copy);
        move_large_messages(world);
        assert_eq!(count(world, by_network("ucx_started", "tcp_started")), 0);
    });
}

#[test]
fn ranks_need_not_be_root_nor_the_same_user() {
    if !rustix::process::geteuid().is_root() {
        return skip("it needs root in order to change users; all other tests have run without");
    }
    for last in [60_000, 60_001] {
        let outcome = Job::new(3, Net::Shm).run_bare(|rank| {
            // The folder and UCX's files may be closed to other users.
            fs::set_permissions(shared_file(""), fs::Permissions::from_mode(0o777)).unwrap();
            drop(Context::builder().without_oob().build().unwrap());
            let user = if rank == 2 { last } else { 60_000 };
            // SAFETY: they take no pointers.
            assert!(unsafe {
                libc::setgid(user) == 0
                    && libc::setuid(user) == 0
                    && libc::prctl(libc::PR_SET_DUMPABLE, 1) == 0
            });
            let world = Context::from_env().unwrap().world();
            move_large_messages(&world);
            assert_eq!(count(&world, by_network("ucx_started", "tcp_started")) == 0, last == 60_000);
        });
        if last != 60_000 {
            assert_one_warning(outcome, "the same user");
        }
    }
}

#[test]
fn too_few_descriptors_end_in_an_error_that_says_so() {
    for (net, spares) in
        [(Net::Shm, &[0, 1, 2, 3, 8][..]), (Net::Tcp, &[1, 3, 5, 7, 9, 12, 16, 24, 26, 28, 32, 64])]
    {
        for &spare in spares {
            let job = Job::new(2, net).env("ALLHANDS_BOOTSTRAP_TIMEOUT", "2s").limit(Duration::from_secs(30));
            let outcome = job.run_bare(|rank| {
                let before = getrlimit(Resource::Nofile);
                if rank == 1 {
                    let open = descriptors() as u64 - 1;
                    setrlimit(Resource::Nofile, Rlimit { current: Some(open + spare), ..before }).unwrap();
                }
                let mut ranks = [1];
                match Context::from_env().and_then(|context| context.world().allreduce(&mut ranks, Sum)) {
                    Ok(()) => assert_eq!(ranks, [2]),
                    Err(error) => println!("failed: {error}"),
                }
                setrlimit(Resource::Nofile, before).unwrap();
            });
            let Some(output) = outcome.map(|it| it.outputs.concat()) else { continue };
            let explained = output.contains("open files") || output.contains("ulimit");
            assert!(
                !output.contains("failed: ") || explained && Some(&spare) != spares.last(),
                "{spare} spare: {output}"
            );
        }
    }
}

#[test]
fn a_forked_child_cannot_harm_its_parent() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run_bare(|_| {
            let world = Context::from_env().unwrap().world();
            let children: [fn(Team); 4] = [
                |_| panic!("{}", std::os::unix::process::CommandExt::exec(&mut Command::new("true"))),
                drop,
                |world| assert_fails!(world.barrier(), Closed, "forked"),
                |world| assert_fails!(world.shrink().map(drop).or(world.context().close()), Closed, "forked"),
            ];
            for child in children {
                move_large_messages(&world);
                // SAFETY: the child ends in `_exit`, or else with a panic that the parent sees.
                unsafe {
                    let (id, mut status) = (libc::fork(), -1);
                    if id == 0 {
                        std::panic::set_hook(Box::new(|_| libc::_exit(1)));
                        child(world);
                        libc::_exit(0);
                    }
                    assert_eq!((libc::waitpid(id, &mut status, 0), status), (id, 0));
                }
            }
            move_large_messages(&world);
        });
    }
}

#[test]
fn the_application_keeps_its_signal_handlers_and_may_interrupt_any_wait() {
    use libc::*;
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: c_int) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    const SIGNALS: [c_int; 10] =
        [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGHUP, SIGINT, SIGTERM, SIGPIPE, SIGIO, SIGUSR1];
    let handler = handler as extern "C" fn(c_int) as sighandler_t;
    let install = |signal| {
        // SAFETY: zeroes are a valid action, and the handler only changes an atomic. Calls are not restarted.
        unsafe {
            let (action, mut before) = (sigaction { sa_sigaction: handler, ..mem::zeroed() }, mem::zeroed());
            sigaction(signal, &action, &mut before);
            before.sa_sigaction
        }
    };
    Job::new(3, Net::Mixed).run_bare(|rank| {
        SIGNALS.into_iter().for_each(|signal| _ = install(signal));
        // SAFETY: the thread that is signalled is this one, which lives until the process exits.
        unsafe {
            let this = pthread_self();
            thread::spawn(move || {
                while pthread_kill(this, SIGUSR1) == 0 {
                    super::pause(1);
                }
            });
        }
        let context = Context::from_env().unwrap();
        super::pause(100 * rank as u64);
        move_large_messages(&context.world());
        assert_eq!(SIGNALS.map(install), [handler; 10]);
        context.close().unwrap();
        assert_eq!(SIGNALS.map(install), [handler; 10]);
        assert!(CAUGHT.load(Relaxed) > 0);
    });
}
