//! Two processes, the wires between them, and a driver that moves only when it is told to.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::{EntityAddr, EntityName, EntityType, Error, Policy};
use osd_net_msgr::engine::{
    Account, Action, Applicant, Ends, Incoming, Link, Local, Need, Permit, Session, Settings,
    Verdict,
};

use super::Judge;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Node 0 is the client, where there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Peers,
    LosslessClient,
    LossyClient,
}

pub struct World {
    pub now: Instant,
    pub scenario: Scenario,
    pub judge: Judge,
    pub wires: Vec<Wire>,
    pub slots: Vec<Slot>,
    pub rng: fastrand::Rng,
    /// While it is set, throttles and full sockets hold things up at random.
    pub congested: bool,
    nodes: [Node; 2],
    trace: Option<Instant>,
}

struct Node {
    addr: EntityAddr,
    policy: Policy,
    local: Arc<Local>,
    latest: Option<usize>,
}

/// A session, with what its driver would know.
pub struct Slot {
    pub node: usize,
    pub session: Option<Session>,
    /// A wire, and a side of it.
    plug: Option<(usize, usize)>,
    /// Whether all that it has put on its link ends with a whole frame, and is past the handshake.
    at_frame_end: bool,
}

/// Side 0 dialled.
pub struct Wire {
    pub sides: [Side; 2],
    /// Nothing passes, and neither side is told.
    pub silent: bool,
}

pub struct Side {
    node: usize,
    holder: Holder,
    /// The session that has or had it.
    session: Option<usize>,
    pub arriving: VecDeque<u8>,
    /// After what is arriving, it will find the wire broken.
    pub broken: bool,
}

enum Holder {
    Incoming(Box<Incoming>),
    Applicant(Applicant),
    Session,
    Nobody,
}

impl World {
    pub fn new(seed: u64, scenario: Scenario, trace: bool) -> Self {
        let (mut rng, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let policies = match scenario {
            Scenario::Peers => [Policy::lossless_peer(); 2],
            Scenario::LosslessClient => [Policy::lossless_client(), Policy::stateful_server()],
            Scenario::LossyClient => [Policy::lossy_client(), Policy::stateless_server()],
        };
        let nodes = [0, 1].map(|node| {
            let addr = EntityAddr::new(([192, 0, 2, node as u8 + 1], 6800).into(), rng.u32(..3));
            Node {
                addr,
                policy: policies[node],
                local: boot(node, addr, scenario, &mut rng),
                latest: None,
            }
        });
        let (judge, wires, slots) = Default::default();
        Self {
            now,
            scenario,
            judge,
            wires,
            slots,
            rng,
            congested: false,
            nodes,
            trace: trace.then_some(now),
        }
    }

    pub fn say(&self, what: std::fmt::Arguments<'_>) {
        if let Some(start) = self.trace {
            println!("{:>10.3}  {what}", (self.now - start).as_secs_f64());
        }
    }

    pub fn live(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|slot| self.slots[*slot].session.is_some()).collect()
    }

    pub fn can_dial(&self, node: usize) -> bool {
        node == 0 || self.scenario == Scenario::Peers
    }

    /// The node's session, which it begins if it has none and may dial.
    pub fn session_of(&mut self, node: usize) -> Option<usize> {
        let Node { policy, local, latest, .. } = &self.nodes[node];
        let live = latest.filter(|slot| self.slots[*slot].session.is_some());
        if live.is_some() || !self.can_dial(node) {
            return live;
        }
        let peer = (EntityType::OSD, self.nodes[1 - node].addr);
        let session = Session::dial(local.clone(), *policy, peer, self.rng.u64(..), self.now);
        Some(self.add(node, session))
    }

    fn add(&mut self, node: usize, session: Session) -> usize {
        self.slots.push(Slot { node, session: Some(session), plug: None, at_frame_end: false });
        self.say(format_args!("session {} begins on node {node}", self.slots.len() - 1));
        *self.nodes[node].latest.insert(self.slots.len() - 1)
    }

