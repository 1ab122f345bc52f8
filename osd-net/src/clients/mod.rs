//! The rules that every OSD applies to its clients' requests, whatever its store.
//!
//! | Module | Job |
//! | --- | --- |
//! | `requests` | Applies all the rules, in order. |
//! | `service` | Is the embedder's side of that. |
//! | `request` | Holds a request that has been admitted, and sends its reply. |
//! | `session` | Holds what is known of one client's connection. |
//! | `placement` | Decides by the OSD map whether a request may run here. |
//! | `limits` | Refuses a request that no OSD would take, or that the service cannot run. |
//! | `map_waiters` | Holds the requests of a client whose map is newer than ours. |
//! | `write_log`, `client_log` | Keep a write from running twice. |
//! | `access`, `caps`, `caps_grammar`, `grant` | Decide what a client may do. |
//! | `dispatch` | Reads a request from a message, and queues a reply. |

mod access;
mod caps;
mod caps_grammar;
mod client_log;
mod dispatch;
mod grant;
mod limits;
mod map_waiters;
mod placement;
mod request;
mod requests;
mod service;
mod session;
mod write_log;

pub use self::access::{AccessControl, Admitted};
pub use self::caps::{Capabilities, ClassMethod, UnknownCapability};
pub use self::dispatch::{decode_request, send_reply};
pub use self::request::Request;
pub use self::requests::Requests;
pub use self::service::Service;
pub(crate) use self::session::{client_ip, parse_capabilities};
