//! Which launcher started this process, and as which rank.
//!
//! Launchers nest, and each leaves its variables to all below it. The innermost is the one whose variables
//! the fewest ancestors share. Launchers whose variables appeared together have to agree.

use std::io;

use super::process::Vars;
use super::{LAUNCHER_PID, RANK, RENDEZVOUS, SIZE};
use crate::invalid;

/// In order of preference among launchers that agree: the earlier ones bring a token of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Allhands,
    Pmix,
    Pmi,
    Torchrun,
    Slurm,
}

/// What a launcher's variables say about this process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity {
    pub launcher: Launcher,
    pub rank: usize,
    /// Unknown only under PMIx, which has to be asked.
    pub size: Option<usize>,
}

/// The variables of one launcher.
struct Family {
    launcher: Launcher,
    /// The names of the rank and of the size. The first that is set counts.
    rank: &'static [&'static str],
    size: &'static [&'static str],
    /// What else is needed to find the others, unless `ALLHANDS_RENDEZVOUS` says where they are.
    contact: &'static [&'static str],
    /// Any of these shows that the launcher is there. Together they tell its jobs apart.
    markers: &'static [&'static str],
}

const FAMILIES: [Family; 5] = [
    Family {
        launcher: Launcher::Allhands,
        rank: &[RANK],
        size: &[SIZE],
        contact: &[RENDEZVOUS],
        markers: &[RANK, SIZE, LAUNCHER_PID],
    },
    Family {
        launcher: Launcher::Pmix,
        rank: &["PMIX_RANK", "OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        contact: &["PMIX_NAMESPACE"],
        markers: &["PMIX_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    },
    Family {
        launcher: Launcher::Pmi,
        rank: &["PMI_RANK"],
        size: &["PMI_SIZE"],
        contact: &["PMI_FD"],
        markers: &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT", "PMI_ID"],
    },
    Family {
        launcher: Launcher::Torchrun,
        rank: &["RANK"],
        size: &["WORLD_SIZE"],
        contact: &["MASTER_ADDR"],
        markers: &["RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"],
    },
    Family {
        launcher: Launcher::Slurm,
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        contact: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST"],
        markers: &["SLURM_PROCID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"],
    },
];

impl Family {
    fn is_present(&self, vars: &Vars) -> bool {
        let hidden = self.launcher == Launcher::Slurm && is_slurm_shell(vars);
        !hidden && self.markers.iter().any(|name| vars.has(name))
    }

    fn show(&self, vars: &Vars) -> String {
        let mut names = [self.rank, self.size, self.markers].concat();
        names.sort_unstable();
        names.dedup();
        vars.show(&names)
    }

    fn rank_and_size(&self, vars: &Vars) -> io::Result<(Option<usize>, Option<usize>)> {
        let first =
            |names: &[&str]| names.iter().find(|name| vars.has(name)).map_or(Ok(None), |n| vars.number(n));
        let mut size = first(self.size)?;
        // `srun --mpi=pmix` sets no size of PMIx's own.
        if self.launcher == Launcher::Pmix
            && vars.get("PMIX_NAMESPACE").is_some_and(|n| n.starts_with("slurm."))
        {
            size = vars.number("SLURM_STEP_NUM_TASKS")?;
        }
        Ok((first(self.rank)?, size))
    }

    fn identity(&self, vars: &Vars) -> io::Result<Identity> {
        let (rank, size) = self.rank_and_size(vars)?;
        let mut missing = Vec::new();
        missing.extend(rank.is_none().then_some(self.rank[0]));
        missing.extend((size.is_none() && self.launcher != Launcher::Pmix).then_some(self.size[0]));
        if size.is_none() || (size != Some(1) && !vars.has(RENDEZVOUS)) {
            missing.extend(self.contact.iter().filter(|name| !vars.has(name)));
        }
        let shown = self.show(vars);
        match rank {
            Some(rank) if size.is_some_and(|size| rank >= size) => {
                Err(invalid(format!("the rank must be below the size, but the environment has {shown}")))
            }
            Some(rank) if missing.is_empty() => Ok(Identity { launcher: self.launcher, rank, size }),
            _ => Err(invalid(format!(
                "the environment has {shown} but not {}; set what is missing to join a job, or unset the \
                 rest to run alone",
                missing.join(" or ")
            ))),
        }
    }

    /// Whether the variables that are set say the same as `identity`.
    fn agrees(&self, vars: &Vars, identity: Identity) -> io::Result<bool> {
        let (rank, size) = self.rank_and_size(vars)?;
        let sizes_differ = size.zip(identity.size).is_some_and(|(ours, theirs)| ours != theirs);
        Ok(rank.is_none_or(|rank| rank == identity.rank) && !sizes_differ)
    }
}

/// A batch script or the shell of `salloc` is one process, though its variables describe the allocation.
fn is_slurm_shell(vars: &Vars) -> bool {
    const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
    match vars.get("SLURM_STEP_ID") {
        Some(step) => step.parse::<i64>().is_ok_and(|step| step < 0 || step >= FIRST_SPECIAL_STEP.into()),
        None => vars.has("SLURM_JOB_ID") && vars.get("SLURM_PROCID") == Some("0"),
    }
}

/// Picks the launcher, given the environments of this process's ancestors from the nearest on.
pub fn choose(vars: &Vars, ancestors: impl Iterator<Item = Vars>) -> io::Result<Option<Identity>> {
    let mut present: Vec<&Family> = FAMILIES.iter().filter(|family| family.is_present(vars)).collect();
    if present.is_empty() {
        if vars.has(RENDEZVOUS) {
            return Err(invalid(format!(
                "the environment has {RENDEZVOUS} but not {RANK} or {SIZE}; set them to join a job, or unset \
                 it to run alone"
            )));
        }
        return Ok(None);
    }
    let ancestors: Vec<Vars> = if present.len() > 1 { ancestors.collect() } else { Vec::new() };
    let age = |family: &Family| {
        let inherited = |above: &&Vars| family.markers.iter().all(|name| above.get(name) == vars.get(name));
        ancestors.iter().take_while(inherited).count()
    };
    present.sort_by_key(|family| age(family));

    // Scripts often export a few of torchrun's variables beside a real launcher's. Those may be incomplete.
    let usable = |family: &&&Family| family.launcher != Launcher::Torchrun || family.identity(vars).is_ok();
    let chosen = *present.iter().find(usable).unwrap_or(&present[0]);
    let identity = chosen.identity(vars)?;
    // Other launchers start their daemons as Slurm tasks. That shows in the ancestors unless they are hidden.
    let started_by_slurm = chosen.launcher != Launcher::Torchrun || vars.has("TORCHELASTIC_RUN_ID");
    for other in present.iter().filter(|other| age(other) <= age(chosen)) {
        if !(other.launcher == Launcher::Slurm && started_by_slurm || other.agrees(vars, identity)?) {
            return Err(invalid(format!(
                "the variables of two launchers contradict each other: {} against {}; unset those that do \
                 not describe this job",
                chosen.show(vars),
                other.show(vars)
            )));
        }
    }
    Ok(Some(identity))
}

#[cfg(test)]
mod tests {
    use super::Launcher::*;
    use super::*;

    const SRUN: &str =
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-2] SLURM_PROCID=1 SLURM_NTASKS=2";
    const MPIRUN: &str = "PMIX_NAMESPACE=j PMIX_RANK=5 OMPI_COMM_WORLD_SIZE=8";
    const TORCH: &str = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=n1";

    /// Each layer is a process that adds variables to its parent's. The last is the rank.
    fn chosen(layers: &[&str]) -> Result<Option<(Launcher, usize)>, String> {
        let vars = |depth: usize| -> Vars {
            layers[..depth]
                .iter()
                .flat_map(|layer| layer.split(' '))
                .filter_map(|v| v.split_once('='))
                .collect()
        };
        let identity = choose(&vars(layers.len()), (0..layers.len()).rev().map(vars));
        identity
            .map(|identity| identity.map(|identity| (identity.launcher, identity.rank)))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_innermost_launcher_wins() {
        assert_eq!(chosen(&[SRUN, TORCH]), Ok(Some((Torchrun, 3))));
        assert_eq!(chosen(&[TORCH, SRUN]), Ok(Some((Slurm, 1))));
        assert_eq!(chosen(&[SRUN, MPIRUN, ""]), Ok(Some((Pmix, 5))));
        assert_eq!(chosen(&[MPIRUN, TORCH]), Ok(Some((Torchrun, 3))));
        assert_eq!(chosen(&[TORCH, MPIRUN]), Ok(Some((Pmix, 5))));
    }

    #[test]
    fn launchers_that_appear_together_must_agree() {
        let together = |one: &str, other: &str| chosen(&[&format!("{one} {other}")]);
        assert_eq!(together(SRUN, "PMI_RANK=1 PMI_SIZE=2 PMI_FD=5"), Ok(Some((Pmi, 1))));
        assert_eq!(together(SRUN, MPIRUN), Ok(Some((Pmix, 5))));
        assert_eq!(together(SRUN, "WORLD_SIZE=2 MASTER_ADDR=n1"), Ok(Some((Slurm, 1))));
        for (other, name) in [(MPIRUN, "PMIX_RANK=5"), (SRUN, "SLURM_PROCID=1")] {
            let error = together(other, TORCH).unwrap_err();
            assert!(error.contains(name) && error.contains("WORLD_SIZE=4"), "{error}");
        }
        assert!(chosen(&[SRUN, "RANK=3 WORLD_SIZE=4"]).unwrap_err().contains("contradict"));
    }

    #[test]
    fn a_shell_in_an_allocation_is_alone() {
        for step in ["", "SLURM_PROCID=0", "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"] {
            assert_eq!(chosen(&["SLURM_JOB_ID=7 SLURM_NTASKS=4", step]), Ok(None));
        }
    }

    #[test]
    fn half_set_variables_are_named() {
        for (vars, words) in [
            ("RANK=1", "RANK=1 but not WORLD_SIZE or MASTER_ADDR"),
            ("RANK=1 WORLD_SIZE=2", "but not MASTER_ADDR"),
            ("MASTER_ADDR=n1", "but not RANK or WORLD_SIZE"),
            ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=n1", "below the size"),
            ("RANK=-1 WORLD_SIZE=2 MASTER_ADDR=n1", "RANK is \"-1\""),
            ("ALLHANDS_RANK=0 ALLHANDS_SIZE=2", "but not ALLHANDS_RENDEZVOUS"),
            ("ALLHANDS_RENDEZVOUS=n1:80", "but not ALLHANDS_RANK"),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "but not PMIX_NAMESPACE"),
            ("PMI_RANK=0 PMI_SIZE=2", "but not PMI_FD"),
            ("SLURM_PROCID=0 SLURM_NTASKS=2", "SLURM_STEP_ID"),
        ] {
            let error = chosen(&[vars]).unwrap_err();
            assert!(error.contains(words), "{vars}: {error}");
        }
    }
}
