//! The runtime's part in the fleet. It gives sessions their wires, and checks what they dispatch.
//!
//! An OSD has one session with each partner, and uses the partner's id as the session's id.

use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::{EntityName, EntityType, Error, Event as SessionEvent, Message, Policy};
use osd_net_msgr::proto::{
    AcceptedLink, Action, LinkDecision, LocalEntity, QueueLimit, Registry, Route, ServerHandshake,
    Session, Settings, SocketAddrs, WantedLink,
};
use osd_net_msgr::{Permit, Policies};

use super::{Event, Fleet, addr};
use crate::sim::network::{EndId, take_output};

const LATENCY: Duration = Duration::from_micros(200);

/// The messenger of an OSD that is running.
pub(super) struct Messenger {
    local: Arc<LocalEntity>,
    registry: Registry,
}

/// One OSD's session with another.
pub(super) struct SessionEntry {
    session: Session,
    /// The transport of the session's link.
    pub end: Option<EndId>,
    connect_attempt: u64,
    turn_at: Option<Instant>,
    /// The `tid` of the next message to send. Its high half names this session.
    next_out: u64,
    /// The `tid` that the next message from the peer must have.
    next_in: Option<u64>,
}

/// One TCP connection. End 0 connected, and end 1 accepted.
pub(super) struct Wire {
    osds: [usize; 2],
    /// This owns end 1 until a session takes it.
    handshake: Option<Box<ServerHandshake>>,
    is_closed: [bool; 2],
}

impl Messenger {
    pub(super) fn new(id: usize) -> Self {
        let local =
            Arc::new(LocalEntity::new(EntityName::osd(id as u32), Settings::default(), 0, 1));
        assert!(local.set_addrs(addr(id).into()));
        let registry = Registry::new(local.clone(), Policies::new(Policy::lossless_peer()));
        Self { local, registry }
    }
}

impl Fleet {
    fn registry(&mut self, id: usize) -> &mut Registry {
        &mut self.osds[id].messenger.as_mut().unwrap().registry
    }

    fn entry(&mut self, id: usize, peer: usize) -> &mut SessionEntry {
        self.osds[id].sessions.get_mut(&peer).unwrap()
    }

    fn add_session(&mut self, id: usize, peer: usize, session: Session) {
        self.serial += 1;
        self.registry(id).insert(peer as u64, &session);
        let entry = SessionEntry {
            session,
            end: None,
            connect_attempt: 0,
            turn_at: None,
            next_out: self.serial << 32,
            next_in: None,
        };
        self.osds[id].sessions.insert(peer, entry);
    }

    pub(super) fn send(&mut self, id: usize, peer: usize) {
        let (key, now) = ((EntityType::OSD, addr(peer)), self.now);
        if self.registry(id).find(key).is_none() {
            let seed = self.rng.u64(..);
            let session = self.registry(id).connect(key, seed, now);
            self.add_session(id, peer, session);
        }
        let entry = self.entry(id, peer);
        entry.session.send(Message::new(0).with_tid(entry.next_out), QueueLimit::Send);
        entry.next_out += 1;
        self.turn(id, peer);
    }

    pub(super) fn check_session(&self, id: usize, peer: usize) {
        let (ours, theirs) = (&self.osds[id].sessions[&peer], &self.osds[peer].sessions[&id]);
        assert!(ours.session.is_ready(), "osd.{id} has no link to osd.{peer}");
        let has_sent = ours.next_out as u32 > 0;
        assert_eq!(
            theirs.next_in,
            has_sent.then_some(ours.next_out),
            "osd.{peer} lacks messages of osd.{id}"
        );
    }

    /// Closes one end of a wire. The other end learns of that only if a FIN is sent.
    pub(super) fn close(&mut self, end: EndId, sends_fin: bool) {
        if !std::mem::replace(&mut self.wires[end.wire].is_closed[end.end], true) && sends_fin {
            self.schedule(LATENCY, Event::Arrive(end.peer(), Vec::new()));
        }
    }

