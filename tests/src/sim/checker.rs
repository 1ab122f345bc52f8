//! The guarantees. The checker knows sessions only by their ids. It sees what an embedder would,
//! and what the network would.

use std::collections::{HashMap, HashSet};

use osd_net::{EntityName, Error, Event, Message, Mode, Priority};
use osd_net_msgr::proto::PeerInfo;

use super::network::Wire;
use super::setup::{Auth, Rdma, Setup};
use crate::numbered;

const PRIORITIES: [Priority; 3] = [Priority::LOW, Priority::DEFAULT, Priority::HIGH];

/// Every message has these bytes as its front segment. In secure mode no wire may carry them.
const PLAINTEXT: &[u8] = b"this is plaintext";

/// What has happened over some runs. A test uses it to show that its faults really struck.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub delivered: u64,
    pub delivered_encrypted: u64,
    pub delivered_on_rdma: u64,
    pub resumed: u64,
    pub resets: u64,
    pub races: u64,
    /// The links that failed over a checksum.
    pub corrupt: u64,
    /// The links that failed over a signature or a GCM tag.
    pub tampered: u64,
    pub timeouts: u64,
    pub intruders: u64,
    pub upgrades: u64,
    pub fallbacks: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            delivered: self.delivered + other.delivered,
            delivered_encrypted: self.delivered_encrypted + other.delivered_encrypted,
            delivered_on_rdma: self.delivered_on_rdma + other.delivered_on_rdma,
            resumed: self.resumed + other.resumed,
            resets: self.resets + other.resets,
            races: self.races + other.races,
            corrupt: self.corrupt + other.corrupt,
            tampered: self.tampered + other.tampered,
            timeouts: self.timeouts + other.timeouts,
            intruders: self.intruders + other.intruders,
            upgrades: self.upgrades + other.upgrades,
            fallbacks: self.fallbacks + other.fallbacks,
        }
    }
}

pub struct Checker {
    setup: Setup,
    /// The messages of each sending session and priority, which must arrive in order.
    streams: HashMap<(usize, usize), Stream>,
    /// The session at the other end of each session's latest link.
    peers: HashMap<usize, usize>,
    /// The sessions that a message has reached or come from.
    have_talked: HashSet<usize>,
    ended: Vec<usize>,
    pub totals: Totals,
}

#[derive(Default)]
struct Stream {
    sent: Vec<Message>,
    delivered: usize,
}

impl Checker {
    pub(super) fn new(setup: Setup) -> Self {
        let (streams, peers, have_talked, ended, totals) = Default::default();
        Self { setup, streams, peers, have_talked, ended, totals }
    }

    /// Returns the next message of a stream. Its `tid` names the stream.
    pub(super) fn compose(&mut self, session: usize, priority: usize, len: usize) -> Message {
        let stream = self.streams.entry((session, priority)).or_default();
        let tid = (session << 32 | priority << 24 | stream.sent.len()) as u64;
        let message =
            numbered::message(tid, len).with_priority(PRIORITIES[priority]).with_front(PLAINTEXT);
        stream.sent.push(message.clone());
        message
    }

    pub(super) fn dispatched(&mut self, session: usize, message: &Message, is_on_rdma: bool) {
        let (sender, priority) = ((message.tid >> 32) as usize, (message.tid >> 24) as u8 as usize);
        assert_eq!(self.peers.get(&session), Some(&sender), "a message crossed between sessions");
        let stream = self.streams.get_mut(&(sender, priority)).expect("a message that was sent");
        assert_eq!(
            stream.sent.get(stream.delivered),
            Some(message),
            "lost, changed, repeated or out of order"
        );
        stream.delivered += 1;
        self.have_talked.extend([sender, session]);
        self.totals.delivered += 1;
        self.totals.delivered_encrypted += u64::from(self.setup.is_secure());
        self.totals.delivered_on_rdma += u64::from(is_on_rdma);
    }

    pub(super) fn written(&self, bytes: &[u8]) {
        let has_plaintext = || bytes.windows(PLAINTEXT.len()).any(|it| it == PLAINTEXT);
        assert!(!(self.setup.is_secure() && has_plaintext()), "secure mode sent plaintext");
    }

    /// Checks an event. `peer` is the session at the other end of the link, if there is one.
    pub(super) fn event(&mut self, session: usize, event: &Event, peer: Option<usize>) {
        match event {
            Event::Connected | Event::Accepted => {
                assert!(self.peers.insert(session, peer.unwrap()).is_none(), "it began twice");
            }
            Event::Resumed => {
                // If the first handshake was cut, the session may go on with the peer's successor.
                let before = self.peers.insert(session, peer.unwrap());
                let has_talked = self.have_talked.contains(&session);
                assert!(before == peer || !has_talked, "a restart went unnoticed");
                self.totals.resumed += 1;
            }
            Event::Interrupted(Error::Corrupt(_)) => self.totals.corrupt += 1,
            Event::Interrupted(Error::Tampered) => self.totals.tampered += 1,
            Event::Interrupted(Error::TimedOut { .. }) => self.totals.timeouts += 1,
            Event::Reset => {
                assert!(self.is_orphan(session), "a session was reset while its peer still had it");
                self.totals.resets += 1;
            }
            Event::Closed(reason) => {
                assert!(self.setup.is_lossy(), "a lossless session closed: {reason}");
            }
            _ => {}
        }
    }

    /// Checks what a link's handshake has established about the node `peer_node`.
    pub(super) fn link_ready(
        &self,
        peer: &PeerInfo,
        peer_node: usize,
        accepted: bool,
        wire: &Wire,
    ) {
        let name = EntityName::osd(peer_node as u32);
        assert_eq!(peer.name, name);
        let Auth::Cephx(mode) = self.setup.auth else { return assert_eq!(peer.mode, Mode::Crc) };
        assert_eq!(peer.mode, mode);
        if accepted {
            assert_eq!(peer.principal.as_ref().map(|it| it.name()), Some(name.to_string()));
        }
        // A flipped bit could have undone the change.
        let is_changed = wire.changed_banner.is_some() && !wire.is_corrupted;
        assert!(!is_changed, "cephx did not notice a changed banner");
    }

    /// Checks the cause of a link's failure. A link that the network has only delayed or cut must
    /// show no fault of the peer's, and RDMA may fail a link only if it is required.
    pub(super) fn link_failed(&self, error: &Error, wire: &Wire) {
        let is_expected = match error {
            Error::PeerClosed | Error::HandshakeCut | Error::TimedOut { .. } => true,
            Error::Rdma(_) => self.setup.rdma == Rdma::Required,
            Error::Tampered => wire.changed_banner.is_some(),
            _ => false,
        };
        assert!(is_expected || wire.is_corrupted, "an undamaged link failed: {error}");
    }

    pub(super) fn ended(&mut self, session: usize) {
        self.ended.push(session);
    }

    /// Returns whether the session began, and its peer has since lost it or gone with another.
    pub(super) fn is_orphan(&self, session: usize) -> bool {
        self.peers.get(&session).is_some_and(|peer| {
            self.ended.contains(peer) || self.peers.get(peer).is_some_and(|it| *it != session)
        })
    }

    pub fn has_delivered_all(&self, session: usize) -> bool {
        let mut of_session = self.streams.iter().filter(|((sender, _), _)| *sender == session);
        of_session.all(|(_, stream)| stream.delivered == stream.sent.len())
    }
}
