//! The rules that every OSD applies to its clients' requests, whatever its store.
//!
//! `caps` parses and evaluates a client's capabilities. `access` decides whether a request may be
//! served. `dispatch` reads a request from a message and sends its reply. `map_sharing` brings a
//! client's OSD map up to date.

mod access;
mod caps;
mod dispatch;
mod map_sharing;

pub(crate) use self::access::parse_capabilities;
pub use self::access::{AccessControl, Admitted, Refusal};
pub use self::caps::{Capabilities, UnknownCapability};
pub use self::dispatch::{decode_request, send_reply};
