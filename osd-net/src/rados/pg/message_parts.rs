//! The codes and the small structures that only messages have.

use bytes::Bytes;

use super::log::LogEntry;
use crate::rados::codec::{AddrVec, Decode, Decoder, Encode, Encoder, UTime, codes};
use crate::{DecodeError, EntityName, encoded};

codes! {
    /// The steps of a [`RecoveryReserve`](super::RecoveryReserve).
    pub enum RecoveryReserveOp: u32 {
        /// The primary asks for a turn.
        Request = 0,
        /// The replica gives it.
        Grant = 1,
        /// The primary is done.
        Release = 2,
        /// The replica takes the turn back, for a more urgent PG.
        Revoke = 3,
    }

    /// The steps of a [`BackfillReserve`](super::BackfillReserve).
    pub enum BackfillReserveOp: u32 {
        /// The primary asks for a turn.
        Request = 0,
        /// The OSD gives it.
        Grant = 1,
        /// The OSD has no room. The primary asks again after `osd_backfill_retry_interval`.
        RejectTooFull = 2,
        /// The primary gives the turn up.
        Release = 3,
        /// The OSD has run out of room.
        RevokeTooFull = 4,
        /// The OSD takes the turn back, for a more urgent PG.
        Revoke = 5,
    }

    /// The steps of a [`ScrubReserve`](super::ScrubReserve).
    pub enum ScrubReserveOp: i32 {
        /// The primary asks for a turn.
        Request = 0,
        /// The replica gives it.
        Grant = 1,
        /// The primary is done.
        Release = 2,
        /// The replica is busy.
        Reject = 3,
    }

    /// The two sides of a [`Scan`](super::Scan).
    pub enum ScanOp: u32 {
        /// The primary's question.
        GetDigest = 1,
        /// The answer.
        Digest = 2,
    }

    /// The steps of a [`Backfill`](super::Backfill).
    pub enum BackfillOp: u32 {
        /// More objects are to come.
        Progress = 2,
        /// The copy is whole.
        Finish = 3,
        /// The answer to that.
        FinishAck = 4,
    }
}

encoded! {
    /// What a message to the monitors begins with, `PaxosServiceMessage`.
    #[derive(Copy)]
    pub struct Paxos {
        /// The epoch of the sender's map. A monitor that is behind it waits.
        epoch: u64,
        _: (i16, u64) = |_| (-1, 0),
    }

    /// Ceph's `LogEntry`. The monitors drop a line whose sender, time and `sequence` they have seen.
    pub struct ClusterLogLine [version 5, compat 5] {
        /// The type and the id of the sender's key.
        name: (u32, Bytes),
        rank: EntityName,
        addrs: AddrVec,
        stamp: UTime,
        sequence: u64,
        /// This is 0 for debugging, 1 for information, 3 for a warning and 4 for an error.
        level: u16,
        text: Bytes,
        channel: Bytes = Bytes::from_static(b"cluster"),
    }
}

/// The log entries of a [`RepOp`](super::RepOp), which travel in a buffer of their own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogEntries(pub Vec<LogEntry>);

impl Encode for LogEntries {
    fn encode(&self, out: &mut Encoder) {
        out.put(Encoder::for_features(out.features()).put(&self.0).finish());
    }
}

impl Decode for LogEntries {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.nested()?.get().map(Self)
    }
}
