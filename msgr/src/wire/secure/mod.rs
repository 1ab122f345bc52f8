//! Secure mode. A frame is up to three blocks, and each is encrypted with AES-128-GCM.
//!
//! ```text
//! [preamble | segment 0's first 48 bytes] [the rest of segment 0] [segments 1-3 | epilogue]
//! ```
//! Each segment is padded to 16 bytes, and a block with nothing in it is left out.

mod cipher;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
#[allow(unsafe_code, reason = "only the C functions encrypt a stream")]
mod gcm;
mod reader;
mod sink;

pub(crate) use cipher::Cipher;
pub(super) use reader::SecureReader;
