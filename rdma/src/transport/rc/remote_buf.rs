//! The wire form of a [`RemoteBuf`], and of the keys with which the rails can read the same bytes.

use smallvec::SmallVec;

use super::limits::MAX_RAILS;
use crate::verbs::RemoteBuf;

const REMOTE_BUF_LEN: usize = 16;
const RAIL_KEY_LEN: usize = 8;

/// A window's key on one rail. It is good only for the QP of this attempt to set the rail up, and no
/// attempt has the number 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct RailKey {
    pub(super) attempt: u32,
    pub(super) rkey: u32,
}

/// A key for each rail, or none at all.
pub(crate) type RailKeys = SmallVec<[RailKey; MAX_RAILS]>;

/// Returns the length of a descriptor that has keys for this many rails.
pub(super) fn encoded_len(rails: usize) -> usize {
    rails * RAIL_KEY_LEN + REMOTE_BUF_LEN
}

/// Writes a descriptor at the start of `target`, and returns its length.
pub(super) fn encode(remote: RemoteBuf, keys: &[RailKey], target: &mut [u8]) -> usize {
    let (for_keys, rest) = target.split_at_mut(keys.len() * RAIL_KEY_LEN);
    for (bytes, key) in for_keys.as_chunks_mut().0.iter_mut().zip(keys) {
        *bytes = (u64::from(key.attempt) | u64::from(key.rkey) << 32).to_le_bytes();
    }
    let RemoteBuf { addr, length, rkey } = remote;
    let bits = u128::from(addr) | u128::from(length) << 64 | u128::from(rkey) << 96;
    rest[..REMOTE_BUF_LEN].copy_from_slice(&bits.to_le_bytes());
    encoded_len(keys.len())
}

/// Reads the descriptor at the end of `send`. Returns `None` if `send` is too short.
pub(super) fn decode(send: &[u8], rails: usize) -> Option<(RemoteBuf, RailKeys)> {
    let (rest, remote) = send.split_last_chunk()?;
    let (keys, _) = rest[rest.len().checked_sub(rails * RAIL_KEY_LEN)?..].as_chunks();
    let to_key = |bits: u64| RailKey { attempt: bits as u32, rkey: (bits >> 32) as u32 };
    let bits = u128::from_le_bytes(*remote);
    let remote =
        RemoteBuf { addr: bits as u64, length: (bits >> 64) as u32, rkey: (bits >> 96) as u32 };
    Some((remote, keys.iter().copied().map(u64::from_le_bytes).map(to_key).collect()))
}
