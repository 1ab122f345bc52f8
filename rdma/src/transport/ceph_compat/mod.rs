//! The transport to stock Ceph's `async+rdma` messenger, without `rdma_cm`.
//!
//! Ceph connects the QPs before the msgr2 banner, and so before authentication: see [`handshake`].
//! The whole msgr2 stream then travels as plain SENDs: see [`stream`].
//!
//! Ceph's protocol has no credits, so on the SRQ such a peer could take buffers that are promised
//! to others. Each Ceph peer therefore gets a receive queue of its own. When that queue is empty,
//! the peer's device retries after RNR NAKs, and no other peer is affected.

mod cm_meta;
mod handshake;
mod stream;

pub use cm_meta::CmMeta;
pub(crate) use handshake::{accept, connect, create_qp, is_handshake_prefix};
