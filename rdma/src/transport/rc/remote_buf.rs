//! The wire form of a [`RemoteBuf`]: the address, length and rkey, each little-endian.

use crate::verbs::RemoteBuf;

pub(super) const ENCODED_LEN: usize = 16;

pub(super) fn encode(RemoteBuf { addr, length, rkey }: RemoteBuf) -> [u8; ENCODED_LEN] {
    (u128::from(addr) | u128::from(length) << 64 | u128::from(rkey) << 96).to_le_bytes()
}

pub(super) fn decode(bytes: [u8; ENCODED_LEN]) -> RemoteBuf {
    let bits = u128::from_le_bytes(bytes);
    RemoteBuf { addr: bits as u64, length: (bits >> 64) as u32, rkey: (bits >> 96) as u32 }
}
