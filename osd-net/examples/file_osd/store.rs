//! Keeps each object in a file of its own. A write replaces the whole file, which makes it atomic.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use osd_net::cluster::Uuid;
use osd_net::osd::{Errno, ObjectId, Operation, OsdOpReply, Request, Usage};
use parking_lot::{Mutex, RwLock};

use crate::object::Object;

/// This file names the OSD that the folder belongs to.
const OWNER_FILE: &str = "osd_uuid";

struct Entry {
    path: PathBuf,
    file_len: u64,
    object_size: u64,
}

pub(crate) struct Store {
    folder: PathBuf,
    /// The order is that of a listing.
    index: Mutex<BTreeMap<ObjectId, Entry>>,
    /// Each request shares this, so that no pool's removal takes a file from under it.
    removal: RwLock<()>,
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
                index.insert(
                    id,
                    Entry { path, file_len: bytes.len() as u64, object_size: object.size() },
                );
            } else if path.extension().is_some_and(|it| it == "new") {
                fs::remove_file(path)?;
            }
        }
        let used_bytes = index.values().map(|entry| entry.file_len).sum::<u64>().into();
        Ok(Self {
            folder: folder.into(),
            index: index.into(),
            removal: RwLock::new(()),
            used_bytes,
            next_version: next_version.into(),
        })
    }

    /// Returns whether no OSD has used the folder. Fails if another has, since this cluster's pools would
    /// then decide which of its objects are removed.
    pub(crate) fn is_new(&self, uuid: Uuid) -> io::Result<bool> {
        match fs::read_to_string(self.folder.join(OWNER_FILE)) {
            Ok(owner) if owner.trim() == uuid.to_string() => Ok(false),
            Ok(owner) => Err(io::Error::other(format!("it belongs to the OSD {}", owner.trim()))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(self.index.lock().is_empty())
            }
            Err(error) => Err(error),
        }
    }

    /// Records the folder's OSD. That must wait for the boot, which tells the cluster of a new store.
    pub(crate) fn claim(&self, uuid: Uuid) -> io::Result<()> {
        self.replace(&self.folder.join(OWNER_FILE), format!("{uuid}\n").as_bytes())
    }

    pub(crate) fn usage(&self, objects: Range<ObjectId>) -> Usage {
        self.index.lock().range(objects).map(|(_, entry)| Usage::new(1, entry.object_size)).sum()
    }

    pub(crate) fn remove_pool(&self, pool: i64) -> io::Result<()> {
        let ids = self
            .index
            .lock()
            .range(ObjectId::all_in(pool))
            .map(|(id, _)| id.clone())
            .collect::<Vec<_>>();
        ids.iter().try_for_each(|id| {
            let _alone = self.removal.write();
            self.remove(id)
        })
    }

    /// Returns the bytes that the files may take. The cluster marks the OSD full as they approach that.
    pub(crate) fn capacity(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        Ok(self.used_bytes() + disk.f_bavail * disk.f_frsize)
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Runs a request. Two requests for one object must not run at once.
    pub(crate) fn execute(&self, request: &Request) -> io::Result<OsdOpReply> {
        let (op, _shared) = (request.op(), self.removal.read());
        let id = op.object_id();
        let path = self.index.lock().get(&id).map(|entry| entry.path.clone());
        let mut object = path
            .as_ref()
            .map(|path| Object::decode(&fs::read(path)?))
            .transpose()?
            .map(|(_, object)| object);

        if object.is_none() && !request.is_write() && !op.is_listing() {
            return Ok(OsdOpReply::failing(op, Errno::NO_ENTRY));
        }

        // The library knows a write that is sent again only if this process has run it. A client
        // whose transaction id is 0 does not number its requests, so each of them is new.
        let write_id = Some(request.id()).filter(|id| request.is_write() && id.tid != 0);
        let write_id = write_id.map(|id| format!("{id:?}"));
        let earlier = object.as_ref().zip(write_id.as_ref());
        if let Some(version) = earlier.and_then(|(object, id)| object.version_after(id)) {
            return Ok(OsdOpReply::performing(op, |_| Ok(Default::default())).with_version(version));
        }

        // The operations change only this copy, so a request that fails leaves the file as it was.
        let old_version = object.as_ref().map_or(0, |object| object.version);
        let old_size = object.as_ref().map(Object::size);
        let reply = OsdOpReply::performing(op, |operation| match operation {
            Operation::List { cursor, max, .. } => {
                Ok(request.listing(cursor, max, |range, count| {
                    self.index.lock().range(range).take(count).map(|(id, _)| id.clone()).collect()
                }))
            }
            other => Object::perform(&mut object, other),
        });
        if !reply.has_changes() {
            return Ok(reply.with_version(old_version));
        }
        if let Err(errno) = request.may_grow()
            && object.as_ref().map(Object::size) > old_size
        {
            return Ok(OsdOpReply::failing(op, errno));
        }
        let version = self.next_version.fetch_add(1, Ordering::Relaxed);
        match object {
            Some(object) => {
                let path = path.unwrap_or_else(|| self.folder.join(format!("{version}.object")));
                self.save(id, path, object.after_write(write_id, version, op.new_modified()))?;
            }
            None => self.remove(&id).and_then(|()| File::open(&self.folder)?.sync_all())?,
        }
        Ok(reply.with_version(version))
    }

    fn save(&self, id: ObjectId, path: PathBuf, object: Object) -> io::Result<()> {
        let (object_size, bytes) = (object.size(), object.encode(&id));
        self.replace(&path, &bytes)?;
        self.used_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let old =
            self.index.lock().insert(id, Entry { path, file_len: bytes.len() as u64, object_size });
        self.used_bytes.fetch_sub(old.map_or(0, |entry| entry.file_len), Ordering::Relaxed);
        Ok(())
    }

    fn remove(&self, id: &ObjectId) -> io::Result<()> {
        let Some(entry) = self.index.lock().remove(id) else { return Ok(()) };
        self.used_bytes.fetch_sub(entry.file_len, Ordering::Relaxed);
        fs::remove_file(entry.path)
    }

    /// Replaces a file at once. A client takes a reply to mean that this is on the disk.
    fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let new = path.with_extension("new");
        let mut file = File::create(&new)?;
        let written = file.write_all(bytes).and_then(|()| file.sync_all());
        written.inspect_err(|_| _ = fs::remove_file(&new))?;
        fs::rename(new, path)?;
        File::open(&self.folder)?.sync_all()
    }
}
