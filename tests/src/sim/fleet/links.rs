//! The fleet's driver: it gives sessions their wires, and checks what they deliver.

use std::time::{Duration, Instant};

use osd_net::{EntityType, Error, Event as News, Message, Policy};
use osd_net_msgr::engine::{Account, Action, Ends, Incoming, Link, Need, Permit, Session, Verdict};

use super::{Event, Fleet, addr};

const LATENCY: Duration = Duration::from_micros(200);
const POLICY: Policy = Policy::lossless_peer();

/// One OSD's session with another.
pub(super) struct End {
    session: Session,
    /// A wire, and a side of it.
    pub plug: Option<(usize, usize)>,
    dials: u64,
    turn_at: Option<Instant>,
    /// The ids of the next message out and in. The high half names the sending session.
    next_out: u64,
    next_in: Option<u64>,
}

/// Side 0 dialled.
pub(super) struct Wire {
    osds: [usize; 2],
    /// Side 1, until a session takes it.
    incoming: Option<Box<Incoming>>,
    closed: [bool; 2],
}

fn drain(link: &mut Link) -> Vec<u8> {
    let mut bytes = vec![0; link.output().len()];
    link.output().move_to(&mut bytes);
    bytes
}

impl Fleet {
    fn begin(&mut self, id: usize, peer: usize, session: Session) {
        self.serial += 1;
        let end = End {
            session,
            plug: None,
            dials: 0,
            turn_at: None,
            next_out: self.serial << 32,
            next_in: None,
        };
        self.osds[id].ends.insert(peer, end);
    }

    fn end(&mut self, id: usize, peer: usize) -> &mut End {
        self.osds[id].ends.get_mut(&peer).unwrap()
    }

    pub(super) fn send(&mut self, id: usize, peer: usize) {
        if !self.osds[id].ends.contains_key(&peer) {
            let (local, seed) = (self.osds[id].local.clone().unwrap(), self.rng.u64(..));
            self.begin(
                id,
                peer,
                Session::dial(local, POLICY, (EntityType::OSD, addr(peer)), seed, self.now),
            );
        }
        let end = self.end(id, peer);
        end.session.send(Message::new(0).with_tid(end.next_out), Account::Sent);
        end.next_out += 1;
        self.turn(id, peer);
    }

    pub(super) fn check_session(&self, id: usize, peer: usize) {
        let (ours, theirs) = (&self.osds[id].ends[&peer], &self.osds[peer].ends[&id]);
        assert!(ours.session.is_open(), "osd.{id} has no link to osd.{peer}");
        let has_sent = ours.next_out as u32 > 0;
        assert_eq!(
            theirs.next_in,
            has_sent.then_some(ours.next_out),
            "osd.{peer} lacks messages of osd.{id}"
        );
    }

    pub(super) fn close(&mut self, (wire, side): (usize, usize), tells: bool) {
        if !std::mem::replace(&mut self.wires[wire].closed[side], true) && tells {
            self.plan(LATENCY, Event::Arrive(wire, 1 - side, Vec::new()));
        }
    }

