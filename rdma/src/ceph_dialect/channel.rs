//! The stream as plain SENDs. An empty one ends it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use osd_net_msgr::Error;
use osd_net_msgr::driver::{Channel, Pool, ReadBuffer, Watchpost};
use osd_net_msgr::wire::Outgoing;

use crate::channel::{Conduit, Holdings};
use crate::device::{News, SLOT_LEN, Stat};
use crate::verbs::{Done, Receipt};

pub(super) struct PlainChannel {
    conduit: Conduit,
    arrived: VecDeque<Receipt>,
    /// How much of the first arrival has been read.
    offset: usize,
    buffer: ReadBuffer,
    news: News,
    finished: bool,
    failure: Option<Error>,
}

impl PlainChannel {
    pub fn new(conduit: Conduit) -> Self {
        let (arrived, buffer, news) = Default::default();
        Self { conduit, arrived, offset: 0, buffer, news, finished: false, failure: None }
    }

    /// Takes in what the polling thread has left. Says whether any of it is for the reader.
    fn catch_up(&mut self, cx: &Context<'_>) -> Result<bool, Error> {
        let before = self.arrived.len();
        self.conduit.inlet.collect(&mut self.news, cx.waker());
        let mut failure = self.news.failure.take();
        for done in self.news.done.drain(..) {
            match done {
                Done::Finished(receipt) if receipt.is_receive() => self.arrived.push_back(receipt),
                Done::Finished(receipt) => self.conduit.pair.finish(&receipt).for_each(drop),
                Done::Failed { failure: why, .. } => _ = failure.get_or_insert(why.to_string()),
                Done::Arrived(_) => {}
            }
        }
        self.failure = self.failure.take().or(failure.map(|why| self.conduit.fault(why)));
        self.failure.clone().map_or(Ok(self.arrived.len() > before), Err)
    }
}

impl Channel for PlainChannel {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        _most: usize,
    ) -> Poll<Result<Bytes, Error>> {
        self.catch_up(cx)?;
        let Self { conduit, arrived, offset, buffer, .. } = self;
        buffer.poll_fill(wanted, |chunk| copy_out(conduit, arrived, offset, chunk))
    }

    fn has_input(&self) -> bool {
        !self.arrived.is_empty()
    }

    fn footprint(&self) -> usize {
        self.buffer.footprint()
    }

    fn unshare(&mut self) {
        self.buffer.unshare();
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Poll<Result<(), Error>> {
        if self.catch_up(cx)? {
            cx.waker().wake_by_ref();
        }
        let len = SLOT_LEN.min(self.conduit.settings.ceph_buffer_len);
        let Holdings { pair, device, .. } = &mut *self.conduit;
        // A peer that has stopped receiving holds our buffers for as long as it likes. So beyond
        // half of the pool, each gets only one at a time.
        while !out.is_empty()
            && pair.room() > 0
            && (pair.is_idle() || device.sends.free_bytes() > device.sends.size() / 2)
            && let Some(mut buffer) = device.sends.take(len, Some(cx.waker()))
        {
            let filled = out.move_to(&mut buffer);
            buffer.truncate(filled);
            pair.send(Some(buffer), None);
            device.stats.add(Stat::Sends, 1);
            device.stats.add(Stat::SendBytesCopied, filled);
        }
        pair.signal();
        self.conduit.ring()?;
        if out.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.catch_up(cx)?;
        if !self.finished && self.conduit.pair.room() > 0 {
            self.finished = true;
            self.conduit.pair.send(None, None);
            self.conduit.ring()?;
        }
        if self.finished { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn watchpost(&self) -> Arc<dyn Watchpost> {
        self.conduit.device.clone()
    }

    fn pool(&self) -> Option<Arc<dyn Pool>> {
        None
    }
}

fn copy_out(
    conduit: &mut Conduit,
    arrived: &mut VecDeque<Receipt>,
    offset: &mut usize,
    chunk: &mut BytesMut,
) -> Poll<Result<(), Error>> {
    let start = chunk.len();
    while let Some(receipt) = arrived.front() {
        let bytes = conduit.pair.arrived(receipt).unwrap_or_default();
        if bytes.is_empty() && chunk.len() == start {
            return Poll::Ready(Err(Error::PeerClosed));
        }
        let count = (bytes.len() - *offset).min(chunk.capacity() - chunk.len());
        chunk.extend_from_slice(&bytes[*offset..][..count]);
        *offset += count;
        if bytes.is_empty() || *offset < bytes.len() {
            break;
        }
        *offset = 0;
        let reposted = arrived.pop_front().map_or(Ok(()), |receipt| conduit.pair.repost(receipt));
        reposted
            .map_err(|error| conduit.fault(format!("cannot post a receive buffer: {error}")))?;
    }
    conduit.device.stats.add(Stat::SendBytesCopied, chunk.len() - start);
    if chunk.len() > start { Poll::Ready(Ok(())) } else { Poll::Pending }
}