    pub fn send(&mut self, node: usize, lane: usize, len: usize) {
        if let Some(slot) = self.session_of(node) {
            let message = self.judge.compose(slot, lane, len);
            self.slots[slot].session.as_mut().unwrap().send(message, Account::Sent);
            self.turn(slot);
        }
    }

    pub fn end(&mut self, slot: usize) {
        self.say(format_args!("session {slot} is gone"));
        self.unplug(slot);
        self.slots[slot].session = None;
        self.judge.ended(slot);
        // A lossy server may have several.
        let node = self.slots[slot].node;
        self.nodes[node].latest = self.live().into_iter().rfind(|it| self.slots[*it].node == node);
    }

    /// The process loses everything, and comes back at the same address.
    pub fn restart(&mut self, node: usize) {
        self.live().into_iter().for_each(|slot| {
            if self.slots[slot].node == node {
                self.end(slot)
            }
        });
        for wire in 0..self.wires.len() {
            if self.wires[wire].sides[1].node == node {
                self.close(wire, 1);
            }
        }
        self.nodes[node].local = boot(node, self.nodes[node].addr, self.scenario, &mut self.rng);
    }

    fn unplug(&mut self, slot: usize) {
        if let Some((wire, side)) = self.slots[slot].plug.take() {
            self.close(wire, side);
        }
    }

    fn plug(&mut self, slot: usize, wire: usize, side: usize) {
        self.unplug(slot);
        self.say(format_args!("session {slot} takes side {side} of wire {wire}"));
        (self.slots[slot].plug, self.slots[slot].at_frame_end) = (Some((wire, side)), false);
        let side = &mut self.wires[wire].sides[side];
        (side.holder, side.session) = (Holder::Session, Some(slot));
    }

    fn close(&mut self, wire: usize, side: usize) {
        let wire = &mut self.wires[wire];
        wire.sides[side].holder = Holder::Nobody;
        wire.sides[1 - side].broken |= !wire.silent;
    }

    pub fn is_dialling(&self, slot: usize) -> bool {
        self.slots[slot].session.as_ref().is_some_and(|it| matches!(it.need(), Need::Dial(_)))
    }

    pub fn complete_dial(&mut self, slot: usize, refused: bool) {
        let (node, now) = (self.slots[slot].node, self.now);
        let session = self.slots[slot].session.as_mut().unwrap();
        if refused {
            session.link_failed(Error::Refused, now);
            return self.turn(slot);
        }
        let local = SocketAddr::new(self.nodes[node].addr.socket().ip(), 40_000);
        let remote = self.nodes[1 - node].addr.socket();
        session.dialled(Ends { local, remote, on_fabric: false });
        let ends = Ends { local: remote, remote: local, on_fabric: false };
        let incoming = Holder::Incoming(Incoming::new(&self.nodes[1 - node].local, ends, now));
        let side = |node, holder| Side {
            node,
            holder,
            session: None,
            arriving: VecDeque::new(),
            broken: false,
        };
        self.wires.push(Wire {
            sides: [side(node, Holder::Nobody), side(1 - node, incoming)],
            silent: false,
        });
        self.plug(slot, self.wires.len() - 1, 0);
        self.turn(slot);
        self.advance_incoming(self.wires.len() - 1);
    }

    pub fn is_in_use(&self, wire: usize) -> bool {
        self.wires[wire].sides.iter().any(|side| !matches!(side.holder, Holder::Nobody))
    }

    /// Whether [`carry`](Self::carry) would do anything.
    pub fn can_carry(&self, wire: usize, side: usize) -> bool {
        let at = &self.wires[wire].sides[side];
        let has_news = !at.arriving.is_empty() || at.broken;
        match at.holder {
            Holder::Applicant(_) => true,
            Holder::Incoming(_) => has_news,
            Holder::Session => {
                has_news && self.slots[at.session.unwrap()].session.as_ref().unwrap().wants_input()
            }
            Holder::Nobody => false,
        }
    }

