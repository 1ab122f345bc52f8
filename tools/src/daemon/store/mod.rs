//! The daemon's object stores, which have just what real clients need.
//!
//! Neither has snapshots, object classes or watches.
//!
//! | Module | Job |
//! | --- | --- |
//! | `memory` | Finds a request's object, and accounts for its room. |
//! | `draft` | Keeps or undoes the request as a whole. |
//! | `object`, `object_data` | Hold one object. |
//! | `reads`, `writes` | Perform one operation on it. |
//! | `queued` | Takes the requests off the worker. |
//! | `upkeep` | Gives freed memory back to the kernel. |

mod draft;
mod memory;
mod object;
mod object_data;
mod queued;
mod reads;
mod upkeep;
mod writes;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use osd_net::osd::{
    Errno, ObjectId, Operation, OsdOp, OsdOpReply, Output, Request, Service, Stat, Support, Usage,
};

use self::memory::MemStore;
use self::object::MAX_OBJECT_SIZE;
use self::object_data::zeros;
pub(super) use self::queued::Queued;
use self::upkeep::Upkeep;

/// Clones share their objects.
#[derive(Clone)]
pub(super) enum Store {
    /// This store discards writes, and reads zeros.
    Null,
    Memory(Arc<MemStore>),
}

impl Store {
    /// Makes an empty memory store that holds at most `capacity` bytes.
    pub(super) fn memory(capacity: u64) -> Self {
        Self::Memory(Arc::new(MemStore::new(capacity)))
    }

    /// Starts the thread that a memory store needs.
    pub(super) fn start_upkeep(&self) -> std::io::Result<Option<Upkeep>> {
        match self {
            Self::Null => Ok(None),
            Self::Memory(memory) => Upkeep::start(memory.clone()).map(Some),
        }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Memory(memory) => memory.used_bytes(),
        }
    }

    /// Runs a request, and returns its reply without sending it.
    pub(super) fn execute(&self, request: &Request) -> OsdOpReply {
        match self {
            Self::Memory(memory) => memory.execute(request),
            Self::Null => execute_on_nothing(request.op()),
        }
    }

    /// Applies the copy of a write that another standalone daemon has admitted.
    pub(super) fn execute_copy(&self, copy: &OsdOp) -> OsdOpReply {
        match self {
            Self::Memory(memory) => memory.execute_standalone(copy),
            Self::Null => execute_on_nothing(copy),
        }
    }
}

impl Service for Store {
    fn request(&self, request: Request) {
        let reply = self.execute(&request);
        request.reply(reply);
    }

    fn support(&self) -> Support {
        Support::default().with_growth_check()
    }

    fn reply_size(&self, request: &OsdOp) -> Option<usize> {
        if let Self::Memory(memory) = self { memory.reply_size(request) } else { None }
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        Some(match self {
            Self::Null => Usage::default(),
            Self::Memory(memory) => memory.usage(objects),
        })
    }

    fn pool_removed(&self, pool: i64) {
        if let Self::Memory(memory) = self {
            memory.remove_pool(pool);
        }
    }
}

/// Answers the operations that a benchmark sends.
fn execute_on_nothing(op: &OsdOp) -> OsdOpReply {
    let mut output_left = MAX_OBJECT_SIZE;
    OsdOpReply::performing(op, |operation| match operation {
        Operation::Write { .. }
        | Operation::WriteFull { .. }
        | Operation::Delete
        | Operation::AllocationHint { .. } => Ok(Output::default()),
        Operation::Read { len, .. } => {
            output_left = output_left.checked_sub(len).ok_or(Errno::TOO_LARGE)?;
            Ok(Output::data(zeros(len as usize)))
        }
        Operation::Stat => Ok(Output::stat(Stat::new(0, SystemTime::UNIX_EPOCH))),
        _ => Err(Errno::NOT_SUPPORTED),
    })
}
