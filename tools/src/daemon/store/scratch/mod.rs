//! `--store scratch`: objects' data goes to a file with `O_DIRECT`, from the buffers in which it has arrived.
//!
//! All else about an object stays in a [`MemStore`], so a request means what it means there. It runs in three steps,
//! while its object is its own:
//!
//! 1. The ranges that it reads are loaded.
//! 2. Its operations run, and note what they change.
//! 3. The changes are written. If that fails, the object stays as it was.

#[allow(unsafe_code, reason = "the kernel uses the buffers after the call has returned")]
mod aio;
mod file;
mod table;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Request};
use osd_net::{Connection, LogLimit, Payload};
use tokio::sync::Semaphore;

pub(in crate::daemon) use self::file::Removal;
use self::file::{BLOCK, ScratchFile};
use self::table::Table;
use super::draft::MAX_WORK;
use super::job::Job;
use super::memory::{MemStore, place_of};
use super::object::{Data, MAX_OBJECT_SIZE};
use super::object_data::zeros;

/// Small requests together may work on this many bytes, and large ones on as many more. A request for a checksum or
/// for zeros is short and has a short reply, so the library's budget does not hold it back.
const WORKING_BYTES: usize = 256 << 20;
const LARGE_FROM: usize = 8 << 20;

pub(super) struct Scratch {
    pub(super) objects: MemStore<DiskData>,
    file: Arc<ScratchFile>,
    /// The room for small requests, and that for large ones.
    working_bytes: [Semaphore; 2],
}

/// An object's data, and what the current request has loaded of it and changed.
#[derive(Clone, Default)]
pub(super) struct DiskData {
    table: Option<Arc<Table>>,
    len: usize,
    /// The ranges that the request reads, by their starts.
    loaded: Option<Arc<BTreeMap<usize, Payload>>>,
    changes: Vec<Change>,
}

#[derive(Clone)]
enum Change {
    Write(usize, Payload),
    Truncate(usize),
}

impl Scratch {
    pub(super) fn open(path: &Path, capacity: u64) -> anyhow::Result<(Self, Removal)> {
        let (file, removal) = ScratchFile::open(path, capacity)?;
        let working_bytes = [const { Semaphore::const_new(WORKING_BYTES) }; 2];
        Ok((Self { objects: MemStore::new(capacity), file: file.into(), working_bytes }, removal))
    }

    /// Prepares the calling worker for the store's jobs.
    pub(super) fn start_on_worker() -> io::Result<()> {
        aio::start()
    }

    /// Runs a job. No other for its object may run meanwhile.
    pub(super) async fn execute(&self, job: &impl Job) -> OsdOpReply {
        let (op, (id, may_grow)) = (job.op(), place_of(job));
        let stored = self.objects.get(&id);
        if op.is_listing() || stored.is_none() && !op.is_write() {
            return self.objects.execute(job);
        }
        let (mut object, connection) = (stored.clone(), job.connection());
        let ranges = ranges_to_read(op, object.as_ref().map_or(0, |it| it.data.len));
        let loaded: usize = ranges.iter().map(|(start, end)| end - start + 2 * BLOCK).sum();
        if loaded > MAX_WORK as usize {
            return OsdOpReply::failing(op, Errno::TOO_LARGE);
        }
        let bytes = (loaded + bytes_to_fill(op)).min(WORKING_BYTES);
        let _room =
            self.working_bytes[usize::from(bytes >= LARGE_FROM)].acquire_many(bytes as u32).await;
        if let Some(object) = &mut object
            && let Err(error) = object.data.load(ranges, connection).await
        {
            return failure(op, &error);
        }
        let (reply, charged) = self.objects.transact_apart(op, (&id, &mut object), may_grow);
        let written = match &mut object {
            Some(object) => object.data.flush(&self.file, connection).await,
            None => Ok(()),
        };
        // A request that has not run must not bring back an object whose pool has been removed meanwhile.
        if op.is_write() && !job.request().is_some_and(Request::is_void) {
            self.objects.put(id, if written.is_ok() { object } else { stored }, charged);
        }
        written.map_or_else(|error| failure(op, &error), |()| reply)
    }
}

