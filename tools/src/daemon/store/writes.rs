//! The operations that change an object. One that fails changes nothing, unless it may fail.

use std::ops::Bound::{Excluded, Included};

use bytes::Bytes;
use osd_net::Payload;
use osd_net::osd::{Errno, Operation, Truncation};

use super::object::{Data, MAX_OBJECT_SIZE, METADATA_OVERHEAD, Metadata, Object, Table, effective};
use super::object_data::{BLOCK_SIZE, zeros};

/// This is the default of Ceph's `osd_max_attr_name_len`.
const MAX_XATTR_NAME_LEN: usize = 100;

/// An object as a request's writes leave it.
pub(super) struct Writer<D, F> {
    /// As in Ceph, a removed object keeps its version, time and truncations until the request ends.
    pub(super) object: Object<D>,
    pub(super) exists: bool,
    pub(super) has_written: bool,
    /// Makes room for the object to cost this many bytes.
    reserve: F,
}

impl<D: Data, F: FnMut(u64) -> Result<(), Errno>> Writer<D, F> {
    pub(super) fn new(object: Option<Object<D>>, reserve: F) -> Self {
        Self {
            exists: object.is_some(),
            object: object.unwrap_or_default(),
            has_written: false,
            reserve,
        }
    }

    /// Performs a write. Any other operation is handed back.
    #[inline]
    pub(super) fn perform(
        &mut self,
        operation: Operation,
        may_fail: bool,
    ) -> Result<Option<Operation>, Errno> {
        use Operation::*;
        match operation {
            Create { exclusive: true } if self.exists => return Err(Errno::EXISTS),
            Create { .. } | AllocationHint { .. } => _ = self.grow(0)?,
            Write { offset, data, truncation } => {
                self.write(offset, data, effective(truncation), may_fail)?
            }
            WriteFull { data } if data.is_empty() && self.exists && self.object.size() == 0 => {}
            WriteFull { data } => self.sized(end_of(0, data.len() as u64)?)?.data.replace(&data),
            WriteSame { len: 0, .. } => {}
            WriteSame { offset, len, pattern } => {
                end_of(0, len)?;
                self.write(offset, repeated(&pattern, len as usize), None, may_fail)?
            }
            Append { data } => {
                let offset = self.object.size();
                self.sized(end_of(offset, data.len() as u64)?)?.data.write(offset as usize, &data)
            }
            Truncate { size, truncation } => self.truncate(size, effective(truncation))?,
            TrimTruncate { truncation } => {
                let truncation = effective(Some(truncation));
                self.truncate(truncation.map_or(0, |it| it.size), truncation)?
            }
            Zero { offset, len } => self.zero(offset, len)?,
            Delete => {
                self.existing()?.clear();
                self.exists = false;
            }
            SetXattr { name, .. } if name.len() > MAX_XATTR_NAME_LEN => {
                return Err(Errno::NAME_TOO_LONG);
            }
            SetXattr { name, value } => {
                // The attributes cannot be read in pages, so all of them must fit one reply.
                check_readable(self.object.metadata().xattrs.cost_with(&name, &value))?;
                self.metadata(Table::cost_of(&name, &value))?.xattrs.insert(&name, &value)
            }
            OmapSet { entries } => {
                let costs = entries.iter().map(|(key, value)| Table::cost_of(key, value));
                check_readable(costs.clone().max().unwrap_or(0))?;
                let omap = &mut self.metadata(costs.sum())?.omap;
                entries.iter().for_each(|(key, value)| omap.insert(key, value));
                self.object.has_omap = true;
            }
            OmapSetHeader { header } => {
                check_readable(header.len() as u64)?;
                self.metadata(header.len() as u64)?.omap_header = Bytes::copy_from_slice(&header);
                self.object.has_omap = true;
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
            OmapClear if self.exists && !self.object.has_omap => {}
            OmapClear => {
                self.shrink_metadata(|it| (it.omap, it.omap_header) = Default::default())?;
                self.object.has_omap = false;
            }
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    /// Returns the object in order to change it.
    fn existing(&mut self) -> Result<&mut Object<D>, Errno> {
        self.has_written |= self.exists;
        self.exists.then_some(&mut self.object).ok_or(Errno::NO_ENTRY)
    }

    /// Makes room for this many more bytes, and creates the object if it is missing.
    fn grow(&mut self, bytes: u64) -> Result<&mut Object<D>, Errno> {
        (self.reserve)(self.object.cost() + bytes)?;
        self.exists = true;
        self.existing()
    }

    /// Makes room for data of this size.
    fn sized(&mut self, size: u64) -> Result<&mut Object<D>, Errno> {
        self.grow(size.saturating_sub(self.object.size()))
    }

    /// A write from before the object's latest truncation may not extend it. One from after a truncation
    /// that has not arrived yet applies that first.
    #[inline]
    fn write(
        &mut self,
        offset: u64,
        mut data: Payload,
        truncation: Option<Truncation>,
        may_fail: bool,
    ) -> Result<(), Errno> {
        let (size, applied) = (self.object.size(), self.object.truncations);
        if applied > truncation.map_or(0, |it| it.sequence) {
            let Some(room) = size.checked_sub(offset) else {
                end_of(offset, 0)?;
                return if self.exists { Ok(()) } else { self.grow(0).map(drop) };
            };
            data = data.take_front(room.min(data.len() as u64) as usize);
        }
        let end = end_of(offset, data.len() as u64);
        // Ceph checks the range only after it has truncated, which shows if the write may fail.
        let is_due = |it: &Truncation| it.sequence > applied && (end.is_ok() || may_fail);
        if let Some(truncation) = truncation.filter(is_due) {
            // Room is made before anything changes.
            if let Ok(end) = end {
                (self.reserve)(self.object.cost() + end.saturating_sub(size))?;
            }
            self.truncate(truncation.size, None)?;
            self.object.truncations = truncation.sequence;
        }
        self.sized(end?)?.data.write(offset as usize, &data);
        Ok(())
    }

    fn truncate(&mut self, size: u64, truncation: Option<Truncation>) -> Result<(), Errno> {
        if self.exists {
            end_of(size, 0)?;
            let (sequence, applied) =
                (truncation.map_or(0, |it| it.sequence), self.object.truncations);
            if sequence == 0 || sequence > applied {
                self.sized(size)?.data.resize(size as usize);
                self.object.truncations = sequence.max(applied);
            }
        }
        Ok(())
    }

    fn zero(&mut self, offset: u64, len: u64) -> Result<(), Errno> {
        let size = self.object.size();
        let reaches_end = self.exists && len > 0 && end_of(offset, 0)? + end_of(0, len)? >= size;
        if reaches_end && offset >= size {
            return Ok(());
        }
        end_of(offset, len)?;
        if reaches_end {
            self.truncate(offset, None)?;
        } else if self.exists && len > 0 {
            self.existing()?.data.write(offset as usize, &zeros(len as usize));
        }
        Ok(())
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

/// Returns `len` bytes of a pattern, which all point into one buffer of about a block.
fn repeated(pattern: &Payload, len: usize) -> Payload {
    let unit = Bytes::from(pattern.to_vec().repeat(len.min(BLOCK_SIZE).div_ceil(pattern.len())));
    (0..len).step_by(unit.len()).map(|at| unit.slice(..unit.len().min(len - at))).collect()
}

/// Returns the end of a range, which must start below the largest size and end within it.
fn end_of(offset: u64, len: u64) -> Result<u64, Errno> {
    let end =
        offset.checked_add(len).filter(|end| offset < MAX_OBJECT_SIZE && *end <= MAX_OBJECT_SIZE);
    end.ok_or(Errno::TOO_LARGE)
}

/// Refuses to store what a client could read only as a whole, if that is larger than any object.
fn check_readable(bytes: u64) -> Result<(), Errno> {
    end_of(0, bytes).map(drop)
}
