//! An `ibv_context`, and the queries of a device's attributes, ports and GIDs.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ibverbs::GidEntry;
use ibverbs_sys as ffi;

use super::object::{Owned, check};

pub(super) struct Context(Owned<ffi::ibv_context>);

impl Context {
    /// Opens the device with this name.
    ///
    /// `ibverbs::Device::open` is not used, because it refuses a card whose first port is down and
    /// hides the raw context.
    pub(super) fn open(name: &str) -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: `count` is a valid place for the list's length.
        let list = unsafe { ffi::ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the list has `count` devices, each with a C string for a name. An open device
        // stays valid after the list is freed, and nothing else of the list is kept.
        unsafe {
            let devices = std::slice::from_raw_parts(list, count as usize);
            let has_name = |device: &&*mut _| {
                CStr::from_ptr(ffi::ibv_get_device_name(**device)).to_bytes() == name.as_bytes()
            };
            let opened = match devices.iter().find(has_name) {
                Some(device) => Owned::new(ffi::ibv_open_device(*device), ffi::ibv_close_device),
                None => Err(io::ErrorKind::NotFound.into()),
            };
            ffi::ibv_free_device_list(list);
            opened.map(Self)
        }
    }

    pub(super) fn as_ptr(&self) -> *mut ffi::ibv_context {
        self.0.as_ptr()
    }

    /// Returns the provider's function table. Verbs such as `ibv_post_send` are inline functions in
    /// `verbs.h` that call through this table, so the library exports no symbol for them.
    pub(super) fn ops(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the table is set when the device is opened, and lives as long as the context.
        unsafe { &(*self.as_ptr()).ops }
    }

    pub(super) fn device(&self) -> &ffi::ibv_device {
        // SAFETY: a context holds a reference to its device, whose fields do not change.
        unsafe { &*(*self.as_ptr()).device }
    }

    pub(super) fn name(&self) -> String {
        // SAFETY: libibverbs ends the name with a NUL, within the array.
        unsafe { CStr::from_ptr(self.device().name.as_ptr()) }.to_string_lossy().into_owned()
    }

    /// Returns the device's directory in sysfs, which disappears when the device is removed.
    pub(super) fn sysfs_path(&self) -> &Path {
        // SAFETY: libibverbs ends the path with a NUL, within the array.
        let path = unsafe { CStr::from_ptr(self.device().dev_path.as_ptr()) };
        Path::new(OsStr::from_bytes(path.to_bytes()))
    }

    pub(super) fn query_device(&self) -> io::Result<ffi::ibv_device_attr> {
        let mut attr = ffi::ibv_device_attr::default();
        // SAFETY: the context is open, and `attr` is a valid place for the result.
        check(unsafe { ffi::ibv_query_device(self.as_ptr(), &mut attr) })?;
        Ok(attr)
    }

    pub(super) fn query_port(&self, port_num: u8) -> io::Result<ffi::ibv_port_attr> {
        let mut attr = ffi::ibv_port_attr::default();
        // SAFETY: the exported function fills the older form of the struct, which is its prefix.
        check(unsafe { ffi::ibv_query_port(self.as_ptr(), port_num, (&raw mut attr).cast()) })?;
        Ok(attr)
    }

    pub(super) fn query_pkey(&self, port_num: u8, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and `pkey` is a valid place for the result.
        check(unsafe { ffi::ibv_query_pkey(self.as_ptr(), port_num, index.into(), &mut pkey) })
            .ok()?;
        Some(u16::from_be(pkey))
    }

    pub(super) fn alloc_pd(&self) -> io::Result<Owned<ffi::ibv_pd>> {
        // SAFETY: the context is open, and each caller drops the PD before it.
        unsafe { Owned::new(ffi::ibv_alloc_pd(self.as_ptr()), ffi::ibv_dealloc_pd) }
    }

    pub(super) fn query_gid_table(&self, max_entries: usize) -> io::Result<Vec<GidEntry>> {
        let mut table = vec![ffi::ibv_gid_entry::default(); max_entries.max(1)];
        let (entries, entry_size) = (table.as_mut_ptr(), size_of::<ffi::ibv_gid_entry>());
        // SAFETY: the table has that many entries of that size.
        let count = unsafe {
            ffi::_ibv_query_gid_table(self.as_ptr(), entries, table.len(), 0, entry_size)
        };
        let count =
            usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?;
        Ok(table.into_iter().take(count).map(GidEntry::from).collect())
    }
}
