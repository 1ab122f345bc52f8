//! Simulates a whole cluster of OSDs on virtual time.
//!
//! The lossless sessions and the failure detectors are the product's own state machines. Pings are
//! only modelled: one is answered at once if its target is running.

mod links;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use osd_net::internals::{Action, FailureDetector, select_heartbeat_peers};
use osd_net::{Cause, EntityAddr, PeerEvent};

use self::links::{Messenger, SessionEntry, Wire};
use super::EndId;

const SECOND: Duration = Duration::from_secs(1);

// These are the defaults of Ceph's `osd_heartbeat_*` options.
const INTERVAL: Duration = Duration::from_secs(6);
const GRACE: Duration = Duration::from_secs(20);
const HEARTBEAT_PEERS: usize = 10;

/// Each OSD has sessions with the OSDs whose ids differ from its own by these amounts, in both
/// directions.
const PARTNER_DISTANCES: [usize; 5] = [1, 7, 53, 211, 389];

/// Counts what happened in a run, so that a test can check that the run was not trivial.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The number of messages that were delivered.
    pub delivered: u64,
    /// The number of sessions that were reset.
    pub resets: u64,
    /// The number of `PeerEvent::Down` events.
    pub downs: u64,
    /// The highest number of connection attempts that one session made.
    pub max_connect_attempts: u64,
}

/// Something that is scheduled to happen. Two ids stand for an OSD and its peer.
enum Event {
    Boot(usize),
    /// The OSD's process dies. If its host goes down too, its peers get no FIN or RST.
    Kill {
        id: usize,
        host_goes_down: bool,
    },
    /// The OSD sends one message to each of its partners.
    SendToPartners(usize),
    /// A failure detector's deadline has come.
    PollDetector(usize, usize),
    /// A session's deadline has come.
    Turn(usize, usize),
    /// Bytes arrive at this end of a wire. No bytes stand for the end of the stream.
    Arrive(EndId, Vec<u8>),
}

#[derive(Default)]
struct Osd {
    /// This is `None` while the OSD is not running.
    messenger: Option<Messenger>,
    /// Whether the host is down, so that connections time out instead of being refused.
    host_is_down: bool,
    booted_at: Option<Instant>,
    /// The OSD's sessions, by the peer's id.
    sessions: BTreeMap<usize, SessionEntry>,
    /// The failure detector of each heartbeat peer, with its next deadline.
    detectors: BTreeMap<usize, (FailureDetector, Instant)>,
}

struct Fleet {
    now: Instant,
    /// The scheduled events, in the order of their times and then of their scheduling.
    events: BTreeMap<(Instant, u64), Event>,
    /// The source of unique numbers, for events and sessions.
    serial: u64,
    osds: Vec<Osd>,
    wires: Vec<Wire>,
    rng: fastrand::Rng,
    outcome: Outcome,
}

/// Boots `count` OSDs, kills nine in ten of them within five seconds, and restarts those within a
/// minute.
///
/// # Panics
/// Panics if a running OSD is reported down, if a peer is not up at the end, or if a surviving
/// session loses, repeats or reorders a message.
pub fn mass_restart(count: usize, seed: u64) -> Outcome {
    let (start, osds) = (Instant::now(), (0..count).map(|_| Osd::default()).collect());
    let (events, wires, outcome) = Default::default();
    let rng = fastrand::Rng::with_seed(seed);
    let mut fleet = Fleet { now: start, events, serial: 0, osds, wires, rng, outcome };
    for id in 0..count {
        let [boot, kill, restart] = [(0, 1), (30, 5), (36, 60)]
            .map(|(from, within)| SECOND * from + (SECOND * within).mul_f64(fleet.rng.f64()));
        fleet.schedule(boot, Event::Boot(id));
        if id % 10 > 0 {
            fleet.schedule(kill, Event::Kill { id, host_goes_down: id % 10 == 1 });
            fleet.schedule(restart, Event::Boot(id));
        }
        (1..12).for_each(|n| fleet.schedule(boot + SECOND * 10 * n, Event::SendToPartners(id)));
    }
    while let Some(((at, _), event)) = fleet.events.pop_first()
        && at < start + SECOND * 180
    {
        fleet.now = at;
        fleet.handle(event);
    }
    for id in 0..count {
        assert!(
            fleet.osds[id].detectors.values().all(|(detector, _)| detector.is_up()),
            "a heartbeat peer of osd.{id} is not up"
        );
        fleet.partners(id).for_each(|peer| fleet.check_session(id, peer));
    }
    fleet.outcome
}

