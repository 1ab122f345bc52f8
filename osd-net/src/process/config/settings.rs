//! Converts the options into the settings of the messenger and RDMA crates.

use osd_net_msgr::Workers;
use osd_net_msgr::auth::AuthConfig;
use osd_net_msgr::proto::{PacketMarks, Settings};

use super::configuration::Config;
use super::error::ConfigError;
use super::value::Size;

/// The beginnings of the names of the options that a `Network` reads when it is made.
const SHARED_OPTIONS: [&str; 4] =
    ["ms_async_op_threads", "ms_async_affinity_cores", "ms_memory_budget", "ms_async_rdma_"];

impl Config {
    /// Returns this configuration, but with the values that `running` has for the workers, the memory
    /// budget and the RDMA dispatcher. The largest message stays too, since the budget must hold it.
    pub(crate) fn with_shared_options_of(&self, running: &Self) -> Self {
        let mut config = self.clone();
        let names = Self::options().iter().map(|option| option.name);
        let shared =
            names.filter(|name| SHARED_OPTIONS.iter().any(|start| name.starts_with(start)));
        shared.chain(["ms_max_message_size"]).for_each(|name| config.copy_option(name, running));
        config
    }

    /// Returns `ms_memory_budget` in bytes. A quarter of the budget must hold the largest message.
    pub(crate) fn memory_budget(&self) -> Result<usize, ConfigError> {
        let options = &self.options;
        let min_budget = 4 * options.ms_max_message_size.0;
        let automatic = min_budget.max(16 * options.ms_send_queue_bytes.0) as usize;
        match options.ms_memory_budget {
            None => Ok(automatic.max(Workers::DEFAULT_MEMORY_BUDGET)),
            Some(Size(bytes)) if bytes >= min_budget => Ok(bytes as usize),
            Some(Size(bytes)) => Err(ConfigError(format!(
                "an ms_memory_budget of {bytes} is less than four of the largest messages: raise \
                 it to {min_budget}, or lower ms_max_message_size"
            ))),
        }
    }

    pub(crate) fn messenger_settings(&self, auth: AuthConfig) -> Settings {
        let options = &self.options;
        Settings {
            handshake_timeout: options.ms_connection_ready_timeout,
            frame_timeout: options.ms_frame_timeout,
            idle_timeout: options.ms_connection_idle_timeout,
            keepalive_interval: options.ms_keepalive_interval,
            close_timeout: options.ms_close_timeout,
            upgrade_timeout: options.ms_async_rdma_connect_timeout,
            tcp_reconnect_timeout: options.ms_tcp_reconnect_timeout,
            tcp_reconnect_loss: options.ms_tcp_reconnect_loss.0,
            crc_data: options.ms_crc_data,
            reconnects_lossy: false,
            initial_backoff: options.ms_initial_backoff,
            max_backoff: options.ms_max_backoff,
            max_message_bytes: options.ms_max_message_size.0,
            max_control_bytes: options.ms_max_control_frame_size.0,
            max_handshake_bytes: options.ms_max_handshake_bytes.0,
            max_handshakes: options.ms_max_handshakes.0,
            max_sessions: options.ms_max_sessions.0,
            send_queue_bytes: options.ms_send_queue_bytes.0,
            listen_backlog: options.ms_tcp_listen_backlog.0,
            auth,
            compression: if options.ms_osd_compress_mode.0 {
                options.ms_osd_compression_algorithm.clone()
            } else {
                Vec::new()
            },
            compress_from_bytes: options.ms_osd_compress_min_size.0,
            compress_secure: options.ms_compress_secure,
            source_ip: None,
            source_port: 0,
            marks: PacketMarks {
                dscp: options.ms_tcp_dscp.0 as u8,
                priority: options.ms_tcp_priority.0 as u8,
            },
            loopback_only: !self.may_be_exposed(),
            features: osd_net_msgr::proto::FEATURES,
            placement: Default::default(),
            spins: options.ms_async_spin,
            offers_upgrade: true,
            requires_rdma: options.ms_async_rdma_required,
            max_dialect_handshakes: options.ms_async_rdma_ceph_handshakes.0,
            inject_socket_failures: options.ms_inject_socket_failures.0,
            inject_delay_types: options.ms_inject_delay_type.clone(),
            inject_delay_probability: options.ms_inject_delay_probability.0,
            inject_delay_max: options.ms_inject_delay_max,
        }
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn rdma_settings(&self) -> osd_net_rdma::Settings {
        let options = &self.options;
        osd_net_rdma::Settings {
            device: options.ms_async_rdma_device_name.clone(),
            port: options.ms_async_rdma_port_num.map(|port| port.0 as u8),
            gid_index: options.ms_async_rdma_gid_idx.map(|index| index.0 as u8),
            pkey: options.ms_async_rdma_pkey.map(|pkey| pkey.0),
            rails: options.ms_async_rdma_rails.0.clone(),
            listen_addrs: [self.public_addr(), self.cluster_addr()]
                .into_iter()
                .filter_map(|addr| Some(addr.ok()?.socket().ip()))
                .filter(|ip| !ip.is_loopback() && !ip.is_unspecified())
                .collect(),
            service_level: options.ms_async_rdma_sl.0 as u8,
            traffic_class: options.ms_async_rdma_dscp.0 as u8,
            pinned_bytes: options.ms_async_rdma_pinned_bytes.0 as usize,
            workers: options.workers(),
            send_queue_depth: options.ms_async_rdma_send_queue_depth.0 as u32,
            bulk_threshold: options.ms_async_rdma_bulk_threshold.0 as usize,
            use_srq: options.ms_async_rdma_support_srq,
            use_memory_windows: options.ms_async_rdma_memory_windows,
            use_inline: options.ms_async_rdma_inline,
            relaxed_ordering: options.ms_async_rdma_relaxed_ordering,
            numa: options.ms_async_rdma_numa,
            comp_vector: options.ms_async_rdma_comp_vector.map(|vector| vector.0 as u32),
            ack_timeout: options.ms_async_rdma_ack_timeout.0 as u8,
            retry_count: options.ms_async_rdma_retry_count.0 as u8,
            rnr_retry: options.ms_async_rdma_rnr_retry.0 as u8,
            stall_timeout: options.ms_async_rdma_stall_timeout,
            inject_failures: options.ms_async_rdma_inject_failures.0,
            use_cm: options.ms_async_rdma_cm,
            ceph_gid_probe: options.ms_async_rdma_ceph_gid_probe,
            ceph_peers: options.ms_async_rdma_ceph_peers,
            ceph_buffer_len: options.ms_async_rdma_buffer_size.0 as usize,
            pollers: options.ms_async_rdma_polling_threads.0 as usize,
            poller_cpus: options.ms_async_rdma_polling_cores.clone(),
            spin: std::time::Duration::from_micros(options.ms_async_rdma_polling_us.0),
        }
    }
}
