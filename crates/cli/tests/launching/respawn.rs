//! `allhands run --respawn`, and the examples that need it.

use std::env;

use crate::shell::{Finished, sh};

#[path = "../../../../examples/elastic.rs"]
mod elastic;
#[path = "../../../../examples/farm.rs"]
mod farm;

/// The ranks of the tests below. Run by itself, it finds that it has no such launcher.
#[test]
fn program() -> allhands::Result<()> {
    match env::var("TEST_EXAMPLE").as_deref() {
        Ok("elastic") => elastic::main(),
        Ok("farm") => farm::main(),
        _ => {
            assert!(allhands::Respawn::from_env().is_none());
            Ok(())
        }
    }
}

/// Runs an example on shared memory, on each network, and on a mix.
fn on_every_transport(example: &str) -> impl Iterator<Item = Finished> {
    [("tcp", 1), ("tcp", 4), ("ucx", 4), ("tcp", 2)].into_iter().map(move |(network, nodes)| {
        sh(&format!(
            "TEST_EXAMPLE={example} ALLHANDS_NETWORK={network} allhands run -n 4 --nodes {nodes} --respawn \
             {} respawn::program --nocapture",
            env::current_exe().unwrap().display()
        ))
    })
}

#[test]
fn training_takes_in_a_replacement_and_hands_it_the_state() {
    for job in on_every_transport("elastic") {
        job.exits(0)
            .says(1, "rank 2 was killed by signal 9 (SIGKILL); starting a replacement")
            .says(1, "the replacement of rank 2 is rank 3, and starts at step 1")
            .says(4, "of 4 has the line")
            .says(1, "allhands: ");
    }
}

#[test]
fn a_farm_loses_and_gains_workers() {
    for job in on_every_transport("farm") {
        job.exits(0)
            .says(1, "lost the workers [1, 3], and goes on with 3")
            .says(3, " has done ")
            .says(0, " has done 0 ")
            .says(1, "found 9592 primes");
    }
}

#[test]
fn a_rank_that_keeps_failing_is_given_up() {
    // Rank 0 stays until the launcher has reaped the last replacement, which it would otherwise end as unwanted.
    let rank = "if [ ${ALLHANDS_REPLACES:-$ALLHANDS_RANK} = 1 ]; then echo $$ >> $SCRATCH/tries; exit 7; fi; \
                until [ $(cat $SCRATCH/tries | wc -l) = 3 ]; do sleep 0.05; done; \
                while [ -e /proc/$(tail -n 1 $SCRATCH/tries) ]; do sleep 0.05; done";
    sh(&format!("touch $SCRATCH/tries; allhands run -n 2 --respawn=2 --grace 60 sh -c '{rank}'"))
        .exits(7)
        .says(2, "rank 1 exited with status 7; starting a replacement")
        .says(1, "rank 1 failed first");
}

#[test]
fn a_replacement_that_nobody_admits_does_not_outlast_the_job() {
    let rank = "if [ -n \"$ALLHANDS_REPLACES\" ]; then touch $SCRATCH/waiting; exec sleep 1000; fi; \
                [ $ALLHANDS_RANK = 0 ] || kill -9 $$; until [ -e $SCRATCH/waiting ]; do sleep 0.05; done";
    sh(&format!("allhands run -n 2 --respawn --grace 0 sh -c '{rank}'"))
        .exits(0)
        .says(1, "ending rank 1, which the others left out")
        .says(1, "finished without rank 1");
}

#[test]
fn respawning_is_refused_on_several_hosts() {
    sh("allhands run -n 2 --respawn --hosts 2 --host-index 0 true").exits(2).says(1, "cannot be used with");
}
