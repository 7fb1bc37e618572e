//! Starting jobs: `allhands run`, `allhands mpirun`, and `from_env` under the real launchers.

mod failures;
mod hosts;
mod launchers;
mod mpirun;
mod rank;
mod respawn;
mod run;
mod scale;
mod shell;
mod status;
