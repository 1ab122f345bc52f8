//! A client of a cluster's OSDs: it sends each request to its object's OSD, and sends it again when the
//! map or the network calls for that. Ceph calls this the `Objecter`.

// | Module | Job |
// | --- | --- |
// | `target` | Finds a request's PG and primary in one map, and says why it must wait. |
// | `osd_session` | Holds what one OSD has yet to be sent, and its backoffs. |
// | `objecter` | Decides about each request. Up to here, nothing does I/O. |
// | `driver` | Runs the objecter on connections, maps and a timer. |
// | `handle` | Is the public client. |

mod driver;
mod handle;
mod objecter;
mod osd_session;
mod target;

pub use self::handle::{Client, Reply};
pub use self::target::Wait;
