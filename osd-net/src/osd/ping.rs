//! `MOSDPing`, the heartbeat between OSDs.

use std::sync::LazyLock;
use std::time::Instant;

use osd_net_msgr::wire::codec::{Decoder, Encoder};

use crate::{Connection, DecodeError, Handler, Message};

const KIND: u16 = 70;
const PING: u8 = 4;
const PING_REPLY: u8 = 5;

/// The handler for a heartbeat messenger. It answers every ping.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PingResponder;

impl Handler for PingResponder {
    fn message(&self, connection: &Connection, message: Message) {
        match answer(&message) {
            Ok(reply) => reply.into_iter().for_each(|reply| _ = connection.reply(reply)),
            Err(error) => tracing::warn!("{}: a bad MOSDPing: {error}", connection.peer_addr()),
        }
    }
}

pub(crate) fn answer(ping: &Message) -> Result<Option<Message>, DecodeError> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    if ping.kind != KIND {
        return Ok(None);
    }
    let mut front = Decoder::new(&ping.front);
    let ((cluster_and_epoch, op), (sent_at, padding)): (([u8; 20], u8), (u64, u32)) =
        front.get()?;
    let (_up_from, sent_at_monotonic): (u32, [u8; 8]) = front.get()?;
    // The padding shows a path that drops large frames, so the reply has as much.
    let padding = vec![0; front.remaining().min(padding as usize)];
    let now = START.elapsed();
    let mut reply = Encoder::default();
    reply.put(cluster_and_epoch).put(PING_REPLY).put(sent_at).put(padding.len() as u32).put(0u32);
    reply
        .put(sent_at_monotonic)
        .put((now.as_secs() as u32, now.subsec_nanos()))
        .put(false)
        .raw(&padding);
    let mut reply = Message::new(KIND).with_priority(ping.priority).with_front(reply.finish());
    (reply.version, reply.compat_version) = (5, 4);
    Ok((op == PING).then_some(reply))
}
