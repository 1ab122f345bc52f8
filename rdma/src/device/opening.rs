//! Opens a device with as much pinned memory as its share of memlock allows.

use std::io;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::mr_layout::MrLayout;
use super::open_device::Device;
use super::port_gid::PortGid;
use super::settings::Settings;
use crate::memory::MemoryRegion;
use crate::verbs::{DeviceAttr, DeviceCaps, Verbs};

const MIB: usize = 1 << 20;

const MEMLOCK_ADVICE: &str = "raise `ulimit -l`, or LimitMEMLOCK under systemd";

/// What one device may have charged to memlock.
pub(crate) struct MemlockShare {
    pub(crate) bytes: usize,
    /// How often its region will be registered: once, and again for each rail of its links.
    pub(crate) registrations: usize,
}

impl Device {
    /// Opens the device of `port` with `settings.pinned_bytes` of pinned memory, or with less if it would
    /// otherwise be charged more than `memlock`.
    pub(crate) fn open(
        verbs: &dyn Verbs,
        port: &PortGid,
        memlock: MemlockShare,
        settings: &Settings,
    ) -> io::Result<Arc<Self>> {
        let (name, caps) = (&port.device, settings.restrict(port.caps));
        let layout_of = |bytes| MrLayout::new(bytes, memlock.registrations, caps, settings);
        let smaller = (1..=settings.pinned_bytes / MIB).rev().map(|mib| mib * MIB);
        let mut ceiling = usize::MAX;
        for bytes in std::iter::once(settings.pinned_bytes).chain(smaller) {
            let layout = layout_of(bytes);
            if bytes > ceiling || layout.memlock_bytes() > memlock.bytes {
                continue;
            }
            match open_with_layout(verbs, name, caps, layout, settings) {
                // Something else in the process has pinned memory, or a container has its own limit.
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
                    ceiling = (bytes.min(limit as usize) / 4 * 3).max(MIB).min(bytes - 1);
                }
                opened => {
                    let device = opened?;
                    warn_if_smaller(name, layout, layout_of(settings.pinned_bytes));
                    return Ok(Arc::new(device));
                }
            }
        }
        Err(io::Error::other(format!("cannot pin even 1 MiB: {MEMLOCK_ADVICE}")))
    }
}

fn open_with_layout(
    verbs: &dyn Verbs,
    name: &str,
    caps: DeviceCaps,
    layout: MrLayout,
    settings: &Settings,
) -> io::Result<Device> {
    if layout.guaranteed_peers() == 0 {
        return Err(io::Error::other(
            "its queues are too short: lower ms_async_rdma_send_queue_depth",
        ));
    }
    let (region, memory) = MemoryRegion::map(layout.region_len())?;
    if let Some(Err(error)) = caps.numa_node.map(|node| region.prefer_node(node)) {
        tracing::debug!("cannot place the memory of {name} on its NUMA node: {error}");
    }
    let attr = DeviceAttr {
        srq_max_wr: layout.srq_buffers() as u32,
        cqe: layout.cqe() as u32,
        // The OSDs of a host would otherwise all share one interrupt.
        comp_vector: settings.comp_vector.unwrap_or_else(|| fastrand::u32(..)),
        memory_windows: caps.memory_windows,
        relaxed_ordering: settings.relaxed_ordering,
    };
    let raw = verbs.open_device(name, region.clone(), attr)?;
    Device::new(name, raw, caps, (region, memory), layout, settings)
}

fn warn_if_smaller(name: &str, layout: MrLayout, full: MrLayout) {
    if layout.region_len() < full.region_len() {
        let [(mib, peers), (full_mib, full_peers)] =
            [layout, full].map(|it| (it.region_len() / MIB, it.guaranteed_peers()));
        tracing::warn!(
            "{name} pins {mib} MiB, enough for {peers} RDMA connections; the full {full_mib} MiB \
             would serve {full_peers}: {MEMLOCK_ADVICE}"
        );
    }
}
