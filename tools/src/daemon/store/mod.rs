//! The daemon's object stores, which have just what real clients need.
//!
//! Neither has snapshots, object classes or watches. Each refuses those with `EOPNOTSUPP`.
//!
//! | Module | Job |
//! | --- | --- |
//! | `memory` | Finds a request's object, and keeps or undoes the request as a whole. |
//! | `object`, `object_data` | Hold one object. |
//! | `reads`, `writes` | Perform one operation on it. |

mod memory;
mod object;
mod object_data;
mod reads;
mod writes;

use std::time::SystemTime;

use osd_net::osd::{Errno, Operation, OsdOpReply, Output, Request};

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
                OsdOpReply::performing(op, |operation| {
                    perform_on_nothing(operation, &mut output_left)
                })
            }
        }
    }
}

fn perform_on_nothing(operation: Operation, output_left: &mut u64) -> Result<Output, Errno> {
    use Operation::*;
    match operation {
        Write { .. } | WriteFull { .. } | Delete | AllocationHint { .. } => Ok(Output::default()),
        Read { len, .. } => {
            *output_left = output_left.checked_sub(len).ok_or(Errno::TOO_LARGE)?;
            Ok(Output::data(zeros(len as usize)))
        }
        Stat => Ok(Output::stat(osd_net::osd::Stat::new(0, SystemTime::UNIX_EPOCH))),
        _ => Err(Errno::NOT_SUPPORTED),
    }
}
