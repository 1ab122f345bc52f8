//! One connection whose round trips are timed.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::doctor::PacketCounts;
use osd_net::{
    Connection, EntityAddr, EntityName, EntityType, Error, Message, Messenger, Network, Payload,
};
use rustix::io::Errno;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::verdict::{Fault, Verdict};

/// No caller has more requests than this in flight, so only a peer's excess replies are dropped.
const MAX_QUEUED_REPLIES: usize = 4096;

/// A frame and a request's front add this much to a payload, depending on the mode.
const FRAME_OVERHEAD: RangeInclusive<usize> = 80..=208;

/// A payload of this size fills a packet of any MTU that Ethernet has.
const LARGE_PAYLOAD: usize = 16 << 10;

/// This is Linux's default range of ports for outgoing connections, which firewalls expect.
pub(super) const SOURCE_PORTS: Range<u16> = 32768..61000;
const MAX_PORT_TRIES: usize = 32;

/// A path, and how to make probes for it.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) network: Network,
    pub(crate) name: EntityName,
    pub(crate) source: Option<IpAddr>,
    pub(crate) addr: EntityAddr,
    /// Whether the stack is that of `ms_cluster_type`, and not that of `ms_public_type`.
    pub(crate) has_cluster_stack: bool,
    /// Whether that stack is RDMA.
    pub(crate) is_rdma: bool,
    pub(crate) request: Message,
}

/// Sends copies of one request, each of which the peer answers under the same transaction id.
pub(crate) struct Prober {
    pub(crate) connection: Connection,
    /// The port that it connects from, or 0 if the kernel has chosen.
    pub(super) port: u16,
    network: Network,
    request: Message,
    /// The longest wait for the connection, and for any one reply.
    time_limit: Duration,
    sent_at: HashMap<u64, Instant>,
    pub(super) shortest_round_trip: Duration,
    /// The transaction id of each reply, and when the worker got it.
    replies: mpsc::Receiver<(u64, Instant)>,
    _messenger: Arc<dyn Messenger>,
}

/// Returns whether a connection has failed for want of a socket or a port here, which says nothing about its flow.
fn is_local(error: &Error) -> bool {
    let local = [
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOBUFS,
        Errno::NOMEM,
        Errno::ADDRINUSE,
        Errno::ADDRNOTAVAIL,
    ];
    matches!(error, Error::Io(cause) if Errno::from_io_error(cause).is_some_and(|it| local.contains(&it)))
}

impl Prober {
    /// Connects with a messenger of its own, so that the counters of the socket start at zero.
    ///
    /// With a `port` other than 0 it makes one flow, from there or else from another port that is free.
    pub(crate) async fn connect(
        route: &Route,
        mut port: u16,
        time_limit: Duration,
    ) -> Result<Self, (Option<u16>, Fault)> {
        let mut tries = 1..MAX_PORT_TRIES;
        loop {
            let prober = Self::dial(route, port, time_limit);
            return match timeout(time_limit, prober.connection.ready()).await {
                Ok(Ok(())) => Ok(prober),
                Ok(Err(Error::Io(error)))
                    if error.kind() == ErrorKind::AddrInUse && tries.next().is_some() =>
                {
                    port = fastrand::u16(SOURCE_PORTS);
                    continue;
                }
                Ok(Err(error)) => Err(((!is_local(&error)).then_some(port), error.into())),
                Err(_) => Err((Some(port), prober.silence())),
            };
        }
    }

    fn dial(route: &Route, port: u16, time_limit: Duration) -> Self {
        let Route { network, name, addr, request, .. } = route.clone();
        let mut builder = network.messenger(name).connect_from_port(port);
        if let Some(ip) = route.source {
            builder = builder.connect_from(ip);
        }
        if route.has_cluster_stack {
            builder = builder.on_cluster_network();
        }
        let (sender, replies) = mpsc::channel(MAX_QUEUED_REPLIES);
        let messenger = builder.build(move |_: &Connection, reply: Message| {
            let _ = sender.try_send((reply.tid, Instant::now()));
        });
        let connection = messenger.connection(EntityType::OSD, addr);
        Self {
            connection,
            port,
            network,
            request,
            time_limit,
            sent_at: HashMap::new(),
            shortest_round_trip: Duration::MAX,
            replies,
            _messenger: messenger,
        }
    }

