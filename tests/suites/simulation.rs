//! The state machines on virtual time. `make soak` runs far more seeds.

use std::time::Duration;

use osd_net_tests::sim::{self, Scenario, Totals, World};

#[test]
fn two_thousand_seeds_lose_repeat_and_reorder_nothing() {
    let totals = sim::run_all(0..2000);
    let Totals { delivered, resumed, resets, races, corrupt, timeouts } = totals;
    let all_struck = [resumed, resets, races, corrupt, timeouts].iter().all(|count| *count >= 100);
    assert!(delivered >= 50_000 && all_struck, "the simulation has gone soft: {totals:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        assert_eq!(sim::run(seed, false), sim::run(seed, false));
    }
}

/// Plays one order of the two dials' steps. `choices` says which dial moves whenever both can,
/// and is extended with zeros as far as needed.
fn race(world: &mut World, choices: &mut Vec<usize>) {
    let slots = [0, 1].map(|node| world.session_of(node).unwrap());
    let mut wires = [None; 2];
    let mut made = 0;
    loop {
        let side_of = |world: &World, wire: usize| (0..2).find(|side| world.can_carry(wire, *side));
        let movable = |dial: &usize| match wires[*dial] {
            None => world.is_dialling(slots[*dial]),
            Some(wire) => side_of(world, wire).is_some(),
        };
        let dial = match (0..2).filter(movable).collect::<Vec<_>>()[..] {
            [] => return,
            [only] => only,
            _ => {
                choices.resize(choices.len().max(made + 1), 0);
                made += 1;
                choices[made - 1]
            }
        };
        world.now += Duration::from_micros(1);
        match wires[dial] {
            Some(wire) => world.carry(wire, side_of(world, wire).unwrap(), usize::MAX),
            None => {
                wires[dial] = Some(world.wires.len());
                world.complete_dial(slots[dial], false);
            }
        }
    }
}

fn every_interleaving(prepare: impl Fn(&mut World)) {
    let (mut choices, mut orders) = (Vec::new(), 0);
    loop {
        let mut world = World::new(1, Scenario::Peers, false);
        prepare(&mut world);
        (0..2).for_each(|node| world.send(node, 1, 10));
        race(&mut world, &mut choices);
        // With no help from timers: a winner that stayed idle would show here.
        let works = |slot: &usize| world.judge.has_delivered_all(*slot);
        assert!(world.live().len() == 2 && world.live().iter().all(works), "order {choices:?}");
        let features =
            |slot: usize| world.slots[slot].session.as_ref().unwrap().peer().unwrap().features;
        assert!(features(0) != 0 && features(0) == features(1), "order {choices:?}");

        orders += 1;
        while choices.pop_if(|choice| *choice == 1).is_some() {}
        let Some(last) = choices.last_mut() else { break };
        *last = 1;
    }
    assert!(orders > 10_000, "only {orders} orders");
}

#[test]
fn every_interleaving_of_two_first_dials_ends_in_one_working_session() {
    every_interleaving(|_| ());
}

#[test]
fn every_interleaving_of_two_reconnects_ends_in_one_working_session() {
    every_interleaving(|world| {
        world.send(0, 1, 10);
        world.settle();
        world.wires[0].sides.iter_mut().for_each(|side| side.broken = true);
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
    assert!(outcome.most_dials <= 20, "the backoff does not hold the storm down: {outcome:?}");
}
