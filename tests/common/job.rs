//! Describes a job, and plays either its launcher or one of its ranks.

use std::cell::Cell;
use std::fmt::Debug;
use std::iter::repeat_with;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, thread};

use allhands::{Context, Team};
use allhands_core::oob::launcher::{Server, rank_variables};

use super::processes::Processes;
use super::{FOLDER, JOB, NETWORK, Net, is_parent, over_ucx, publish};

/// Runs a command in a network namespace that has only loopback.
const LOOPBACK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/yardstick/loopback");

thread_local! {
    /// How many jobs the running test has reached.
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

#[must_use]
pub struct Job {
    size: usize,
    net: Net,
    /// For one rank, or for all.
    variables: Vec<(Option<usize>, String, String)>,
    wrappers: Vec<(usize, Vec<String>)>,
    dying: Vec<usize>,
    limit: Duration,
    mpirun: bool,
}

/// How a job's processes ended: one for each rank, or else mpirun alone.
pub struct Outcome {
    pub statuses: Vec<ExitStatus>,
    /// What each printed, on both streams.
    pub outputs: Vec<String>,
}

/// Runs `body` on this rank's world, and then closes its context, which must succeed.
pub fn in_world(body: impl FnOnce(&Team)) {
    let context = Context::from_env().unwrap();
    body(&context.world());
    context.close().unwrap();
}

impl Job {
    pub fn new(size: usize, net: Net) -> Self {
        let limit = Duration::from_secs(150);
        Self { size, net, variables: vec![], wrappers: vec![], dying: vec![], limit, mpirun: false }
    }

    /// Sets a variable on all ranks. An empty value removes it.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((None, name.into(), value.to_string()));
        self
    }

    /// The same on one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name.into(), value.to_string()));
        self
    }

    /// Leaves the choice of the network to the library.
    pub fn choosing_network(self) -> Self {
        self.env(NETWORK, "auto")
    }

    /// Starts a rank through a command that runs its arguments, such as `nsenter`.
    pub fn wrap(mut self, rank: usize, command: &[&str]) -> Self {
        self.wrappers.push((rank, command.iter().map(|&word| word.into()).collect()));
        self
    }

    /// Expects this rank to be killed, to panic or to exit before the end of its body.
    pub fn dies(mut self, rank: usize) -> Self {
        self.dying.push(rank);
        self
    }

    /// Sets the time after which the watchdog kills the job and fails the test.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Has Open MPI's `mpirun` start the ranks, all with the variables of rank 0. See [`Self::has_mpirun`].
    pub fn under_mpirun(self) -> Self {
        Self { mpirun: true, ..self }
    }

    /// Whether there is an `mpirun`, and a network namespace to keep it in.
    pub fn has_mpirun() -> bool {
        Command::new(LOOPBACK).args(["mpirun", "--version"]).output().is_ok_and(|it| it.status.success())
    }

    /// Runs `body` on each rank's world, and then closes its context, which must succeed.
    ///
    /// It returns the outcome in the test's own process, and `None` in the ranks of later jobs.
    #[track_caller]
    pub fn run(self, body: impl FnOnce(&Team)) -> Option<Outcome> {
        self.run_bare(|_| in_world(body))
    }

    /// As [`run`](Self::run), but `body` gets only its rank, and creates any context itself.
    #[track_caller]
    pub fn run_bare(self, body: impl FnOnce(usize)) -> Option<Outcome> {
        self.play(JOBS.replace(JOBS.get() + 1), body)
    }

    /// Runs a job for each case, `at_once` at a time, which suits jobs that mostly sleep. `body` is as for
    /// [`run_bare`](Self::run_bare), and `check` gets each outcome. It names all the cases that fail.
    #[track_caller]
    pub fn side_by_side<C: Debug + Sync>(
        cases: &[C],
        at_once: usize,
        job: impl Fn(&C) -> Self + Sync,
        body: impl Fn(&C, usize) + Sync,
        check: impl Fn(&C, Outcome) + Sync,
    ) {
        let first = JOBS.replace(JOBS.get() + cases.len());
        let play = |index: usize| {
            let case = &cases[index];
            if let Some(outcome) = job(case).play(first + index, |rank| body(case, rank)) {
                check(case, outcome);
            }
        };
        if !is_parent() {
            return (0..cases.len()).for_each(play);
        }
        let (next, failed) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            for index in repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < cases.len()) {
                if catch_unwind(AssertUnwindSafe(|| play(index))).is_err() {
                    failed.lock().unwrap().push(format!("{:?}", cases[index]));
                }
            }
        };
        // A job takes the name of its test from its thread.
        let named = || thread::Builder::new().name(thread::current().name().unwrap().into());
        thread::scope(|scope| (0..at_once).for_each(|_| drop(named().spawn_scoped(scope, work).unwrap())));
        let failed = failed.into_inner().unwrap();
        assert!(
            failed.is_empty(),
            "{} of {} cases failed:\n{}",
            failed.len(),
            cases.len(),
            failed.join("\n")
        );
    }

    /// Runs the jobs of all cases at once, each as [`run`](Self::run) does. That suits a few jobs that mostly sleep.
    #[track_caller]
    pub fn all_at_once<C: Debug + Sync>(
        cases: &[C],
        job: impl Fn(&C) -> Self + Sync,
        body: impl Fn(&C, &Team) + Sync,
    ) {
        Self::side_by_side(cases, cases.len(), job, |case, _| in_world(|world| body(case, world)), |_, _| ());
    }

    #[track_caller]
    fn play(self, number: usize, body: impl FnOnce(usize)) -> Option<Outcome> {
        let number = number.to_string();
        match env::var(JOB) {
            Err(_) => Some(self.launch(&number)),
            Ok(own) if own != number => None,
            Ok(_) => {
                let rank =
                    env::var(if self.mpirun { "OMPI_COMM_WORLD_RANK" } else { "HARNESS_RANK" }).unwrap();
                body(rank.parse().unwrap());
                publish(&format!("finished-{rank}"), "");
                std::process::exit(0)
            }
        }
    }

    #[track_caller]
    fn launch(&self, number: &str) -> Outcome {
        let (binary, thread) = (env::current_exe().unwrap(), thread::current());
        let test = thread.name().expect("a job is started from its test's own thread");
        let program = &[binary.to_str().unwrap(), test, "--exact", "--nocapture", "--quiet"];
        let folder = tempfile::tempdir().unwrap();
        let server = Server::on_loopback().unwrap();
        let mut processes = Processes::new(folder.path());
        for rank in 0..if self.mpirun { 1 } else { self.size } {
            let mut command = self.command(rank, program, &server);
            processes.spawn(command.env(FOLDER, folder.path()).env(JOB, number));
        }
        let finished = |rank| fs::exists(folder.path().join(format!("finished-{rank}"))).unwrap();
        let mut faults = Vec::new();
        let in_time = processes.wait(self.limit, |rank, status| {
            server.rank_ended(rank, &status.to_string());
            let survived =
                status.success() && if self.mpirun { (0..self.size).all(finished) } else { finished(rank) };
            match (survived, self.dying.contains(&rank)) {
                (true, true) => faults.push(format!("rank {rank} should have died")),
                (false, false) => faults.push(format!("rank {rank} ended early or badly ({status})")),
                _ => {}
            }
            faults.is_empty()
        });
        if !in_time && faults.is_empty() {
            faults.push(format!("it still ran after {:?}", self.limit));
        }
        let (statuses, outputs) = processes.finish();
        if !faults.is_empty() {
            for (rank, (status, output)) in statuses.iter().zip(&outputs).enumerate() {
                println!("---- rank {rank}, {status} ----\n{}", output.replace("running 1 test", "").trim());
            }
            let Self { size, net, variables, .. } = self;
            panic!("the job of {size} ranks over {net:?} with {variables:?} failed: {}", faults.join("; "));
        }
        Outcome { statuses, outputs }
    }

    fn command(&self, rank: usize, program: &[&str], server: &Server) -> Command {
        let size = self.size.to_string();
        let mut words: Vec<&str> = match self.mpirun {
            true => vec![LOOPBACK, "mpirun", "--oversubscribe", "-n", &size],
            false => {
                self.wrappers.iter().filter(|it| it.0 == rank).flat_map(|it| &it.1).map(|it| &**it).collect()
            }
        };
        words.extend(program);
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ALLHANDS_") && name != "ALLHANDS_UCX_PATH" {
                command.env_remove(name);
            }
        }
        // By default this depends on the processor, and tests must cover the same ways on all.
        command.env("ALLHANDS_SINGLE_COPY", "on");
        command.env(NETWORK, if over_ucx() { "ucx" } else { "tcp" });
        command.env("UCX_NET_DEVICES", "lo").env("HARNESS_RANK", rank.to_string());
        if !self.mpirun {
            command.envs(rank_variables(&server.contact(), rank, self.size));
        }
        match self.net {
            Net::Shm => &mut command,
            Net::Tcp => command.env("ALLHANDS_SHM", "off"),
            Net::Mixed => command.env("ALLHANDS_NODE_ID", self.net.host(rank).to_string()),
        };
        for (_, name, value) in self.variables.iter().filter(|it| it.0.is_none_or(|only| only == rank)) {
            if value.is_empty() {
                command.env_remove(name)
            } else {
                command.env(name, value)
            };
        }
        command
    }
}
