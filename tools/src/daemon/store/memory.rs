//! Keeps objects in memory, up to a fixed capacity. A request either runs whole, or changes nothing.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use osd_net::osd::{Errno, ObjectId, Operation, OsdOp, OsdOpReply, Request, Usage};
use parking_lot::Mutex;

use super::job::Job;
use super::object::{Data, Object};
use super::object_data::ObjectData;
use super::{draft, reads};

/// The bytes that each object is charged for its bookkeeping, on top of its names and its content.
const OBJECT_OVERHEAD: u64 = 512;

const SHARDS: usize = 32;

/// A count or a removal holds a shard's lock for this many objects at a time, which is about as long as a
/// large write does.
const BATCH: usize = 256;

/// A worker waits this long for a shard in order to learn a reply's size. That outlasts an ordinary request.
const LOCK_PATIENCE: Duration = Duration::from_micros(200);

/// The questions that a store answers without its objects' data.
pub(super) trait Catalog {
    fn used_bytes(&self) -> u64;

    /// Returns how much a request's reads would give at most, unless another request has the object's shard.
    fn reply_size(&self, op: &OsdOp) -> Option<usize>;

    fn usage(&self, objects: Range<ObjectId>) -> Usage;

    fn remove_pool(&self, pool: i64);
}

pub(super) struct MemStore<D = ObjectData> {
    /// An object's shard follows from its name, since only a cluster's clients give it a hash.
    shards: [Mutex<BTreeMap<ObjectId, Object<D>>>; SHARDS],
    hasher: RandomState,
    capacity: u64,
    /// This is off for a moment if a pool is removed while one of its objects is worked on apart.
    used_bytes: AtomicI64,
    /// The bytes that have been given back, in all.
    freed_bytes: AtomicU64,
    last_version: AtomicU64,
}

impl<D: Data> MemStore<D> {
    pub(super) fn new(capacity: u64) -> Self {
        let (shards, hasher, used_bytes, freed_bytes, last_version) = Default::default();
        Self { shards, hasher, capacity, used_bytes, freed_bytes, last_version }
    }

    pub(super) fn freed_bytes(&self) -> u64 {
        self.freed_bytes.load(Ordering::Relaxed)
    }

    fn shard(&self, id: &ObjectId) -> &Mutex<BTreeMap<ObjectId, Object<D>>> {
        &self.shards[self.hasher.hash_one(&id.name) as usize % SHARDS]
    }

