//! Keeps objects in memory, up to a fixed capacity. A request either runs whole, or changes nothing.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use osd_net::osd::{Errno, ObjectId, Op, Operation, OsdOp, OsdOpReply, Output, Request};
use parking_lot::Mutex;

use super::object::{MAX_OBJECT_SIZE, Object};
use super::reads;
use super::writes::Writer;

/// The bytes that each object is charged for its bookkeeping, on top of its names and its content.
const OBJECT_OVERHEAD: u64 = 512;

/// The most bytes that one request may fill or read through, beyond those that it carries or gets back.
const MAX_WORK: u64 = 4 * MAX_OBJECT_SIZE;

const SHARDS: usize = 32;

pub(in crate::daemon) struct MemStore {
    /// An object's shard follows from its name, since only a cluster's clients give it a hash.
    shards: [Mutex<BTreeMap<ObjectId, Object>>; SHARDS],
    hasher: RandomState,
    capacity: u64,
    free_bytes: AtomicU64,
    last_version: AtomicU64,
}

impl MemStore {
    pub(super) fn new(capacity: u64) -> Self {
        let (shards, hasher, last_version) = Default::default();
        Self { shards, hasher, capacity, free_bytes: capacity.into(), last_version }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.capacity - self.free_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn execute(&self, request: &Request) -> OsdOpReply {
        let op = request.op();
        if op.is_listing() {
            return OsdOpReply::performing(op, |operation| match operation {
                Operation::List { cursor, max, .. } => {
                    Ok(request
                        .listing(cursor, max, |range, count| self.first_objects(range, count)))
                }
                _ => Err(Errno::INVALID),
            });
        }
        let mut id = op.object_id();
        // Outside a cluster, one client may give an object a hash and another none.
        id.hash = request.osd_map().map_or(0, |_| id.hash);
        self.execute_on_object(id, op)
    }

    fn first_objects(&self, range: Range<ObjectId>, count: usize) -> Vec<ObjectId> {
        let mut ids = Vec::new();
        for shard in &self.shards {
            ids.extend(shard.lock().range(range.clone()).take(count).map(|(id, _)| id.clone()));
        }
        ids.sort_unstable();
        ids.truncate(count);
        ids
    }

    fn execute_on_object(&self, id: ObjectId, op: &OsdOp) -> OsdOpReply {
        let mut shard = self.shards[self.hasher.hash_one(&id.name) as usize % SHARDS].lock();
        let Some(mut stored) =
            Some(shard.get_mut(&id)).filter(|it| it.is_some() || op.ops().iter().any(Op::is_write))
        else {
            return OsdOpReply::failing(op, Errno::NO_ENTRY)
                .with_version(self.last_version.load(Ordering::Relaxed));
        };
        let overhead = OBJECT_OVERHEAD + (id.namespace.len() + id.key.len() + id.name.len()) as u64;
        let mut object = stored.as_deref_mut().map(std::mem::take);
        let reply = self.transact(op, &mut object, overhead);
        match (stored, object) {
            (Some(stored), Some(object)) => *stored = object,
            (None, Some(object)) => _ = shard.insert(id, object),
            (_, None) => _ = shard.remove(&id),
        }
        reply
    }

    /// Runs the operations. The object is charged `overhead` besides its content.
    fn transact(&self, op: &OsdOp, object: &mut Option<Object>, overhead: u64) -> OsdOpReply {
        let cost = |object: &Option<Object>| object.as_ref().map_or(0, |it| overhead + it.cost());
        // An operation that fails changes nothing, so only a write before the last may need undoing.
        let needs_undo = op
            .ops()
            .iter()
            .rev()
            .skip(1)
            .any(|it| it.is_write() && (!it.is_hint() || object.is_none()));
        let original = needs_undo.then(|| object.clone());
        // One request can have thousands of reads, so their total output is limited too.
        let (mut charged, mut output_left, mut has_written) =
            (cost(object), MAX_OBJECT_SIZE, false);
        let (mut kinds, mut work_left) = (op.ops().iter(), MAX_WORK);
        let reply = OsdOpReply::performing(op, |operation| {
            work_left = work_left
                .checked_sub(work_of(&operation, object.as_ref()))
                .ok_or(Errno::TOO_LARGE)?;
            if kinds.next().is_some_and(Op::is_write) {
                let reserve = |content| self.charge(&mut charged, overhead + content);
                Writer { object: &mut *object, reserve }.perform(operation)?;
                has_written = true;
                return Ok(Output::default());
            }
            let output = reads::perform(object.as_ref(), operation)?;
            output_left =
                output_left.checked_sub(output.payload().len() as u64).ok_or(Errno::TOO_LARGE)?;
            Ok(output)
        });

        let mut version = object.as_ref().map_or(0, |it| it.version);
        match (reply.result(), original) {
            (Err(_), Some(original)) => *object = original,
            (Ok(()), _) if has_written => {
                version = self.last_version.fetch_add(1, Ordering::Relaxed) + 1;
                object
                    .iter_mut()
                    .for_each(|it| (it.version, it.modified) = (version, Some(op.modified())));
            }
            _ => {}
        }
        let unused = charged - cost(object);
        if unused > 0 {
            self.free_bytes.fetch_add(unused, Ordering::Relaxed);
        }
        reply.with_version(version)
    }

    /// Raises `charged` to `needed`, out of the free bytes.
    fn charge(&self, charged: &mut u64, needed: u64) -> Result<(), Errno> {
        let Some(more) = needed.checked_sub(*charged).filter(|more| *more > 0) else {
            return Ok(());
        };
        let taken = self
            .free_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(more));
        taken.map(|_| *charged += more).map_err(|_| Errno::NO_SPACE)
    }
}

