//! The table of all options, from which parsing, `--help`, `config show` and the manual follow.

use std::sync::LazyLock;
use std::time::Duration;

use osd_net_msgr::auth::{AuthMethods, AuthName};
use osd_net_msgr::wire::compression::Algorithm;

use super::value::{
    Age, CompressMode, LogLevel, Number, OptionalTimeout, PartitionKey, Probability, RailAddrs,
    SecretKey, Size, StackType, Value,
};
use crate::{EntityAddr, EntityType, Mode};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// By default there are no more workers than this, since a host has many OSDs and their stores need cores too.
const MAX_DEFAULT_WORKERS: usize = 8;

/// Describes one option, for `--help` and the manual.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OptionInfo {
    /// The option's name, with underscores.
    pub name: &'static str,
    /// The default value, which is empty if the option has none.
    pub default: &'static str,
    /// A word that stands for the value, such as `SECONDS`.
    pub placeholder: &'static str,
    /// What the option does.
    pub help: &'static str,
}

/// Generates the `Options` struct and `TABLE` from lines of the form `name: Type = "default";`.
/// An option's doc comment becomes its help text.
macro_rules! options {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:literal;)+) => {
        #[derive(Clone, Debug)]
        pub(crate) struct Options {
            $(pub(crate) $name: $type,)+
        }

        pub(super) const TABLE: &[OptionInfo] = &[$(OptionInfo {
            name: stringify!($name),
            default: $default,
            placeholder: <$type as Value>::PLACEHOLDER,
            help: concat!($($help),+).trim_ascii(),
        }),+];

        impl Default for Options {
            fn default() -> Self {
                Self { $($name: Value::parse($default).expect("a valid default"),)+ }
            }
        }

        impl Options {
            /// Parses and stores a value. Returns `None` if there is no such option.
            pub(super) fn set(&mut self, name: &str, text: &str) -> Option<Result<(), String>> {
                match name {
                    $(stringify!($name) => Some(Value::parse(text).map(|value| self.$name = value)),)+
                    _ => None,
                }
            }

            pub(super) fn show(&self, name: &str) -> Option<String> {
                if name == "ms_async_op_threads" {
                    return Some(self.workers().to_string());
                }
                match name {
                    $(stringify!($name) => Some(self.$name.show()),)+
                    _ => None,
                }
            }
        }
    };
}

impl Options {
    pub(super) fn is_client(&self) -> bool {
        self.name.to_string().starts_with("client.")
    }

    /// Returns `ms_async_op_threads`, whose default depends on the cores. They are counted once, so that the value
    /// stays the same.
    pub(crate) fn workers(&self) -> usize {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let listed = Some(self.ms_async_affinity_cores.len()).filter(|count| *count > 0);
        let default = || listed.unwrap_or_else(|| *CORES).min(MAX_DEFAULT_WORKERS);
        self.ms_async_op_threads.as_ref().map_or_else(default, |count| count.0 as usize)
    }
}