    /// Moves every small allocation of the objects, so that they lie side by side again.
    pub(super) fn reallocate(&self) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            let objects = std::mem::take(&mut *shard).into_iter();
            *shard = objects.map(|(id, object)| (reallocated(id), object.reallocated())).collect();
        }
    }

    pub(super) fn execute(&self, job: &impl Job) -> OsdOpReply {
        let op = job.op();
        if let Some(request) = job.request().filter(|_| op.is_listing()) {
            return OsdOpReply::performing(op, |operation| match operation {
                Operation::List { cursor, max, .. } => {
                    Ok(request
                        .listing(cursor, max, |range, count| self.first_objects(range, count)))
                }
                _ => Err(Errno::NOT_SUPPORTED),
            });
        }
        let (id, may_grow) = place_of(job);
        self.execute_on_object(id, op, may_grow)
    }

    /// Returns a copy of an object, for [`transact_apart`](Self::transact_apart).
    pub(super) fn get(&self, id: &ObjectId) -> Option<Object<D>> {
        self.shard(id).lock().get(id).cloned()
    }

    /// Runs a request on a copy of its object. Returns the reply, and how many more bytes are now charged for it.
    pub(super) fn transact_apart(
        &self,
        op: &OsdOp,
        (id, object): (&ObjectId, &mut Option<Object<D>>),
        may_grow: Result<(), Errno>,
    ) -> (OsdOpReply, i64) {
        let before = Self::cost(id, object.as_ref());
        let reply = self.transact(op, object, Self::overhead(id), may_grow);
        (reply, Self::cost(id, object.as_ref()) - before)
    }

    /// Stores or removes an object, for which `charged` more bytes have been charged already.
    pub(super) fn put(&self, id: ObjectId, object: Option<Object<D>>, charged: i64) {
        let (cost, mut shard) = (Self::cost(&id, object.as_ref()), self.shard(&id).lock());
        let old = shard.remove(&id);
        self.used_bytes
            .fetch_add(cost - Self::cost(&id, old.as_ref()) - charged, Ordering::Relaxed);
        shard.extend(object.map(|object| (id, object)));
    }

    fn cost(id: &ObjectId, object: Option<&Object<D>>) -> i64 {
        object.map_or(0, |it| Self::overhead(id) + it.cost()) as i64
    }

    /// Returns the bytes that an object is charged besides its content.
    fn overhead(id: &ObjectId) -> u64 {
        OBJECT_OVERHEAD + D::OVERHEAD + (id.namespace.len() + id.key.len() + id.name.len()) as u64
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

    fn execute_on_object(
        &self,
        id: ObjectId,
        op: &OsdOp,
        may_grow: Result<(), Errno>,
    ) -> OsdOpReply {
        let mut shard = self.shard(&id).lock();
        let Some(mut stored) = Some(shard.get_mut(&id)).filter(|it| it.is_some() || op.is_write())
        else {
            return OsdOpReply::failing(op, Errno::NO_ENTRY)
                .with_version(self.last_version.load(Ordering::Relaxed));
        };
        let mut object = stored.as_deref_mut().map(std::mem::take);
        let reply = self.transact(op, &mut object, Self::overhead(&id), may_grow);
        match (stored, object) {
            (Some(stored), Some(object)) => *stored = object,
            (None, Some(object)) => _ = shard.insert(id, object),
            (_, None) => _ = shard.remove(&id),
        }
        reply
    }

    /// Runs the operations. The object is charged `overhead` besides its content.
    fn transact(
        &self,
        op: &OsdOp,
        object: &mut Option<Object<D>>,
        overhead: u64,
        may_grow: Result<(), Errno>,
    ) -> OsdOpReply {
        let cost =
            |object: &Option<Object<D>>| object.as_ref().map_or(0, |it| overhead + it.cost());
        let mut charged = cost(object);
        let limit = may_grow.err().map(|errno| (errno, object.clone()));
        let mut reply =
            draft::run(op, object, |content| self.charge(&mut charged, overhead + content));
        let size = |object: &Option<Object<D>>| object.as_ref().map(Object::size);
        if let Some((errno, original)) = limit.filter(|(_, original)| size(object) > size(original))
        {
            (reply, *object) = (OsdOpReply::failing(op, errno), original);
        }
        let mut version = object.as_ref().map_or(0, |it| it.version);
        if reply.has_changes() {
            version = self.last_version.fetch_add(1, Ordering::Relaxed) + 1;
            if let Some(object) = object {
                (object.version, object.modified) =
                    (version, op.new_modified().or(object.modified));
            }
        }
        let unused = charged - cost(object);
        if unused > 0 {
            self.give_back(unused);
        }
        reply.with_version(version)
    }

    fn give_back(&self, bytes: u64) {
        self.used_bytes.fetch_sub(bytes as i64, Ordering::Relaxed);
        self.freed_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Raises `charged` to `needed`, out of the free bytes.
    fn charge(&self, charged: &mut u64, needed: u64) -> Result<(), Errno> {
        let Some(more) = needed.checked_sub(*charged).filter(|more| *more > 0) else {
            return Ok(());
        };
        let with_more = |used: i64| {
            used.checked_add_unsigned(more).filter(|sum| i128::from(*sum) <= self.capacity.into())
        };
        let taken = self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, with_more);
        taken.map(|_| *charged += more).map_err(|_| Errno::NO_SPACE)
    }
}

