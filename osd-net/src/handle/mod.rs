//! The handle that an embedder's handlers keep to the OSD that they belong to.
//!
//! `osd_handle` is the handle. `questions` matches a peer's answers to what it was asked.

mod osd_handle;
mod questions;

pub use self::osd_handle::OsdHandle;
pub use self::questions::{Answer, AskError};
