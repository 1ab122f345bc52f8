//! The rules that every OSD applies to its clients' requests, whatever its store.
//!
//! | Module | Job |
//! | --- | --- |
//! | `requests` | Applies all the rules, in order. |
//! | `request` | Holds a request that has been admitted, and sends its reply. |
//! | `map_waiters`, `map_sharing` | Deal with a client whose map is newer than ours, or older. |
//! | `write_log` | Keeps a write from running twice. |
//! | `access`, `caps`, `caps_grammar`, `grant` | Decide what a client may do. |
//! | `dispatch` | Reads a request from a message, and queues a reply. |

mod access;
mod caps;
mod caps_grammar;
mod dispatch;
mod grant;
mod map_sharing;
mod map_waiters;
mod request;
mod requests;
mod write_log;

pub use self::access::{AccessControl, Admitted};
pub(crate) use self::access::{client_ip, parse_capabilities};
pub use self::caps::{Capabilities, ClassMethod, UnknownCapability};
pub use self::dispatch::{decode_request, send_reply};
pub use self::request::Request;
pub use self::requests::{Requests, Service};
