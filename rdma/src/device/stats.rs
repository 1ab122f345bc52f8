use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

osd_net_msgr::counted! {
    /// Something that is counted for each device.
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
        /// Times that the polling thread woke a connection's task.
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
    }
}

/// More threads than this share, which costs only time.
const SHARDS: usize = 32;

/// Each thread writes its own cache lines, and a read sums them.
#[derive(Default)]
pub(crate) struct Stats([Shard; SHARDS]);

#[derive(Default)]
#[repr(align(128))]
struct Shard([AtomicU64; Stat::ALL.len()]);

impl Stats {
    pub fn add(&self, stat: Stat, amount: usize) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static OWN: usize = THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
        self.0[OWN.with(|own| *own)].0[stat as usize].fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn read(&self) -> Vec<(&'static str, u64)> {
        let sum =
            |stat| self.0.iter().map(|shard| shard.0[stat as usize].load(Ordering::Relaxed)).sum();
        Stat::ALL.iter().map(|stat| (stat.name(), sum(*stat))).collect()
    }
}

/// A device's resources and counts at one moment.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct DeviceStatus {
    pub name: String,
    pub pinned_bytes: usize,
    pub memory_windows: bool,
    pub queue_pairs: usize,
    pub datagram_pairs: usize,
    pub receive_buffers: usize,
    pub receive_buffers_held: usize,
    pub receive_buffers_missing: usize,
    pub credits_promised: usize,
    pub send_bytes_in_use: usize,
    pub bulk_bytes_in_use: usize,
    /// Each [`Stat`] by name.
    pub stats: Vec<(&'static str, u64)>,
}

impl DeviceStatus {
    /// One count.
    pub fn stat(&self, stat: Stat) -> u64 {
        self.stats[stat as usize].1
    }
}