/// Returns the end of each range that the request's operations may read, by its start.
fn ranges_to_read(op: &OsdOp, size: usize) -> BTreeMap<usize, usize> {
    let mut ranges = BTreeMap::new();
    for Range { start: offset, end } in op.ranges_to_read() {
        let end = end.min(size as u64);
        if offset < end {
            let longest = ranges.entry(offset as usize).or_insert(0);
            *longest = (end as usize).max(*longest);
        }
    }
    ranges
}

/// Returns at most how many bytes the request writes without carrying them.
fn bytes_to_fill(op: &OsdOp) -> usize {
    let filled = |operation| match operation {
        Operation::WriteSame { len, .. } | Operation::Zero { len, .. } => MAX_OBJECT_SIZE.min(len),
        _ => 0,
    };
    op.operations().map(filled).sum::<u64>() as usize
}

fn failure(op: &OsdOp, error: &io::Error) -> OsdOpReply {
    static LIMIT: LogLimit = LogLimit::new();
    if let Some(left_out) = LIMIT.admit() {
        tracing::warn!("the scratch file has failed a request: {error}{left_out}");
    }
    let is_full = error.kind() == io::ErrorKind::StorageFull;
    OsdOpReply::failing(op, if is_full { Errno::NO_SPACE } else { Errno::IO })
}

impl DiskData {
    async fn load(
        &mut self,
        ranges: BTreeMap<usize, usize>,
        connection: &Connection,
    ) -> io::Result<()> {
        let mut loaded = BTreeMap::new();
        for (start, end) in ranges {
            let data = match &self.table {
                Some(table) => {
                    let blocks = table.read(start / BLOCK..end.div_ceil(BLOCK), connection).await?;
                    blocks.slice(start % BLOCK..start % BLOCK + end - start)
                }
                None => zeros(end - start),
            };
            loaded.insert(start, data);
        }
        self.loaded = (!loaded.is_empty()).then(|| loaded.into());
        Ok(())
    }

    async fn flush(&mut self, file: &Arc<ScratchFile>, connection: &Connection) -> io::Result<()> {
        self.loaded = None;
        if self.changes.is_empty() {
            return Ok(());
        }
        let mut edit = self.table.get_or_insert_with(|| Table::new(file).into()).edit(connection);
        for change in std::mem::take(&mut self.changes) {
            match change {
                Change::Write(offset, data) => edit.write(offset, &data).await?,
                Change::Truncate(len) => edit.truncate(len).await?,
            }
        }
        edit.commit();
        Ok(())
    }
}

impl Data for DiskData {
    /// An object's last block is rarely full.
    const OVERHEAD: u64 = BLOCK as u64;

    fn len(&self) -> usize {
        self.len
    }

    /// A request reads its object as it was before, so the changes do not matter here.
    fn read(&self, Range { start, end }: Range<usize>) -> Result<Payload, Errno> {
        let len = end.min(self.len).saturating_sub(start);
        if len == 0 {
            return Ok(Payload::new());
        }
        let loaded =
            self.loaded.as_ref().and_then(|it| it.get(&start)).filter(|it| it.len() >= len);
        debug_assert!(loaded.is_some(), "whatever a request reads has been loaded");
        loaded.map(|data| data.slice(0..len)).ok_or(Errno::IO)
    }

    fn write(&mut self, offset: usize, data: &Payload) {
        self.len = self.len.max(offset + data.len());
        self.changes.push(Change::Write(offset, data.clone()));
    }

    fn replace(&mut self, data: &Payload) {
        *self = Self::default();
        self.write(0, data);
    }

    fn resize(&mut self, len: usize) {
        if len < std::mem::replace(&mut self.len, len) {
            self.changes.push(Change::Truncate(len));
        }
    }

    /// A write may have to read a block at each end, and to extend the table up to its offset.
    fn work_at(&self, offset: u64) -> u64 {
        2 * BLOCK as u64 + offset.saturating_sub(self.len as u64).min(1 << 30) / 256
    }

    fn reallocated(&self) -> Self {
        self.clone()
    }
}
