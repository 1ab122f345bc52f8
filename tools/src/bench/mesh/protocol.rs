//! The messages between the hosts of a mesh.
//!
//! The leader repeats each [`Order`] until the follower's [`Status`] shows it done, so any message may
//! be lost or arrive twice. All are small, so that they pass where large frames do not. A host is named
//! by its place in the list, so a peer cannot direct load at any other address.

use std::time::Duration;

use osd_net::Message;
use serde::{Deserialize, Serialize};

use crate::probe::{Fault, FlowReport, Latency, Loss};

/// This is `CEPH_MSG_PING`, which a Ceph daemon ignores if its address is listed by mistake.
const KIND: u16 = 2;

/// The longest text that a fault takes to the leader.
const MAX_DETAIL_BYTES: usize = 300;
const MAX_ENVELOPE_BYTES: usize = 4096;

/// The time between two copies of an order.
pub(super) const RESEND_INTERVAL: Duration = Duration::from_millis(500);

/// A leader or a follower that is silent for this long counts as dead.
pub(super) const DEAD_AFTER: Duration = Duration::from_secs(10);

/// No path is measured more often than this.
pub(super) const MAX_ATTEMPTS: usize = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    /// A hash of the flags that all hosts must share.
    pub(super) flags_hash: u64,
    pub(super) from: usize,
    pub(super) to: usize,
    /// The host that sent this copy: `from`, or one that passes it on.
    pub(super) via: usize,
    pub(super) body: Body,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Body {
    /// This is the first message in each direction of a connection.
    Hello,
    Order(Order),
    Status(Status),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Order {
    /// This rises with each new order of one leader.
    pub(super) serial: u64,
    pub(super) task: Task,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    Wait,
    Measure(Measurement),
    Finish { succeeded: bool },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Measurement {
    pub(super) to: usize,
    pub(super) transport: Transport,
    pub(super) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// A path's first measurement gives up early, so that one bad host does not delay every round.
    First,
    Retest,
    /// This measures only throughput.
    AllToOne,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Transport {
    Tcp,
    Rdma,
}

impl Transport {
    pub(super) const ALL: [Self; 2] = [Self::Tcp, Self::Rdma];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rdma => "RDMA",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    /// The serial number of the follower's latest order.
    pub(super) serial: u64,
    pub(super) has_rdma: bool,
    /// The bytes per second that one connection can expect of the host's card.
    pub(super) link_rate: Option<f64>,
    /// The outcome of that order's measurement, once it has ended.
    pub(super) outcome: Option<Outcome>,
}

pub(super) type Outcome = Result<Sample, Fault>;

/// The figures of one measurement.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) bytes_per_sec: f64,
    pub(super) latency: Latency,
    /// The loss under a light load, which decides the verdict.
    pub(super) loss: Loss,
    #[serde(default)]
    pub(super) flows: FlowReport,
    /// The share of packets that were lost under full load. Congestion loses some too, but
    /// this rests on many more packets.
    pub(super) overall_loss: f64,
    pub(super) retransmits: Option<u64>,
    pub(super) max_segment_bytes: Option<u64>,
}

/// Returns a message that a host answers with another like it, under the same transaction id.
pub(super) fn probe() -> Message {
    Message::new(KIND)
}

pub(super) fn is_probe(message: &Message) -> bool {
    message.kind == KIND && message.front.is_empty()
}

/// Cuts a fault's text short, so that its status stays small.
pub(super) fn shortened(mut fault: Fault) -> Fault {
    while fault.detail.len() > MAX_DETAIL_BYTES {
        fault.detail.pop();
    }
    fault
}

impl Envelope {
    pub(super) fn encode(&self) -> Message {
        Message::new(KIND).with_front(serde_json::to_vec(self).unwrap_or_default())
    }

    pub(super) fn decode(front: &[u8]) -> Option<Self> {
        serde_json::from_slice(Some(front).filter(|it| it.len() <= MAX_ENVELOPE_BYTES)?).ok()
    }

    /// Returns whether every host that the message names is on a list of this length.
    pub(super) fn is_within(&self, hosts: usize) -> bool {
        let target = match self.body {
            Body::Order(Order { task: Task::Measure(measurement), .. }) => measurement.to,
            _ => 0,
        };
        [self.from, self.to, self.via, target].iter().all(|host| *host < hosts)
    }
}
