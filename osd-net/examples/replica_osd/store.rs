//! The objects of all PGs, in memory and in Ceph's order. A PG is one range of them, so splits and merges move nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, ensure};
use osd_net::Bytes;
use osd_net::osd::ObjectId;
use osd_net::pg::{Change, StoredObject};

/// The cluster holds writes back when the store is nearly this full.
pub(crate) const CAPACITY: u64 = 8 << 30;

#[derive(Default)]
pub(crate) struct Store {
    objects: BTreeMap<ObjectId, Object>,
    pub(crate) used_bytes: Arc<AtomicU64>,
}

#[derive(Clone, Default)]
struct Object {
    data: Vec<u8>,
    attrs: BTreeMap<Bytes, Bytes>,
    omap_header: Bytes,
    omap: BTreeMap<Bytes, Bytes>,
}

impl Object {
    fn stored(&self) -> StoredObject<'_> {
        let Self { data, attrs, omap_header, omap } = self;
        StoredObject { data, attrs, omap_header, omap }
    }

    fn resize(&mut self, len: u64) -> anyhow::Result<()> {
        ensure!(len <= CAPACITY, "an object of {len} bytes does not fit into the store");
        self.data.try_reserve((len as usize).saturating_sub(self.data.len()))?;
        self.data.resize(len as usize, 0);
        Ok(())
    }

    /// Returns a range of the data, which grows to its end unless it is empty.
    fn range_mut(&mut self, offset: u64, len: u64) -> anyhow::Result<&mut [u8]> {
        if len == 0 {
            return Ok(&mut []);
        }
        self.resize(offset.saturating_add(len).max(self.data.len() as u64))?;
        Ok(&mut self.data[offset as usize..][..len as usize])
    }
}

impl Store {
    pub(crate) fn get(&self, id: &ObjectId) -> Option<StoredObject<'_>> {
        self.objects.get(id).map(Object::stored)
    }

    pub(crate) fn list(
        &self,
        Range { start, end }: Range<ObjectId>,
    ) -> impl Iterator<Item = (&ObjectId, StoredObject<'_>)> {
        self.objects
            .range(start..)
            .take_while(move |(id, _)| **id < end)
            .map(|(id, it)| (id, it.stored()))
    }

    pub(crate) fn remove_all(&mut self, range: Range<ObjectId>) {
        Vec::from_iter(self.list(range).map(|(id, _)| id.clone()))
            .iter()
            .for_each(|id| self.remove(id));
    }

    pub(crate) fn remove(&mut self, id: &ObjectId) {
        self.take(id);
    }

    fn take(&mut self, id: &ObjectId) -> Option<Object> {
        self.objects
            .remove(id)
            .inspect(|it| _ = self.used_bytes.fetch_sub(it.data.len() as u64, Ordering::Relaxed))
    }

    fn put(&mut self, id: ObjectId, object: Object) {
        self.take(&id);
        self.used_bytes.fetch_add(object.data.len() as u64, Ordering::Relaxed);
        self.objects.insert(id, object);
    }

    /// Applies a transaction. After an error the OSD stops, and the half that was applied is gone with it.
    pub(crate) fn apply(&mut self, changes: Vec<(ObjectId, Change)>) -> anyhow::Result<()> {
        changes.into_iter().try_for_each(|(id, change)| {
            self.change(&id, change).with_context(|| format!("cannot change {id:?}"))
        })
    }

    fn change(&mut self, id: &ObjectId, change: Change) -> anyhow::Result<()> {
        let mut object = match (self.take(id), &change) {
            (_, Change::Remove) => return Ok(()),
            (Some(object), _) => object,
            (None, Change::Create | Change::Touch | Change::Write { .. } | Change::Zero { .. }) => {
                Object::default()
            }
            (None, Change::Truncate { .. } | Change::OmapClear | Change::SetAllocHint { .. }) => {
                return Ok(());
            }
            (None, _) => anyhow::bail!("the store does not have it"),
        };
        match change {
            Change::Create | Change::Touch | Change::Remove | Change::SetAllocHint { .. } => {}
            Change::Write { offset, data } => {
                data.copy_to_slice(0, object.range_mut(offset, data.len() as u64)?)
            }
            Change::Zero { offset, len } => object.range_mut(offset, len)?.fill(0),
            Change::Truncate { len } => object.resize(len)?,
            Change::SetAttrs(attrs) => object.attrs.extend(attrs),
            Change::RemoveAttr(name) => _ = object.attrs.remove(&name),
            Change::RemoveAttrs => object.attrs.clear(),
            Change::Clone { to } => self.put(to, object.clone()),
            Change::CloneRange { offset, len, to, to_offset } => {
                let rest = object.data.get(offset as usize..).unwrap_or_default();
                let (part, mut target) =
                    (&rest[..rest.len().min(len as usize)], self.take(&to).unwrap_or_default());
                target.range_mut(to_offset, part.len() as u64)?.copy_from_slice(part);
                self.put(to, target);
            }
            Change::Rename { to } => {
                self.put(to, object);
                return Ok(());
            }
            Change::OmapClear => (object.omap_header, object.omap) = Default::default(),
            Change::OmapSet(entries) => object.omap.extend(entries),
            Change::OmapRemove(keys) => keys.iter().for_each(|key| _ = object.omap.remove(key)),
            Change::OmapRemoveRange { first, end } => {
                object.omap.retain(|key, _| !(&first..&end).contains(&key))
            }
            Change::OmapSetHeader(header) => object.omap_header = header,
        }
        self.put(id.clone(), object);
        Ok(())
    }
}