    fn put(&mut self, (wire, side): (usize, usize), bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.plan(LATENCY, Event::Arrive(wire, 1 - side, bytes));
        }
    }

    fn plug(&mut self, id: usize, peer: usize, plug: Option<(usize, usize)>) {
        std::mem::replace(&mut self.end(id, peer).plug, plug)
            .into_iter()
            .for_each(|old| self.close(old, true));
    }

    pub(super) fn turn(&mut self, id: usize, peer: usize) {
        let now = self.now;
        while let Some(end) = self.osds[id].ends.get_mut(&peer) {
            match end.session.poll(now) {
                Some(Action::Announce(_)) => end.session.admit(Permit::default()),
                Some(Action::Deliver(Message { tid, .. })) => {
                    assert_eq!(
                        tid,
                        end.next_in.unwrap_or(tid >> 32 << 32),
                        "lost, repeated or out of order"
                    );
                    end.next_in = Some(tid + 1);
                    self.outcome.delivered += 1;
                }
                Some(Action::Event(News::Closed(reason))) => {
                    panic!("a lossless session closed: {reason}")
                }
                Some(Action::Event(News::Reset)) => {
                    self.outcome.resets += 1;
                    self.plug(id, peer, None);
                    self.osds[id].ends.remove(&peer);
                }
                Some(_) => {}
                None if end.session.flush(now) || self.serve_need(id, peer) => {}
                None => return self.rest(id, peer),
            }
        }
    }

    /// Says whether the session has news as a result.
    fn serve_need(&mut self, id: usize, peer: usize) -> bool {
        let (now, need) = (self.now, self.end(id, peer).session.need());
        if need != Need::Keep {
            self.plug(id, peer, None);
        }
        let Need::Dial(attempt) = need else { return false };
        if std::mem::replace(&mut self.end(id, peer).dials, attempt) == attempt
            || self.osds[peer].is_dark
        {
            return false;
        }
        self.outcome.most_dials = self.outcome.most_dials.max(attempt);
        let Some(theirs) = &self.osds[peer].local else {
            self.end(id, peer).session.link_failed(Error::Refused, now);
            return true;
        };
        let ends = |[local, remote]: [usize; 2]| Ends {
            local: addr(local).socket(),
            remote: addr(remote).socket(),
            on_fabric: false,
        };
        let incoming = Some(Incoming::new(theirs, ends([peer, id]), now));
        self.wires.push(Wire { osds: [id, peer], incoming, closed: [false; 2] });
        self.end(id, peer).session.dialled(ends([id, peer]));
        self.plug(id, peer, Some((self.wires.len() - 1, 0)));
        true
    }

    fn rest(&mut self, id: usize, peer: usize) {
        let (now, end) = (self.now, self.end(id, peer));
        let due = end
            .session
            .deadline()
            .filter(|due| end.turn_at.is_none_or(|at| at <= now || *due < at));
        end.turn_at = due.or(end.turn_at);
        if let Some((plug, bytes)) = end.plug.zip(end.session.link().map(drain)) {
            self.put(plug, bytes);
        }
        due.into_iter().for_each(|due| self.plan(due - now, Event::Turn(id, peer)));
    }

    pub(super) fn arrive(&mut self, wire: usize, side: usize, bytes: Vec<u8>) {
        let (now, Wire { osds, incoming, closed }) = (self.now, &mut self.wires[wire]);
        let (id, peer, incoming) = (osds[side], osds[1 - side], incoming.take_if(|_| side == 1));
        if closed[side] || self.osds[id].local.is_none() {
            // A host that has lost the socket resets it.
            closed[side] = bytes.is_empty();
            return self.close((wire, side), !self.osds[id].is_dark);
        }
        match incoming {
            Some(_) if bytes.is_empty() => self.close((wire, side), true),
            Some(mut incoming) => {
                incoming.link.feed(bytes.into());
                self.greet(wire, incoming);
            }
            None => {
                let session = &mut self.end(id, peer).session;
                match session.link().filter(|_| !bytes.is_empty()) {
                    Some(link) => link.feed(bytes.into()),
                    None => session.link_failed(Error::PeerClosed, now),
                }
                self.turn(id, peer);
            }
        }
    }

    fn greet(&mut self, wire: usize, mut incoming: Box<Incoming>) {
        let (now, [peer, id]) = (self.now, self.wires[wire].osds);
        let local = self.osds[id].local.clone().unwrap();
        let advanced = incoming.advance(&local, now);
        self.put((wire, 1), drain(&mut incoming.link));
        let applicant = match advanced.map(|()| incoming.apply()) {
            Ok(Ok(applicant)) => applicant,
            Ok(Err(incoming)) => return self.wires[wire].incoming = Some(incoming),
            Err(_) => return self.close((wire, 1), true),
        };
        let verdict = match self.osds[id].ends.get_mut(&peer) {
            Some(end) => end.session.offer(applicant, now),
            None => Verdict::Superseded(applicant),
        };
        match verdict {
            Verdict::Taken => self.plug(id, peer, Some((wire, 1))),
            Verdict::Stale => self.close((wire, 1), true),
            Verdict::Answered(incoming) => self.greet(wire, incoming),
            Verdict::Superseded(applicant) => {
                self.turn(id, peer);
                match Session::accept(local, POLICY, applicant, self.rng.u64(..), now) {
                    Ok(session) => {
                        self.begin(id, peer, session);
                        self.plug(id, peer, Some((wire, 1)));
                    }
                    Err(incoming) => self.greet(wire, incoming),
                }
            }
        }
        self.turn(id, peer);
    }
}
