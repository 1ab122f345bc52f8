//! Keeps each object in a file of its own. A write replaces the whole file, which makes it atomic.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use osd_net::osd::{Errno, ObjectId, Operation, OsdOpReply, Request};
use parking_lot::Mutex;

use crate::object::Object;

pub(crate) struct Store {
    folder: PathBuf,
    /// Each object's file, and its length. The order is that of a listing.
    index: Mutex<BTreeMap<ObjectId, (PathBuf, u64)>>,
    used_bytes: AtomicU64,
    next_version: AtomicU64,
}

impl Store {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Versions must rise across restarts, also for an object that was removed.
        let now = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
        let (mut index, mut next_version) = (BTreeMap::new(), now.as_micros() as u64);
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "object") {
                let bytes = fs::read(&path)?;
                let (id, object) = Object::decode(&bytes)?;
                next_version = next_version.max(object.version + 1);
                index.insert(id, (path, bytes.len() as u64));
            }
        }
        let used_bytes = index.values().map(|(_, len)| len).sum::<u64>().into();
        Ok(Self {
            folder: folder.into(),
            index: index.into(),
            used_bytes,
            next_version: next_version.into(),
        })
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Runs a request. Two requests for one object must not run at once.
    pub(crate) fn execute(&self, request: &Request) -> io::Result<OsdOpReply> {
        let op = request.op();
        if op.snapshot().is_some()
            || (request.is_write() && !request.snap_context().snapshots.is_empty())
        {
            return Ok(OsdOpReply::failing(op, Errno::NOT_SUPPORTED));
        }
        let id = op.object_id();
        let path = self.index.lock().get(&id).map(|(path, _)| path.clone());
        let mut object = path
            .as_ref()
            .map(|path| Object::decode(&fs::read(path)?))
            .transpose()?
            .map(|(_, object)| object);

        // The library knows a write that is sent again only if this process has run it.
        let write_id = format!("{:?}", request.id());
        let earlier = object.as_ref().and_then(|object| object.version_after(&write_id));
        if let Some(version) = earlier.filter(|_| request.is_write()) {
            return Ok(OsdOpReply::performing(op, |_| Ok(Default::default())).with_version(version));
        }

        let reply = OsdOpReply::performing(op, |operation| match operation {
            Operation::List { cursor, max, .. } => {
                Ok(request.listing(cursor, max, |range, count| {
                    self.index.lock().range(range).take(count).map(|(id, _)| id.clone()).collect()
                }))
            }
            other => Object::perform(&mut object, other),
        });
        if !request.is_write() || reply.result().is_err() {
            return Ok(reply.with_version(object.map_or(0, |object| object.version)));
        }
        let version = self.next_version.fetch_add(1, Ordering::Relaxed);
        let path = path.unwrap_or_else(|| self.folder.join(format!("{version}.object")));
        let bytes =
            object.map(|object| object.after_write(write_id, version, op.modified()).encode(&id));
        self.save(id, path, bytes)?;
        Ok(reply.with_version(version))
    }

    /// Replaces or removes an object's file. A client takes a reply to mean that this is on the disk.
    fn save(&self, id: ObjectId, path: PathBuf, bytes: Option<Vec<u8>>) -> io::Result<()> {
        let old = match bytes {
            Some(bytes) => {
                let mut file = File::create(path.with_extension("new"))?;
                file.write_all(&bytes).and_then(|()| file.sync_all())?;
                fs::rename(path.with_extension("new"), &path)?;
                self.used_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                self.index.lock().insert(id, (path, bytes.len() as u64))
            }
            None if path.exists() => {
                fs::remove_file(path).map(|()| self.index.lock().remove(&id))?
            }
            None => None,
        };
        self.used_bytes.fetch_sub(old.map_or(0, |(_, len)| len), Ordering::Relaxed);
        File::open(&self.folder)?.sync_all()
    }
}
