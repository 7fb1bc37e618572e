//! Teams that admit newcomers, whoever dies meanwhile.

use allhands::{Context, Sum, Threads};

use super::*;
use crate::common::{TOKEN, listen, listener_address, shared_file, stranger};

/// The processes of a team, which must be the same on all of them.
fn processes(team: &Team, own: usize) -> Result<Vec<usize>> {
    let mut all = vec![0; team.size()];
    team.allgather(&[own], &mut all).map(|_| all)
}

#[test]
fn a_job_admits_newcomers_who_take_over_its_tuning() {
    for job in each_net(3) {
        job.run(|world| {
            let check = |team: &Team, own| {
                assert_eq!(processes(team, own).unwrap(), [0, 1, 2, 3, 4]);
                team.allreduce(&mut [1.0; 9], Sum).unwrap();
                assert_eq!(team.last_algorithm().unwrap().name(), "ring");
            };
            let mut team = world.tuned("allreduce:@ring").unwrap();
            let listener = (world.rank() == 1).then(|| listen(&world.context()));
            team = team.grow(listener.as_ref(), 5, Duration::ZERO).unwrap();
            assert_works(&team, &[0, 1, 2]);
            let grow = |team: &Team| team.grow(listener.as_ref(), 1, Duration::MAX).unwrap();
            thread::scope(|threads| {
                if world.rank() == 2 {
                    threads.spawn(|| {
                        let team = stranger().join(&listener_address(), TOKEN).unwrap();
                        publish("first", "");
                        check(&team.grow(None, 0, Duration::MAX).unwrap(), 3);
                    });
                    threads.spawn(|| {
                        lookup("first");
                        let lone = Context::builder().oob(Threads::group(1).remove(0)).build().unwrap();
                        check(&lone.join(&listener_address(), TOKEN).unwrap(), 4);
                    });
                }
                check(&grow(&grow(&team)), world.rank());
            });
        });
    }
}

/// Processes 0 to 2 are the members, of which 0 listens, and 3 and 4 are the newcomers.
#[test]
fn all_get_the_same_team_whoever_dies_during_the_growth() {
    const MEMBER: [&[&str]; 4] =
        [&["addresses gathered"], &["addresses sent"], &["growth agreed"], &["growth committed"]];
    const NEWCOMER: [&[&str]; 3] = [&["addresses received"], &["addresses confirmed"], &["growth committed"]];
    let victims = [0, 2].into_iter().flat_map(|victim| MEMBER.map(|state| (victim, state)));
    let victims = victims.chain(NEWCOMER.map(|state| (4, state)));
    let cases: Vec<_> = victims.flat_map(|it| [Net::Shm, Net::Mixed].map(|net| (it.0, it.1, net))).collect();
    let job = |&(victim, _, net): &(usize, _, Net)| Job::new(5, net).dies(victim);
    let body = |&(victim, state, _): &(usize, &'static [&'static str], Net), own: usize| {
        let context = stranger();
        if own == victim {
            strike_at(state, 1, || die());
        }
        let mut listener = (own == 0).then(|| listen(&context));
        let mut team = if own < 3 {
            publish(&format!("address-{own}"), context.address());
            context.team_from_addresses(&[0, 1, 2].map(|it| lookup(&format!("address-{it}")))).unwrap()
        } else {
            context.join(&listener_address(), TOKEN).unwrap()
        };
        // A death may keep a living newcomer out of one growth, and then a later one admits it.
        let survivors = loop {
            let all = team.retry(|team| processes(team, own)).unwrap();
            let has_struck = team.retry(|team| team.agree(shared_file("death").exists())).unwrap();
            if all.len() == 4 && !all.contains(&victim) && has_struck {
                break all;
            }
            while team.rank() == 0 && listener.is_none() {
                listener = context.listen(&listener_address(), TOKEN).ok();
            }
            team = team
                .grow(listener.as_ref(), 2, Duration::from_millis(if has_struck { 100 } else { 1000 }))
                .unwrap();
        };
        println!("TEAM {survivors:?}");
    };
    Job::side_by_side(&cases, 3, job, body, |&(victim, ..), outcome| {
        let mut teams: Vec<_> =
            outcome.outputs.iter().filter_map(|it| it.split_once("TEAM ")?.1.lines().next()).collect();
        assert_eq!(teams.len(), 4);
        teams.dedup();
        assert!(teams.len() == 1 && !teams[0].contains(&victim.to_string()), "{teams:?}");
    });
}
