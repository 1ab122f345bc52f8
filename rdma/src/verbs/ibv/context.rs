//! An `ibv_context`, and the queries of a device's attributes, ports and GIDs.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ibverbs::GidEntry;
use ibverbs_sys as ffi;

use super::object::{Owned, check};
use crate::verbs::{Gid, Port, PortKind};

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

    fn device(&self) -> &ffi::ibv_device {
        // SAFETY: a context holds a reference to its device, whose fields do not change.
        unsafe { &*(*self.as_ptr()).device }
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

    /// Describes each port of this device, whose name is `device_name`.
    pub(super) fn ports(&self, device_name: &str) -> io::Result<Vec<Port>> {
        let ports: Vec<_> = (1..=self.query_device()?.phys_port_cnt)
            .map(|port_num| Ok((port_num, self.query_port(port_num)?)))
            .collect::<io::Result<_>>()?;
        let table_len = ports.iter().map(|(_, attr)| attr.gid_tbl_len as usize).sum();
        let gid_table = self.query_gid_table(table_len)?;
        let describe = |(port_num, attr): (u8, ffi::ibv_port_attr)| Port {
            device: device_name.to_owned(),
            number: port_num,
            kind: match (self.device().transport_type, u32::from(attr.link_layer)) {
                (ffi::IBV_TRANSPORT_IWARP, _) => PortKind::Iwarp,
                (_, ffi::IBV_LINK_LAYER_ETHERNET) => PortKind::Roce,
                _ => PortKind::InfiniBand,
            },
            active: attr.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
            // `enum ibv_mtu` counts from 1 for 256 bytes, and each step doubles the size.
            mtu: 128 << attr.active_mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096),
            lid: attr.lid,
            gids: gid_table
                .iter()
                .filter(|entry| entry.port_num == port_num.into())
                .filter_map(to_gid)
                .collect(),
        };
        Ok(ports.into_iter().map(describe).collect())
    }

    fn query_port(&self, port_num: u8) -> io::Result<ffi::ibv_port_attr> {
        let mut attr = ffi::ibv_port_attr::default();
        // SAFETY: the exported function fills the older form of the struct, which is its prefix.
        check(unsafe { ffi::ibv_query_port(self.as_ptr(), port_num, (&raw mut attr).cast()) })?;
        Ok(attr)
    }

    fn query_gid_table(&self, max_entries: usize) -> io::Result<Vec<GidEntry>> {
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

/// Returns `None` for an index above 255, which does not fit in an address vector's `sgid_index`.
fn to_gid(entry: &GidEntry) -> Option<Gid> {
    Some(Gid {
        index: entry.gid_index.try_into().ok()?,
        value: (u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id()))
            .into(),
        roce_v2: entry.gid_type == ffi::IBV_GID_TYPE_ROCE_V2,
    })
}
