//! The options that govern heartbeats.

use std::time::Duration;

use crate::process::config::Config;

/// Some of these can change while the OSD runs, so a copy is kept only briefly.
pub(crate) struct HeartbeatConfig {
    /// This is `osd_heartbeat_interval`.
    pub(crate) interval: Duration,
    /// This is `osd_heartbeat_grace`.
    pub(crate) grace: Duration,
    /// This is `osd_heartbeat_min_size`, the length to which a ping is padded.
    pub(crate) ping_len: usize,
    /// This is `osd_heartbeat_min_peers`.
    pub(crate) min_peers: usize,
    /// This is `osd_fast_fail_on_connection_refused`.
    pub(crate) fast_fail: bool,
    /// How long a session may bring no reply before it is given up. This is also the delay before
    /// a misconfigured peer is tried again.
    pub(crate) session_timeout: Duration,
}

impl HeartbeatConfig {
    pub(crate) fn new(config: &Config) -> Self {
        let options = &config.options;
        Self {
            interval: options.osd_heartbeat_interval,
            grace: options.osd_heartbeat_grace,
            ping_len: options.osd_heartbeat_min_size.0 as usize,
            min_peers: options.osd_heartbeat_min_peers.0 as usize,
            fast_fail: options.osd_fast_fail_on_connection_refused,
            session_timeout: options.osd_heartbeat_grace.max(options.ms_connection_ready_timeout),
        }
    }
}
