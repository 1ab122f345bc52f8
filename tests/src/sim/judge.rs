//! The guarantees. It knows sessions only by number, and sees only what an embedder would.

use std::collections::{HashMap, HashSet};

use osd_net::{Error, Event, Message, Priority};

use super::Totals;
use crate::numbered;

const PRIORITIES: [Priority; 3] = [Priority::LOW, Priority::DEFAULT, Priority::HIGH];

#[derive(Default)]
pub struct Judge {
    /// By sending session and priority.
    streams: HashMap<(usize, usize), Stream>,
    /// The session at the other end of each session's first link.
    partners: HashMap<usize, usize>,
    /// The sessions that a message has reached or come from.
    talked: HashSet<usize>,
    ended: Vec<usize>,
    pub totals: Totals,
}

#[derive(Default)]
struct Stream {
    sent: Vec<Message>,
    delivered: usize,
}

impl Judge {
    pub fn compose(&mut self, session: usize, lane: usize, len: usize) -> Message {
        let stream = self.streams.entry((session, lane)).or_default();
        let tid = (session << 32 | lane << 24 | stream.sent.len()) as u64;
        stream.sent.push(numbered::message(tid, len).with_priority(PRIORITIES[lane]));
        stream.sent[stream.sent.len() - 1].clone()
    }

    pub fn delivered(&mut self, session: usize, message: &Message) {
        let (sender, lane) = ((message.tid >> 32) as usize, (message.tid >> 24) as u8 as usize);
        assert_eq!(
            self.partners.get(&session),
            Some(&sender),
            "a message crossed between sessions"
        );
        let stream = self.streams.get_mut(&(sender, lane)).expect("a message that was sent");
        assert_eq!(
            stream.sent.get(stream.delivered),
            Some(message),
            "lost, repeated or out of order"
        );
        stream.delivered += 1;
        self.talked.extend([sender, session]);
        self.totals.delivered += 1;
    }

    /// `across` is the session at the other end of its link, if it has one.
    pub fn event(&mut self, session: usize, event: &Event, across: Option<usize>, lossy: bool) {
        match event {
            Event::Connected | Event::Accepted => {
                assert!(self.partners.insert(session, across.unwrap()).is_none(), "it began twice");
            }
            Event::Resumed => {
                // If the first handshake was cut, the session may go on with the peer's successor.
                let before = self.partners.insert(session, across.unwrap());
                assert!(
                    before == across || !self.talked.contains(&session),
                    "a restart went unnoticed"
                );
                self.totals.resumed += 1;
            }
            Event::Interrupted(Error::Corrupt(_)) => self.totals.corrupt += 1,
            Event::Interrupted(Error::TimedOut { .. }) => self.totals.timeouts += 1,
            Event::Reset => {
                assert!(self.is_orphan(session), "a session was reset while its peer still had it");
                self.totals.resets += 1;
            }
            Event::Closed(reason) => assert!(lossy, "a lossless session closed: {reason}"),
            _ => {}
        }
    }

    pub fn ended(&mut self, session: usize) {
        self.ended.push(session);
    }

    /// Whether the session began, and its peer has since lost it or gone with another.
    pub fn is_orphan(&self, session: usize) -> bool {
        self.partners.get(&session).is_some_and(|partner| {
            self.ended.contains(partner)
                || self.partners.get(partner).is_some_and(|it| *it != session)
        })
    }

    pub fn has_delivered_all(&self, session: usize) -> bool {
        let mut of_session = self.streams.iter().filter(|((sender, _), _)| *sender == session);
        of_session.all(|(_, stream)| stream.delivered == stream.sent.len())
    }
}