    /// Gives a side up to `most` of its bytes, or the news of a break, or its turn to be routed.
    pub fn carry(&mut self, wire: usize, side: usize, most: usize) {
        if !self.can_carry(wire, side) {
            return;
        }
        let at = &mut self.wires[wire].sides[side];
        if let Holder::Applicant(_) = at.holder {
            return self.route(wire);
        }
        let bytes: Vec<u8> = at.arriving.drain(..most.min(at.arriving.len())).collect();
        match (&mut at.holder, at.session) {
            (Holder::Incoming(_), _) if bytes.is_empty() => self.close(wire, side),
            (Holder::Incoming(incoming), _) => {
                incoming.link.feed(bytes.into());
                self.advance_incoming(wire);
            }
            (_, slot) => {
                let session = self.slots[slot.unwrap()].session.as_mut().unwrap();
                if bytes.is_empty() {
                    session.link_failed(Error::PeerClosed, self.now);
                } else {
                    session.link().unwrap().feed(bytes.into());
                }
                self.turn(slot.unwrap());
            }
        }
    }

    fn advance_incoming(&mut self, wire: usize) {
        let side = &mut self.wires[wire].sides[1];
        let mut incoming = match std::mem::replace(&mut side.holder, Holder::Nobody) {
            Holder::Incoming(incoming) => incoming,
            other => return side.holder = other,
        };
        let advanced = incoming.advance(&self.nodes[side.node].local, self.now);
        self.wires[wire].put(1, &drain(&mut incoming.link, usize::MAX));
        match advanced {
            Ok(()) => {
                self.wires[wire].sides[1].holder =
                    incoming.apply().map_or_else(Holder::Incoming, Holder::Applicant)
            }
            Err(_) => self.close(wire, 1),
        }
    }

    fn route(&mut self, wire: usize) {
        let side = &mut self.wires[wire].sides[1];
        let (node, now) = (side.node, self.now);
        let Holder::Applicant(mut applicant) = std::mem::replace(&mut side.holder, Holder::Nobody)
        else {
            return;
        };
        let existing = self.nodes[node].latest.filter(|_| self.scenario != Scenario::LossyClient);
        if let Some(slot) = existing
            && let Some(session) = &mut self.slots[slot].session
        {
            self.judge.totals.races +=
                u64::from(session.need() != Need::Nothing && !session.is_open());
            let verdict = session.offer(applicant, now);
            if let Verdict::Taken = verdict {
                self.plug(slot, wire, 1);
            }
            self.turn(slot);
            match verdict {
                Verdict::Taken => return,
                Verdict::Stale => return self.close(wire, 1),
                Verdict::Answered(incoming) => return self.go_on(wire, incoming),
                Verdict::Superseded(back) => applicant = back,
            }
        }
        let Node { policy, local, .. } = &self.nodes[node];
        match Session::accept(local.clone(), *policy, applicant, self.rng.u64(..), now) {
            Ok(session) => {
                let slot = self.add(node, session);
                self.plug(slot, wire, 1);
                self.turn(slot);
            }
            Err(incoming) => self.go_on(wire, incoming),
        }
    }

    fn go_on(&mut self, wire: usize, incoming: Box<Incoming>) {
        self.say(format_args!("the request on wire {wire} is turned down"));
        self.wires[wire].sides[1].holder = Holder::Incoming(incoming);
        self.advance_incoming(wire);
    }

    /// What a driver does for a session whenever anything has happened.
    pub fn turn(&mut self, slot: usize) {
        while let Some(session) = &mut self.slots[slot].session {
            if session.awaits_admission() && (!self.congested || self.rng.u8(..4) > 0) {
                session.admit(Permit::default());
            }
            match session.poll(self.now) {
                Some(Action::Deliver(message)) => self.judge.delivered(slot, &message),
                Some(Action::Event(event)) => {
                    self.say(format_args!("session {slot}: {event:?}"));
                    let across = self.slots[slot]
                        .plug
                        .and_then(|(wire, side)| self.wires[wire].sides[1 - side].session);
                    self.judge.event(slot, &event, across, self.scenario == Scenario::LossyClient);
                    if event.is_final() {
                        self.end(slot);
                    }
                }
                Some(_) => {}
                None => {
                    let has_news = session.flush(self.now);
                    if session.need() != Need::Keep {
                        self.unplug(slot);
                    }
                    if !(self.write(slot) || has_news) {
                        return;
                    }
                }
            }
        }
    }

