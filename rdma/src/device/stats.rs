//! A device's counters, and the report of them that `rdma status` and `perf dump` show.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

osd_net_msgr::named_enum! {
    /// A counter that is kept for each device. A variant's doc comment is its exported help text.
    Stat {
        /// Chains of requests posted.
        Doorbells = "doorbells",
        /// SENDs with data.
        Sends = "sends",
        /// SENDs that only return credits or give notice.
        ControlSends = "control_sends",
        /// RDMA READs.
        Reads = "reads",
        /// Memory windows bound.
        WindowBinds = "window_binds",
        /// Memory windows invalidated.
        WindowInvalidations = "window_invalidations",
        /// Polls of the completion queue that found something.
        PollBatches = "poll_batches",
        /// Heartbeat datagrams sent.
        DatagramsSent = "datagrams_sent",
        /// Heartbeat datagrams received.
        DatagramsReceived = "datagrams_received",
        /// Datagrams that found no buffer or no reader.
        DatagramsDropped = "datagrams_dropped",
        /// Completions of signalled requests.
        SendCompletions = "send_completions",
        /// SENDs received.
        ReceiveCompletions = "receive_completions",
        /// Unsignalled requests that completed because their queue pair failed.
        FlushedUnsignalled = "flushed_unsignalled",
        /// Times that polling the CQ woke a connection's task.
        TaskWakeups = "task_wakeups",
        /// Times that a completion woke the polling thread.
        PollerWakeups = "poller_wakeups",
        /// Times that a sender used its last credit.
        CreditStalls = "credit_stalls",
        /// Credits that idle peers gave back.
        CreditsRecalled = "credits_recalled",
        /// Bytes copied into and out of SENDs: framing, and payloads below the bulk threshold.
        SendBytesCopied = "send_bytes_copied",
        /// Payload bytes copied on their way to a window or from a READ.
        BulkBytesCopied = "bulk_bytes_copied",
        /// Queue pairs that were destroyed at their deadline, not having drained.
        DrainTimeouts = "drain_timeouts",
        /// SENDs with data that were posted inline.
        InlineSends = "inline_sends",
        /// Bytes fetched with RDMA READs.
        ReadBytes = "read_bytes",
        /// RDMA READs that were posted again because their rail had failed.
        ReadsRepeated = "reads_repeated",
        /// Rails that failed while they were in use.
        RailFailures = "rail_failures",
        /// Queue pairs that were failed for making no progress.
        Stalls = "stalls",
        /// Queue pairs that failed because the peer had no receive buffer ready.
        RnrFailures = "rnr_failures",
        /// Receive buffers that the driver had lost, and that were posted again.
        ReceiveBuffersRegained = "receive_buffers_regained",
    }
}

/// If there are more threads than shards, some share one. That is slower, but still exact.
const SHARDS: usize = 32;

/// The counters of one device. Each thread writes its own cache lines, and a read sums them.
#[derive(Default)]
pub(crate) struct Stats([Shard; SHARDS]);

#[derive(Default)]
#[repr(align(128))]
struct Shard([AtomicU64; Stat::ALL.len()]);

impl Stats {
    pub(crate) fn add(&self, stat: Stat, amount: usize) {
        static NEXT_SHARD: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: usize = NEXT_SHARD.fetch_add(1, Ordering::Relaxed) % SHARDS);
        let Shard(counters) = &self.0[SHARD.with(|shard| *shard)];
        counters[stat as usize].fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub(super) fn totals(&self) -> Vec<(&'static str, u64)> {
        let total =
            |stat| self.0.iter().map(|shard| shard.0[stat as usize].load(Ordering::Relaxed)).sum();
        Stat::ALL.iter().map(|stat| (stat.name(), total(*stat))).collect()
    }
}

/// A device's resources and counters. The fields are read one by one, while traffic goes on.
#[derive(Clone, Debug)]
pub struct DeviceStatus {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The size of the device's MR.
    pub pinned_bytes: usize,
    /// Whether the device has type 2 memory windows. Without them it sends everything as SENDs.
    pub memory_windows: bool,
    /// Whether the device uses an SRQ. Without one, each QP has a receive queue of its own.
    pub shared_receive_queue: bool,
    /// How many RC QPs the device can always serve.
    pub guaranteed_peers: usize,
    /// The number of RC QPs, including those that are being connected or drained.
    pub queue_pairs: usize,
    /// The number of UD QPs.
    pub datagram_pairs: usize,
    /// The number of receive buffers.
    pub receive_buffers: usize,
    /// The SRQ buffers that have completed and have not been posted again.
    pub receive_buffers_held: usize,
    /// The SRQ buffers that the device has taken and not completed. The driver may have lost them.
    pub receive_buffers_missing: usize,
    /// The SRQ buffers that are promised to peers as credits.
    pub credits_promised: usize,
    /// The allocated bytes of the pool of SEND buffers.
    pub send_bytes_in_use: usize,
    /// The allocated bytes of the bulk pool and the bounce pool.
    pub bulk_bytes_in_use: usize,
    /// The name and value of each [`Stat`], in the order of [`Stat::ALL`].
    pub stats: Vec<(&'static str, u64)>,
}

impl DeviceStatus {
    /// Returns the value of one counter.
    pub fn stat(&self, stat: Stat) -> u64 {
        self.stats[stat as usize].1
    }
}
