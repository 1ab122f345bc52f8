//! Two processes and the wires between them. This does the job of the runtime, but takes each step
//! only when it is told to.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::{EntityAddr, EntityType, Error, Event};
use osd_net_msgr::proto::{
    Action, LocalEntity, QueueLimit, Registry, ServerHandshake, Session, SocketAddrs, WantedLink,
};
use osd_net_msgr::{Permit, Policies};

use super::checker::Checker;
use super::network::{End, EndId, Owner, Wire, take_output};
use super::setup::{IDLE_TIMEOUT, Setup};

pub struct World {
    pub now: Instant,
    pub checker: Checker,
    pub wires: Vec<Wire>,
    pub(super) setup: Setup,
    pub(super) nodes: [Node; 2],
    /// A session's index here is its id. It keeps its entry after it has ended.
    pub(super) sessions: Vec<SessionEntry>,
    pub(super) rng: fastrand::Rng,
    /// While this is set, throttles and full sockets delay things at random, and frames repeat.
    pub(super) is_congested: bool,
    /// While this is set, every RDMA probe is lost.
    pub(super) rdma_path_is_down: bool,
    pub(super) latest_qpn: u32,
    /// This is the start of the run, if its steps are printed.
    trace_since: Option<Instant>,
}

/// One process.
pub(super) struct Node {
    pub addr: EntityAddr,
    pub local: Arc<LocalEntity>,
    pub registry: Registry,
}

pub(super) struct SessionEntry {
    pub node: usize,
    session: Option<Session>,
    /// The transport of the session's link.
    pub end: Option<EndId>,
    /// Whether the link is past its handshake, and its bytes so far end with a whole frame.
    at_frame_end: bool,
}

impl Node {
    fn boot(setup: Setup, node: usize, addr: EntityAddr, rng: &mut fastrand::Rng) -> Self {
        let local = Arc::new(setup.boot(node, addr, rng));
        let registry = Registry::new(local.clone(), Policies::new(setup.policy(node)));
        Self { addr, local, registry }
    }
}