options! {
    /// The stack: async+posix or async+rdma.
    ms_type: StackType = "async+posix";
    /// The public network's stack, if it differs from ms_type.
    ms_public_type: Option<StackType> = "";
    /// The cluster network's stack, if it differs from ms_type.
    ms_cluster_type: Option<StackType> = "";
    /// Where a daemon listens for clients. With port 0, or no port, it picks a free port.
    public_addr: Option<EntityAddr> = "";
    /// Without public_addr, a daemon listens on its address in one of these networks. Without
    /// either, it listens on its address towards the monitors, or on loopback if it is standalone.
    public_network: Vec<String> = "";
    /// The only interfaces on which public_network is looked for.
    public_network_interface: Vec<String> = "";
    /// Behind NAT, the address to listen on. Clients are still given the public address.
    public_bind_addr: Option<EntityAddr> = "";
    /// Where a daemon listens for other OSDs.
    cluster_addr: Option<EntityAddr> = "";
    /// Like public_network, for cluster_addr. Without either, the public IP address is used.
    cluster_network: Vec<String> = "";
    /// The only interfaces on which cluster_network is looked for.
    cluster_network_interface: Vec<String> = "";
    /// Listen in the IPv4 networks of public_network and cluster_network.
    ms_bind_ipv4: bool = "true";
    /// Listen in their IPv6 networks. If neither option is set, these serve where no IPv4 one does.
    ms_bind_ipv6: bool = "false";
    /// With both families, name the IPv4 address first.
    ms_bind_prefer_ipv4: bool = "false";
    /// In a cluster, also serve clients that speak msgr1, as the kernel's do by default.
    ms_bind_msgr1: bool = "true";
    /// The lowest port that a daemon picks. A standalone daemon picks any, unless a limit is set.
    ms_bind_port_min: Number<1, 65535> = "6800";
    /// The highest port that a daemon picks.
    ms_bind_port_max: Number<1, 65535> = "7568";
    /// The path of a daemon's admin socket. Without a path there is no admin socket.
    admin_socket: Option<String> = "";
    /// What the tools log: 0 for warnings, 1 to add notices, 5 to add every connection.
    debug_ms: LogLevel = "0";

    /// The cluster's name, which selects /etc/ceph/NAME.conf and the default keyrings. Unless it is a
    /// flag, it follows from the name of the ceph.conf.
    cluster: String = "ceph";
    /// Read no ceph.conf unless one is named.
    no_config_file: bool = "false";
    /// The entity whose key is used. osd-netd derives it from its id.
    name: AuthName = "client.admin";
    /// The keyring: the first of these files that exists.
    keyring: Vec<String> = "";
    /// The entity's key in base64, which overrides the keyring's. It is never shown.
    key: Option<SecretKey> = "";
    /// A file that holds only that key.
    keyfile: Option<String> = "";
    /// If this is set, it replaces the three auth_*_required options.
    auth_supported: Option<AuthMethods> = "";
    /// The authentication that a daemon accepts from clients: cephx, none or both. Without a
    /// keyring, the tools serve an address other than loopback only if this lists none.
    auth_service_required: AuthMethods = "cephx";
    /// If this lists cephx, a client with a keyring uses cephx and nothing else.
    auth_client_required: AuthMethods = "cephx";
    /// The authentication that a daemon with a keyring accepts from other daemons. If this lists
    /// cephx, the daemon also connects with cephx.
    auth_cluster_required: AuthMethods = "cephx";
    /// The connection modes that a client asks a daemon for, in order of preference.
    ms_client_mode: Vec<Mode> = "crc secure";
    /// The connection modes that a daemon allows its clients.
    ms_service_mode: Vec<Mode> = "crc secure";
    /// The connection modes between daemons.
    ms_cluster_mode: Vec<Mode> = "crc secure";
    /// The connection modes of a client towards monitors and managers.
    ms_mon_client_mode: Vec<Mode> = "secure crc";
    /// The connection modes of a daemon towards monitors and managers.
    ms_mon_cluster_mode: Vec<Mode> = "secure crc";
    /// With force, the frames of lossless sessions between OSDs are compressed.
    ms_osd_compress_mode: CompressMode = "none";
    /// The compression algorithms, in order of preference.
    ms_osd_compression_algorithm: Vec<Algorithm> = "snappy";
    /// The size in bytes of the smallest frame that is compressed.
    ms_osd_compress_min_size: Number<0, { 4 * GIB }> = "1024";
    /// Compress in secure mode too, although compressed lengths can reveal secrets.
    ms_compress_secure: bool = "false";

    /// The cluster's UUID. If it is set, monitors of any other cluster are refused.
    fsid: Option<String> = "";
    /// The monitors: addresses or host names.
    mon_host: String = "";
    /// Without mon_host, the DNS SRV records that name the monitors: SERVICE or SERVICE_DOMAIN.
    mon_dns_srv_name: String = "ceph-mon";
    /// Ignore the options that the monitors keep.
    no_mon_config: bool = "false";
    /// How long one monitor has to answer before the next is tried.
    mon_client_hunt_interval: Duration = "3";
    /// How long a monitor may be silent before the client hunts for another.
    mon_client_ping_timeout: Duration = "30";
    /// How long anything that needs the monitors waits for them, and a joining OSD for its networks. 0 means no limit.
    client_mount_timeout: OptionalTimeout = "300";
    /// How long a client's request waits for its reply. 0 means no limit.
    rados_osd_op_timeout: OptionalTimeout = "0";
    /// The time between two beacons to the monitors.
    osd_beacon_report_interval: Duration = "60";
    /// An OSD stops once it is marked down more often than this within osd_max_markdown_period.
    osd_max_markdown_count: Number<0, { u64::MAX }> = "5";
    /// The period of osd_max_markdown_count.
    osd_max_markdown_period: Duration = "600";

    /// The number of msgr-worker threads. Without it there is one for each core that the process may
    /// use, or in ms_async_affinity_cores, up to 8.
    ms_async_op_threads: Option<Number<1, 256>> = "";
    /// The CPUs that the workers are pinned to, in turn.
    ms_async_affinity_cores: Vec<usize> = "";

    /// A worker busy-polls before it sleeps, for as long as that has lately saved more than it cost.
    ms_async_spin: bool = "true";
    /// The deadline for connecting and finishing the handshake.
    ms_connection_ready_timeout: Duration = "10";
    /// How long a peer may take over the next 4 KiB of a frame. On a full link, TCP can pause for 120 s.
    ms_frame_timeout: Duration = "150";
    /// How long a peer may be silent, and how long a stateful server waits for it to reconnect.
    ms_connection_idle_timeout: Duration = "900";
    /// The time between keepalives. It is at most a third of ms_connection_idle_timeout.
    ms_keepalive_interval: Duration = "30";
    /// How long an orderly close waits to send what is queued, and again for the peer to close.
    ms_close_timeout: Duration = "5";
    /// How long TCP may get no answer before a lossless session or a heartbeat session reconnects.
    /// Heartbeat sessions wait at most a tenth of osd_heartbeat_grace.
    ms_tcp_reconnect_timeout: Duration = "2";
    /// A lossless session that keeps losing this share of its TCP packets reconnects from another
    /// port, which may take another member of a bond. 0 means never.
    ms_tcp_reconnect_loss: Probability = "0.005";
    /// With false, frames without checksums are accepted, as Ceph's daemons then send them. Ours always have them.
    ms_crc_data: bool = "true";
    /// The DSCP of the packets of TCP sockets. 0 leaves them unmarked.
    ms_tcp_dscp: Number<0, 63> = "0";
    /// The priority of those packets in this host's own queues, as in SO_PRIORITY.
    ms_tcp_priority: Number<0, 6> = "0";
    /// The first delay between a lossless session's attempts to reconnect. It doubles, with jitter.
    ms_initial_backoff: Duration = "0.2";
    /// The longest delay between attempts to reconnect, and the delay of a session in standby.
    ms_max_backoff: Duration = "15";

    /// The largest message that is sent or received.
    ms_max_message_size: Size<KIB, { 2 * GIB }> = "256M";
    /// The largest frame other than a message.
    ms_max_control_frame_size: Size<KIB, { 16 * MIB }> = "64K";
    /// The most bytes that a peer may send before its session begins.
    ms_max_handshake_bytes: Size<KIB, { 16 * MIB }> = "256K";
    /// How many peers may be in a messenger's handshake at once.
    ms_max_handshakes: Number<1, 1_000_000> = "4096";
    /// A messenger with this many sessions accepts no new session.
    ms_max_sessions: Number<1, 1_000_000_000> = "100000";
    /// How many peers may wait for a messenger to accept them.
    ms_tcp_listen_backlog: Number<1, 1_000_000> = "4096";
    /// How much a connection queues or keeps for replay before it applies backpressure. Replies
    /// count against a second limit of this size.
    ms_send_queue_bytes: Size<KIB, { 1024 * GIB }> = "64M";
    /// The memory that all peers together may make the process hold, in queues and unfinished
    /// frames. Unset, it is the largest of 1G, 4 x ms_max_message_size and
    /// 16 x ms_send_queue_bytes.
    ms_memory_budget: Option<Size<MIB, { 16384 * GIB }>> = "";
    /// The bytes of client messages that a daemon holds at once. 0 means no limit.
    osd_client_message_size_cap: Size<0, { 1024 * GIB }> = "500M";
    /// The number of client messages that a daemon holds at once. 0 means no limit.
    osd_client_message_cap: Number<0, 1_000_000_000> = "65536";
    /// In a cluster, the most data that one request may carry, in MiB. 0 means no limit.
    osd_max_write_size: Number<0, 1_000_000> = "90";
    /// The longest name or locator key that an object may have.
    osd_max_object_name_len: Number<1, { u64::MAX }> = "2048";
    /// The longest namespace that an object may have.
    osd_max_object_namespace_len: Number<0, { u64::MAX }> = "256";
    /// The object classes that the capability x allows. With * it allows all.
    osd_class_default_list: Vec<String> = "2pc_queue cas cephfs cmpomap fifo hello journal lock log numops otp queue rbd refcount rgw rgw_gc sem_set timeindex user version";

    /// Record the way of each request, for dump_ops_in_flight and SLOW_OPS. Requests are counted in any case.
    osd_enable_op_tracker: bool = "true";
    /// A request that has had no answer for this long is slow, and raises SLOW_OPS.
    osd_op_complaint_time: Age = "30";
    /// How many of the slowest finished requests dump_historic_ops has.
    osd_op_history_size: Number<0, 100_000> = "20";
    /// How long dump_historic_ops keeps a request.
    osd_op_history_duration: Age = "600";
    /// How many of the latest slow requests dump_historic_slow_ops has.
    osd_op_history_slow_op_size: Number<0, 100_000> = "20";
    /// The time from which a finished request belongs in dump_historic_slow_ops.
    osd_op_history_slow_op_threshold: Age = "10";

    /// The time between two heartbeats to a peer.
    osd_heartbeat_interval: Duration = "6";
    /// How long a heartbeat may go unanswered before the peer is down.
    osd_heartbeat_grace: Duration = "20";
    /// The size that heartbeats are padded to. A datagram has at most the port's MTU.
    osd_heartbeat_min_size: Size<0, { 512 * KIB }> = "2000";
    /// How many OSDs of the map get heartbeats, in addition to those that the embedder asks for.
    osd_heartbeat_min_peers: Number<0, 100_000> = "10";
    /// Heartbeats on TCP have the DSCP 48 and the priority 6, whatever other sockets have.
    osd_heartbeat_use_min_delay_socket: bool = "false";
    /// An OSD answers no heartbeats while one of its handlers has blocked a worker for this long.
    osd_op_thread_timeout: Duration = "15";
    /// A peer that refuses connections is reported down at once, without the grace.
    osd_fast_fail_on_connection_refused: bool = "true";

    /// Refuse a connection that cannot use RDMA, instead of falling back to TCP.
    ms_async_rdma_required: bool = "false";
    /// The RDMA device. By default it follows from the connection's local address.
    ms_async_rdma_device_name: Option<String> = "";
    /// The device's port. By default it follows from the connection's local address.
    ms_async_rdma_port_num: Option<Number<1, 255>> = "";
    /// The GID index. By default it follows from the connection's local address.
    ms_async_rdma_gid_idx: Option<Number<0, 255>> = "";
    /// The InfiniBand partition, such as 0x8001. By default it is that of the IPoIB interface, or else the
    /// first in the port's table.
    ms_async_rdma_pkey: Option<PartitionKey> = "";
    /// Up to seven further local addresses, over whose cards a connection spreads its large payloads.
    /// Each is paired with the peer's at the same position.
    ms_async_rdma_rails: RailAddrs = "";
    /// The service level (SL), which is the priority on RoCE.
    ms_async_rdma_sl: Number<0, 15> = "3";
    /// The traffic class byte, as in Ceph: four times the DSCP.
    ms_async_rdma_dscp: Number<0, 255> = "96";
    /// The most memory that is pinned for each device. Its pools grow up to this with the demand, and shrink when idle.
    ms_async_rdma_pinned_bytes: Size<MIB, { 64 * GIB }> = "2G";
    /// The smallest buffer that the receiver pulls with RDMA READs. Smaller ones go as SENDs.
    ms_async_rdma_bulk_threshold: Size<{ 16 * KIB }, { 4 * GIB }> = "64K";
    /// How many work requests may be outstanding on a queue pair's send queue.
    ms_async_rdma_send_queue_depth: Number<4, 4095> = "63";
    /// How long the upgrade to RDMA may take from its offer, before a connection stays on TCP.
    /// Opening the device and creating the queue pair beforehand may take ten times as long.
    ms_async_rdma_connect_timeout: Duration = "3";
    /// How long a queue pair with work may make no progress before it is failed.
    ms_async_rdma_stall_timeout: Duration = "10";
    /// A card sends a packet again after 4.096 µs times 2 to this power. 18 is 1.07 s.
    ms_async_rdma_ack_timeout: Number<1, 31> = "18";
    /// How often a card sends a packet again before its queue pair fails.
    ms_async_rdma_retry_count: Number<0, 7> = "7";
    /// How often a card retries, 41 ms apart, if an osd-net peer has no receive buffer ready.
    ms_async_rdma_rnr_retry: Number<0, 6> = "6";
    /// Use a card's shared receive queue, if it has one.
    ms_async_rdma_support_srq: bool = "true";
    /// Use a card's memory windows, if it has them. Without them, this side sends only SENDs.
    ms_async_rdma_memory_windows: bool = "true";
    /// Post short SENDs inline.
    ms_async_rdma_inline: bool = "true";
    /// Register memory with relaxed PCIe ordering, which is faster on most hosts and slower on a few.
    ms_async_rdma_relaxed_ordering: bool = "true";
    /// Take a device's pinned memory from the NUMA node of its card.
    ms_async_rdma_numa: bool = "true";
    /// The completion vector, which selects the card's interrupt. By default each completion queue takes the next, from a random one on.
    ms_async_rdma_comp_vector: Option<Number<0, 65_535>> = "";
    /// How many microseconds the polling thread busy-polls before it sleeps.
    ms_async_rdma_polling_us: Number<0, 1_000_000> = "20";
    /// How many polling threads share the devices.
    ms_async_rdma_polling_threads: Number<1, 64> = "1";
    /// The CPUs that the polling threads are pinned to, in turn.
    ms_async_rdma_polling_cores: Vec<usize> = "";
    /// Speak the dialect of stock Ceph's async+rdma too. That dialect creates a queue pair before
    /// the peer has authenticated.
    ms_async_rdma_ceph_peers: bool = "true";
    /// How many stock Ceph RDMA peers may be in a messenger's handshake at once.
    ms_async_rdma_ceph_handshakes: Number<1, 1_000_000> = "8";
    /// The size of a stock Ceph peer's RDMA buffers, which must be the same here.
    ms_async_rdma_buffer_size: Size<{ 4 * KIB }, { 16 * MIB }> = "128K";
    /// Ask a stock Ceph peer for its GID before dialling it over RoCE, which its card must allow.
    /// Without this, a dial needs ms_async_rdma_gid_idx.
    ms_async_rdma_ceph_gid_probe: bool = "false";
    /// Reach stock Ceph peers through the RDMA connection manager, rdma_cm, and listen with it too.
    ms_async_rdma_cm: bool = "false";
    /// Ceph's kind of device: ib or iwarp. iwarp needs ms_async_rdma_cm.
    ms_async_rdma_type: String = "ib";
    /// For tests: fail a queue pair at one in this many posts. 0 means never.
    ms_async_rdma_inject_failures: Number<0, { u64::MAX }> = "0";

    /// For tests: cut a link at one in this many reads and writes. 0 means never.
    ms_inject_socket_failures: Number<0, { u64::MAX }> = "0";
    /// For tests: the types of peer whose messages are delayed, such as osd,client.
    ms_inject_delay_type: Vec<EntityType> = "";
    /// For tests: the probability that a message is delayed. Order is kept.
    ms_inject_delay_probability: Probability = "0";
    /// For tests: the longest delay.
    ms_inject_delay_max: Duration = "1";
}
