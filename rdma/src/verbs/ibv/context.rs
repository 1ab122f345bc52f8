//! An open device, and what it says of itself.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ibverbs::GidEntry;
use ibverbs_sys as ffi;

use super::{Owned, check};
use crate::verbs::{Gid, Port, PortKind};

pub struct Context(Owned<ffi::ibv_context>);

impl Context {
    /// `ibverbs::Device::open` would refuse a card whose first port is down, and hides its handle.
    pub fn open(name: &str) -> io::Result<Self> {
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
            let named = |device: &&*mut _| {
                CStr::from_ptr(ffi::ibv_get_device_name(**device)).to_bytes() == name.as_bytes()
            };
            let opened = match devices.iter().find(named) {
                Some(device) => Owned::new(ffi::ibv_open_device(*device), ffi::ibv_close_device),
                None => Err(io::ErrorKind::NotFound.into()),
            };
            ffi::ibv_free_device_list(list);
            opened.map(Self)
        }
    }

    pub fn get(&self) -> *mut ffi::ibv_context {
        self.0.get()
    }

    /// The provider's functions, which the inline functions of `verbs.h` call.
    pub fn ops(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the table is set when the device is opened, and lives as long as the context.
        unsafe { &(*self.get()).ops }
    }

    fn device(&self) -> &ffi::ibv_device {
        // SAFETY: a context holds a reference to its device, whose fields do not change.
        unsafe { &*(*self.get()).device }
    }

    /// The device's folder in sysfs, which goes when the device is removed.
    pub fn sysfs_path(&self) -> &Path {
        // SAFETY: libibverbs ends the path with a NUL, within the array.
        let path = unsafe { CStr::from_ptr(self.device().dev_path.as_ptr()) };
        Path::new(OsStr::from_bytes(path.to_bytes()))
    }

    pub fn attributes(&self) -> io::Result<ffi::ibv_device_attr> {
        let mut attributes = ffi::ibv_device_attr::default();
        // SAFETY: the context is open, and the struct is ours to fill.
        check(unsafe { ffi::ibv_query_device(self.get(), &mut attributes) })?;
        Ok(attributes)
    }

    pub fn ports(&self, name: &str) -> io::Result<Vec<Port>> {
        let numbers = 1..=self.attributes()?.phys_port_cnt;
        let ports: Vec<_> = numbers.map(|n| Ok((n, self.port(n)?))).collect::<io::Result<_>>()?;
        let gids = self.gids(ports.iter().map(|(_, port)| port.gid_tbl_len as usize).sum())?;
        let describe = |(number, port): (u8, ffi::ibv_port_attr)| Port {
            device: name.to_owned(),
            number,
            kind: match (self.device().transport_type, u32::from(port.link_layer)) {
                (ffi::IBV_TRANSPORT_IWARP, _) => PortKind::Iwarp,
                (_, ffi::IBV_LINK_LAYER_ETHERNET) => PortKind::Roce,
                _ => PortKind::InfiniBand,
            },
            active: port.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
            mtu: 128 << port.active_mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096),
            lid: port.lid,
            gids: gids.iter().filter(|it| it.port_num == number.into()).filter_map(gid).collect(),
        };
        Ok(ports.into_iter().map(describe).collect())
    }

    fn port(&self, number: u8) -> io::Result<ffi::ibv_port_attr> {
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: the exported call fills the older form of the struct, which is its prefix.
        check(unsafe { ffi::ibv_query_port(self.get(), number, (&raw mut port).cast()) })?;
        Ok(port)
    }

    fn gids(&self, most: usize) -> io::Result<Vec<GidEntry>> {
        let mut table = vec![ffi::ibv_gid_entry::default(); most.max(1)];
        let (entries, size) = (table.as_mut_ptr(), size_of::<ffi::ibv_gid_entry>());
        // SAFETY: the table has that many entries of that size.
        let count = unsafe { ffi::_ibv_query_gid_table(self.get(), entries, table.len(), 0, size) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?;
        Ok(table.into_iter().take(count).map(GidEntry::from).collect())
    }
}

/// A route can name only the first 256 entries.
fn gid(entry: &GidEntry) -> Option<Gid> {
    Some(Gid {
        index: entry.gid_index.try_into().ok()?,
        value: (u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id()))
            .into(),
        roce_v2: entry.gid_type == ffi::IBV_GID_TYPE_ROCE_V2,
    })
}