impl<D: Data> Catalog for MemStore<D> {
    fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed).try_into().unwrap_or(0)
    }

    fn reply_size(&self, op: &OsdOp) -> Option<usize> {
        let mut id = op.object_id();
        let shard = self.shard(&id).try_lock_for(LOCK_PATIENCE).filter(|_| !op.is_listing())?;
        let object = shard.get(&id).or_else(|| {
            id.hash = 0;
            shard.get(&id)
        });
        // A write that is still queued may be about to create the object.
        let object = object?;
        let sizes = op.operations().map(|operation| reads::largest_output(&operation, object));
        Some(sizes.sum::<u64>() as usize)
    }

    fn usage(&self, Range { start, end }: Range<ObjectId>) -> Usage {
        let mut usage = Usage::default();
        for shard in &self.shards {
            let mut next = Some(start.clone());
            while let Some(first) = next {
                let shard = shard.lock();
                let mut objects = shard.range(&first..&end);
                for (_, object) in objects.by_ref().take(BATCH) {
                    (usage.objects, usage.bytes) = (usage.objects + 1, usage.bytes + object.size());
                }
                next = objects.next().map(|(id, _)| id.clone());
            }
        }
        usage
    }

    fn remove_pool(&self, pool: i64) {
        for shard in &self.shards {
            loop {
                let mut shard = shard.lock();
                let ids = shard.range(ObjectId::all_in(pool)).take(BATCH).map(|(id, _)| id.clone());
                let ids: Vec<_> = ids.collect();
                let removed: Vec<_> = ids.iter().filter_map(|id| shard.remove_entry(id)).collect();
                drop(shard);
                if removed.is_empty() {
                    break;
                }
                let bytes =
                    removed.iter().map(|(id, object)| Self::overhead(id) + object.cost()).sum();
                self.give_back(bytes);
            }
        }
    }
}

/// Returns the id of a job's object, and whether that may grow. Outside a cluster, one client may give an object a
/// hash and another none.
pub(super) fn place_of(job: &impl Job) -> (ObjectId, Result<(), Errno>) {
    let mut id = job.op().object_id();
    let in_cluster = job.request().filter(|request| request.osd_map().is_some());
    id.hash = in_cluster.map_or(0, |_| id.hash);
    (id, in_cluster.map_or(Ok(()), Request::may_grow))
}

fn reallocated(mut id: ObjectId) -> ObjectId {
    for name in [&mut id.namespace, &mut id.key, &mut id.name] {
        *name = Bytes::copy_from_slice(name);
    }
    id
}

#[cfg(test)]
mod tests {
    use super::*;

    fn execute(store: &MemStore, op: OsdOp) -> OsdOpReply {
        store.execute_on_object(op.object_id(), &op, Ok(()))
    }

    fn run(store: &MemStore, name: &'static str, op: Operation) -> Result<Vec<u8>, Errno> {
        execute(store, OsdOp::with_operations(1, name, [op]))
            .into_data()
            .map(|output| output.to_vec())
    }

