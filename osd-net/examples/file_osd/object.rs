//! One object: the operations on it, and its file, which has a line of JSON and then the data.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, SystemTime};

use osd_net::osd::{Errno, ObjectId, Operation, Output, Stat};
use osd_net::{Payload, serde_json};

const MAX_SIZE: usize = 128 << 20;

/// An object remembers this many writes, which must cover those that a client has in flight to it.
const REMEMBERED_WRITES: usize = 64;

#[derive(Default)]
pub(crate) struct Object {
    data: Vec<u8>,
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(crate) version: u64,
    /// The time since 1970.
    modified: Duration,
    /// The ids of the latest writes, each with the version that it gave the object.
    writes: Vec<(String, u64)>,
}

/// The pool, the hash, and the namespace, key and name.
type StoredId = (i64, u32, [Vec<u8>; 3]);
type Header = (StoredId, Vec<(Vec<u8>, Vec<u8>)>, u64, Duration, Vec<(String, u64)>);

impl Object {
    /// Performs one operation on an object that may be missing. One that fails changes nothing, since
    /// its client may have allowed it to fail.
    pub(crate) fn perform(
        object: &mut Option<Self>,
        operation: Operation,
    ) -> Result<Output, Errno> {
        match operation {
            Operation::Create { exclusive: true } if object.is_some() => return Err(Errno::EXISTS),
            Operation::Create { .. } | Operation::AllocationHint { .. } => {
                _ = object.get_or_insert_default()
            }
            Operation::Write { offset, data, truncation: None } => {
                Self::write(object, offset, &data)?
            }
            Operation::WriteFull { data } => {
                checked_size(data.len() as u64)?;
                object.get_or_insert_default().data = data.to_vec();
            }
            Operation::Append { data } => {
                Self::write(object, object.as_ref().map_or(0, |it| it.data.len() as u64), &data)?
            }
            Operation::Truncate { size, truncation: None } => {
                let size = checked_size(size)?;
                object.iter_mut().for_each(|object| object.data.resize(size, 0));
            }
            Operation::SetXattr { name, value } => {
                // All attributes must fit the one reply that lists them.
                let others = object.iter().flat_map(|it| &it.xattrs).filter(|it| *it.0 != name);
                let len: usize = others.map(|(name, value)| 8 + name.len() + value.len()).sum();
                checked_size((len + name.len() + value.len()) as u64)?;
                object.get_or_insert_default().xattrs.insert(name.into(), value.into());
            }
            Operation::RemoveXattr { name } => {
                _ = object.as_mut().ok_or(Errno::NO_ENTRY)?.xattrs.remove(&name[..])
            }
            Operation::Delete => _ = object.take().ok_or(Errno::NO_ENTRY)?,
            other => return Self::read(object.as_ref().ok_or(Errno::NO_ENTRY), other),
        }
        Ok(Output::default())
    }

    fn read(object: Result<&Self, Errno>, operation: Operation) -> Result<Output, Errno> {
        Ok(match operation {
            Operation::Read { offset, len, truncation: None } => {
                Output::data(object?.range(offset, if len == 0 { u64::MAX } else { len }))
            }
            Operation::SparseRead { offset, len, truncation: None } => {
                Output::sparse([(offset, object?.range(offset, len))])
            }
            Operation::Stat => Output::stat(Stat::new(
                object?.data.len() as u64,
                SystemTime::UNIX_EPOCH + object?.modified,
            )),
            Operation::ListSnapshots => Output::head_only(object?.data.len() as u64),
            Operation::GetXattr { name } => {
                Output::data(object?.xattrs.get(&name[..]).ok_or(Errno::NO_DATA)?.clone())
            }
            Operation::GetXattrs => Output::pairs(
                object?
                    .xattrs
                    .clone()
                    .into_iter()
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
            ),
            // An operation that is ignored would look to its client as if it had run.
            _ => return Err(Errno::NOT_SUPPORTED),
        })
    }

    fn range(&self, offset: u64, len: u64) -> Payload {
        let rest = self.data.get(offset as usize..).unwrap_or_default();
        rest[..rest.len().min(len as usize)].to_vec().into()
    }

    fn write(object: &mut Option<Self>, offset: u64, data: &Payload) -> Result<(), Errno> {
        let end = checked_size(offset.saturating_add(data.len() as u64))?;
        let stored = &mut object.get_or_insert_default().data;
        stored.resize(stored.len().max(end), 0);
        stored[offset as usize..end].copy_from_slice(&data.to_vec());
        Ok(())
    }

    pub(crate) fn size(&self) -> u64 {
        self.data.len() as u64
    }

    /// If the write with this id has run, returns the version that it gave the object.
    pub(crate) fn version_after(&self, write_id: &str) -> Option<u64> {
        self.writes.iter().find(|(id, _)| id == write_id).map(|(_, version)| *version)
    }

    pub(crate) fn after_write(
        mut self,
        write_id: Option<String>,
        version: u64,
        time: Option<SystemTime>,
    ) -> Self {
        self.writes.splice(..0, write_id.map(|id| (id, version)));
        self.writes.truncate(REMEMBERED_WRITES);
        let time = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self { version, modified: time.unwrap_or(self.modified), ..self }
    }

    pub(crate) fn encode(self, id: &ObjectId) -> Vec<u8> {
        let id = (id.pool, id.hash, [&id.namespace, &id.key, &id.name].map(|bytes| bytes.to_vec()));
        let header: Header =
            (id, Vec::from_iter(self.xattrs), self.version, self.modified, self.writes);
        [serde_json::json!(header).to_string().as_bytes(), b"\n", &self.data].concat()
    }

    pub(crate) fn decode(file: &[u8]) -> io::Result<(ObjectId, Self)> {
        let mut parts = file.splitn(2, |byte| *byte == b'\n');
        let header: Header = serde_json::from_slice(parts.next().unwrap_or_default())?;
        let ((pool, hash, [namespace, key, name]), xattrs, version, modified, writes) = header;
        let mut id = ObjectId::new(pool, hash, name);
        (id.namespace, id.key) = (namespace.into(), key.into());
        let data = parts.next().unwrap_or_default().to_vec();
        Ok((id, Self { data, xattrs: BTreeMap::from_iter(xattrs), version, modified, writes }))
    }
}

fn checked_size(size: u64) -> Result<usize, Errno> {
    usize::try_from(size).ok().filter(|size| *size <= MAX_SIZE).ok_or(Errno::TOO_LARGE)
}
