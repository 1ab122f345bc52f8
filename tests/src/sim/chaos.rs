//! One seed's run. It takes random steps with faults among them. Then the faults stop, and both
//! sides must recover.

use std::time::Duration;

use super::intruder::intrude;
use super::network::{End, EndId, Wire};
use super::{Auth, Rdma, Setup, Totals, World};

const STEPS: usize = 600;

/// Runs one seed, and panics if a guarantee is broken. With `trace` it prints each step.
pub fn run(seed: u64, trace: bool) -> Totals {
    let mut world = World::new(seed, Setup::of_seed(seed), trace);
    // Runs differ in kind: some have no restarts, some few faults, and some little else.
    let (restarts, steps_per_fault) = (world.rng.bool(), [8, 30, 120][world.rng.usize(..3)]);
    world.trace(format_args!("{:?}, restarts: {restarts}", world.setup));
    world.is_congested = true;
    for _ in 0..STEPS {
        world.now += Duration::from_micros(world.rng.u64(..200));
        if world.rng.u32(..steps_per_fault) == 0 {
            fault(&mut world, restarts);
        } else {
            ordinary_step(&mut world);
        }
    }
    recover(&mut world);
    world.checker.totals
}

fn random_end(world: &mut World) -> Option<EndId> {
    let open: Vec<_> = (0..world.wires.len()).filter(|wire| world.wires[*wire].is_open()).collect();
    Some(EndId { wire: world.rng.choice(open)?, end: world.rng.usize(..2) })
}

fn ordinary_step(world: &mut World) {
    match world.rng.u8(..20) {
        0..2 => {
            let len = [0, 30, 700, 20_000][world.rng.usize(..25) / 8];
            let (node, priority) = (world.rng.usize(..2), world.rng.usize(..3));
            world.send(node, priority, len);
        }
        2..4 => {
            let time = Duration::from_millis(world.rng.u64(..60));
            world.pass_time(time);
        }
        4..6 => {
            let connecting: Vec<_> =
                (0..world.sessions.len()).filter(|id| world.is_connecting(*id)).collect();
            let Some(id) = world.rng.choice(connecting) else { return };
            match world.rng.usize(..30) {
                end @ 0..2 => world.finish_connect(id, Some(end)),
                2..5 => world.refuse_connect(id),
                _ => world.finish_connect(id, None),
            }
        }
        _ => {
            // Some ends are far slower than others, so that old requests turn up late.
            let is_slow = |id: EndId| (id.wire * 7 + id.end * 3).is_multiple_of(5);
            let end = random_end(world).filter(|id| !is_slow(*id) || world.rng.u8(..6) == 0);
            let Some(id) = end else { return };
            if world.can_finish_qp_step(id) && world.rng.bool() {
                let fails = world.rng.u8(..15) == 0;
                return world.finish_qp_step(id, fails);
            }
            let max = if world.rng.u8(..4) == 0 { world.rng.usize(1..100) } else { usize::MAX };
            world.deliver(id, max);
        }
    }
}

fn fault(world: &mut World, restarts: bool) {
    let node = world.rng.usize(..2);
    match (world.rng.u8(..24), world.setup.auth) {
        (0, _) if restarts => {
            world.trace(format_args!("FAULT node {node} restarts"));
            world.restart(node);
        }
        (1, _) if restarts => {
            if let Some(id) = world.rng.choice(world.live_sessions()) {
                world.trace(format_args!("FAULT session {id} is marked down"));
                world.remove_session(id);
            }
        }
        (0..4, _) => {
            let time = Duration::from_millis(world.rng.u64(..20_000));
            world.trace(format_args!("FAULT all stands still for {time:?}"));
            world.pass_time(time);
        }
        (20, Auth::Cephx(mode)) => intrude(world, node, mode),
        (21..23, _) if world.setup.can_upgrade() => {
            world.rdma_path_is_down = world.rng.u8(..3) == 0;
            world.trace(format_args!("FAULT the RDMA path is down: {}", world.rdma_path_is_down));
        }
        (kind, _) => {
            let Some(id) = random_end(world) else { return };
            let what = damage(&mut world.wires[id.wire], id.end, kind, &mut world.rng);
            world.trace(format_args!("FAULT {id:?}: {what}"));
        }
    }
}

fn damage(wire: &mut Wire, end: usize, kind: u8, rng: &mut fastrand::Rng) -> &'static str {
    match (kind, &mut wire.ends[end].qp) {
        (4, _) => {
            wire.is_silent = true;
            "silence"
        }
        (5..9, _) => {
            for input in wire.ends[end].inputs() {
                if let Some(byte) = input.get_mut(rng.usize(..=input.len())) {
                    *byte ^= 1 << rng.u8(..8);
                    wire.is_corrupted = true;
                }
            }
            "a flipped bit"
        }
        (23, Some(qp)) => {
            qp.hangs = true;
            "a verbs call hangs"
        }
        _ => {
            // The other end may go on reading, and learn of the cut only when this one closes.
            for end in if rng.bool() { &mut wire.ends[..] } else { &mut wire.ends[end..=end] } {
                end.inputs().for_each(|input| input.truncate(rng.usize(..=input.len() * 2)));
                end.is_broken = true;
            }
            "a cut"
        }
    }
}

/// Ends the faults, and checks that everything works again. Where RDMA is only offered, its path
/// may stay down at first: messages must then go over TCP, and move to RDMA once the path is back.
fn recover(world: &mut World) {
    world.rdma_path_is_down = world.setup.rdma == Rdma::Offered && world.rng.bool();
    world.trace(format_args!("RECOVERY, the RDMA path is down: {}", world.rdma_path_is_down));
    // A server cannot connect, so it may wait for a client that has nothing to send.
    let is_settled = |world: &World, id: usize| {
        !world.setup.can_connect(world.sessions[id].node)
            || !world.checker.is_orphan(id) && world.checker.has_delivered_all(id)
    };
    let all_settled = |world: &World| world.live_sessions().iter().all(|id| is_settled(world, *id));
    assert!(world.run_until(all_settled), "a session is stuck, or has not noticed a restart");
    check_both_can_send(world);
    if world.setup.can_upgrade() {
        let has_outcome = |end: &End| end.reads_from_qp || end.has_fallen_back;
        assert!(world.run_until(|it| all_links(it, has_outcome)), "an upgrade has no outcome");
        world.rdma_path_is_down = false;
        let is_on_rdma = |end: &End| end.reads_from_qp;
        assert!(world.run_until(|it| all_links(it, is_on_rdma)), "a link stays on TCP for ever");
        check_both_can_send(world);
    }
}

/// Returns whether `holds` for the connecting end of each link in use. A corrupted link is left out,
/// because its banner may have lost the offer of RDMA.
fn all_links(world: &World, holds: impl Fn(&End) -> bool) -> bool {
    let mut ends = world.sessions.iter().filter_map(|it| it.end).filter(|id| id.end == 0);
    ends.all(|id| world.wires[id.wire].is_corrupted || holds(world.end(id)))
}

fn check_both_can_send(world: &mut World) {
    // A lossy session may still be about to find its link broken, so it gets more tries.
    let tries = if world.setup.is_lossy() { 3 } else { 1 };
    let works = (0..tries).any(|_| {
        [0, 1].into_iter().all(|node| {
            world.send(node, 1, 10);
            let session = world.session_of(node);
            world.run_until(|world| session.is_some_and(|id| world.checker.has_delivered_all(id)))
        })
    });
    assert!(works, "the two sides cannot talk");
    if !world.setup.is_lossy() {
        assert_eq!(world.live_sessions().len(), 2, "each side has one session");
    }
}
