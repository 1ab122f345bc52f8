//! The operations that change an object. One that fails changes nothing.

use std::ops::Bound::{Excluded, Included};

use bytes::Bytes;
use osd_net::Payload;
use osd_net::osd::{Errno, Operation, Truncation};

use super::object::{MAX_OBJECT_SIZE, METADATA_OVERHEAD, Metadata, Object, Table, effective};
use super::object_data::zeros;

/// This is the default of Ceph's `osd_max_attr_name_len`.
const MAX_XATTR_NAME_LEN: usize = 100;

/// An object that may be missing, and the function that makes room for it to cost this many bytes.
pub(super) struct Writer<'a, F> {
    pub(super) object: &'a mut Option<Object>,
    pub(super) reserve: F,
}

impl<F: FnMut(u64) -> Result<(), Errno>> Writer<'_, F> {
    pub(super) fn perform(&mut self, operation: Operation) -> Result<(), Errno> {
        use Operation::*;
        let size = self.object.as_ref().map(Object::size);
        match operation {
            Create { exclusive: true } if size.is_some() => return Err(Errno::EXISTS),
            Create { .. } | AllocationHint { .. } => _ = self.grow(0)?,
            Write { offset, data, truncation } => {
                self.write_after(effective(truncation), offset, data)?
            }
            WriteFull { data } => self.sized(data.len() as u64)?.data.replace(&data),
            WriteSame { len: 0, .. } => {}
            WriteSame { len, pattern, .. }
                if pattern.is_empty() || len % pattern.len() as u64 != 0 =>
            {
                return Err(Errno::INVALID);
            }
            WriteSame { len, .. } if len > MAX_OBJECT_SIZE => return Err(Errno::TOO_LARGE),
            WriteSame { offset, len, pattern } => {
                self.write(offset, &pattern.to_vec().repeat(len as usize / pattern.len()).into())?
            }
            Append { data } => self.write(size.unwrap_or(0), &data)?,
            Truncate { .. } | Zero { .. } if size.is_none() => {}
            Truncate { size, truncation } => {
                let (sequence, applied) = (
                    effective(truncation).map_or(0, |it| it.sequence),
                    self.existing()?.truncations,
                );
                if sequence == 0 || sequence > applied {
                    let object = self.sized(size)?;
                    object.data.resize(size as usize);
                    object.truncations = sequence.max(applied);
                }
            }
            // As in Ceph, clearing the end of an object shortens it.
            Zero { offset, len } if len > 0 && Some(offset.saturating_add(len)) >= size => {
                let object = self.existing()?;
                object.data.resize(offset.min(object.size()) as usize);
            }
            Zero { offset, len } => self.write(offset, &zeros(len as usize))?,
            Delete => _ = self.object.take().ok_or(Errno::NO_ENTRY)?,
            SetXattr { name, .. } if name.len() > MAX_XATTR_NAME_LEN => {
                return Err(Errno::NAME_TOO_LONG);
            }
            SetXattr { name, value } => {
                self.metadata(Table::cost_of(&name, &value))?.xattrs.insert(&name, &value)
            }
            OmapSet { entries } => {
                let omap = &mut self
                    .metadata(entries.iter().map(|(key, value)| Table::cost_of(key, value)).sum())?
                    .omap;
                entries.iter().for_each(|(key, value)| omap.insert(key, value));
            }
            OmapSetHeader { header } => {
                self.metadata(header.len() as u64)?.omap_header = Bytes::copy_from_slice(&header)
            }
            RemoveXattr { name } => {
                self.shrink_metadata(|metadata| metadata.xattrs.remove(&name))?
            }
            OmapRemove { keys } => self.shrink_metadata(|metadata| {
                keys.iter().for_each(|key| metadata.omap.remove(key))
            })?,
            OmapRemoveRange { start, end } => {
                self.shrink_metadata(|Metadata { omap, .. }| {
                    let range = (Included(&start), Excluded((&end).max(&start)));
                    let keys: Vec<_> =
                        omap.entries.range::<Bytes, _>(range).map(|(key, _)| key.clone()).collect();
                    keys.iter().for_each(|key| omap.remove(key));
                })?
            }
            OmapClear => self.shrink_metadata(|metadata| {
                (metadata.omap, metadata.omap_header) = Default::default()
            })?,
            _ => return Err(Errno::NOT_SUPPORTED),
        }
        Ok(())
    }

    fn existing(&mut self) -> Result<&mut Object, Errno> {
        self.object.as_mut().ok_or(Errno::NO_ENTRY)
    }

    /// Makes room for this many more bytes, and creates the object if it is missing.
    fn grow(&mut self, bytes: u64) -> Result<&mut Object, Errno> {
        (self.reserve)(self.object.as_ref().map_or(0, Object::cost) + bytes)?;
        Ok(self.object.get_or_insert_default())
    }

    /// Makes room for data of this size.
    fn sized(&mut self, size: u64) -> Result<&mut Object, Errno> {
        if size > MAX_OBJECT_SIZE {
            return Err(Errno::TOO_LARGE);
        }
        self.grow(size.saturating_sub(self.object.as_ref().map_or(0, Object::size)))
    }

    fn write(&mut self, offset: u64, data: &Payload) -> Result<(), Errno> {
        // An empty write creates the object, but does not extend it to the offset.
        let offset = if data.is_empty() { 0 } else { offset };
        self.sized(offset.saturating_add(data.len() as u64))?.data.write(offset as usize, data);
        Ok(())
    }

    /// A write from before the object's latest truncation may not extend it. One from after a truncation
    /// that has not arrived yet applies that first.
    fn write_after(
        &mut self,
        truncation: Option<Truncation>,
        offset: u64,
        mut data: Payload,
    ) -> Result<(), Errno> {
        let sequence = truncation.map_or(0, |it| it.sequence);
        if let Some(object) = self.object.as_ref().filter(|it| it.truncations > sequence) {
            data = data
                .take_front(object.size().saturating_sub(offset).min(data.len() as u64) as usize);
        }
        // Room is made before anything changes.
        let object =
            self.sized(if data.is_empty() { 0 } else { offset.saturating_add(data.len() as u64) })?;
        if let Some(size) = object.size_after(truncation) {
            object.data.resize(size as usize);
            object.truncations = sequence;
        }
        self.write(offset, &data)
    }

    fn metadata(&mut self, more_bytes: u64) -> Result<&mut Metadata, Errno> {
        Ok(self.grow(METADATA_OVERHEAD + more_bytes)?.metadata_mut())
    }

    /// Removing needs no room, so it must not create the tables.
    fn shrink_metadata(&mut self, remove: impl FnOnce(&mut Metadata)) -> Result<(), Errno> {
        let object = self.existing()?;
        if object.cost() > object.size() {
            remove(object.metadata_mut());
        }
        Ok(())
    }
}
