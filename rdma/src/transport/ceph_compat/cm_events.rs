//! The events of one `rdma_cm_id`, for a task.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::verbs::{CmEvent, CmId};

pub(super) struct CmEvents(AsyncFd<Arc<CmId>>);

impl CmEvents {
    /// Registers the id's channel with the current worker.
    #[allow(deprecated, reason = "the id owns its descriptor, and older tokio has no other call")]
    pub(super) fn new(id: CmId) -> io::Result<Self> {
        AsyncFd::with_interest(Arc::new(id), Interest::READABLE).map(Self)
    }

    pub(super) fn id(&self) -> &Arc<CmId> {
        self.0.get_ref()
    }

    pub(super) fn poll_next(&self, cx: &mut Context<'_>) -> Poll<CmEvent> {
        loop {
            let next = ready!(self.0.poll_read_ready(cx))
                .map(|mut it| it.try_io(|_| self.id().next_event()));
            match next {
                Ok(Ok(Ok(event))) => return Poll::Ready(event),
                Ok(Ok(Err(error))) | Err(error) => return Poll::Ready(CmEvent::Failed(error)),
                Ok(Err(_would_block)) => {}
            }
        }
    }

    pub(super) async fn next(&self) -> CmEvent {
        poll_fn(|cx| self.poll_next(cx)).await
    }
}
