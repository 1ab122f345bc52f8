//! Helpers for standalone daemons that replicate to each other, and a client that checks that every
//! acknowledged write reached every replica.
//!
//! In each slice of daemons, the one at index `n` must be `osd.n`.

use std::sync::Arc;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply};
use osd_net::{
    Config, Connection, EntityName, EntityType, Inbox, Messenger, Network, Payload, Received,
};

use crate::daemon::Daemon;
use crate::numbered;
use crate::wait::{until, with_timeout};

/// Makes each daemon a peer of all the others, and waits until all see each other as up.
pub fn add_as_peers(daemons: &[Daemon]) {
    for (daemon, other) in pairs(daemons) {
        daemon.admin(&format!("peer add {other} {}", daemons[other].addr));
    }
    until_all(daemons, "state", "up");
}

/// Waits until every daemon's entry for every peer has this value under `key`.
pub fn until_all(daemons: &[Daemon], key: &str, value: &str) {
    for (daemon, other) in pairs(daemons) {
        until(&format!("{key} of osd.{other} is {value}"), || daemon.peer(other)[key] == value);
    }
}

/// Returns each daemon once with the id of each other daemon.
pub fn pairs(daemons: &[Daemon]) -> impl Iterator<Item = (&Daemon, usize)> {
    let others = |id| (0..daemons.len()).filter(move |other| *other != id);
    daemons
        .iter()
        .enumerate()
        .flat_map(move |(id, daemon)| others(id).map(move |other| (daemon, other)))
}

/// A client that writes a new object each time, so that a later write cannot hide a lost one.
pub struct Writer {
    _messenger: Arc<dyn Messenger>,
    connections: Vec<Connection>,
    inbox: Inbox,
    sent: u64,
    in_flight: usize,
    pub acknowledged: Vec<u64>,
}

fn content(n: u64) -> Payload {
    numbered::message(n, if n.is_multiple_of(20) { 100_000 } else { 1000 }).data
}

impl Writer {
    pub fn new(daemons: &[Daemon]) -> Self {
        let (handler, inbox) = Inbox::new();
        let messenger =
            Network::new(&Config::new()).unwrap().messenger(EntityName::client(1)).build(handler);
        let connections =
            daemons.iter().map(|it| messenger.connection(EntityType::OSD, it.addr)).collect();
        Self {
            _messenger: messenger,
            connections,
            inbox,
            sent: 0,
            in_flight: 0,
            acknowledged: Vec::new(),
        }
    }

    /// Sends `count` writes, to each daemon in turn.
    pub fn start(&mut self, count: usize) {
        for _ in 0..count {
            (self.sent, self.in_flight) = (self.sent + 1, self.in_flight + 1);
            self.request(
                self.sent as usize % self.connections.len(),
                self.sent,
                Operation::write_full(content(self.sent)),
            );
        }
    }

    /// Waits for every reply, and returns how many writes failed because a replica was down.
    pub async fn finish(&mut self) -> usize {
        let mut failed = 0;
        for _ in 0..std::mem::take(&mut self.in_flight) {
            let reply = self.reply().await;
            match reply.result() {
                Ok(()) => self.acknowledged.push(reply.tid()),
                Err(Errno::HOST_DOWN) => failed += 1,
                Err(other) => panic!("{other}"),
            }
        }
        failed
    }

    /// Reads every acknowledged write back from every daemon.
    pub async fn check_every_replica(&self) {
        for daemon in 0..self.connections.len() {
            self.acknowledged.iter().for_each(|n| self.request(daemon, *n, Operation::read(0, 0)));
            for _ in &self.acknowledged {
                let reply = self.reply().await;
                let n = reply.tid();
                assert_eq!(reply.into_data(), Ok(content(n)), "write {n} on osd.{daemon}");
            }
        }
    }

    fn request(&self, daemon: usize, n: u64, op: Operation) {
        self.connections[daemon]
            .try_send(OsdOp::with_operations(1, n.to_string(), [op]).with_tid(n).encode())
            .unwrap();
    }

    async fn reply(&self) -> OsdOpReply {
        loop {
            match with_timeout("a reply", self.inbox.recv()).await.unwrap() {
                Received::Message(_, message) => return OsdOpReply::decode(message).unwrap(),
                Received::Event(_, event) => assert!(!event.is_final(), "{event:?}"),
                _ => {}
            }
        }
    }
}
