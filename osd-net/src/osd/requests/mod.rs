//! The rules that every OSD applies to its clients' requests, whatever its store.
//!
//! | Module | Job |
//! | --- | --- |
//! | `decide` | Decides whether a request may run. It does no I/O. |
//! | `rules` | Takes each request from its message to the service, or to its refusal. |
//! | `service` | Is the embedder's side of that. |
//! | `request` | Holds a request that has been admitted, until its reply. |
//! | `session` | Holds one client's connection, and tells the client of a refusal. |
//! | `replies` | Sends a reply, whatever its size. |
//! | `map_waiters` | Holds the requests of a client whose map is newer than ours. |
//! | `write_log`, `client_log` | Keep a write from running twice. |
//! | `caps`, `caps_grammar`, `grant` | Decide what a client's key allows. |

mod caps;
mod caps_grammar;
mod client_log;
mod decide;
mod grant;
mod map_waiters;
mod replies;
mod request;
mod rules;
mod service;
mod session;
mod write_log;

pub use self::caps::ClassMethod;
#[cfg(feature = "internals")]
pub(crate) use self::caps::capabilities_allow_stat;
pub use self::request::Request;
pub(super) use self::rules::Rules;
pub use self::service::{Requests, Service};
