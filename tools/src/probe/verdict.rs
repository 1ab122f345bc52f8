//! The verdict on a path, and the reason for one that is not `ok`.

use std::fmt;

use osd_net::Error;
use serde::{Deserialize, Serialize};

/// The verdicts, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Ok,
    Slow,
    Lossy,
    Mtu,
    Fallback,
    Refused,
    Unreachable,
}

impl Verdict {
    /// Returns what an operator should look at.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Ok => "",
            Self::Slow => {
                "Check the port's speed with `ethtool`, its shaping, and the host's load."
            }
            Self::Lossy => {
                "Check the cable, the optics, and the error counters of each port on the way, and of each member of a bond."
            }
            Self::Mtu => {
                "Give every host and switch port the same MTU. `tracepath` shows a path's."
            }
            Self::Fallback => {
                "Run `osd-netctl doctor --ms-type async+rdma`, and let UDP port 4791 pass."
            }
            Self::Refused => {
                "Check the firewall, and that both sides have the same keys and flags."
            }
            Self::Unreachable => "Check that the program runs there, and the routes and firewalls.",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A verdict other than `ok`, and what was seen. The text may come from a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub(crate) verdict: Verdict,
    pub(crate) detail: String,
}

impl Fault {
    pub(crate) fn new(verdict: Verdict, detail: impl ToString) -> Self {
        Self { verdict, detail: detail.to_string() }
    }

    pub(crate) fn verdict_of(fault: Option<&Self>) -> Verdict {
        fault.map_or(Verdict::Ok, |fault| fault.verdict)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let verdict = match error {
            Error::Refused => return Self::new(Verdict::Refused, "connections are refused"),
            Error::Io(ref cause) if cause.kind() == std::io::ErrorKind::HostUnreachable => {
                return Self::new(
                    Verdict::Unreachable,
                    "there is no route, or a firewall prohibits the connection",
                );
            }
            Error::Auth(_)
            | Error::NoChecksum
            | Error::HandshakeCut
            | Error::Incompatible(_)
            | Error::WrongPeer(_) => Verdict::Refused,
            Error::Corrupt(_) | Error::Tampered => Verdict::Lossy,
            Error::Rdma(_) => Verdict::Fallback,
            _ => Verdict::Unreachable,
        };
        Self::new(verdict, error)
    }
}