    /// Returns the size of a payload that nearly fills one packet, and certainly needs no second.
    pub(crate) fn single_packet_payload(&self) -> Option<usize> {
        (self.counts().max_segment_bytes? as usize).checked_sub(*FRAME_OVERHEAD.end())
    }

    pub(crate) fn set_time_limit(&mut self, time_limit: Duration) {
        self.time_limit = time_limit;
    }

    pub(crate) fn counts(&self) -> PacketCounts {
        PacketCounts::read(&self.network, &self.connection)
    }

    /// Returns how far one counter has risen since `before`.
    pub(crate) fn rise(
        &self,
        before: &PacketCounts,
        counter: fn(&PacketCounts) -> Option<u64>,
    ) -> Option<u64> {
        Some(counter(&self.counts())?.saturating_sub(counter(before)?))
    }

    /// Returns how many of our packets have been lost since `before`.
    pub(crate) fn lost_since(&self, before: &PacketCounts) -> u64 {
        let rise = |counter| self.rise(before, counter).unwrap_or(0);
        rise(|it| it.retransmitted).saturating_sub(rise(|it| it.duplicates))
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.sent_at.len()
    }

    /// Sends a request. If the connection has ended, the next [`reply`](Self::reply) says why.
    pub(crate) fn send(&mut self, data: Payload) {
        self.request.tid += 1;
        self.sent_at.insert(self.request.tid, Instant::now());
        let _ = self.connection.try_send(self.request.clone().with_data(data));
    }

    /// Waits for the next reply, and returns the time of its round trip. Dropping the future loses
    /// no reply.
    pub(crate) async fn reply(&mut self) -> Result<Duration, Fault> {
        let next = async {
            loop {
                let (tid, received_at) = tokio::select! {
                    biased;
                    Some(reply) = self.replies.recv() => reply,
                    reason = self.connection.closed() => return Err(reason.into()),
                };
                if let Some(sent_at) = self.sent_at.remove(&tid) {
                    let time = received_at - sent_at;
                    self.shortest_round_trip = self.shortest_round_trip.min(time);
                    return Ok(time);
                }
            }
        };
        timeout(self.time_limit, next).await.unwrap_or_else(|_| Err(self.silence()))
    }

    pub(crate) async fn round_trip(&mut self, data: Payload) -> Result<Duration, Fault> {
        self.send(data);
        self.reply().await
    }

    /// Checks that packets of the full MTU get through. Call it once small ones have.
    pub(crate) async fn check_large_frames(&mut self) -> Result<(), Fault> {
        // A virtual switch passes a burst as one frame, whatever its MTU. So the first payloads have
        // one packet each, and one of them nearly fills it.
        let segment = self.counts().max_segment_bytes.map_or(0, |bytes| bytes as usize);
        let single_packets =
            FRAME_OVERHEAD.step_by(16).filter_map(|overhead| segment.checked_sub(overhead));
        for len in single_packets.chain([LARGE_PAYLOAD]) {
            let outcome = self.round_trip(vec![0; len].into()).await;
            outcome.map_err(|fault| self.blame_frame_size(fault))?;
        }
        Ok(())
    }

    /// Explains a fault that came with the first large frames. If the connection has ended, its own
    /// reason stands.
    pub(crate) fn blame_frame_size(&self, fault: Fault) -> Fault {
        match self.connection.is_closed() {
            true => fault,
            false => Fault::new(Verdict::Mtu, "small frames get through, and large ones do not"),
        }
    }

    fn silence(&self) -> Fault {
        Fault::new(Verdict::Unreachable, format!("no answer within {:.1?}", self.time_limit))
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.connection.mark_down();
    }
}
