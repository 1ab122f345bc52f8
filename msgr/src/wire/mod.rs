//! Ceph's encodings and msgr2's frames. [`FrameWriter`] turns frames into bytes, and
//! [`FrameReader`] turns them back, in crc mode or secure mode.

pub mod banner;
pub(crate) mod chunks;
pub mod codec;
pub mod compression;
pub mod control;
mod crc;
pub mod frame;
mod input;
pub(crate) mod message;
mod outgoing;
mod reader;
pub(crate) mod secure;
pub mod upgrade;
mod writer;

pub use crc::crc32c;
pub use outgoing::Outgoing;
pub use reader::{Body, FrameReader};
#[cfg(feature = "fuzzing")]
pub use secure::fuzzing::{read_sealed, sealed_ends};
pub use writer::FrameWriter;
