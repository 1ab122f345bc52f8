//! What an OSD knows of the embedder's store, apart from its objects.
//!
//! `status` holds what is reported to the cluster. `overflow` holds back the writes that have not fit.

mod overflow;
mod status;

pub(super) use self::overflow::{Hold, Overflow};
pub(super) use self::status::{PgReport, StoreStatus};
