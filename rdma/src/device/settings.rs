//! The options of the RDMA stack.

use std::time::Duration;

/// The options of the RDMA stack. `osd-net` fills each field from the option that it names, and
/// checks the ranges.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `ms_async_rdma_device_name`. With `None`, the link's local address selects the device.
    pub device: Option<String>,
    /// `ms_async_rdma_port_num`. With `None`, the link's local address selects the port.
    pub port: Option<u8>,
    /// `ms_async_rdma_gid_idx`. With `None`, the link's local address selects the GID.
    pub gid_index: Option<u8>,
    /// `ms_async_rdma_sl`: the service level of every address vector.
    pub service_level: u8,
    /// `ms_async_rdma_dscp`: the whole traffic class byte, which is four times the DSCP.
    pub traffic_class: u8,
    /// `ms_async_rdma_pinned_bytes`: the size of each device's MR.
    pub pinned_bytes: usize,
    /// `ms_async_rdma_send_queue_depth`: how many WRs an RC QP may have outstanding.
    pub send_queue_depth: u32,
    /// `ms_async_rdma_bulk_threshold`: the shortest buffer that is transferred by RDMA READ.
    pub bulk_threshold: usize,
    /// `ms_async_rdma_ceph_peers`: whether to speak stock Ceph's RDMA protocol too.
    pub ceph_peers: bool,
    /// `ms_async_rdma_buffer_size`: the length of a stock Ceph peer's buffers.
    pub ceph_buffer_len: usize,
    /// `ms_async_rdma_polling_threads`: how many polling threads share the devices.
    pub pollers: usize,
    /// `ms_async_rdma_polling_cores`: the CPUs to which the polling threads are pinned, in turn.
    pub poller_cpus: Vec<usize>,
    /// `ms_async_rdma_polling_us`: how long an idle polling thread spins before it sleeps.
    pub spin: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            gid_index: None,
            service_level: 3,
            traffic_class: 96,
            pinned_bytes: 52 << 20,
            send_queue_depth: 63,
            bulk_threshold: 64 << 10,
            ceph_peers: true,
            ceph_buffer_len: 128 << 10,
            pollers: 1,
            poller_cpus: Vec::new(),
            spin: Duration::from_micros(20),
        }
    }
}
