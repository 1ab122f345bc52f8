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
    /// Performs one operation on an object that may be missing.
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
                object.get_or_insert_default().write(offset, &data)?
            }
            Operation::WriteFull { data } => object.get_or_insert_default().data = data.to_vec(),
            Operation::Append { data } => {
                let object = object.get_or_insert_default();
                object.write(object.data.len() as u64, &data)?;
            }
            Operation::Truncate { size, truncation: None } => {
                let size = checked_size(size)?;
                object.iter_mut().for_each(|object| object.data.resize(size, 0));
            }
            Operation::SetXattr { name, value } => {
                _ = object.get_or_insert_default().xattrs.insert(name.into(), value.into())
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
                let rest = object?.data.get(offset as usize..).unwrap_or_default();
                Output::data(
                    if len == 0 { rest } else { &rest[..rest.len().min(len as usize)] }.to_vec(),
                )
            }
            Operation::Stat => Output::stat(Stat::new(
                object?.data.len() as u64,
                SystemTime::UNIX_EPOCH + object?.modified,
            )),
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

    fn write(&mut self, offset: u64, data: &Payload) -> Result<(), Errno> {
        let end = checked_size(offset.saturating_add(data.len() as u64))?;
        self.data.resize(self.data.len().max(end), 0);
        self.data[offset as usize..end].copy_from_slice(&data.to_vec());
        Ok(())
    }

    /// If the write with this id has run, returns the version that it gave the object.
    pub(crate) fn version_after(&self, write_id: &str) -> Option<u64> {
        self.writes.iter().find(|(id, _)| id == write_id).map(|(_, version)| *version)
    }

    pub(crate) fn after_write(mut self, write_id: String, version: u64, time: SystemTime) -> Self {
        self.writes.insert(0, (write_id, version));
        self.writes.truncate(REMEMBERED_WRITES);
        Self {
            version,
            modified: time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
            ..self
        }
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
