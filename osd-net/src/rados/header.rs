//! What the messages between daemons begin with.

use osd_net_msgr::wire::codec::Encoder;

use crate::{Message, Priority};

pub(crate) const PAXOS_HEADER_LEN: usize = 18;

/// Makes a message of high priority from its type, its two versions and its front.
pub(crate) fn message(
    kind: u16,
    (version, compat_version): (u16, u16),
    front: &mut Encoder,
) -> Message {
    let mut message = Message::new(kind).with_priority(Priority::HIGH).with_front(front.finish());
    (message.version, message.compat_version) = (version, compat_version);
    message
}

/// Begins a `PaxosServiceMessage`: the epoch that we have, and two fields that Ceph no longer uses.
pub(crate) fn paxos_header(epoch: u32) -> Encoder {
    let mut out = Encoder::default();
    out.put(u64::from(epoch)).put(u16::MAX).put(0u64);
    out
}
