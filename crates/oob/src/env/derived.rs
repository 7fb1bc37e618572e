//! Rendezvous endpoints that every rank computes from its launcher's variables.

use std::io;

use hmac_sha256::Hash;

use super::process::Vars;
use crate::invalid;
use crate::tcp::Endpoint;

const LOOPBACK: &str = "127.0.0.1";

/// The rendezvous is on `MASTER_ADDR`, but not on `MASTER_PORT`, which PyTorch's store holds or will want.
pub fn torchrun(vars: &Vars, size: usize) -> io::Result<Endpoint> {
    let master_port: u16 = vars.number("MASTER_PORT")?.unwrap_or(29500);
    let one_host = vars.number("LOCAL_WORLD_SIZE")? == Some(size);
    let host = if one_host { LOOPBACK } else { vars.get("MASTER_ADDR").unwrap_or_default() };
    let run = vars.get("TORCHELASTIC_RUN_ID").unwrap_or_default();
    Ok(Endpoint {
        job: job(&format!("torchrun {master_port} {run}")),
        ..Endpoint::new(host, ports_after(master_port))
    })
}

/// The rendezvous is on the step's first node, which runs task 0.
pub fn slurm(vars: &Vars) -> io::Result<Endpoint> {
    let nodes = vars.get("SLURM_STEP_NODELIST").unwrap_or_default();
    let first = first_host(nodes)
        .ok_or_else(|| invalid(format!("SLURM_STEP_NODELIST is {nodes:?}, which is not a list of hosts")))?;
    let one_host = first == nodes || vars.number("SLURM_STEP_NUM_NODES")? == Some(1usize);
    let job = job(&vars.show(&["SLURM_JOB_ID", "SLURM_STEP_ID"]));
    // Below the ports that Linux hands out by itself.
    let ports = ports_after(20000 + (job % 10000) as u16);
    Ok(Endpoint { job, ..Endpoint::new(if one_host { LOOPBACK } else { &first }, ports) })
}

/// The number by which a job's server is told from others.
pub fn job(identity: &str) -> u64 {
    Hash::hash(identity.as_bytes())[..8].iter().fold(0, |job, &byte| job << 8 | u64::from(byte))
}

/// Four ports, spaced so that they miss those that people give to neighbouring jobs.
fn ports_after(base: u16) -> Vec<u16> {
    [137, 274, 411, 548].map(|step| base.checked_add(step).unwrap_or_else(|| base - step)).into()
}

/// The first name in a Slurm host list such as `rack[1-2]n[07-09,12],login`.
fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host.push_str(plain);
        let Some(bracketed) = tail.strip_prefix('[') else { break };
        let (ranges, after) = bracketed.split_once(']')?;
        host.push_str(ranges.split([',', '-']).next().filter(|first| first.parse::<u64>().is_ok())?);
        rest = after;
    }
    (!host.is_empty() && !host.contains(']')).then_some(host)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_host_is_found() {
        let lists =
            [("a", "a"), ("a,b[1-2]", "a"), ("n[007-9,12],x", "n007"), ("r[2,4]n[1-3]-ib", "r2n1-ib")];
        for (list, first) in lists {
            assert_eq!(first_host(list).as_deref(), Some(first));
        }
        for list in ["", ",a", "n[1-2", "n[]", "n[a]", "n]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }

    /// Ranks that were built by different compilers, or from different releases, must compute the same.
    #[test]
    fn job_numbers_and_ports_are_fixed() {
        // The first 8 bytes of SHA-256's published test vector.
        assert_eq!(job("abc"), 0xba78_16bf_8f01_cfea);
        let vars = [("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NODELIST", "n1")];
        assert_eq!(slurm(&vars.into_iter().collect()).unwrap().ports[0], 23475);
    }

    proptest! {
        #[test]
        fn a_host_has_no_list_syntax_left(list in r"[aé0-9\[\],-]{0,12}") {
            prop_assert!(first_host(&list).is_none_or(|host| !host.contains(['[', ']', ','])));
        }

        #[test]
        fn derived_ports_avoid_the_base(base in prop_oneof![any::<u16>(), 65000..=u16::MAX]) {
            prop_assert!(ports_after(base).iter().all(|&port| port != base && port != 0));
        }
    }
}
