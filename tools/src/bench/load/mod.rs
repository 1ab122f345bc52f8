//! Makes the load: writes the objects, runs the measured operations, and removes the objects.
//!
//! | Module | Job |
//! | --- | --- |
//! | `link`, `direct` | Carry a request to an OSD of a cluster or at an address, and its reply back. |
//! | `object`, `blocks` | Name the objects, choose each operation's place in them, and know their content. |
//! | `schedule` | Says when each operation is due. |
//! | `generator` | Keeps one link's operations in flight, and checks their replies. |
//! | `watchdog` | Decides when to stop waiting for a reply. |
//! | `phase` | Runs some generators side by side, to their end. |
//! | `batch` | Sends one request for each of some objects. |

mod batch;
mod blocks;
mod direct;
mod generator;
mod link;
mod object;
mod phase;
mod schedule;
mod watchdog;

pub(super) use self::batch::{Lane, Leftovers, fill, remove};
pub(super) use self::blocks::{Blocks, CONTENT_OFFSETS};
pub(super) use self::direct::DirectClient;
pub(super) use self::generator::{Access, Source};
pub(super) use self::link::Link;
pub(super) use self::object::{Object, RunId};
pub(super) use self::phase::Phase;
pub(super) use self::watchdog::{Patience, TICK};
