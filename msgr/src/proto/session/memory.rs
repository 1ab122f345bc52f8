//! The calls that measure and reduce the memory which a session keeps alive.

use super::state::{Session, State};
use crate::proto::{Backpressure, QueuedBytes, RecvUsage};

impl Session {
    /// Returns the memory of the sent messages that the session has released since the last call, if any.
    pub(crate) fn take_released(&mut self) -> Option<QueuedBytes> {
        let released = &mut self.out_queue.released;
        (released.send + released.reply > 0).then(|| std::mem::take(released))
    }

    /// Releases the lossy messages that the transport has taken.
    pub(crate) fn release_written(&mut self) {
        if let (State::Ready(_), Some(link)) = (&self.state, &self.link) {
            self.out_queue.release_written(&link.writer);
        }
    }

    /// Measures what the session has read and not yet dispatched.
    pub(crate) fn recv_usage(&self) -> RecvUsage {
        let (State::Ready(ready), Some(link)) = (&self.state, &self.link) else {
            return RecvUsage::default();
        };
        let held = link.reader.footprint() + ready.in_queue.cost();
        RecvUsage { held, missing: link.reader.missing(), frames: ready.frames_read }
    }

    /// Tells the session how the budget holds it back, so that it does not blame its peer for that.
    pub(crate) fn set_backpressure(&mut self, backpressure: Backpressure) {
        if let State::Ready(ready) = &mut self.state {
            ready.set_backpressure(backpressure);
        }
    }

    /// Copies the received bytes out of the buffers that they use little of.
    pub(crate) fn unshare_input(&mut self) {
        if let (State::Ready(_), Some(link)) = (&self.state, &mut self.link) {
            link.reader.unshare();
        }
    }

    /// Copies the messages that wait for the throttle out of whatever buffers they share.
    pub(crate) fn copy_waiting_messages(&mut self) {
        // Lent memory is the embedder's to manage, and holds up no other link.
        if let (State::Ready(ready), Some(link)) = (&mut self.state, &self.link)
            && link.reader.placement.lender.is_none()
        {
            ready.in_queue.copy_all();
        }
    }

    /// Copies the link's output out of the chunks, in which it lies only if it is encrypted.
    pub(crate) fn unshare_output(&mut self) {
        if let Some(link) = self.link.as_mut().filter(|link| link.writer.cipher.is_some()) {
            link.writer.out.unshare();
        }
    }

    /// Frees the spare capacity that a burst has left in the queues, beyond that for `kept` messages.
    pub(crate) fn shrink(&mut self, kept: usize) {
        self.out_queue.shrink(kept);
        if let (State::Ready(ready), Some(link)) = (&mut self.state, &mut self.link) {
            ready.in_queue.shrink(kept);
            link.writer.out.shrink(kept);
        }
    }
}
