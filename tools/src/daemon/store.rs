//! The daemon's object stores, which exist only to give the network something to carry.
//!
//! Neither has snapshots, and the operations of one request are not applied atomically.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use dashmap::{DashMap, Entry};
use osd_net::Payload;
use osd_net::osd::{Errno, Op, OsdOp, Stat};

use super::object_data::{ObjectData, zeros};

/// This is the default of Ceph's `osd_max_object_size`.
pub(super) const MAX_OBJECT_SIZE: u64 = 128 << 20;

/// The bytes that each object is charged for its bookkeeping, on top of its name and data.
const OBJECT_OVERHEAD: u64 = 320;

/// A hash map keeps its capacity after removals, so it is shrunk after this many deletes.
const DELETES_PER_SHRINK: u64 = 1 << 16;

pub(super) enum Store {
    /// This store discards writes, and reads zeros.
    Null,
    Memory(MemStore),
}

/// Keeps objects in memory, up to a fixed capacity.
pub(super) struct MemStore {
    objects: DashMap<ObjectKey, Object>,
    capacity: u64,
    free_bytes: AtomicU64,
    deletes: AtomicU64,
}

/// Identifies an object. [`object_key`] makes one.
type ObjectKey = Vec<u8>;

struct Object {
    data: ObjectData,
    modified: SystemTime,
}

impl Store {
    /// Makes an empty memory store that holds at most `capacity` bytes.
    pub(super) fn memory(capacity: u64) -> Self {
        Self::Memory(MemStore {
            objects: DashMap::new(),
            capacity,
            free_bytes: capacity.into(),
            deletes: 0.into(),
        })
    }

    pub(super) fn used_bytes(&self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Memory(memory) => memory.capacity - memory.free_bytes.load(Ordering::Relaxed),
        }
    }

    /// Performs one operation of `request`, and returns its output.
    pub(super) fn perform(&self, request: &OsdOp, op: &Op) -> Result<Payload, Errno> {
        match self {
            _ if request.snapshot().is_some() => Err(Errno::NOT_SUPPORTED),
            _ if op.is_hint() => Ok(Payload::new()),
            Self::Memory(memory) => memory.perform(request, op),
            Self::Null => match op {
                Op::Write { .. } | Op::WriteFull { .. } | Op::Delete => Ok(Payload::new()),
                Op::Read { len, .. } if *len > MAX_OBJECT_SIZE => Err(Errno::TOO_LARGE),
                Op::Read { len, .. } => Ok(zeros(*len as usize)),
                Op::Stat => Ok(Stat::new(0, SystemTime::UNIX_EPOCH).encode()),
                _ => Err(Errno::NOT_SUPPORTED),
            },
        }
    }
}

impl MemStore {
    fn perform(&self, request: &OsdOp, op: &Op) -> Result<Payload, Errno> {
        let key = object_key(request);
        match op {
            Op::Write { offset, data, .. } => {
                self.write(key, Some(*offset), data, request.modified())?
            }
            Op::WriteFull { data, .. } => self.write(key, None, data, request.modified())?,
            Op::Delete => {
                let (key, object) = self.objects.remove(&key).ok_or(Errno::NO_ENTRY)?;
                self.free_bytes.fetch_add(cost(&key, object.data.len() as u64), Ordering::Relaxed);
                if self.deletes.fetch_add(1, Ordering::Relaxed) % DELETES_PER_SHRINK
                    == DELETES_PER_SHRINK - 1
                {
                    self.objects.shrink_to_fit();
                }
            }
            Op::Read { offset, len, .. } => {
                let data = &self.objects.get(&key).ok_or(Errno::NO_ENTRY)?.data;
                let size = data.len() as u64;
                let end = if *len == 0 { size } else { offset.saturating_add(*len).min(size) };
                return Ok(data.read(end.min(*offset) as usize..end as usize));
            }
            Op::Stat => {
                let object = self.objects.get(&key).ok_or(Errno::NO_ENTRY)?;
                return Ok(Stat::new(object.data.len() as u64, object.modified).encode());
            }
            _ => return Err(Errno::NOT_SUPPORTED),
        }
        Ok(Payload::new())
    }