    #[test]
    fn a_write_that_does_not_fit_changes_nothing_and_a_delete_makes_room() {
        let store = MemStore::new(800 + OBJECT_OVERHEAD);
        run(&store, "a", Operation::write_full(vec![1; 700])).unwrap();
        assert_eq!(run(&store, "a", Operation::write(600, vec![2; 300])), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "b", Operation::write_full("")), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "a", Operation::read(0, 0)), Ok(vec![1; 700]));
        assert_eq!(run(&store, "b", Operation::Stat), Err(Errno::NO_ENTRY));
        run(&store, "a", Operation::Delete).unwrap();
        run(&store, "b", Operation::write_full(vec![3; 700])).unwrap();
    }

    #[test]
    fn a_pool_is_counted_and_removed_apart_from_its_neighbours() {
        let (store, count) = (MemStore::new(1 << 30), 3 * (SHARDS * BATCH) as u64);
        for (pool, n) in (1..=3).flat_map(|pool| (0..count).map(move |n| (pool, n))) {
            execute(
                &store,
                OsdOp::with_operations(pool, n.to_string(), [Operation::write_full("ab")])
                    .placed(0, n as u32, 0),
            );
        }
        let used = store.used_bytes();
        store.remove_pool(2);
        let usage = [1, 2, 3].map(|pool| store.usage(ObjectId::all_in(pool)));
        assert_eq!(usage, [count, 0, count].map(|objects| Usage::new(objects, 2 * objects)));
        assert_eq!(store.used_bytes(), used / 3 * 2);
    }

    #[test]
    fn a_request_that_fails_is_undone_whole() {
        let store = MemStore::new(1 << 20);
        run(&store, "a", Operation::write_full("old")).unwrap();
        let used = store.used_bytes();
        let set = Operation::OmapSet { entries: vec![("key".into(), "value".into())] };
        let operations =
            [Operation::Append { data: "new".into() }, set, Operation::Create { exclusive: true }];
        for name in ["a", "b"] {
            let reply = execute(&store, OsdOp::with_operations(1, name, operations.clone()));
            assert_eq!(reply.result(), Err(Errno::EXISTS));
        }
        assert_eq!(
            (run(&store, "a", Operation::read(0, 0)), store.used_bytes()),
            (Ok(b"old".into()), used)
        );
    }

    #[test]
    fn a_write_whose_outputs_overflow_is_undone() {
        const RETURN_VEC: u32 = 0x400_0000;
        let store = MemStore::new(1 << 20);
        run(&store, "a", Operation::write_full(vec![1; 100])).unwrap();
        let request =
            OsdOp::with_operations(1, "a", [Operation::read(0, 100), Operation::write_full("new")]);
        assert_eq!(execute(&store, request.with_flags(RETURN_VEC)).result(), Err(Errno::OVERFLOW));
        assert_eq!(run(&store, "a", Operation::read(0, 0)), Ok(vec![1; 100]));
    }

    #[test]
    fn whatever_can_be_written_can_be_read_back() {
        use Operation::*;
        let store = MemStore::new(1 << 30);
        let perform = |operation| {
            execute(&store, OsdOp::with_operations(1, "a", [operation]))
                .into_data()
                .map(|it| it.len())
        };
        let value = bytes::Bytes::from(vec![0; 70 << 20]);
        let set_xattr = |name: &'static str| SetXattr { name: name.into(), value: value.clone() };
        assert_eq!(
            ["a", "a", "b"].map(set_xattr).map(perform),
            [Ok(0), Ok(0), Err(Errno::TOO_LARGE)]
        );
        assert_eq!(perform(GetXattrs), Ok(13 + value.len()));

        let entries = ["a", "b", "c", "d"].map(|key| (key.into(), value.clone())).into();
        perform(OmapSet { entries }).unwrap();
        let page =
            |after: &'static str| OmapGetValues { after: after.into(), max: 9, prefix: "".into() };
        assert_eq!(["", "c"].map(page).map(perform), [3, 1].map(|n| Ok(5 + n * (9 + value.len()))));

        run(&store, "a", Operation::write((128 << 20) - 1, "x")).unwrap();
        assert!(perform(SparseRead { offset: 0, len: 128 << 20, truncation: None }).is_ok());
    }

    #[test]
    fn out_of_range_writes_and_reads_are_refused_or_empty() {
        let store = MemStore::new(1 << 30);
        assert_eq!(run(&store, "a", Operation::write(u64::MAX, "x")), Err(Errno::TOO_LARGE));
        run(&store, "a", Operation::write_full("x")).unwrap();
        assert_eq!(run(&store, "a", Operation::read(u64::MAX, u64::MAX)), Ok(vec![]));
    }
}
