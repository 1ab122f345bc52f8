//! Ceph's encodings and msgr2's frames.

pub mod banner;
pub mod codec;
pub mod control;
mod crc;
pub mod frame;
pub(crate) mod message;
mod outgoing;
mod reader;
pub mod upgrade;
mod writer;

pub use outgoing::Outgoing;
pub use reader::{Body, FrameReader};
pub use writer::FrameWriter;
