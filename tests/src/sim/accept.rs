//! The accepting side: it runs handshakes, and routes their links through the real `Registry`.

use osd_net_msgr::proto::{AcceptedLink, LinkDecision, Route, ServerHandshake, WantedLink};

use super::network::{EndId, Owner, take_output};
use super::world::World;

impl World {
    /// Advances the handshake of a wire's accepting end, if it has one.
    pub(super) fn advance_handshake(&mut self, wire: usize) {
        let id = EndId { wire, end: 1 };
        let mut handshake = match std::mem::take(&mut self.end_mut(id).owner) {
            Owner::Handshake(handshake) => handshake,
            other => return self.end_mut(id).owner = other,
        };
        let outcome = handshake.advance(&self.nodes[self.end(id).node].local, self.now);
        self.write_to_wire(id, &take_output(&mut handshake.link, usize::MAX));
        match outcome {
            Ok(()) => {
                self.end_mut(id).owner =
                    handshake.finish().map_or_else(Owner::Handshake, Owner::Router);
            }
            Err(error) => {
                self.trace(format_args!("the handshake on wire {wire} fails: {error}"));
                self.checker.link_failed(&error, &self.wires[wire]);
                self.wires[wire].close(1);
            }
        }
    }

    /// Brings a link to its session, as the runtime's `Router` does.
    pub(super) fn route(&mut self, id: EndId, link: AcceptedLink) {
        let node = self.end(id).node;
        match self.nodes[node].registry.route(link, self.rng.u64(..), self.now) {
            Route::Existing(session, link) => self.offer_link(session as usize, id, link),
            Route::New(session) => {
                let session = self.add_session(node, *session);
                self.attach(session, id);
                self.turn(session);
            }
            Route::Reset(handshake) => self.resume_handshake(id, handshake),
            Route::Refused(_, error) => panic!("two nodes are far below the limit: {error}"),
        }
    }

    fn offer_link(&mut self, session: usize, id: EndId, link: AcceptedLink) {
        let (now, existing) = (self.now, self.session(session));
        let is_race = existing.wanted_link() != WantedLink::None && !existing.is_ready();
        let decision = existing.handle_accepted_link(link, now);
        self.checker.totals.races += u64::from(is_race);
        if let LinkDecision::Taken = decision {
            self.attach(session, id);
        }
        self.turn(session);
        match decision {
            LinkDecision::Taken => {}
            LinkDecision::Dropped => self.wires[id.wire].close(id.end),
            LinkDecision::Rejected(handshake) => self.resume_handshake(id, handshake),
            LinkDecision::SessionEnded(link) => self.route(id, link),
        }
    }

    fn resume_handshake(&mut self, id: EndId, handshake: Box<ServerHandshake>) {
        self.trace(format_args!("the request on wire {} is rejected", id.wire));
        self.end_mut(id).owner = Owner::Handshake(handshake);
        self.advance_handshake(id.wire);
    }
}