    fn write(&mut self, from: EndId, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.schedule(LATENCY, Event::Arrive(from.peer(), bytes));
        }
    }

    /// Gives a session a transport or none, and closes the one that it had.
    fn set_end(&mut self, id: usize, peer: usize, end: Option<EndId>) {
        if let Some(old) = std::mem::replace(&mut self.entry(id, peer).end, end) {
            self.close(old, true);
        }
    }

    /// Does all that a session asks for.
    pub(super) fn turn(&mut self, id: usize, peer: usize) {
        let now = self.now;
        while let Some(entry) = self.osds[id].sessions.get_mut(&peer) {
            match entry.session.poll_action(now) {
                Some(Action::Throttle) => entry.session.admit(Permit::default()),
                Some(Action::Dispatch(Message { tid, .. })) => {
                    let expected = entry.next_in.unwrap_or(tid >> 32 << 32);
                    assert_eq!(tid, expected, "lost, repeated or out of order");
                    entry.next_in = Some(tid + 1);
                    self.outcome.delivered += 1;
                }
                Some(Action::Event(SessionEvent::Closed(reason))) => {
                    panic!("a lossless session closed: {reason}")
                }
                Some(Action::Event(SessionEvent::Reset)) => {
                    self.outcome.resets += 1;
                    self.set_end(id, peer, None);
                    self.osds[id].sessions.remove(&peer);
                    self.registry(id).remove(peer as u64, (EntityType::OSD, addr(peer)));
                }
                Some(_) => {}
                None => {
                    entry.session.frame_output(now);
                    if !entry.session.handle_timeout(now) && !self.supply_link(id, peer) {
                        return self.end_turn(id, peer);
                    }
                }
            }
        }
    }

    /// Drops or connects a transport, as the session wants. Returns whether the session was told
    /// the outcome of an attempt to connect.
    fn supply_link(&mut self, id: usize, peer: usize) -> bool {
        let (now, wanted) = (self.now, self.entry(id, peer).session.wanted_link());
        if wanted != WantedLink::Current {
            self.set_end(id, peer, None);
        }
        let WantedLink::Connect(attempt) = wanted else { return false };
        if std::mem::replace(&mut self.entry(id, peer).connect_attempt, attempt) == attempt
            || self.osds[peer].host_is_down
        {
            return false;
        }
        self.outcome.max_connect_attempts = self.outcome.max_connect_attempts.max(attempt);
        let Some(listener) = &self.osds[peer].messenger else {
            self.entry(id, peer).session.handle_fault(Error::Refused, now);
            return true;
        };
        let addrs = |[local, remote]: [usize; 2]| SocketAddrs {
            local: addr(local).socket(),
            remote: addr(remote).socket(),
            starts_on_rdma: false,
        };
        let handshake = Some(ServerHandshake::new(&listener.local, addrs([peer, id]), now));
        self.wires.push(Wire { osds: [id, peer], handshake, is_closed: [false; 2] });
        self.entry(id, peer).session.handle_connected(addrs([id, peer]));
        self.set_end(id, peer, Some(EndId { wire: self.wires.len() - 1, end: 0 }));
        true
    }

    /// Writes the session's output, and schedules a turn for its deadline.
    fn end_turn(&mut self, id: usize, peer: usize) {
        let (now, entry) = (self.now, self.entry(id, peer));
        let is_earlier = |due: &Instant| entry.turn_at.is_none_or(|at| at <= now || *due < at);
        let due = entry.session.deadline().filter(is_earlier);
        entry.turn_at = due.or(entry.turn_at);
        if let (Some(end), Some(link)) = (entry.end, entry.session.link()) {
            let bytes = take_output(link, usize::MAX);
            self.write(end, bytes);
        }
        due.into_iter().for_each(|due| self.schedule(due - now, Event::Turn(id, peer)));
    }

    /// Gives bytes to the owner of an end. No bytes stand for the end of the stream.
    pub(super) fn arrive(&mut self, at: EndId, bytes: Vec<u8>) {
        let (now, wire) = (self.now, &mut self.wires[at.wire]);
        let (id, peer) = (wire.osds[at.end], wire.osds[1 - at.end]);
        let handshake = wire.handshake.take_if(|_| at.end == 1);
        if wire.is_closed[at.end] || self.osds[id].messenger.is_none() {
            // A host that has lost the socket resets it.
            wire.is_closed[at.end] = bytes.is_empty();
            return self.close(at, !self.osds[id].host_is_down);
        }
        match handshake {
            Some(_) if bytes.is_empty() => self.close(at, true),
            Some(mut handshake) => {
                handshake.link.feed(bytes.into());
                self.advance_handshake(at, handshake);
            }
            None => {
                let session = &mut self.entry(id, peer).session;
                match session.link().filter(|_| !bytes.is_empty()) {
                    Some(link) => link.feed(bytes.into()),
                    None => session.handle_fault(Error::PeerClosed, now),
                }
                self.turn(id, peer);
            }
        }
    }

    fn advance_handshake(&mut self, at: EndId, mut handshake: Box<ServerHandshake>) {
        let messenger = self.osds[self.wires[at.wire].osds[1]].messenger.as_ref().unwrap();
        let outcome = handshake.advance(&messenger.local, self.now);
        self.write(at, take_output(&mut handshake.link, usize::MAX));
        match outcome.map(|()| handshake.finish()) {
            Ok(Ok(link)) => self.route(at, link),
            Ok(Err(handshake)) => self.wires[at.wire].handshake = Some(handshake),
            Err(_) => self.close(at, true),
        }
    }

    fn route(&mut self, at: EndId, link: AcceptedLink) {
        let (now, seed, [peer, id]) = (self.now, self.rng.u64(..), self.wires[at.wire].osds);
        let decision = match self.registry(id).route(link, seed, now) {
            Route::Existing(_, link) => {
                self.entry(id, peer).session.handle_accepted_link(link, now)
            }
            Route::New(session) => {
                self.add_session(id, peer, *session);
                LinkDecision::Taken
            }
            Route::Reset(handshake) => LinkDecision::Rejected(handshake),
            Route::Refused(_, error) => panic!("an OSD has few sessions: {error}"),
        };
        match decision {
            LinkDecision::Taken => self.set_end(id, peer, Some(at)),
            LinkDecision::Dropped => self.close(at, true),
            LinkDecision::Rejected(handshake) => self.advance_handshake(at, handshake),
            LinkDecision::SessionEnded(link) => {
                self.turn(id, peer);
                self.route(at, link);
            }
        }
        self.turn(id, peer);
    }
}
