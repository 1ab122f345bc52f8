//! [`Host`], a machine of a simulation.

use std::net::{IpAddr, Ipv4Addr};

/// A machine of a [`Simulation`](super::Simulation). Each has an IP address of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Host {
    /// The machine of the only monitor.
    Monitor,
    /// The machine of the OSD with this id.
    Osd(u32),
    /// The machine of the clients with this number.
    Client(u32),
}

impl Host {
    /// Returns the host's address, which is in a range that is reserved for examples or for tests.
    ///
    /// # Panics
    /// Panics if the host's number is over 65,535.
    pub fn ip(self) -> IpAddr {
        let numbered = |range, number: u32| {
            let number = u16::try_from(number).expect("a host's number must be below 65,536");
            let [high, low] = number.to_be_bytes();
            Ipv4Addr::new(198, range, high, low)
        };
        IpAddr::V4(match self {
            Self::Monitor => Ipv4Addr::new(192, 0, 2, 1),
            Self::Osd(id) => numbered(18, id),
            Self::Client(number) => numbered(19, number),
        })
    }
}
