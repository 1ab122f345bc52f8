//! `MCommand` and `MCommandReply`, which carry the commands of `ceph tell`.

use osd_net_msgr::wire::codec::{Decoder, Encoder};

use super::header::message;
use super::osd_op::Errno;
use crate::rados::Uuid;
use crate::{DecodeError, Message};

const MSG_COMMAND_REPLY: u16 = 98;

pub(crate) struct Command {
    tid: u64,
    /// The request, in the JSON that the admin socket takes.
    pub(crate) json: String,
}

impl Command {
    /// The message type, `MSG_COMMAND`.
    pub(crate) const KIND: u16 = 97;

    pub(crate) fn decode(message: &Message) -> Result<Self, DecodeError> {
        let (_fsid, pieces): (Uuid, Vec<String>) = Decoder::new(&message.front).get()?;
        Ok(Self { tid: message.tid, json: pieces.concat() })
    }

    /// Encodes the reply, which has either the output or an error with its text.
    pub(crate) fn reply(&self, outcome: Result<String, (Errno, String)>) -> Message {
        let (result, status, output) = match outcome {
            Ok(output) => (0, String::new(), output),
            Err((errno, status)) => (errno.to_result(), status, String::new()),
        };
        let reply = message(MSG_COMMAND_REPLY, (1, 1), Encoder::default().put(result).put(status));
        reply.with_tid(self.tid).with_data(output.into_bytes())
    }
}
