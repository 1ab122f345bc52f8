//! Ceph's encoding: little-endian integers, counted lists, and versioned structures.

mod encoding;
mod entity;

pub use encoding::{Decode, DecodeError, Decoder, Encode, Encoder, UTime};
pub use entity::{AddrVec, AnyAddr};
