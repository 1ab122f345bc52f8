//! The connections that carry orders and statuses.
//!
//! The network under test may be broken anywhere. So two hosts use a connection from either side, and
//! a third host passes messages on if they have none that works.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use osd_net::{Connection, EntityType, Handler, Message, Messenger};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::protocol::{self, Body, Envelope, Order, Status};
use crate::bench::hosts::Host;
use crate::output::print_note;
use crate::probe::{Fault, Verdict};

/// This many hosts at the start of the list are connected to all others, as is a leader. If every
/// pair were, many hosts in one machine's namespaces would overflow its ARP table.
const WELL_CONNECTED: usize = 3;

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);

/// A connection that has brought nothing for this long may be cut, so other hosts get copies too.
const DOUBT_AFTER: Duration = Duration::from_secs(2);

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_QUEUED_MESSAGES: usize = 4096;

/// Messages for this host, each with the place of the host that it is from.
pub(super) type Queue<T> = mpsc::Receiver<(usize, T)>;

pub(super) struct Links {
    hosts: Vec<Host>,
    /// This host's place in the list. It is known only once the listener has been bound.
    me: OnceLock<usize>,
    flags_hash: u64,
    dials_all: AtomicBool,
    peers: Mutex<Vec<Peer>>,
    started_at: Instant,
    orders: mpsc::Sender<(usize, Order)>,
    statuses: mpsc::Sender<(usize, Status)>,
}

#[derive(Clone, Default)]
struct Peer {
    /// The connection that brought the latest message, and when it did.
    latest: Option<(Connection, Instant)>,
    first_heard_at: Option<Instant>,
    dial_fault: Option<Fault>,
    /// Why the peer does not accept our keys or flags.
    rejection: Option<Fault>,
}

impl Peer {
    fn connection(&self) -> Option<&Connection> {
        self.latest.as_ref().map(|(connection, _)| connection).filter(|it| !it.is_closed())
    }

    fn is_in_direct_contact(&self) -> bool {
        self.latest.as_ref().is_some_and(|(it, at)| !it.is_closed() && at.elapsed() < DOUBT_AFTER)
    }
}

impl Links {
    pub(super) fn new(
        hosts: Vec<Host>,
        flags_hash: u64,
    ) -> (Arc<Self>, Queue<Order>, Queue<Status>) {
        let (orders, order_queue) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let (statuses, status_queue) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let peers = Mutex::new(vec![Peer::default(); hosts.len()]);
        let (me, started_at) = (OnceLock::new(), Instant::now());
        let dials_all = AtomicBool::new(false);
        let links = Self { hosts, me, flags_hash, dials_all, peers, started_at, orders, statuses };
        (Arc::new(links), order_queue, status_queue)
    }

    /// Begins to dial, as the one at place `me`.
    pub(super) fn start(self: &Arc<Self>, me: usize, dialer: &Arc<dyn Messenger>) {
        self.me.get_or_init(|| me);
        self.dials_all.store(me < WELL_CONNECTED, Ordering::Relaxed);
        for host in (0..self.hosts.len()).filter(|host| *host != me) {
            tokio::spawn(self.clone().keep_connected(host, dialer.clone()));
        }
    }

    pub(super) fn dial_all(&self) {
        self.dials_all.store(true, Ordering::Relaxed);
    }

