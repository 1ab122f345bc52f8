//! The messages between the hosts of one job.
//!
//! A follower repeats its [`Status`], and the leader answers each with its [`Order`]. So any message may be lost with
//! its connection, and each side notices when the other is gone.

use std::time::Duration;

use osd_net::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bench::results::Figures;

/// This is `CEPH_MSG_PING`, which a Ceph daemon ignores if its address is listed by mistake.
const KIND: u16 = 2;

/// The figures of a pool with 1,000 OSDs and 32,768 PGs take about a quarter of this.
pub(super) const MAX_MESSAGE_SIZE: &str = "64M";

pub(super) const REPEAT_INTERVAL: Duration = Duration::from_millis(500);

/// A host that is silent for this long counts as dead.
pub(super) const DEAD_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    /// A hash of the flags that all hosts must share.
    pub(super) job: u64,
    /// The sender's place in the list.
    pub(super) from: usize,
    /// A random number, which tells the sender from an earlier process in its place.
    pub(super) process: u64,
    pub(super) stage: Stage,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Stage {
    Preparing,
    /// The host waits for the start, or has had it. It also repeats this once it has sent its figures.
    Ready,
    /// The host has measured, or could not begin.
    Done(Box<Result<Figures, String>>),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Order {
    /// Some hosts have yet to come.
    Gather,
    Prepare,
    Start,
    Stop,
    /// The leader has the follower's figures. Removing objects now would disturb the hosts that still measure.
    Linger,
    Leave,
    /// The follower has no part in the job, for this reason.
    Refused(String),
}

pub(super) fn encode(body: &impl Serialize) -> Message {
    Message::new(KIND).with_data(serde_json::to_vec(body).unwrap_or_default())
}

pub(super) fn decode<T: DeserializeOwned>(message: Message) -> Option<T> {
    serde_json::from_slice(&message.data.into_bytes()).ok()
}
