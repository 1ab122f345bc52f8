//! What a session's task publishes about its connection, for any thread to read.

use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::proto::{PeerInfo, QueueStatus, SocketAddrs};
use crate::transport::{BufferPool, RailStatuses, TransportKind, WatchedSocket};
use crate::{Arrival, Error, Hold, RdmaFault};

/// The facts that change only when a link begins, upgrades or ends, or when a message has to wait.
#[derive(Default)]
pub(crate) struct Status {
    pub phase: Phase,
    /// The number of attempts to connect that have failed.
    pub failed_connects: u64,
    /// The cause of the latest failure, of an attempt or of a link.
    pub latest_fault: Option<Error>,
    /// This is `None` until the session has begun.
    pub peer: Option<PeerInfo>,
    /// This is `None` while the session has no link.
    pub addrs: Option<SocketAddrs>,
    /// This is the latest link's socket, which may have been closed.
    pub socket: Option<WatchedSocket>,
    pub transport: TransportKind,
    /// The reason why the latest attempt at the upgrade to RDMA failed.
    pub fallback_reason: Option<RdmaFault>,
    /// The reference is weak, so that a handle which outlives its link pins no memory.
    pub buffer_pool: Option<Weak<dyn BufferPool>>,
    pub rails: Option<RailStatuses>,
    /// The next message, if it has begun to arrive and could not be dispatched in the latest turn.
    pub held_message: Option<(Arrival, Hold)>,
}

/// The state of a connection, as its handles see it.
#[derive(Default)]
pub(crate) enum Phase {
    /// The session has no link, or its link is in the first attempt at the upgrade to RDMA.
    #[default]
    Connecting,
    Ready,
    Closed(Error),
}

/// A session's [`QueueStatus`] at the end of its latest turn. That changes with every message, so
/// it is published without a lock.
#[derive(Default)]
pub(crate) struct Gauges([AtomicU64; 6]);

impl Gauges {
    pub(crate) fn set(
        &self,
        QueueStatus { out_seq, in_seq, queued, unacked, max_in_flight, is_throttled }: QueueStatus,
    ) {
        let values = [out_seq, in_seq, queued, unacked, max_in_flight, is_throttled.into()];
        self.0.iter().zip(values).for_each(|(gauge, value)| gauge.store(value, Ordering::Relaxed));
    }

    pub(crate) fn get(&self) -> QueueStatus {
        let [out_seq, in_seq, queued, unacked, max_in_flight, throttled] =
            self.0.each_ref().map(|it| it.load(Ordering::Relaxed));
        QueueStatus {
            out_seq,
            in_seq,
            queued,
            unacked,
            max_in_flight,
            is_throttled: throttled != 0,
        }
    }
}
