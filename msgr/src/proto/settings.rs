//! A messenger's deadlines and limits.

use std::net::IpAddr;
use std::time::Duration;

use crate::auth::AuthConfig;
use crate::wire::compression::Algorithm;
use crate::{EntityType, Placement};

/// What a socket tells the network and the host's own queues about its packets. A mark of 0 is not set.
#[derive(Clone, Copy, Debug, Default)]
pub struct PacketMarks {
    /// The DSCP, from 0 to 63.
    pub dscp: u8,
    /// Linux's `SO_PRIORITY`, from 0 to 6.
    pub priority: u8,
}

/// A messenger's deadlines and limits. docs/configuration.md describes the option behind each.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The Ceph feature bits that this side claims.
    pub features: u64,
    /// `ms_connection_ready_timeout`.
    pub handshake_timeout: Duration,
    /// `ms_frame_timeout`.
    pub frame_timeout: Duration,
    /// `ms_connection_idle_timeout`.
    pub idle_timeout: Duration,
    /// `ms_keepalive_interval`.
    pub keepalive_interval: Duration,
    /// `ms_close_timeout`.
    pub close_timeout: Duration,
    /// `ms_async_rdma_connect_timeout`.
    pub upgrade_timeout: Duration,
    /// `ms_tcp_reconnect_timeout`.
    pub tcp_reconnect_timeout: Duration,
    /// `ms_tcp_reconnect_loss`.
    pub tcp_reconnect_loss: f64,
    /// `ms_crc_data`.
    pub crc_data: bool,
    /// Whether that timeout also ends a lossy session that this side began. Set it only if the
    /// session's owner then connects again, as heartbeats do.
    pub reconnects_lossy: bool,
    /// `ms_initial_backoff`.
    pub initial_backoff: Duration,
    /// `ms_max_backoff`.
    pub max_backoff: Duration,

    /// `ms_max_message_size`.
    pub max_message_bytes: u64,
    /// `ms_max_control_frame_size`.
    pub max_control_bytes: u64,
    /// `ms_max_handshake_bytes`.
    pub max_handshake_bytes: u64,
    /// `ms_max_handshakes`.
    pub max_handshakes: u64,
    /// `ms_max_sessions`.
    pub max_sessions: u64,
    /// `ms_send_queue_bytes`.
    pub send_queue_bytes: u64,
    /// `ms_tcp_listen_backlog`.
    pub listen_backlog: u64,

    /// The local address of the sockets that this side connects. Without it, the route decides.
    pub source_ip: Option<IpAddr>,
    /// The port that sockets connect from, or 0 for any.
    pub source_port: u16,
    /// `ms_tcp_dscp` and `ms_tcp_priority`.
    pub marks: PacketMarks,
    /// Whether the messenger refuses to listen where other hosts could reach it.
    pub loopback_only: bool,
    /// Whether a worker spins briefly before it sleeps.
    pub spins: bool,
    /// Where large payloads are received, and which checksums they keep.
    pub placement: Placement,
    /// The authentication methods, keys and connection modes.
    pub auth: AuthConfig,
    /// The compression algorithms that are offered, best first. An empty list turns compression off.
    pub compression: Vec<Algorithm>,
    /// `ms_osd_compress_min_size`.
    pub compress_from_bytes: u64,
    /// `ms_compress_secure`.
    pub compress_secure: bool,

    /// Whether an RDMA stack offers the upgrade. Without it, RDMA is used only in Ceph's dialect.
    pub offers_upgrade: bool,
    /// `ms_async_rdma_required`.
    pub requires_rdma: bool,
    /// `ms_async_rdma_ceph_handshakes`.
    pub max_dialect_handshakes: u64,

    /// `ms_inject_socket_failures`.
    pub inject_socket_failures: u64,
    /// `ms_inject_delay_type`.
    pub inject_delay_types: Vec<EntityType>,
    /// `ms_inject_delay_probability`.
    pub inject_delay_probability: f64,
    /// `ms_inject_delay_max`.
    pub inject_delay_max: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            features: super::FEATURES,
            handshake_timeout: Duration::from_secs(10),
            frame_timeout: Duration::from_secs(150),
            idle_timeout: Duration::from_secs(900),
            keepalive_interval: Duration::from_secs(30),
            close_timeout: Duration::from_secs(5),
            upgrade_timeout: Duration::from_secs(3),
            tcp_reconnect_timeout: Duration::from_secs(2),
            tcp_reconnect_loss: 0.005,
            crc_data: true,
            reconnects_lossy: false,
            initial_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(15),

            max_message_bytes: 256 << 20,
            max_control_bytes: 64 << 10,
            max_handshake_bytes: 256 << 10,
            max_handshakes: 4096,
            max_sessions: 100_000,
            send_queue_bytes: 64 << 20,
            listen_backlog: 4096,

            source_ip: None,
            source_port: 0,
            marks: PacketMarks::default(),
            loopback_only: false,
            spins: true,
            placement: Placement::default(),
            auth: AuthConfig::default(),
            compression: Vec::new(),
            compress_from_bytes: 1 << 10,
            compress_secure: false,

            offers_upgrade: true,
            requires_rdma: false,
            max_dialect_handshakes: 8,

            inject_socket_failures: 0,
            inject_delay_types: Vec::new(),
            inject_delay_probability: 0.0,
            inject_delay_max: Duration::from_secs(1),
        }
    }
}
