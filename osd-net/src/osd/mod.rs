//! Ceph's `MOSDOp` and `MOSDOpReply`: a client's operations on one object, and their results.

mod caps;
mod op;
mod reply;
mod request;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder, Timestamp};

pub use self::caps::{Capabilities, UnknownCapability};
pub use self::op::{Errno, Op, Stat};
pub use self::reply::OsdOpReply;
pub use self::request::OsdOp;
use crate::{DecodeError, Message};

/// The version that Ceph has used for both messages since 12. Later ones only add to its end.
const VERSION: u16 = 8;

const FLAG_ACK: u32 = 0x01;
const FLAG_ON_DISK: u32 = 0x04;
const FLAG_READ: u32 = 0x10;
const FLAG_WRITE: u32 = 0x20;

/// A tracing context that says "not traced".
const NO_TRACE: [u8; 24] = [0; 24];

fn check_header(message: &Message, kind: u16, what: &'static str) -> Result<(), DecodeError> {
    if message.kind != kind {
        Err(DecodeError::Invalid("the message is of another type"))
    } else if message.version < VERSION || message.compat_version > VERSION {
        Err(DecodeError::Version(what, message.version))
    } else {
        Ok(())
    }
}

/// A placement group, or with an object's whole hash for its seed, the object's place in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Group {
    pool: i64,
    seed: u32,
}

impl Encode for Group {
    fn encode(&self, out: &mut Encoder) {
        // The last field once named a preferred OSD.
        out.put(1u8).put(self.pool).put(self.seed).put(-1i32);
    }
}

impl Decode for Group {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((_version, pool), (seed, _preferred)): ((u8, _), (_, i32)) = input.get()?;
        Ok(Self { pool, seed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Payload;

    fn request() -> OsdOp {
        OsdOp::new(7, "name", Op::write(512, "abc"))
            .and(Op::write_full("defg"))
            .and(Op::read(1, 2))
            .and(Op::Stat)
            .and(Op::Delete)
            .with_tid(9)
            .in_namespace("space")
            .placed(3, 0xabcd_0003, 21)
    }

    #[test]
    fn a_request_survives_encoding() {
        let request = request();
        assert_eq!(OsdOp::decode(request.clone().encode()), Ok(request));
    }

    #[test]
    fn a_reply_stops_at_the_first_error_and_keeps_each_output_apart() {
        let reply = OsdOpReply::answering(&request(), |op| match op {
            Op::Read { .. } => Ok("ef".into()),
            Op::Stat => Err(Errno::NO_ENTRY),
            Op::Delete => panic!("this comes after the error"),
            _ => Ok(Payload::new()),
        });
        let reply = OsdOpReply::decode(reply.encode()).unwrap();
        assert_eq!((reply.tid(), reply.result()), (9, Err(Errno::NO_ENTRY)));
        let outputs: Vec<_> = reply.outputs().map(|it| it.map(Payload::len)).collect();
        assert_eq!(outputs, [Ok(0), Ok(0), Ok(2), Err(Errno::NO_ENTRY), Ok(0)]);
    }

    #[test]
    fn every_truncation_is_an_error() {
        let whole = request().encode();
        for len in 0..whole.front.len() {
            assert!(OsdOp::decode(whole.clone().with_front(whole.front.slice(..len))).is_err());
        }
        assert!(OsdOp::decode(whole.with_data("abc")).is_err());
    }
}
