//! A link in memory. Like TCP, it delays bytes, holds them while its path is cut, and never loses some of
//! them without failing.

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::transport::{ReadRequest, Transport, TransportKind};
use osd_net_msgr::wire::OutBuffer;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep};

use crate::Error;

/// Each write takes this many milliseconds to arrive. Tokio's timers have no finer step.
const DELAY_MS: RangeInclusive<u64> = 1..=3;

/// A writer waits once this many bytes are unread. Linux's sockets hold about as much by default.
const WINDOW: usize = 4 << 20;

/// Returns the time that the next packet takes, which follows the simulation's seed.
pub(super) fn delay() -> Duration {
    Duration::from_millis(fastrand::u64(DELAY_MS))
}

/// One direction of a link.
#[derive(Default)]
pub(super) struct Stream {
    /// Each write, with the time of its arrival. An empty one ends the stream.
    writes: VecDeque<(Instant, Bytes)>,
    unread: usize,
    is_cut: bool,
    is_reset: bool,
    has_no_reader: bool,
    /// The tasks at the two ends.
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Stream {
    pub(super) fn set_cut(&mut self, is_cut: bool) {
        self.is_cut = is_cut;
        self.wake();
    }

    pub(super) fn reset(&mut self) {
        self.is_reset = true;
        self.wake();
    }

    fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }

    fn push(&mut self, bytes: Bytes) {
        if !self.has_no_reader {
            self.unread += bytes.len();
            self.writes.push_back((Instant::now() + delay(), bytes));
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_reset {
            Err(io::Error::from(io::ErrorKind::ConnectionReset).into())
        } else {
            Ok(())
        }
    }

    fn next_arrival(&self) -> Option<Instant> {
        self.writes.front().map(|(arrival, _)| *arrival).filter(|_| !self.is_cut)
    }
}

/// One end of a link.
pub(super) struct Pipe {
    input: Arc<Mutex<Stream>>,
    output: Arc<Mutex<Stream>>,
    timer: Pin<Box<Sleep>>,
}

impl Pipe {
    pub(super) fn new(input: Arc<Mutex<Stream>>, output: Arc<Mutex<Stream>>) -> Self {
        Self { input, output, timer: Box::pin(sleep(Duration::ZERO)) }
    }
}

impl Transport for Pipe {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn poll_progress(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        let input = &mut *self.input.lock();
        input.check()?;
        input.reader = Some(cx.waker().clone());
        let Some(arrival) = input.next_arrival() else { return Poll::Pending };
        if arrival > Instant::now() {
            self.timer.as_mut().reset(arrival);
            ready!(self.timer.as_mut().poll(cx));
        }
        let (_, first) = &mut input.writes[0];
        if first.is_empty() {
            return Poll::Ready(Err(Error::PeerClosed));
        }
        let bytes = first.split_to(first.len().min(request.max.max(1)));
        if first.is_empty() {
            input.writes.pop_front();
        }
        input.unread -= bytes.len();
        input.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(bytes))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        let output = &mut *self.output.lock();
        output.check()?;
        while !out.is_empty() {
            let mut bytes = vec![0; out.len().min(WINDOW - output.unread)];
            if out.move_to(&mut bytes) == 0 {
                output.writer = Some(cx.waker().clone());
                return Poll::Pending;
            }
            output.push(bytes.into());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.output.lock().push(Bytes::new());
        Poll::Ready(Ok(()))
    }

    fn has_input(&self) -> bool {
        self.input.lock().next_arrival().is_some_and(|arrival| arrival <= Instant::now())
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.output.lock().push(Bytes::new());
        let input = &mut *self.input.lock();
        (input.has_no_reader, input.unread, input.writes) = (true, 0, VecDeque::new());
        input.wake();
    }
}
