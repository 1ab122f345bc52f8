//! Works out which placement groups are this OSD's, and which of those it may serve.
//!
//! There is no peering here, so a PG is served only if no other OSD can have any of its objects.
//!
//! | Module | Job |
//! | --- | --- |
//! | `history` | Knows which OSDs may have one PG's objects. |
//! | `tracker` | Keeps those histories through every epoch. |
//! | `assessment` | Decides from them what to serve, and what to ask of the cluster. |
//! | `own` | Is the result for one epoch. |
//! | `view` | Holds that result and its map, for all other parts of the OSD. |
//! | `support` | Says which pools a service can hold. |
//! | `waiters` | Holds the clients that wait for a PG to be served. |

mod assessment;
mod history;
mod own;
mod support;
mod tracker;
mod view;
mod waiters;

pub(crate) use self::own::{OwnPg, OwnPgs, PgRole};
pub(crate) use self::support::Need;
pub use self::support::Support;
pub(crate) use self::tracker::{News, PgTracker, Turns};
pub(crate) use self::view::{CurrentView, View};
