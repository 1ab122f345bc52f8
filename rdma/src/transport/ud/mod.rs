//! Heartbeats over unreliable datagram (UD) queue pairs.
//!
//! Each local GID has two UD QPs, however many peers there are. A peer costs only a table entry
//! and an address handle (AH), which it gets in these steps:
//!
//! 1. [`UdQpSet`] chooses the QP with the fewest peers, and creates the QPs on first use.
//! 2. The peer is registered on that QP under a random 64-bit token.
//! 3. The two sides exchange their QP addresses and tokens over TCP.
//! 4. Each side creates an AH for the other's port, and can then send.
//!
//! Every datagram begins with the token that its receiver chose, by which the QP's task finds the
//! peer's channel. This module does not authenticate datagrams: the heartbeat code does.
//!
//! When a QP fails, its task ends and closes the channels of all its peers. They then start again
//! at step 1, which replaces the QP.

mod endpoint;
mod qp;
mod qp_set;

pub(crate) use endpoint::UnresolvedPeer;
pub(crate) use qp_set::UdQpSet;
