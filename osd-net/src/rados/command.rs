//! `MCommand` and `MCommandReply`, which carry the commands of `ceph tell`.

use osd_net_msgr::wire::codec::{Decoder, Encoder};

use super::header::message;
use super::osd_op::Errno;
use crate::rados::Uuid;
use crate::{DecodeError, Message};

const MSG_COMMAND_REPLY: u16 = 98;

/// No command takes more input than a key. The probes of `osd-netctl survey` have more, which is dropped.
const MAX_INPUT: usize = 1024;

pub(crate) struct Command {
    tid: u64,
    /// The request, in the JSON that the admin socket takes.
    pub(crate) json: String,
    /// The file that `ceph tell -i` has sent along.
    pub(crate) input: Option<String>,
}

impl Command {
    /// The message type, `MSG_COMMAND`.
    pub(crate) const KIND: u16 = 97;

    pub(crate) fn decode(message: &Message) -> Result<Self, DecodeError> {
        let (_fsid, pieces): (Uuid, Vec<String>) = Decoder::new(&message.front).get()?;
        let input = Some(&message.data).filter(|data| (1..=MAX_INPUT).contains(&data.len()));
        let input = input.and_then(|data| String::from_utf8(data.to_vec()).ok());
        Ok(Self { tid: message.tid, json: pieces.concat(), input })
    }

    /// Encodes the reply of a command that has succeeded. `ceph` prints the remark on its standard error.
    pub(crate) fn reply(&self, remark: &str, output: String) -> Message {
        self.encode_reply(0, remark).with_data(output.into_bytes())
    }

    pub(crate) fn refusal(&self, errno: Errno, why: &str) -> Message {
        self.encode_reply(errno.to_result(), why)
    }

    fn encode_reply(&self, result: i32, status: &str) -> Message {
        message(MSG_COMMAND_REPLY, (1, 1), Encoder::default().put(result).put(status))
            .with_tid(self.tid)
    }
}