    async fn keep_connected(self: Arc<Self>, host: usize, dialer: Arc<dyn Messenger>) {
        while host >= WELL_CONNECTED && !self.dials_all.load(Ordering::Relaxed) {
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
        loop {
            let existing = self.peers.lock()[host].connection().cloned();
            let connection = existing.unwrap_or_else(|| {
                let connection = dialer.connection(EntityType::OSD, self.hosts[host].addr.into());
                self.post(&connection, host, Body::Hello);
                connection
            });
            match connection.closed().await {
                osd_net::Error::MarkedDown => {}
                reason @ (osd_net::Error::Auth(_) | osd_net::Error::Incompatible(_)) => {
                    self.note_rejection(host, reason)
                }
                reason => self.peers.lock()[host].dial_fault = Some(reason.into()),
            }
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
    }

    /// Records a refusal that the user can mend, and says so at once.
    fn note_rejection(&self, host: usize, why: impl ToString) {
        let fault = Fault::new(Verdict::Refused, why);
        let is_first = self.peers.lock()[host].rejection.replace(fault.clone()).is_none();
        if is_first {
            print_note(format_args!("bench-osd: {}: {}", self.hosts[host].name, fault.detail));
        }
    }

    /// Sends a message, which may be lost.
    pub(super) fn send(&self, to: usize, body: Body) {
        if self.me.get() == Some(&to) {
            return self.deliver(to, body);
        }
        let peers = self.peers.lock();
        let mut connections = Vec::from_iter(peers[to].connection());
        if !peers[to].is_in_direct_contact() {
            let others =
                peers.iter().enumerate().take(WELL_CONNECTED).filter(|(host, _)| *host != to);
            connections.extend(others.filter_map(|(_, peer)| peer.connection()));
        }
        connections.into_iter().for_each(|connection| self.post(connection, to, body.clone()));
    }

    fn post(&self, connection: &Connection, to: usize, body: Body) {
        let Some(&me) = self.me.get() else { return };
        let envelope = Envelope { flags_hash: self.flags_hash, from: me, to, via: me, body };
        let _ = connection.try_send(envelope.encode());
    }

    fn deliver(&self, from: usize, body: Body) {
        match body {
            Body::Hello => {}
            Body::Order(order) => _ = self.orders.try_send((from, order)),
            Body::Status(status) => _ = self.statuses.try_send((from, status)),
        }
    }

    pub(super) fn is_connected(&self, host: usize) -> bool {
        self.peers.lock()[host].connection().is_some()
    }

    pub(super) fn is_in_direct_contact(&self, host: usize) -> bool {
        self.peers.lock()[host].is_in_direct_contact()
    }

    /// Returns when the latest host came, which is this one if no other has.
    pub(super) fn latest_arrival(&self) -> Instant {
        self.peers.lock().iter().filter_map(|it| it.first_heard_at).max().unwrap_or(self.started_at)
    }

    /// Returns why a host that does not answer is not taking part.
    pub(super) fn absence(&self, host: usize) -> Fault {
        let why = match &self.peers.lock()[host] {
            Peer { first_heard_at: Some(_), .. } => "it stopped answering during the run".into(),
            Peer { rejection: Some(fault), .. } => return fault.clone(),
            Peer { dial_fault: Some(fault), .. } => format!("it never came; {}", fault.detail),
            _ => "it never came, and does not answer".into(),
        };
        Fault::new(Verdict::Unreachable, why)
    }

    /// Returns whether a host's machine has always answered that nothing listens there.
    pub(super) fn is_not_running(&self, host: usize) -> bool {
        let Peer { first_heard_at, rejection, dial_fault, .. } = &self.peers.lock()[host];
        first_heard_at.is_none()
            && rejection.is_none()
            && Fault::verdict_of(dial_fault.as_ref()) == Verdict::Refused
    }

    /// Sends what is queued, so that the last status reaches the leader.
    pub(super) async fn close(&self) {
        let connections: Vec<_> =
            self.peers.lock().iter().filter_map(Peer::connection).cloned().collect();
        let closing: tokio::task::JoinSet<_> =
            connections.into_iter().map(|it| async move { it.close().await }).collect();
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closing.join_all()).await;
    }
}

impl Handler for Links {
    fn message(&self, connection: &Connection, message: Message) {
        if protocol::is_probe(&message) {
            let _ = connection.reply(protocol::probe().with_tid(message.tid));
            return;
        }
        let (Some(envelope), Some(&me)) = (Envelope::decode(&message.front), self.me.get()) else {
            return connection.mark_down();
        };
        let was_dialled_here = connection.peer_type() == EntityType::OSD;
        if matches!(envelope.body, Body::Hello) && !was_dialled_here {
            self.post(connection, envelope.from, Body::Hello);
        }
        if envelope.flags_hash != self.flags_hash {
            let is_peer = |host: &Host| host.addr == connection.peer_addr().socket();
            if let Some(host) = self.hosts.iter().position(is_peer).filter(|_| was_dialled_here) {
                self.note_rejection(
                    host,
                    "--hosts or --seconds differs between the hosts, so use one command everywhere",
                );
                connection.mark_down();
            }
            return;
        }
        if !envelope.is_within(self.hosts.len()) || envelope.from == me || envelope.via == me {
            return connection.mark_down();
        }

        let (mut peers, now) = (self.peers.lock(), Instant::now());
        peers[envelope.via].latest = Some((connection.clone(), now));
        peers[envelope.from].first_heard_at.get_or_insert(now);
        if envelope.to == me {
            self.deliver(envelope.from, envelope.body);
        } else if envelope.via == envelope.from
            && let Some(next) = peers[envelope.to].connection()
        {
            let _ = next.try_send(Envelope { via: me, ..envelope }.encode());
        }
    }
}