/// Returns at most how many bytes an operation touches that are neither its input nor its output.
fn work_of(operation: &Operation, object: Option<&Object>) -> u64 {
    match operation {
        Operation::Checksum { len: 0, .. } => object.map_or(0, Object::size),
        Operation::Checksum { len, .. }
        | Operation::WriteSame { len, .. }
        | Operation::Zero { len, .. } => MAX_OBJECT_SIZE.min(*len),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn execute(store: &MemStore, op: OsdOp) -> OsdOpReply {
        store.execute_on_object(op.object_id(), &op)
    }

    fn run(store: &MemStore, name: &'static str, op: Op) -> Result<Vec<u8>, Errno> {
        execute(store, OsdOp::new(1, name, op)).into_data().map(|output| output.to_vec())
    }

    #[test]
    fn a_write_that_does_not_fit_changes_nothing_and_a_delete_makes_room() {
        let store = MemStore::new(800 + OBJECT_OVERHEAD);
        run(&store, "a", Op::write_full(vec![1; 700])).unwrap();
        assert_eq!(run(&store, "a", Op::write(600, vec![2; 300])), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "b", Op::write_full("")), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "a", Op::read(0, 0)), Ok(vec![1; 700]));
        assert_eq!(run(&store, "b", Op::Stat), Err(Errno::NO_ENTRY));
        run(&store, "a", Op::Delete).unwrap();
        run(&store, "b", Op::write_full(vec![3; 700])).unwrap();
    }

    #[test]
    fn a_request_that_fails_is_undone_whole() {
        let store = MemStore::new(1 << 20);
        run(&store, "a", Op::write_full("old")).unwrap();
        let used = store.used_bytes();
        let set = Operation::OmapSet { entries: vec![("key".into(), "value".into())] };
        let operations =
            [Operation::Append { data: "new".into() }, set, Operation::Create { exclusive: true }];
        for name in ["a", "b"] {
            let reply = execute(&store, OsdOp::with_operations(1, name, operations.clone()));
            assert_eq!(reply.result(), Err(Errno::EXISTS));
        }
        assert_eq!(
            (run(&store, "a", Op::read(0, 0)), store.used_bytes()),
            (Ok(b"old".into()), used)
        );
    }

    #[test]
    fn out_of_range_writes_and_reads_are_refused_or_empty() {
        let store = MemStore::new(1 << 30);
        assert_eq!(run(&store, "a", Op::write(u64::MAX, "x")), Err(Errno::TOO_LARGE));
        run(&store, "a", Op::write_full("x")).unwrap();
        assert_eq!(run(&store, "a", Op::read(u64::MAX, u64::MAX)), Ok(vec![]));
    }
}