    /// Says whether the session may have more to write.
    fn write(&mut self, slot: usize) -> bool {
        let Slot { session: Some(session), plug: Some((wire, side)), at_frame_end, .. } =
            &mut self.slots[slot]
        else {
            return false;
        };
        let is_open = session.is_open();
        let link = session.link().unwrap();
        let most = if self.congested && self.rng.u8(..4) == 0 {
            self.rng.usize(..300)
        } else {
            usize::MAX
        };
        let (bytes, all_went) = (drain(link, most), link.output().is_empty());
        self.wires[*wire].put(*side, &bytes);
        // No stream repeats frames, but a peer that replays too much looks just like this.
        if *at_frame_end && all_went && self.congested && self.rng.u8(..20) == 0 {
            self.wires[*wire].put(*side, &bytes);
        }
        *at_frame_end = is_open && all_went;
        all_went && !bytes.is_empty()
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
        self.live().into_iter().for_each(|slot| self.turn(slot));
        (0..self.wires.len()).for_each(|wire| self.advance_incoming(wire));
    }

    /// Does all that can be done without time passing.
    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            let mut sides = (0..self.wires.len()).flat_map(|wire| [(wire, 0), (wire, 1)]);
            if let Some((wire, side)) = sides.find(|(wire, side)| self.can_carry(*wire, *side)) {
                self.carry(wire, side, usize::MAX);
            } else if let Some(slot) = (0..self.slots.len()).find(|slot| self.is_dialling(*slot)) {
                self.now += Duration::from_micros(1);
                self.complete_dial(slot, false);
            } else {
                return;
            }
        }
        panic!("the two sides keep each other busy for ever");
    }

    /// Lets time pass without faults until `is_well`. Says whether that came to be in time.
    pub fn recover(&mut self, is_well: impl Fn(&Self) -> bool) -> bool {
        let deadline = self.now + 4 * IDLE_TIMEOUT;
        self.congested = false;
        self.pass_time(Duration::ZERO);
        loop {
            self.settle();
            if is_well(self) || self.now >= deadline {
                return is_well(self);
            }
            let next = self.slots.iter().filter_map(|slot| slot.session.as_ref()?.deadline()).min();
            self.pass_time(
                next.unwrap_or(deadline)
                    .saturating_duration_since(self.now)
                    .max(Duration::from_millis(1)),
            );
        }
    }
}

impl Wire {
    fn put(&mut self, from: usize, bytes: &[u8]) {
        let to = &mut self.sides[1 - from];
        if !self.silent && !to.broken {
            to.arriving.extend(bytes);
        }
    }
}

fn drain(link: &mut Link, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; most.min(link.output().len())];
    link.output().move_to(&mut bytes);
    bytes
}

/// A process that counts from the start again, as Ceph's do. One in five speaks msgr2.0.
fn boot(node: usize, addr: EntityAddr, scenario: Scenario, rng: &mut fastrand::Rng) -> Arc<Local> {
    // A stateful server may give a client up after this long, which is not what is tested.
    let is_patient = node == 1 && scenario == Scenario::LosslessClient;
    let settings = Settings {
        idle_timeout: if is_patient { IDLE_TIMEOUT * 10_000 } else { IDLE_TIMEOUT },
        keepalive_interval: IDLE_TIMEOUT / 3,
        frame_timeout: IDLE_TIMEOUT / 2,
        initial_backoff: Duration::from_millis(20),
        max_backoff: Duration::from_secs(2),
        send_queue_bytes: [1 << 10, 1 << 20][rng.usize(..2)],
        ..Settings::default()
    };
    let mut local = Local::new(EntityName::osd(node as u32), settings, 0, 1);
    local.bound.set(addr).unwrap();
    if rng.u8(..5) == 0 {
        local.banner.supported = 0;
    }
    Arc::new(local)
}
