//! Ceph's encoding: little-endian integers, counted lists, and versioned structures.

mod basic;
mod encoding;
mod entity;

pub use basic::UTime;
pub use encoding::{Decode, DecodeError, Decoder, Encode, Encoder};
pub use entity::{AddrVec, AnyAddr};
