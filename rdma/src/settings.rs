use std::time::Duration;

/// The dispatcher's options. `osd-net`'s table of options describes each.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    /// Where these are `None`, they follow from the link's local address.
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub pinned_bytes: usize,
    pub send_queue_depth: u32,
    pub bulk_threshold: usize,
    pub ceph_peers: bool,
    pub ceph_buffer_len: usize,
    pub pollers: usize,
    pub poller_cpus: Vec<usize>,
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
