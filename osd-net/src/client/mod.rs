//! A client of a cluster's OSDs: it sends each request to its object's OSD, and sends it again when the
//! map or the network calls for that. Ceph calls this the `Objecter`.

mod handle;
mod objecter;

pub use self::handle::{Client, Reply};
