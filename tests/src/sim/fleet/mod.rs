//! A whole cluster on virtual time. The lossless sessions and the judgement of heartbeats are the
//! real state machines. A ping is modelled: it is answered if its target runs.

mod links;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::testing::{Action, Watch, neighbours};
use osd_net::{Cause, EntityAddr, EntityName, PeerEvent};
use osd_net_msgr::engine::{Local, Settings};

use self::links::{End, Wire};

const SECOND: Duration = Duration::from_secs(1);
/// Ceph's defaults.
const INTERVAL: Duration = Duration::from_secs(6);
const GRACE: Duration = Duration::from_secs(20);
const HEARTBEAT_PEERS: usize = 10;
/// Each OSD replicates with the OSDs at these distances, on both sides.
const PARTNERS: [usize; 5] = [1, 7, 53, 211, 389];

#[derive(Debug, Default)]
pub struct Outcome {
    pub delivered: u64,
    pub resets: u64,
    pub downs: u64,
    /// By one session.
    pub most_dials: u64,
}

enum Event {
    Boot(usize),
    /// With whether the host goes too, so that nobody is told.
    Kill(usize, bool),
    Chatter(usize),
    Watch(usize, usize),
    Turn(usize, usize),
    /// Bytes, or with none the end of the stream, reach one side of a wire.
    Arrive(usize, usize, Vec<u8>),
}

#[derive(Default)]
struct Osd {
    /// While it runs.
    local: Option<Arc<Local>>,
    is_dark: bool,
    booted_at: Option<Instant>,
    ends: BTreeMap<usize, End>,
    /// Each with when it is next due.
    watches: BTreeMap<usize, (Watch, Instant)>,
}

struct Fleet {
    now: Instant,
    agenda: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    osds: Vec<Osd>,
    wires: Vec<Wire>,
    rng: fastrand::Rng,
    outcome: Outcome,
}

/// Nine OSDs in ten are killed within five seconds, and return within a minute. It panics unless all ends
/// well: no false report, and every message of a surviving session delivered once and in order.
pub fn mass_restart(count: usize, seed: u64) -> Outcome {
    let (start, osds) = (Instant::now(), (0..count).map(|_| Osd::default()).collect());
    let (agenda, wires, outcome) = Default::default();
    let rng = fastrand::Rng::with_seed(seed);
    let mut fleet = Fleet { now: start, agenda, serial: 0, osds, wires, rng, outcome };
    for id in 0..count {
        let [boot, kill, back] = [(0, 1), (30, 5), (36, 60)]
            .map(|(from, within)| SECOND * from + (SECOND * within).mul_f64(fleet.rng.f64()));
        fleet.plan(boot, Event::Boot(id));
        if id % 10 > 0 {
            fleet.plan(kill, Event::Kill(id, id % 10 == 1));
            fleet.plan(back, Event::Boot(id));
        }
        (1..12).for_each(|n| fleet.plan(boot + SECOND * 10 * n, Event::Chatter(id)));
    }
    while let Some(((at, _), event)) = fleet.agenda.pop_first()
        && at < start + SECOND * 180
    {
        fleet.now = at;
        fleet.happen(event);
    }
    for id in 0..count {
        assert!(
            fleet.osds[id].watches.values().all(|(watch, _)| watch.is_up()),
            "osd.{id} misses a peer"
        );
        fleet.partners(id).for_each(|peer| fleet.check_session(id, peer));
    }
    fleet.outcome
}

fn addr(id: usize) -> EntityAddr {
    EntityAddr::new(([198, 18, (id >> 8) as u8, id as u8], 6800).into(), 0)
}

impl Fleet {
    fn plan(&mut self, after: Duration, event: Event) {
        self.serial += 1;
        self.agenda.insert((self.now + after, self.serial), event);
    }

    fn partners(&self, id: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.osds.len();
        PARTNERS
            .into_iter()
            .flat_map(move |step| [id + step, id + count - step])
            .map(move |it| it % count)
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Boot(id) => self.boot(id),
            Event::Kill(id, is_dark) => {
                let ends =
                    std::mem::replace(&mut self.osds[id], Osd { is_dark, ..Osd::default() }).ends;
                ends.into_values()
                    .filter_map(|end| end.plug)
                    .for_each(|plug| self.close(plug, !is_dark));
            }
            Event::Chatter(id) if self.osds[id].local.is_some() => {
                self.partners(id).for_each(|peer| self.send(id, peer));
            }
            Event::Chatter(_) => {}
            Event::Watch(id, peer) => self.watch(id, peer),
            Event::Turn(id, peer) => self.turn(id, peer),
            Event::Arrive(wire, side, bytes) => self.arrive(wire, side, bytes),
        }
    }

    fn boot(&mut self, id: usize) {
        let local = Local::new(EntityName::osd(id as u32), Settings::default(), 0, 1);
        local.bound.set(addr(id)).unwrap();
        self.osds[id] =
            Osd { local: Some(Arc::new(local)), booted_at: Some(self.now), ..Osd::default() };
        let all: Vec<_> = (0..self.osds.len() as u32).collect();
        for peer in neighbours(&all, id as u32, HEARTBEAT_PEERS).into_iter().map(|it| it as usize) {
            let watch = Watch::new(INTERVAL, GRACE, self.rng.u64(..), self.now);
            self.osds[id].watches.insert(peer, (watch, self.now));
            self.watch(id, peer);
        }
        self.happen(Event::Chatter(id));
    }

    fn watch(&mut self, id: usize, peer: usize) {
        let (now, Osd { is_dark, booted_at, .. }) = (self.now, &self.osds[peer]);
        let (is_dark, booted_at) = (*is_dark, *booted_at);
        let Some((watch, due)) =
            self.osds[id].watches.get_mut(&peer).filter(|(_, due)| *due == now)
        else {
            return;
        };
        while let Some(action) = watch.poll(now) {
            match action {
                Action::Ping(side, via) if booted_at.is_some() => watch.replied(side, via),
                Action::Ping(side, _) if !is_dark => watch.fail(side, Cause::Refused),
                Action::Tell(PeerEvent::Down { .. }) => {
                    assert!(
                        booted_at.is_none_or(|at| now < at + INTERVAL),
                        "osd.{id} accuses osd.{peer}"
                    );
                    self.outcome.downs += 1;
                }
                _ => {}
            }
        }
        *due = watch.deadline();
        let after = *due - now;
        self.plan(after, Event::Watch(id, peer));
    }
}
