//! `MOSDPing`, the heartbeat between OSDs. A datagram carries the same front as a message.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder, Timestamp};

use crate::cluster::{OsdMap, Uuid};
use crate::{DecodeError, Message, Priority};

pub const KIND: u16 = 70;

const YOU_DIED: u8 = 2;
const PING: u8 = 4;
const PING_REPLY: u8 = 5;

/// The length of a front without padding.
const FIXED_LEN: usize = 54;

/// The fields that a reply repeats.
#[derive(Clone, Copy)]
pub struct Ping {
    cluster: (Uuid, u32),
    sent_at: [u8; 8],
    sent_at_uptime: (u32, u32),
    padding: usize,
}

pub enum Heard {
    Ping(Ping),
    /// With the round trip, unless the peer has garbled our stamp.
    Reply(Option<Duration>),
    Other,
}

fn uptime() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

fn stamp(time: Duration) -> (u32, u32) {
    (time.as_secs() as u32, time.subsec_nanos())
}

impl Ping {
    /// The front of a ping of `len` bytes.
    pub fn request(map: &OsdMap, len: usize) -> Bytes {
        let now = Encoder::default().put(Timestamp(SystemTime::now())).finish();
        let sent_at = std::array::from_fn(|n| now[n]);
        let padding = len.saturating_sub(FIXED_LEN);
        Self {
            cluster: (map.fsid(), map.epoch()),
            sent_at,
            sent_at_uptime: stamp(uptime()),
            padding,
        }
        .encode(PING)
    }

    /// The padding shows a path that drops large frames, so the reply has as much.
    pub fn reply(self) -> Bytes {
        self.encode(PING_REPLY)
    }

    /// For a sender that a later map shows down. A Ceph OSD has no other way to learn of that.
    pub fn obituary(self, sender: u32, map: &OsdMap) -> Option<Bytes> {
        let is_down = self.cluster.1 < map.epoch() && map.osd(sender).is_none_or(|it| !it.up);
        is_down.then(|| Self { cluster: (map.fsid(), map.epoch()), ..self }.encode(YOU_DIED))
    }

    fn encode(self, op: u8) -> Bytes {
        let mut out = Encoder::with_capacity(FIXED_LEN + self.padding);
        out.put(self.cluster).put(op).put(self.sent_at).put(self.padding as u32);
        // No epoch of our boot, and no bound on the clocks' difference: those serve read leases.
        out.put(0u32).put(self.sent_at_uptime).put(stamp(uptime())).put(false);
        out.raw(&vec![0; self.padding]).finish()
    }
}

pub fn message(front: Bytes) -> Message {
    let mut message = Message::new(KIND).with_priority(Priority::HIGH).with_front(front);
    (message.version, message.compat_version) = (5, 4);
    message
}

pub fn read(front: &Bytes) -> Result<Heard, DecodeError> {
    let mut front = Decoder::new(front);
    let ((cluster, op), (sent_at, padding)): ((_, u8), (_, u32)) = front.get()?;
    let (_up_from, sent_at_uptime): (u32, (u32, u32)) = front.get()?;
    let padding = front.remaining().min(padding as usize);
    let (seconds, nanos) = sent_at_uptime;
    Ok(match op {
        PING => Heard::Ping(Ping { cluster, sent_at, sent_at_uptime, padding }),
        PING_REPLY => Heard::Reply(uptime().checked_sub(Duration::new(seconds.into(), nanos))),
        _ => Heard::Other,
    })
}
