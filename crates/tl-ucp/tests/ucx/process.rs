//! What the transport does to the process around it.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem, ptr};

use allhands_tl_ucp::{Transport, discover};

use crate::support::*;

const SETTING: &str = "ALLHANDS_UCX_PATH";

fn looped() -> Rank {
    let mut rank = Rank::new(&with_service(0));
    rank.add_itself(0);
    rank.exchange_message(0);
    rank
}

fn load_locally(library: &Path) -> bool {
    let name = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: the library is UCX or Open MPI.
    !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }.is_null()
}

/// The files of the process that are a libucs, which every UCX has one of.
fn copies_of_ucx() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.lines().filter_map(|line| line.split_whitespace().last());
    files.filter(|file| file.contains("/libucs.so")).collect::<std::collections::HashSet<_>>().len()
}

#[test]
fn a_missing_ucx_is_an_error_that_says_how_to_install_it() {
    role(1, |channel| {
        channel.put(Transport::new(&config(0)).err().unwrap().to_string().as_bytes());
        assert_eq!(copies_of_ucx(), 0);
    });
    for (setting, named) in [("none", "not installed"), ("/no/such/folder", "/no/such/folder")] {
        let mut other = spawn_with(1, &[], &[(SETTING, setting)]);
        let error = String::from_utf8(other.channel.get()).unwrap();
        assert!(error.contains(named) && error.contains("apt-get install libucx0"), "{error}");
        other.join();
    }
}

#[test]
fn the_setting_names_a_file_or_a_folder() {
    role(1, |channel| channel.put(discover().unwrap().path.as_os_str().as_bytes()));
    let file = discover().unwrap().path;
    for setting in [file.as_path(), file.parent().unwrap()] {
        let mut other = spawn_with(1, &[], &[(SETTING, setting.to_str().unwrap())]);
        assert_eq!(other.channel.get(), file.as_os_str().as_bytes());
        other.join();
    }
}

#[test]
fn the_copy_already_in_the_process_wins() {
    role(1, |channel| {
        let loaded = PathBuf::from(String::from_utf8(channel.get()).unwrap());
        assert!(load_locally(&loaded));
        looped();
        assert_eq!((discover().unwrap().path.parent(), copies_of_ucx()), (loaded.parent(), 1));
    });
    for library in ["libucp.so.0", "libucs.so.0"] {
        let mut other = spawn_with(1, &[], &[(SETTING, "/no/such/folder")]);
        other.channel.put(discover().unwrap().path.with_file_name(library).as_os_str().as_bytes());
        other.join();
    }
}

#[test]
fn the_copy_that_open_mpi_will_load_wins() {
    alone(&[(SETTING, "/no/such/folder")], || {
        if !load_locally(Path::new("libmpi.so.40")) {
            return cannot_run("Open MPI is not installed");
        }
        looped();
        assert_eq!(copies_of_ucx(), 1);
    });
}

#[test]
fn signals_and_the_environment_stay_as_they_were() {
    extern "C" fn handler(_: c_int) {}

    fn snapshot() -> impl PartialEq + std::fmt::Debug {
        // SAFETY: null arguments only read the settings.
        unsafe {
            let handlers: Vec<_> = (1..32)
                .map(|signal| {
                    let mut action: libc::sigaction = mem::zeroed();
                    libc::sigaction(signal, ptr::null(), &mut action);
                    action.sa_sigaction
                })
                .collect();
            let mut stack: libc::stack_t = mem::zeroed();
            libc::sigaltstack(ptr::null(), &mut stack);
            (handlers, stack.ss_sp, stack.ss_size, blocked(Path::new("/proc/thread-self")))
        }
    }

    fn blocked(thread: &Path) -> u64 {
        let status = fs::read_to_string(thread.join("status")).unwrap();
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap(), 16)
            .unwrap()
    }

    fn threads() -> Vec<PathBuf> {
        fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    alone(&[], || {
        for signal in [libc::SIGHUP, libc::SIGFPE] {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(signal, handler as *const () as usize) };
        }
        let (before, ours, variables) = (snapshot(), threads(), env::vars_os().collect::<Vec<_>>());
        let _rank = looped();
        assert_eq!(snapshot(), before);
        assert!(env::vars_os().eq(variables));
        let of_ucx: Vec<_> = threads().into_iter().filter(|thread| !ours.contains(thread)).collect();
        assert!(!of_ucx.is_empty());
        assert!(of_ucx.iter().all(|thread| blocked(thread) & (1 << (libc::SIGTERM - 1)) != 0));
    });
}

#[test]
fn descriptors_stay_flat_over_many_transports() {
    alone(&[("UCX_LOG_LEVEL", "warn")], || {
        let open = || fs::read_dir("/proc/self/fd").unwrap().count();
        looped().close(true);
        let before = open();
        (0..20).for_each(|round| looped().close(round % 2 == 0));
        assert_eq!(open(), before);
    });
}

#[test]
fn a_forked_child_that_drops_the_transport_harms_nothing() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        // SAFETY: the child only drops the transport and exits.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                drop(rank.transport);
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        rank.exchange_message(0);
        rank.close(true);
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    rank.exchange_message(1);
    rank.exchange_message(1);
    rank.close(true);
    drop(rank);
    other.join();
}
