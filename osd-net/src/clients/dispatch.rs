//! Reads a client's request and sends its reply, so that no failure leaves the client waiting.

use osd_net_msgr::log_limited;

use crate::messages::{Errno, OsdOp, OsdOpReply};
use crate::{Connection, DecodeError, Message, SendError};

/// Decodes a message that arrived on `connection` as an `MOSDOp`.
///
/// Returns `None` if there is nothing to serve. A message of another type is ignored. A malformed
/// request cannot be answered, so the connection is marked down. Both cases are logged, at a
/// limited rate. A request that is larger than `ms_max_message_size` is answered with `EMSGSIZE`.
#[inline]
pub fn decode_request(connection: &Connection, message: Message) -> Option<OsdOp> {
    if message.kind != OsdOp::KIND {
        let (peer, kind) = (connection.peer_addr(), message.kind);
        log_limited!(DEBUG, "{peer}: ignoring a message of type {kind}");
        return None;
    }
    if message.discarded_len() > 0 {
        refuse_oversized(connection, message);
        return None;
    }
    OsdOp::decode(message).inspect_err(|error| drop_for_bad_request(connection, error)).ok()
}

/// Answers `EMSGSIZE` to a request whose data the messenger has discarded.
#[cold]
pub(super) fn refuse_oversized(connection: &Connection, mut message: Message) {
    let (peer, len) = (connection.peer_addr(), message.discarded_len());
    log_limited!(WARN, "{peer}: refused a request of {len} bytes: raise ms_max_message_size");
    // Decoding needs data of the right length, so one block of zeros stands in for all of it.
    let zeros = bytes::Bytes::from(vec![0; 1 << 20]);
    message.data = std::iter::repeat_n(zeros.clone(), len.div_ceil(zeros.len())).collect();
    match OsdOp::decode(message) {
        Ok(op) => send_reply(connection, &op, OsdOpReply::failing(&op, Errno::MESSAGE_TOO_LONG)),
        Err(error) => drop_for_bad_request(connection, &error),
    }
}

#[cold]
pub(super) fn drop_for_bad_request(connection: &Connection, error: &DecodeError) {
    log_limited!(WARN, "{}: dropped for a bad MOSDOp: {error}", connection.peer_addr());
    connection.mark_down();
}

/// Queues the reply to `request` with [`Connection::reply`], which never waits.
///
/// If the reply is larger than `ms_max_message_size`, the client gets a shorter page of its omap, or else
/// [`Errno::TOO_LARGE`].
/// If that cannot be sent either, the connection is marked down. A reply for a connection that has
/// closed is dropped.
#[inline]
pub fn send_reply(connection: &Connection, request: &OsdOp, reply: OsdOpReply) {
    if let Err(SendError::TooLarge(message)) = connection.reply(reply.encode()) {
        send_shorter_reply(connection, request, *message);
    }
}

#[cold]
fn send_shorter_reply(connection: &Connection, request: &OsdOp, mut too_large: Message) {
    while let Some(shorter) =
        OsdOpReply::decode(too_large).ok().and_then(OsdOpReply::with_shorter_page)
    {
        let Err(SendError::TooLarge(message)) = connection.reply(shorter.encode()) else { return };
        too_large = *message;
    }
    let refusal = OsdOpReply::answering(request, |_| Err(Errno::TOO_LARGE));
    connection.reply(refusal.encode()).unwrap_or_else(|_| connection.mark_down());
}
