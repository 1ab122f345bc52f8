//! Heartbeats: the messages, the judgement, and the two ends of a heartbeat session.

mod lane;
pub mod ping;
mod probe;
mod responder;
mod round_trips;
pub mod watch;

use std::net::IpAddr;
use std::sync::Arc;

use osd_net_msgr::driver::DatagramFabric;

pub use self::probe::{Probe, Pulse, Report};
pub use self::responder::Responder;
pub use self::round_trips::{RoundTrips, Summary};
use crate::{Error, Messenger};

/// Our end of one network's heartbeats.
pub struct Station {
    pub messenger: Arc<dyn Messenger>,
    pub responder: Arc<Responder>,
}

/// Where one network's datagrams come from.
#[derive(Clone)]
pub struct Datagrams {
    pub fabric: Arc<dyn DatagramFabric>,
    pub ip: IpAddr,
}

/// Trying again soon would only fill the peer's log.
pub fn is_misconfiguration(error: &Error) -> bool {
    matches!(error, Error::Auth(_) | Error::WrongPeer(_) | Error::Incompatible(_))
}
