//! The daemon's object stores, which have just what real clients need.
//!
//! Neither has snapshots, object classes or watches. Each refuses those with `EOPNOTSUPP`.
//!
//! | Module | Job |
//! | --- | --- |
//! | `memory` | Finds a request's object, and accounts for its room. |
//! | `draft` | Keeps or undoes the request as a whole. |
//! | `object`, `object_data` | Hold one object. |
//! | `reads`, `writes` | Perform one operation on it. |

mod draft;
mod memory;
mod object;
mod object_data;
mod reads;
mod writes;

use std::time::SystemTime;

use osd_net::Payload;
use osd_net::osd::{Errno, Op, OsdOpReply, Request, Stat};

use self::memory::MemStore;
use self::object::MAX_OBJECT_SIZE;
use self::object_data::zeros;

pub(super) enum Store {
    /// This store discards writes, and reads zeros.
    Null,
    Memory(Box<MemStore>),
}

impl Store {
    /// Makes an empty memory store that holds at most `capacity` bytes.
    pub(super) fn memory(capacity: u64) -> Self {
        Self::Memory(Box::new(MemStore::new(capacity)))
    }

    pub(super) fn used_bytes(&self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Memory(memory) => memory.used_bytes(),
        }
    }

    /// Runs a request, and sends its reply.
    pub(super) fn serve(&self, request: Request) {
        let reply = self.execute(&request);
        request.reply(reply);
    }

    /// Runs a request, and returns its reply without sending it.
    pub(super) fn execute(&self, request: &Request) -> OsdOpReply {
        let op = request.op();
        if op.snapshot().is_some()
            || (request.is_write() && !request.snap_context().snapshots.is_empty())
        {
            return OsdOpReply::failing(op, Errno::NOT_SUPPORTED);
        }
        match self {
            Self::Memory(memory) => memory.execute(request),
            Self::Null => {
                let mut output_left = MAX_OBJECT_SIZE;
                OsdOpReply::answering(op, |op| perform_on_nothing(op, &mut output_left))
            }
        }
    }
}

/// This store needs only the operations of [`Op`], which are lent and so cost no clone of their data.
fn perform_on_nothing(op: &Op, output_left: &mut u64) -> Result<Payload, Errno> {
    match op {
        Op::Write { .. } | Op::WriteFull { .. } | Op::Delete => Ok(Payload::new()),
        Op::Read { len, .. } => {
            *output_left = output_left.checked_sub(*len).ok_or(Errno::TOO_LARGE)?;
            Ok(zeros(*len as usize))
        }
        Op::Stat => Ok(Stat::new(0, SystemTime::UNIX_EPOCH).encode()),
        _ if op.is_hint() => Ok(Payload::new()),
        _ => Err(Errno::NOT_SUPPORTED),
    }
}