    /// Writes at `offset`, or replaces the whole object if that is `None`. A write that fails
    /// changes nothing.
    fn write(
        &self,
        key: ObjectKey,
        offset: Option<u64>,
        data: &Payload,
        modified: SystemTime,
    ) -> Result<(), Errno> {
        // An empty write creates the object, but does not extend it to the offset.
        let start = offset.filter(|_| !data.is_empty()).unwrap_or(0);
        let end = start.checked_add(data.len() as u64).filter(|end| *end <= MAX_OBJECT_SIZE);
        let end = end.ok_or(Errno::TOO_LARGE)?;

        let entry = self.objects.entry(key);
        let old_size = match &entry {
            Entry::Occupied(object) => Some(object.get().data.len() as u64),
            Entry::Vacant(_) => None,
        };
        let size = if offset.is_some() { end.max(old_size.unwrap_or(0)) } else { end };
        let (freed, needed) =
            (old_size.map_or(0, |old| cost(entry.key(), old)), cost(entry.key(), size));
        self.free_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| {
                (free + freed).checked_sub(needed)
            })
            .map_err(|_| Errno::NO_SPACE)?;

        let mut object = entry.or_insert_with(|| Object { data: ObjectData::default(), modified });
        object.modified = modified;
        match offset {
            Some(_) => object.data.write(start as usize, data),
            None => object.data.replace(data),
        }
        Ok(())
    }
}

/// Joins the pool, the namespace and the name. The namespace's length is included, so that two
/// objects cannot get the same key.
fn object_key(request: &OsdOp) -> ObjectKey {
    let (pool, namespace) = (request.pool().to_le_bytes(), request.namespace());
    let namespace_len = (namespace.len() as u32).to_le_bytes();
    [&pool[..], &namespace_len, namespace, request.object()].concat()
}

/// Returns how much of the capacity an object of this size takes. Holes count in full.
fn cost(key: &ObjectKey, size: u64) -> u64 {
    OBJECT_OVERHEAD + key.len() as u64 + size
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(store: &Store, name: &'static str, op: Op) -> Result<Vec<u8>, Errno> {
        store.perform(&OsdOp::new(1, name, op.clone()), &op).map(|output| output.to_vec())
    }

    #[test]
    fn a_write_that_does_not_fit_changes_nothing_and_a_delete_makes_room() {
        let store = Store::memory(800 + OBJECT_OVERHEAD);
        run(&store, "a", Op::write_full(vec![1; 700])).unwrap();
        assert_eq!(run(&store, "a", Op::write(600, vec![2; 300])), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "b", Op::write_full("")), Err(Errno::NO_SPACE));
        assert_eq!(run(&store, "a", Op::read(0, 0)), Ok(vec![1; 700]));
        assert_eq!(run(&store, "b", Op::Stat), Err(Errno::NO_ENTRY));
        run(&store, "a", Op::Delete).unwrap();
        run(&store, "b", Op::write_full(vec![3; 700])).unwrap();
    }

    #[test]
    fn out_of_range_writes_and_reads_are_refused_or_empty() {
        let store = Store::memory(1 << 30);
        assert_eq!(run(&store, "a", Op::write(u64::MAX, "x")), Err(Errno::TOO_LARGE));
        run(&store, "a", Op::write_full("x")).unwrap();
        assert_eq!(run(&store, "a", Op::read(u64::MAX, u64::MAX)), Ok(vec![]));
        assert_eq!(run(&Store::Null, "a", Op::read(0, u64::MAX)), Err(Errno::TOO_LARGE));
        assert_eq!(run(&Store::Null, "a", Op::read(0, 3 << 19)), Ok(vec![0; 3 << 19]));
    }
}
