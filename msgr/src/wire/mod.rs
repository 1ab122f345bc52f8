//! Ceph's encodings and msgr2's frames. [`FrameWriter`] turns frames into bytes, and
//! [`FrameReader`] turns them back, in crc mode or secure mode. On a link of msgr1, they use the
//! module `msgr1` instead.

pub mod banner;
pub mod codec;
pub mod compression;
pub mod control;
pub mod frame;
mod input;
mod long_data;
pub(crate) mod message;
pub(crate) mod msgr1;
mod out_buffer;
mod reader;
pub(crate) mod secure;
pub mod upgrade;
mod writer;

pub use frame::Body;
pub use out_buffer::OutBuffer;
pub use reader::FrameReader;
pub(crate) use reader::LOOKAHEAD;
#[cfg(feature = "fuzzing")]
pub use secure::fuzzing::{read_encrypted, secure_pair};
pub use writer::FrameWriter;

pub use crate::types::crc::crc32c;
