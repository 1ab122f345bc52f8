//! `MOSDPing`, the heartbeat between OSDs.
//!
//! The functions here deal in the message's front, because an RDMA datagram carries the same front
//! without a message around it.

use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::clock;
use osd_net_msgr::wire::codec::{Decoder, Encoder, UTime};

use super::maps::OsdMap;
use crate::rados::Uuid;
use crate::{DecodeError, Message, Priority};

// The values of the `op` field.
const YOU_DIED: u8 = 2;
const PING: u8 = 4;
const PING_REPLY: u8 = 5;

/// The length of a front without padding, and without a bound on the clocks' difference.
const FIXED_LEN: usize = 54;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The bounds, in nanoseconds, on how far a peer's monotonic clock is ahead of ours. Read leases
/// depend on them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockBounds {
    pub(crate) lower: i64,
    /// The epoch in which the process that has this clock was marked up.
    pub(crate) up_from: u32,
    /// The peer can give this only once it has had a ping or a reply from us.
    pub(crate) upper: Option<i64>,
}

/// What the sender of a ping or a reply says about itself.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sender {
    pub(crate) up_from: u32,
    /// What it knows of the receiver's clock.
    pub(crate) bounds: Option<ClockBounds>,
}

/// A received `MOSDPing`, by its `op`.
pub(crate) enum OsdPing {
    Ping(Ping),
    Reply(PingReply),
    /// A `YOU_DIED`: the sender's map of this epoch shows the receiver down.
    YouDied(u32),
    /// Any other `op`.
    Other,
}

/// What a `PING_REPLY` tells about its sender.
pub(crate) struct PingReply {
    /// This is `None` if the echoed stamp lies in the future.
    pub(crate) round_trip: Option<Duration>,
    pub(crate) map_epoch: u32,
    pub(crate) bounds: ClockBounds,
}

/// The fields of a ping that its reply echoes.
#[derive(Clone, Copy)]
pub(crate) struct Ping {
    fsid: Uuid,
    pub(crate) map_epoch: u32,
    /// The sender's wall clock, left encoded so that the reply repeats it exactly.
    ping_stamp: [u8; 8],
    /// The sender's monotonic clock, in seconds and nanoseconds.
    mono_ping_stamp: (u32, u32),
    padding: usize,
    /// What this ping tells its receiver about the sender's clock.
    pub(crate) bounds: ClockBounds,
}

impl OsdPing {
    /// The message type, `MSG_OSD_PING`.
    pub(crate) const KIND: u16 = 70;

    /// Wraps an encoded front in a message.
    pub(crate) fn message(front: Bytes) -> Message {
        let mut message = Message::new(Self::KIND).with_priority(Priority::HIGH).with_front(front);
        (message.version, message.compat_version) = (5, 4);
        message
    }

    pub(crate) fn decode(front: &Bytes) -> Result<Self, DecodeError> {
        let mut front = Decoder::new(front);
        let ((fsid, map_epoch), op): (_, u8) = front.get()?;
        let (ping_stamp, padding): (_, u32) = front.get()?;
        let (up_from, mono_ping_stamp): (u32, (u32, u32)) = front.get()?;
        let (sent_at, has_upper): (_, bool) = front.get()?;
        let upper = has_upper.then(|| front.get().map(to_nanos)).transpose()?;
        let bounds = ClockBounds {
            lower: to_nanos(sent_at) - clock::uptime().as_nanos() as i64,
            upper,
            up_from,
        };
        // A peer must not get a large reply by claiming padding that it did not send.
        let padding = front.remaining().min(padding as usize);
        let (seconds, nanos) = mono_ping_stamp;
        Ok(match op {
            PING => {
                Self::Ping(Ping { fsid, map_epoch, ping_stamp, mono_ping_stamp, padding, bounds })
            }
            PING_REPLY => Self::Reply(PingReply {
                round_trip: clock::uptime().checked_sub(Duration::new(seconds.into(), nanos)),
                map_epoch,
                bounds,
            }),
            YOU_DIED => Self::YouDied(map_epoch),
            _ => Self::Other,
        })
    }
}

impl Ping {
    /// Encodes a `PING` that is stamped with the present time and padded to `len` bytes.
    pub(crate) fn encode_request(map: &OsdMap, len: usize, sender: Sender) -> Bytes {
        let now = Encoder::default().put(UTime(clock::system_time())).finish();
        let ping = Self {
            fsid: map.fsid(),
            map_epoch: map.epoch(),
            ping_stamp: std::array::from_fn(|index| now[index]),
            mono_ping_stamp: mono_stamp(),
            padding: len.saturating_sub(FIXED_LEN + if sender.bounds.is_some() { 8 } else { 0 }),
            bounds: ClockBounds { lower: 0, upper: None, up_from: 0 },
        };
        ping.encode(PING, sender)
    }

    /// Encodes the `PING_REPLY`. It has the ping's padding, so that a path which drops large frames
    /// is detected in both directions. A Ceph OSD sends us no map up to `map_epoch`, so that must be ours.
    pub(crate) fn encode_reply(self, map_epoch: u32, up_from: u32) -> Bytes {
        // The reply must be no longer than the ping, which may just fill a datagram.
        let padding = self.padding.saturating_sub(if self.bounds.upper.is_some() { 0 } else { 8 });
        Self { map_epoch, padding, ..self }
            .encode(PING_REPLY, Sender { up_from, bounds: Some(self.bounds) })
    }

    /// Encodes a `YOU_DIED` if our map is newer than the sender's and shows the sender down. A Ceph
    /// OSD has no other way to learn that it was marked down.
    pub(crate) fn encode_you_died(self, sender: u32, map: &OsdMap) -> Option<Bytes> {
        let is_down = self.map_epoch < map.epoch() && !map.is_up(sender);
        is_down.then(|| {
            Self { fsid: map.fsid(), map_epoch: map.epoch(), ..self }
                .encode(YOU_DIED, Sender::default())
        })
    }

    fn encode(self, op: u8, sender: Sender) -> Bytes {
        let mut out = Encoder::with_capacity(FIXED_LEN + 8 + self.padding);
        out.put(self.fsid).put(self.map_epoch).put(op);
        out.put(self.ping_stamp).put(self.padding as u32);
        out.put(sender.up_from)
            .put(self.mono_ping_stamp)
            .put(mono_stamp())
            .put(sender.bounds.is_some());
        // Our lower bound on the peer's clock is, negated, its upper bound on ours.
        if let Some(ClockBounds { lower, .. }) = sender.bounds {
            out.put((-lower / NANOS_PER_SECOND) as i32).put((-lower % NANOS_PER_SECOND) as i32);
        }
        out.raw(&vec![0; self.padding]).finish()
    }
}

fn to_nanos((seconds, nanos): (i32, i32)) -> i64 {
    i64::from(seconds) * NANOS_PER_SECOND + i64::from(nanos)
}

fn mono_stamp() -> (u32, u32) {
    let now = clock::uptime();
    (now.as_secs() as u32, now.subsec_nanos())
}
