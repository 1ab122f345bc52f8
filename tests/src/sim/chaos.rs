//! One seed's run: a time of faults, and then a calm in which all must come right.

use std::time::Duration;

use super::{Scenario, Totals, World};

const STEPS: usize = 600;

pub fn run(seed: u64, trace: bool) -> Totals {
    let scenarios =
        [Scenario::Peers, Scenario::Peers, Scenario::LosslessClient, Scenario::LossyClient];
    let mut world = World::new(seed, scenarios[seed as usize % 4], trace);
    // Runs differ in kind: some have no restarts, some few faults, some hardly anything else.
    let (restarts, calm_steps) = (world.rng.bool(), [8, 30, 120][world.rng.usize(..3)]);
    world.say(format_args!("{:?}, restarts: {restarts}", world.scenario));
    world.congested = true;
    for _ in 0..STEPS {
        world.now += Duration::from_micros(world.rng.u64(..200));
        if world.rng.u32(..calm_steps) == 0 {
            fault(&mut world, restarts);
        } else {
            ordinary_step(&mut world);
        }
    }
    calm(&mut world);
    world.judge.totals
}

fn some_wire(world: &mut World) -> Option<(usize, usize)> {
    let in_use: Vec<_> = (0..world.wires.len()).filter(|wire| world.is_in_use(*wire)).collect();
    Some((world.rng.choice(in_use)?, world.rng.usize(..2)))
}

fn ordinary_step(world: &mut World) {
    match world.rng.u8(..20) {
        0..2 => {
            let len = [0, 30, 700, 20_000][world.rng.usize(..25) / 8];
            let (node, lane) = (world.rng.usize(..2), world.rng.usize(..3));
            world.send(node, lane, len);
        }
        2..4 => {
            let time = Duration::from_millis(world.rng.u64(..60));
            world.pass_time(time);
        }
        4..6 => {
            let dialling: Vec<_> =
                (0..world.slots.len()).filter(|slot| world.is_dialling(*slot)).collect();
            if let Some(slot) = world.rng.choice(dialling) {
                let refused = world.rng.u8(..10) == 0;
                world.complete_dial(slot, refused);
            }
        }
        _ => {
            // Some sides are far slower than others, so that old requests turn up late.
            let is_slow = |(wire, side): (usize, usize)| (wire * 7 + side * 3) % 5 == 0;
            if let Some((wire, side)) =
                some_wire(world).filter(|it| !is_slow(*it) || world.rng.u8(..6) == 0)
            {
                let most =
                    if world.rng.u8(..4) == 0 { world.rng.usize(1..100) } else { usize::MAX };
                world.carry(wire, side, most);
            }
        }
    }
}

fn fault(world: &mut World, restarts: bool) {
    let (kind, node) = (world.rng.u8(..20), world.rng.usize(..2));
    match kind {
        0 if restarts => {
            world.say(format_args!("FAULT node {node} restarts"));
            world.restart(node);
        }
        1 if restarts => {
            if let Some(slot) = world.rng.choice(world.live()) {
                world.say(format_args!("FAULT session {slot} is marked down"));
                world.end(slot);
            }
        }
        0..4 => {
            let time = Duration::from_millis(world.rng.u64(..20_000));
            world.say(format_args!("FAULT all stands still for {time:?}"));
            world.pass_time(time);
        }
        _ => {
            let Some((wire, side)) = some_wire(world) else { return };
            let what = damage(world, wire, side, kind);
            world.say(format_args!("FAULT wire {wire}, side {side}: {what}"));
        }
    }
}

fn damage(world: &mut World, wire: usize, side: usize, kind: u8) -> &'static str {
    let (wire, rng) = (&mut world.wires[wire], &mut world.rng);
    match kind {
        4 => {
            wire.silent = true;
            "silence"
        }
        5..9 => {
            let arriving = &mut wire.sides[side].arriving;
            if let Some(byte) = arriving.get_mut(rng.usize(..=arriving.len())) {
                *byte ^= 1 << rng.u8(..8);
            }
            "a flipped bit"
        }
        _ => {
            // The other side may go on reading, and hear of it only when this one closes.
            for side in if rng.bool() { &mut wire.sides[..] } else { &mut wire.sides[side..=side] }
            {
                side.arriving.truncate(rng.usize(..=side.arriving.len() * 2));
                side.broken = true;
            }
            "a cut"
        }
    }
}

fn calm(world: &mut World) {
    world.say(format_args!("CALM"));
    let lossless = world.scenario != Scenario::LossyClient;
    // A server can't dial, so it may wait for a client that has nothing to say.
    let is_settled = |world: &World, slot: usize| {
        !world.can_dial(world.slots[slot].node)
            || !world.judge.is_orphan(slot) && world.judge.has_delivered_all(slot)
    };
    let all_settled = |world: &World| world.live().into_iter().all(|slot| is_settled(world, slot));
    assert!(world.recover(all_settled), "a session is stuck, or has not noticed a restart");

    // A lossy session may still be about to find its link broken, so it gets more tries.
    let works = (0..if lossless { 1 } else { 3 }).any(|_| {
        [0, 1].into_iter().all(|node| {
            world.send(node, 1, 10);
            let slot = world.session_of(node);
            let arrived =
                |world: &World| slot.is_some_and(|slot| world.judge.has_delivered_all(slot));
            world.recover(arrived)
        })
    });
    assert!(works, "the two sides cannot talk");
    if lossless {
        assert_eq!(world.live().len(), 2, "each side has one session");
    }
}