fn addr(id: usize) -> EntityAddr {
    EntityAddr::new(([198, 18, (id >> 8) as u8, id as u8], 6800).into(), 0)
}

impl Fleet {
    /// Schedules an event.
    fn schedule(&mut self, after: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((self.now + after, self.serial), event);
    }

    /// Returns the OSDs with which `id` has sessions.
    fn partners(&self, id: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.osds.len();
        PARTNER_DISTANCES
            .into_iter()
            .flat_map(move |step| [id + step, id + count - step])
            .map(move |it| it % count)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Boot(id) => self.boot(id),
            Event::Kill { id, host_goes_down } => {
                let dead = Osd { host_is_down: host_goes_down, ..Osd::default() };
                let killed = std::mem::replace(&mut self.osds[id], dead);
                for end in killed.sessions.into_values().filter_map(|entry| entry.end) {
                    self.close(end, !host_goes_down);
                }
            }
            Event::SendToPartners(id) if self.osds[id].messenger.is_some() => {
                self.partners(id).for_each(|peer| self.send(id, peer));
            }
            Event::SendToPartners(_) => {}
            Event::PollDetector(id, peer) => self.poll_detector(id, peer),
            Event::Turn(id, peer) => self.turn(id, peer),
            Event::Arrive(end, bytes) => self.arrive(end, bytes),
        }
    }

    fn boot(&mut self, id: usize) {
        self.osds[id] = Osd {
            messenger: Some(Messenger::new(id)),
            booted_at: Some(self.now),
            ..Osd::default()
        };
        let all: Vec<_> = (0..self.osds.len() as u32).collect();
        for peer in select_heartbeat_peers(&all, id as u32, HEARTBEAT_PEERS)
            .into_iter()
            .map(|it| it as usize)
        {
            let detector = FailureDetector::new(INTERVAL, GRACE, self.rng.u64(..), self.now);
            self.osds[id].detectors.insert(peer, (detector, self.now));
            self.poll_detector(id, peer);
        }
        self.handle(Event::SendToPartners(id));
    }

    /// Polls a failure detector, and answers its pings. An event from before a restart is ignored.
    fn poll_detector(&mut self, id: usize, peer: usize) {
        let (now, Osd { host_is_down, booted_at, .. }) = (self.now, &self.osds[peer]);
        let (host_is_down, booted_at) = (*host_is_down, *booted_at);
        let Some((detector, due)) =
            self.osds[id].detectors.get_mut(&peer).filter(|(_, due)| *due == now)
        else {
            return;
        };
        while let Some(action) = detector.poll(now) {
            match action {
                Action::Ping(interface, transport) if booted_at.is_some() => {
                    detector.handle_reply(interface, transport)
                }
                Action::Ping(interface, _) if !host_is_down => {
                    detector.handle_failure(interface, Cause::Refused)
                }
                Action::Notify(PeerEvent::Down { .. }) => {
                    // A peer that has just booted may not have been pinged yet.
                    assert!(
                        booted_at.is_none_or(|at| now < at + INTERVAL),
                        "osd.{id} reports osd.{peer} down although it is running"
                    );
                    self.outcome.downs += 1;
                }
                _ => {}
            }
        }
        *due = detector.deadline();
        let after = *due - now;
        self.schedule(after, Event::PollDetector(id, peer));
    }
}