impl World {
    pub fn new(seed: u64, setup: Setup, trace: bool) -> Self {
        let (mut rng, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let nodes = [0, 1].map(|node| {
            let addr = EntityAddr::new(([192, 0, 2, node as u8 + 1], 6800).into(), rng.u32(..3));
            Node::boot(setup, node, addr, &mut rng)
        });
        Self {
            now,
            checker: Checker::new(setup),
            wires: Vec::new(),
            setup,
            nodes,
            sessions: Vec::new(),
            rng,
            is_congested: false,
            rdma_path_is_down: false,
            latest_qpn: 0,
            trace_since: trace.then_some(now),
        }
    }

    pub(super) fn trace(&self, what: std::fmt::Arguments<'_>) {
        if let Some(start) = self.trace_since {
            println!("{:>10.3}  {what}", (self.now - start).as_secs_f64());
        }
    }

    pub(super) fn end(&self, id: EndId) -> &End {
        &self.wires[id.wire].ends[id.end]
    }

    pub(super) fn end_mut(&mut self, id: EndId) -> &mut End {
        &mut self.wires[id.wire].ends[id.end]
    }

    /// Returns a session that has not ended.
    pub fn session(&mut self, id: usize) -> &mut Session {
        self.sessions[id].session.as_mut().expect("the session has not ended")
    }

    /// Returns the ids of the sessions that have not ended.
    pub fn live_sessions(&self) -> Vec<usize> {
        (0..self.sessions.len()).filter(|id| self.sessions[*id].session.is_some()).collect()
    }

    /// Returns the node's session, which it begins if it has none and may connect.
    pub fn session_of(&mut self, node: usize) -> Option<usize> {
        if !self.setup.can_connect(node) {
            // A lossy server may have several, and answers on the latest.
            return self.live_sessions().into_iter().rfind(|id| self.sessions[*id].node == node);
        }
        let (registry, peer) = (&self.nodes[node].registry, self.nodes[1 - node].addr);
        if let Some(id) = registry.find((EntityType::OSD, peer)) {
            return Some(id as usize);
        }
        let session = registry.connect((EntityType::OSD, peer), self.rng.u64(..), self.now);
        Some(self.add_session(node, session))
    }

    pub(super) fn add_session(&mut self, node: usize, session: Session) -> usize {
        let id = self.sessions.len();
        self.trace(format_args!("session {id} begins on node {node}"));
        self.nodes[node].registry.insert(id as u64, &session);
        let session = Some(session);
        self.sessions.push(SessionEntry { node, session, end: None, at_frame_end: false });
        id
    }

    /// Sends a message at one of three priorities, if the node has or can begin a session.
    pub fn send(&mut self, node: usize, priority: usize, len: usize) {
        if let Some(id) = self.session_of(node) {
            let message = self.checker.compose(id, priority, len);
            self.session(id).send(message, QueueLimit::Send);
            self.turn(id);
        }
    }

    pub(super) fn remove_session(&mut self, id: usize) {
        self.trace(format_args!("session {id} is gone"));
        self.detach(id);
        let SessionEntry { node, session, .. } = &mut self.sessions[id];
        self.nodes[*node].registry.remove(id as u64, session.take().unwrap().peer_key());
        self.checker.ended(id);
    }

    /// Makes the process lose everything, and come back at the same address.
    pub(super) fn restart(&mut self, node: usize) {
        for id in self.live_sessions() {
            if self.sessions[id].node == node {
                self.remove_session(id);
            }
        }
        self.wires.iter_mut().filter(|it| it.ends[1].node == node).for_each(|it| it.close(1));
        self.nodes[node] = Node::boot(self.setup, node, self.nodes[node].addr, &mut self.rng);
    }

    fn detach(&mut self, session: usize) {
        if let Some(EndId { wire, end }) = self.sessions[session].end.take() {
            self.wires[wire].close(end);
        }
    }

    /// Gives a session a transport, in place of any that it had.
    pub(super) fn attach(&mut self, session: usize, id: EndId) {
        self.detach(session);
        self.trace(format_args!("session {session} takes {id:?}"));
        (self.sessions[session].end, self.sessions[session].at_frame_end) = (Some(id), false);
        let end = self.end_mut(id);
        (end.owner, end.session) = (Owner::Session, Some(session));
    }

    pub fn is_connecting(&self, id: usize) -> bool {
        let session = self.sessions[id].session.as_ref();
        session.is_some_and(|it| matches!(it.wanted_link(), WantedLink::Connect(_)))
    }

    pub(super) fn refuse_connect(&mut self, id: usize) {
        let now = self.now;
        self.session(id).handle_fault(Error::Refused, now);
        self.turn(id);
    }

    /// Gives a connecting session a new wire to the other node. The network changes the banner that
    /// reaches the end `changed_banner`.
    pub fn finish_connect(&mut self, id: usize, changed_banner: Option<usize>) {
        let (node, wire) = (self.sessions[id].node, self.wires.len());
        let local = SocketAddr::new(self.nodes[node].addr.socket().ip(), 40_000);
        let remote = self.nodes[1 - node].addr.socket();
        self.session(id).handle_connected(SocketAddrs { local, remote, starts_on_rdma: false });
        let addrs = SocketAddrs { local: remote, remote: local, starts_on_rdma: false };
        let handshake = ServerHandshake::new(&self.nodes[1 - node].local, addrs, self.now);
        let ends = [
            End { node, ..End::default() },
            End { node: 1 - node, owner: Owner::Handshake(handshake), ..End::default() },
        ];
        self.wires.push(Wire { ends, is_silent: false, is_corrupted: false, changed_banner });
        self.attach(id, EndId { wire, end: 0 });
        self.turn(id);
        self.advance_handshake(wire);
    }

    /// Returns whether [`deliver`](Self::deliver) would do anything.
    pub fn can_deliver(&self, id: EndId) -> bool {
        let end = self.end(id);
        let wants_input = |id: usize| self.sessions[id].session.as_ref().unwrap().wants_input();
        match end.owner {
            Owner::Router(_) => true,
            Owner::Handshake(_) => end.is_readable(),
            Owner::Session => end.is_readable() && end.session.is_some_and(wants_input),
            Owner::Closed => false,
        }
    }

    /// Gives an end's owner up to `max` bytes or an error. A link that waits for the router is
    /// routed instead.
    pub fn deliver(&mut self, id: EndId, max: usize) {
        if !self.can_deliver(id) {
            return;
        }
        let (now, end) = (self.now, self.end_mut(id));
        match std::mem::take(&mut end.owner) {
            Owner::Router(link) => self.route(id, link),
            Owner::Handshake(mut handshake) => {
                let Ok(bytes) = end.read(max) else { return self.wires[id.wire].close(id.end) };
                handshake.link.feed(bytes.into());
                end.owner = Owner::Handshake(handshake);
                self.advance_handshake(id.wire);
            }
            owner => {
                end.owner = owner;
                let session = end.session.unwrap();
                match end.read(max) {
                    Ok(bytes) => self.session(session).link().unwrap().feed(bytes.into()),
                    Err(error) => self.session(session).handle_fault(error, now),
                }
                self.turn(session);
            }
        }
    }

    /// Does all that a session asks for, as its task does whenever anything has happened.
    pub(super) fn turn(&mut self, id: usize) {
        while let SessionEntry { session: Some(session), end, .. } = &mut self.sessions[id] {
            let end = *end;
            if session.is_throttled() && (!self.is_congested || self.rng.u8(..4) > 0) {
                session.admit(Permit::default());
            }
            match session.poll_action(self.now) {
                Some(Action::Throttle) => {}
                Some(Action::Dispatch(message)) => {
                    let is_on_rdma = self.end(end.unwrap()).reads_from_qp;
                    self.checker.dispatched(id, &message, is_on_rdma);
                }
                Some(Action::Event(event)) => self.handle_event(id, &event),
                Some(Action::Upgrade(action)) => self.handle_upgrade(end.unwrap(), action),
                Some(Action::FellBack(reason)) => {
                    self.trace(format_args!("session {id} stays on TCP: {reason}"));
                    self.end_mut(end.unwrap()).has_fallen_back = true;
                    self.checker.totals.fallbacks += 1;
                }
                Some(Action::Fault(error)) => {
                    let last_bytes = take_output(session.link().unwrap(), usize::MAX);
                    session.handle_fault(error, self.now);
                    self.write_to_wire(end.unwrap(), &last_bytes);
                }
                None => {
                    session.frame_output(self.now);
                    let has_changed = session.handle_timeout(self.now);
                    if session.wanted_link() != WantedLink::Current {
                        self.detach(id);
                    }
                    if !(self.write_output(id) || has_changed) {
                        return;
                    }
                }
            }
        }
    }

    fn handle_event(&mut self, id: usize, event: &Event) {
        self.trace(format_args!("session {id}: {event:?}"));
        let (peer, SessionEntry { node, end, .. }) = (self.session(id).peer(), &self.sessions[id]);
        let (wire, peer_session) =
            (end.map(|it| &self.wires[it.wire]), end.and_then(|it| self.end(it.peer()).session));
        self.checker.event(id, event, peer_session);
        match (event, wire) {
            (Event::Interrupted(error) | Event::Closed(error), Some(wire)) => {
                self.checker.link_failed(error, wire);
            }
            (Event::Connected | Event::Accepted | Event::Resumed, Some(wire)) => {
                let has_accepted = end.is_some_and(|it| it.end == 1);
                self.checker.link_ready(&peer.unwrap(), 1 - node, has_accepted, wire);
            }
            _ => {}
        }
        if event.is_final() {
            self.remove_session(id);
        }
    }

    /// Writes a session's output to its wire. Returns whether the session may have more.
    fn write_output(&mut self, id: usize) -> bool {
        let SessionEntry { session: Some(session), end: Some(end), at_frame_end, .. } =
            &mut self.sessions[id]
        else {
            return false;
        };
        let (end, is_ready, link) = (*end, session.is_ready(), session.link().unwrap());
        let is_socket_full = self.is_congested && self.rng.u8(..4) == 0;
        let bytes =
            take_output(link, if is_socket_full { self.rng.usize(..300) } else { usize::MAX });
        let wrote_all = link.output().is_empty();
        let are_whole_frames = std::mem::replace(at_frame_end, is_ready && wrote_all) && wrote_all;
        self.write_to_wire(end, &bytes);
        // No stream repeats frames, but a peer that replays too much looks just like this. A repeated
        // encrypted frame, or step of an upgrade, fails the link, and so is kept rare.
        let is_harmless = !self.setup.is_secure() && !self.setup.can_upgrade();
        let one_in = if is_harmless { 20 } else { 100 };
        if are_whole_frames && !bytes.is_empty() && self.is_congested && self.rng.u8(..one_in) == 0
        {
            self.wires[end.wire].is_corrupted |= !is_harmless;
            self.write_to_wire(end, &bytes);
        }
        wrote_all && !bytes.is_empty()
    }

    pub(super) fn write_to_wire(&mut self, from: EndId, bytes: &[u8]) {
        self.checker.written(bytes);
        self.wires[from.wire].write(from.end, bytes);
    }

    pub(super) fn pass_time(&mut self, time: Duration) {
        self.now += time;
        self.live_sessions().into_iter().for_each(|id| self.turn(id));
        (0..self.wires.len()).for_each(|wire| self.advance_handshake(wire));
    }

    /// Does all that can be done without time passing.
    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            let ends = (0..self.wires.len()).flat_map(|wire| [0, 1].map(|end| EndId { wire, end }));
            if let Some(id) = ends.clone().find(|id| self.can_deliver(*id)) {
                self.deliver(id, usize::MAX);
            } else if let Some(id) = ends.clone().find(|id| self.can_finish_qp_step(*id)) {
                self.finish_qp_step(id, false);
            } else if let Some(id) = (0..self.sessions.len()).find(|id| self.is_connecting(*id)) {
                self.now += Duration::from_micros(1);
                self.finish_connect(id, None);
            } else {
                return;
            }
        }
        panic!("the two sides keep each other busy for ever");
    }

    /// Lets time pass without faults until `is_done`. Returns whether that happened in time.
    pub(super) fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> bool {
        let deadline = self.now + 4 * IDLE_TIMEOUT;
        self.is_congested = false;
        self.pass_time(Duration::ZERO);
        loop {
            self.settle();
            if is_done(self) || self.now >= deadline {
                return is_done(self);
            }
            let timers = self.sessions.iter().filter_map(|it| it.session.as_ref()?.deadline());
            let wait = timers.min().unwrap_or(deadline).saturating_duration_since(self.now);
            self.pass_time(wait.max(Duration::from_millis(1)));
        }
    }
}
