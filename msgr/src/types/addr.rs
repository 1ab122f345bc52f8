//! The address of a messenger, which is Ceph's `entity_addr_t`.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

/// The address where a messenger listens, written `v2:IP:PORT/NONCE`.
///
/// The nonce tells apart processes that use one port in turn. A peer that connects must name the
/// same nonce as the listener, or it is refused. Both default to 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct EntityAddr {
    socket: SocketAddr,
    nonce: u32,
}

impl EntityAddr {
    /// Creates an address with the given nonce.
    pub const fn new(socket: SocketAddr, nonce: u32) -> Self {
        Self { socket, nonce }
    }

    /// Returns the IP address and port. The port is 0 for a peer that does not listen.
    pub const fn socket(&self) -> SocketAddr {
        self.socket
    }

    /// Returns the nonce.
    pub const fn nonce(&self) -> u32 {
        self.nonce
    }

    pub(crate) fn listens(&self) -> bool {
        self.socket.port() != 0
    }
}

impl From<SocketAddr> for EntityAddr {
    fn from(socket: SocketAddr) -> Self {
        Self::new(socket, 0)
    }
}

impl fmt::Display for EntityAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v2:{}", self.socket)?;
        if self.nonce != 0 {
            write!(f, "/{}", self.nonce)?;
        }
        Ok(())
    }
}

impl fmt::Debug for EntityAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The reason why some text is not an [`EntityAddr`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct AddrParseError(&'static str);

impl FromStr for EntityAddr {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.starts_with("v1:") {
            return Err(AddrParseError(
                "msgr1 is not supported: give the peer's v2: address, which is port 3300 on a monitor",
            ));
        }
        let text = text.strip_prefix("v2:").unwrap_or(text);
        let (socket, nonce) = text.split_once('/').unwrap_or((text, "0"));
        let socket = socket.parse().map_err(|_| {
            AddrParseError(
                "expected IP:PORT or v2:IP:PORT/NONCE, as in 127.0.0.1:6800 or [::1]:6800",
            )
        })?;
        let nonce = nonce
            .parse()
            .map_err(|_| AddrParseError("the nonce after '/' must be a number below 2^32"))?;
        Ok(Self::new(socket, nonce))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_parses_and_prints_in_one_form() {
        for (text, printed) in [
            ("127.0.0.1:6800", "v2:127.0.0.1:6800"),
            ("v2:127.0.0.1:6800/0", "v2:127.0.0.1:6800"),
            ("v2:[::1]:6800/77", "v2:[::1]:6800/77"),
        ] {
            assert_eq!(text.parse::<EntityAddr>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn a_bad_address_names_the_fix() {
        for (text, hint) in
            [("v1:127.0.0.1:6789", "v2:"), ("127.0.0.1", "IP:PORT"), ("127.0.0.1:1/x", "nonce")]
        {
            assert!(text.parse::<EntityAddr>().unwrap_err().to_string().contains(hint));
        }
    }
}
