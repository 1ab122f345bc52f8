use std::time::Duration;

use crate::EntityType;
use crate::auth::Auth;
use crate::wire::compression::Algorithm;

/// A messenger's deadlines and limits. `osd-net`'s table of options describes each.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub handshake_timeout: Duration,
    pub frame_timeout: Duration,
    pub idle_timeout: Duration,
    pub keepalive_interval: Duration,
    pub close_timeout: Duration,
    pub upgrade_timeout: Duration,
    pub redial_timeout: Duration,
    /// Whether a lossy session that this side dialled ends at that timeout, to be dialled anew.
    pub redials_lossy: bool,
    pub initial_backoff: Duration,
    pub max_backoff: Duration,

    pub max_message_bytes: u64,
    pub max_control_bytes: u64,
    pub max_handshake_bytes: u64,
    pub max_handshakes: u64,
    pub max_sessions: u64,
    pub send_queue_bytes: u64,
    pub listen_backlog: u64,

    pub spins: bool,
    pub auth: Auth,
    pub compression: Vec<Algorithm>,
    pub compress_from_bytes: u64,
    pub compress_secure: bool,

    /// Without it, only a peer that speaks the fabric's dialect is met there.
    pub moves_to_fabric: bool,
    pub require_fabric: bool,
    pub max_dialect_handshakes: u64,

    pub inject_socket_failures: u64,
    pub inject_delay_types: Vec<EntityType>,
    pub inject_delay_probability: f64,
    pub inject_delay_max: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            handshake_timeout: Duration::from_secs(10),
            frame_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(900),
            keepalive_interval: Duration::from_secs(30),
            close_timeout: Duration::from_secs(5),
            upgrade_timeout: Duration::from_secs(3),
            redial_timeout: Duration::from_secs(2),
            redials_lossy: false,
            initial_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(15),

            max_message_bytes: 256 << 20,
            max_control_bytes: 64 << 10,
            max_handshake_bytes: 256 << 10,
            max_handshakes: 4096,
            max_sessions: 100_000,
            send_queue_bytes: 64 << 20,
            listen_backlog: 4096,

            spins: true,
            auth: Auth::default(),
            compression: Vec::new(),
            compress_from_bytes: 1 << 10,
            compress_secure: false,

            moves_to_fabric: true,
            require_fabric: false,
            max_dialect_handshakes: 8,

            inject_socket_failures: 0,
            inject_delay_types: Vec::new(),
            inject_delay_probability: 0.0,
            inject_delay_max: Duration::from_secs(1),
        }
    }
}
