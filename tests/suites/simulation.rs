//! The protocol core on virtual time. `make soak` runs far more seeds.

use std::time::Duration;

use osd_net_tests::sim::{self, Auth, EndId, Rdma, Scenario, Setup, Totals, World};

#[test]
fn three_thousand_seeds_lose_repeat_and_reorder_nothing() {
    let totals = sim::run_all(0..3000);
    let Totals { resumed, resets, races, corrupt, tampered, timeouts, intruders, .. } = totals;
    let Totals { delivered, delivered_encrypted, delivered_on_rdma, upgrades, fallbacks, .. } =
        totals;
    let faults =
        [resumed, resets, races, corrupt, tampered, timeouts, intruders, upgrades, fallbacks];
    assert!(faults.iter().all(|count| *count >= 100), "too few faults struck: {totals:?}");
    assert!(
        delivered >= 50_000 && delivered_encrypted >= 5000 && delivered_on_rdma >= 5000,
        "too few messages were delivered: {totals:?}"
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..200 {
        assert_eq!(sim::run(seed, false), sim::run(seed, false));
    }
}

/// Plays one order of the steps of a connection race. `choices` says whose link moves whenever both
/// can, and is extended with zeros as far as needed.
fn race(world: &mut World, choices: &mut Vec<usize>) {
    let sessions = [0, 1].map(|node| world.session_of(node).unwrap());
    let mut wires = [None; 2];
    let mut made = 0;
    loop {
        let ready_end = |world: &World, wire: usize| {
            (0..2).map(|end| EndId { wire, end }).find(|id| world.can_deliver(*id))
        };
        let can_move = |node: &usize| match wires[*node] {
            None => world.is_connecting(sessions[*node]),
            Some(wire) => ready_end(world, wire).is_some(),
        };
        let node = match (0..2).filter(can_move).collect::<Vec<_>>()[..] {
            [] => return,
            [only] => only,
            _ => {
                choices.resize(choices.len().max(made + 1), 0);
                made += 1;
                choices[made - 1]
            }
        };
        world.now += Duration::from_micros(1);
        match wires[node] {
            Some(wire) => world.deliver(ready_end(world, wire).unwrap(), usize::MAX),
            None => {
                wires[node] = Some(world.wires.len());
                world.finish_connect(sessions[node], None);
            }
        }
    }
}

fn every_interleaving(prepare: impl Fn(&mut World)) {
    let setup = Setup { scenario: Scenario::Peers, auth: Auth::None, rdma: Rdma::Off };
    let (mut choices, mut orders) = (Vec::new(), 0);
    loop {
        let mut world = World::new(1, setup, false);
        prepare(&mut world);
        (0..2).for_each(|node| world.send(node, 1, 10));
        race(&mut world, &mut choices);
        // No timer has fired, so a winner that stayed idle would show here.
        let sessions = world.live_sessions();
        let works = |id: &usize| world.checker.has_delivered_all(*id);
        assert!(sessions.len() == 2 && sessions.iter().all(works), "order {choices:?}");
        let features = [0, 1].map(|id| world.session(id).peer().unwrap().features);
        assert!(features[0] != 0 && features[0] == features[1], "order {choices:?}");

        orders += 1;
        while choices.pop_if(|choice| *choice == 1).is_some() {}
        let Some(last) = choices.last_mut() else { break };
        *last = 1;
    }
    assert!(orders > 10_000, "only {orders} orders");
}

#[test]
fn every_interleaving_of_two_first_connects_ends_in_one_working_session() {
    every_interleaving(|_| ());
}

#[test]
fn every_interleaving_of_two_reconnects_ends_in_one_working_session() {
    every_interleaving(|world| {
        world.send(0, 1, 10);
        world.settle();
        world.wires[0].ends.iter_mut().for_each(|end| end.is_broken = true);
        world.settle();
    });
}

#[test]
fn a_thousand_osds_survive_a_mass_restart() {
    let outcome = osd_net_tests::sim::fleet::mass_restart(1000, 1);
    println!("{outcome:?}");
    assert!(
        outcome.resets > 500 && outcome.downs > 1000 && outcome.delivered > 50_000,
        "{outcome:?}"
    );
    assert!(
        outcome.max_connect_attempts <= 20,
        "the backoff does not hold the storm down: {outcome:?}"
    );
}
