//! The daemon's object stores, which have just what real clients need.
//!
//! They have no snapshots, object classes or watches.
//!
//! | Module | Job |
//! | --- | --- |
//! | `job`, `routed` | Say what must run, and bring it here. |
//! | `sequencer`, `timer` | Make a job wait for its object, and for `--store-delay`. |
//! | `memory` | Finds a request's object, and accounts for its room. |
//! | `scratch` | Does the same, with the data in a file. |
//! | `draft` | Keeps or undoes the request as a whole. |
//! | `object`, `object_data` | Hold one object. |
//! | `reads`, `writes` | Perform one operation on it. |
//! | `upkeep` | Gives freed memory back to the kernel. |

mod draft;
mod job;
mod memory;
mod object;
mod object_data;
mod reads;
mod routed;
mod scratch;
mod sequencer;
mod timer;
mod upkeep;
mod writes;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use osd_net::Worker;
use osd_net::osd::{
    Errno, ObjectId, Operation, OsdOp, OsdOpReply, Output, Request, Service, Stat, Support, Usage,
};

pub(super) use self::job::Job;
use self::memory::{Catalog, MemStore};
use self::object::MAX_OBJECT_SIZE;
use self::object_data::zeros;
pub(super) use self::routed::Routed;
use self::scratch::{Removal, Scratch};
use self::sequencer::Sequencer;
use self::upkeep::Upkeep;

/// Clones share their objects.
#[derive(Clone)]
pub(super) struct Store {
    objects: Objects,
    delay: Duration,
    sequencer: Arc<Sequencer>,
}

#[derive(Clone)]
enum Objects {
    /// This store discards writes, and reads zeros.
    Null,
    Memory(Arc<MemStore>),
    Scratch(Arc<Scratch>),
}

impl Store {
    fn new(objects: Objects) -> Self {
        Self { objects, delay: Duration::ZERO, sequencer: Arc::default() }
    }

    pub(super) fn null() -> Self {
        Self::new(Objects::Null)
    }

    /// Makes an empty memory store that holds at most `capacity` bytes.
    pub(super) fn memory(capacity: u64) -> Self {
        Self::new(Objects::Memory(MemStore::new(capacity).into()))
    }

    /// Makes an empty store in a file, which is removed when the second result is dropped.
    pub(super) fn scratch(path: &Path, capacity: u64) -> anyhow::Result<(Self, Removal)> {
        let (scratch, removal) = Scratch::open(path, capacity)?;
        Ok((Self::new(Objects::Scratch(scratch.into())), removal))
    }

    /// Makes each job wait this long.
    pub(super) fn with_delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Starts what the store needs on the workers, and the thread that a memory store needs.
    pub(super) async fn start(&self, workers: &[Worker]) -> anyhow::Result<Option<Upkeep>> {
        for worker in workers {
            if !self.delay.is_zero() {
                worker.spawn(async { timer::start() }).await?.context("cannot make a timer")?;
            }
            if self.is_on_disk() {
                let started = worker.spawn(async { Scratch::start_on_worker() }).await?;
                started.context("cannot start asynchronous I/O: check fs.aio-max-nr")?;
            }
        }
        let Objects::Memory(memory) = &self.objects else { return Ok(None) };
        Ok(Some(Upkeep::start(memory.clone())?))
    }

    pub(super) fn is_on_disk(&self) -> bool {
        matches!(self.objects, Objects::Scratch(_))
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.catalog().map_or(0, Catalog::used_bytes)
    }

    fn catalog(&self) -> Option<&dyn Catalog> {
        match &self.objects {
            Objects::Null => None,
            Objects::Memory(memory) => Some(&**memory),
            Objects::Scratch(scratch) => Some(&scratch.objects),
        }
    }

    /// Runs a job after all earlier ones for its object. If it must wait for anything, it does so on the worker of its
    /// connection.
    pub(super) fn submit(&self, job: impl Job) {
        let mut turn = self.sequencer.enter(job.op());
        if let Some(reply) = turn.has_come().then(|| self.execute_at_once(&job)).flatten() {
            return job.finish(reply);
        }
        let (objects, due) = (self.objects.clone(), Instant::now() + self.delay);
        job.connection().worker().spawn(async move {
            timer::sleep_until(due).await;
            turn.wait().await;
            let reply = match &objects {
                Objects::Null => execute_on_nothing(job.op()),
                Objects::Memory(memory) => memory.execute(&job),
                Objects::Scratch(scratch) => scratch.execute(&job).await,
            };
            job.finish(reply);
            drop(turn);
        });
    }

    /// Runs a job, unless the store makes its jobs wait.
    #[inline]
    fn execute_at_once(&self, job: &impl Job) -> Option<OsdOpReply> {
        match &self.objects {
            Objects::Null if self.delay.is_zero() => Some(execute_on_nothing(job.op())),
            Objects::Memory(memory) if self.delay.is_zero() => Some(memory.execute(job)),
            _ => None,
        }
    }
}

impl Service for Store {
    /// Where no job ever waits, the order of the calls is enough.
    fn request(&self, request: Request) {
        match self.execute_at_once(&request) {
            Some(reply) => request.reply(reply),
            None => self.submit(request),
        }
    }

    fn support(&self) -> Support {
        Support::default().with_growth_check()
    }

    fn reply_size(&self, request: &OsdOp) -> Option<usize> {
        // A write that still waits may be about to enlarge the object.
        self.catalog().filter(|_| !self.sequencer.is_busy(request))?.reply_size(request)
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        Some(self.catalog().map(|it| it.usage(objects)).unwrap_or_default())
    }

    fn pool_removed(&self, pool: i64) {
        self.catalog().into_iter().for_each(|it| it.remove_pool(pool));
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
