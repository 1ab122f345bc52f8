use std::sync::atomic::{AtomicU64, Ordering};

macro_rules! stats {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// Something that is counted for each device.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Stat {
            $($(#[$doc])+ $variant,)+
        }

        const NAMES: &[&str] = &[$($name),+];
    };
}

stats! {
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

/// Each count has its own cache line, since the poller and the workers write different ones.
#[derive(Default)]
pub(crate) struct Stats([Count; NAMES.len()]);

#[derive(Default)]
#[repr(align(64))]
struct Count(AtomicU64);

impl Stats {
    pub fn add(&self, stat: Stat, amount: usize) {
        self.0[stat as usize].0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn read(&self) -> Vec<(&'static str, u64)> {
        NAMES.iter().zip(&self.0).map(|(name, it)| (*name, it.0.load(Ordering::Relaxed))).collect()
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
