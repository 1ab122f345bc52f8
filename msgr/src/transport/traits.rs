//! The trait that TCP and both RDMA protocols implement.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::{BufferPool, BusyPoll, RailStatuses, TransportKind};
use crate::Error;
use crate::wire::OutBuffer;

/// A reliable byte stream. One task polls it, and drops it after the first error.
///
/// In each turn the task calls [`poll_read`](Self::poll_read) if it wants input. It then calls
/// [`poll_write`](Self::poll_write) if it has output, and [`poll_progress`](Self::poll_progress) if
/// it has none.
pub trait Transport: Send {
    /// Returns the kind of transport that brings the input.
    fn kind(&self) -> TransportKind;

    /// Does the work that needs no new output, such as handling completions and returning credits.
    /// It wakes the task when there is more. It is pending only while bytes that were taken earlier
    /// still wait for the socket.
    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// Returns the next bytes, or [`Error::PeerClosed`] after the last.
    ///
    /// The caller has no use for fewer than `wanted` bytes, so the transport may gather that many.
    /// It has room for about `max`, so the transport asks its peer for no more than that.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        max: usize,
    ) -> Poll<Result<Bytes, Error>>;

    /// Takes bytes from `out`, and is ready when none are left. This includes the work of
    /// [`poll_progress`](Self::poll_progress).
    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>>;

    /// Tells the peer that no more bytes will come. Reading goes on.
    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// Returns whether the peer has sent or advertised bytes that wait to be read.
    fn has_input(&self) -> bool;

    /// Returns the memory that is kept alive by bytes which have arrived and have not been read.
    fn footprint(&self) -> usize;

    /// Returns how many bytes those are, or anything else that grows as they do.
    fn gathered(&self) -> usize {
        self.footprint()
    }

    /// Copies those bytes out of the worker's chunk. See [`ReadBuffer`](super::ReadBuffer).
    fn unshare(&mut self);

    /// Says that the peer's switch to this queue pair has been read. Until then the peer may not be
    /// polling its own, for as long as either side is throttled.
    fn on_peer_switched(&mut self) {}

    /// Copies the bytes that have not been read out of the registered memory, which all links share.
    fn release_buffers(&mut self) {}

    /// Returns the state of the rails, if the transport has any.
    fn rails(&self) -> Option<RailStatuses> {
        None
    }

    /// Returns the registered memory from which a payload can be sent without a copy.
    fn buffer_pool(&self) -> Option<Arc<dyn BufferPool>> {
        None
    }

    /// Returns the completion queue that a spinning worker should poll for this transport. A socket
    /// has none: the worker reads it directly, or tokio polls it.
    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        None
    }
}
