//! What a session asks of its caller, and what the caller reports of a queue pair in return.

use bytes::Bytes;

use super::Side;
use crate::wire::OutBuffer;
use crate::{Error, Event, Message};

/// Something that the caller must do for a session.
#[derive(Debug)]
pub enum Action {
    /// A whole message has arrived. Call [`admit`](super::Session::admit) once there is room for it, and
    /// for its reply.
    Throttle,
    /// Pass this message to the embedder.
    Dispatch(Message),
    /// Report this event to the embedder. After a final event the session is over.
    Event(Event),
    /// Take this step of the upgrade to RDMA, before the link is read or written again.
    Upgrade(UpgradeAction),
    /// Report that an attempt at the upgrade has failed for this reason. The link stays on TCP.
    FellBack(crate::RdmaFault),
    /// Write as much of the link's output as goes at once, so that the peer learns the cause. Then
    /// pass this error to [`handle_fault`](super::Session::handle_fault).
    Fault(Error),
}

/// A step of the upgrade that the link's transport must take. A link has at most one queue pair.
#[derive(Debug)]
pub enum UpgradeAction {
    /// Create a queue pair in place of any earlier one, and report [`UpgradeOutcome::Created`].
    CreateQp,
    /// Connect the queue pair to this endpoint of the peer's, and report [`UpgradeOutcome::Connected`].
    ConnectQp(Bytes),
    /// Exchange probes over the queue pair, and report [`UpgradeOutcome::Probed`]. The connecting side
    /// sends first, and the accepting side answers.
    Probe(Side),
    /// Destroy the queue pair, and report nothing more of it.
    DestroyQp,
    /// Write these last bytes to the socket, and all later output to the queue pair.
    SwitchWrites(OutBuffer),
    /// Read from the queue pair from now on. The upgrade is complete.
    SwitchReads,
}

/// The outcome of an [`UpgradeAction`].
#[derive(Debug)]
pub enum UpgradeOutcome {
    /// The queue pair exists. These bytes describe its endpoint to the peer.
    Created(Bytes),
    /// The queue pair is ready to send.
    Connected,
    /// The peer's probe has arrived, and ours has been sent.
    Probed,
    /// The step has failed.
    Failed(Error),
}
