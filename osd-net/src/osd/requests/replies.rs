//! Sends a reply, so that no failure leaves its client waiting.

use crate::osd::refusal::{Refusal, Refusals};
use crate::rados::{Errno, OsdOp, OsdOpReply};
use crate::{Connection, Message, SendError};

/// Queues the reply to `request`, without waiting. A reply for a connection that has closed is dropped.
///
/// If the reply is larger than `ms_max_message_size`, the client gets a shorter page of its omap, or else
/// `EFBIG`.
#[inline]
pub(super) fn send_reply(
    connection: &Connection,
    request: &OsdOp,
    reply: Message,
    refusals: &Refusals,
) {
    if let Err(SendError::TooLarge(message)) = connection.reply(reply)
        && !send_shorter_page(connection, *message)
    {
        refusals.record(Refusal::ReplyTooLarge, connection);
        let failure = OsdOpReply::failing(request, Errno::TOO_LARGE);
        connection.reply(failure.encode()).unwrap_or_else(|_| connection.mark_down());
    }
}

/// Halves the reply's pages of an omap until it fits. Returns `false` if it has no page that could.
#[cold]
fn send_shorter_page(connection: &Connection, mut too_large: Message) -> bool {
    while let Some(shorter) =
        OsdOpReply::decode(too_large).ok().and_then(OsdOpReply::with_shorter_page)
    {
        let Err(SendError::TooLarge(message)) = connection.reply(shorter.encode()) else {
            return true;
        };
        too_large = *message;
    }
    false
}
