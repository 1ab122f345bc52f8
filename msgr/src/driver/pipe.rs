//! A link's byte stream: its socket at first, and then perhaps a fabric's channel.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpStream;

use super::socket::Socket;
use super::tcp_info::{self, Sending};
use super::{Channel, Pool, Watchpost};
use crate::Error;
use crate::wire::Outgoing;

pub(super) struct Pipe {
    /// It stays open beside a channel, since only a socket tells of the peer's death.
    socket: Socket,
    moved: Option<Box<Moved>>,
}

/// Writes go to the channel. Each direction moves on its own, at a frame that says so.
struct Moved {
    channel: Box<dyn Channel>,
    left_for_socket: Outgoing,
    reads_too: bool,
}

/// A pipe on its way from one worker to another.
pub(super) struct Detached {
    socket: std::net::TcpStream,
    moved: Option<Box<Moved>>,
}

impl Detached {
    /// Makes it a pipe of the current worker.
    pub fn attach(self) -> io::Result<Pipe> {
        Ok(Pipe { socket: TcpStream::from_std(self.socket)?.into(), moved: self.moved })
    }
}

impl Pipe {
    pub fn new(socket: Socket) -> Self {
        Self { socket, moved: None }
    }

    pub fn on_fabric(socket: Socket, channel: Box<dyn Channel>) -> Self {
        let moved = Moved { channel, left_for_socket: Outgoing::default(), reads_too: true };
        Self { socket, moved: Some(Box::new(moved)) }
    }

    pub fn detach(self) -> io::Result<Detached> {
        Ok(Detached { socket: self.socket.stream.into_std()?, moved: self.moved })
    }

    /// What is in `out` now is the last to go over the socket.
    pub fn move_writes(&mut self, channel: Box<dyn Channel>, out: &mut Outgoing) {
        let left_for_socket = std::mem::take(out);
        self.moved = Some(Box::new(Moved { channel, left_for_socket, reads_too: false }));
    }

    pub fn pool(&self) -> Option<Arc<dyn Pool>> {
        self.moved.as_ref()?.channel.pool()
    }

    pub fn watchpost(&self) -> Option<Arc<dyn Watchpost>> {
        Some(self.moved.as_ref()?.channel.watchpost())
    }

    pub fn move_reads(&mut self) {
        if let Some(moved) = &mut self.moved {
            moved.reads_too = true;
        }
    }

    /// A channel gives up by itself, after its fabric's own retries.
    pub fn sending(&self, timeout: Duration) -> Sending {
        tcp_info::sending(&self.socket.stream, timeout)
    }

    pub fn footprint(&self) -> usize {
        self.socket.buffer.footprint() + self.moved.as_ref().map_or(0, |it| it.channel.footprint())
    }

    pub fn has_input(&self) -> bool {
        self.moved.as_ref().is_some_and(|moved| moved.channel.has_input())
            || rustix::io::ioctl_fionread(&self.socket.stream).is_ok_and(|bytes| bytes > 0)
    }

    pub fn unshare(&mut self) {
        self.socket.buffer.unshare();
        self.moved.iter_mut().for_each(|moved| moved.channel.unshare());
    }

    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        most: usize,
    ) -> Poll<Result<Bytes, Error>> {
        let Some(moved) = self.moved.as_mut().filter(|moved| moved.reads_too) else {
            return self.socket.poll_read(cx, wanted, most);
        };
        if let Poll::Ready(read) = moved.channel.poll_read(cx, wanted, most) {
            return Poll::Ready(read);
        }
        ready!(self.socket.poll_read(cx, 0, most))?;
        Poll::Ready(Err(Error::protocol("bytes came over TCP after the switch to RDMA")))
    }

    /// Ready once `out` is empty.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Outgoing,
    ) -> Poll<Result<(), Error>> {
        let Some(moved) = &mut self.moved else { return self.socket.poll_write(cx, out) };
        ready!(self.socket.poll_write(cx, &mut moved.left_for_socket))?;
        moved.channel.poll_write(cx, out)
    }

    /// Writes as much as goes at once, before the pipe is dropped.
    pub fn write_last_words(&mut self, out: &mut Outgoing) {
        let _ = self.poll_write(&mut Context::from_waker(Waker::noop()), out);
    }

    /// Ends our direction, and waits for the peer to close. Closing first could reset the
    /// stream before the peer has read all of it.
    pub async fn finish(&mut self) -> Result<(), Error> {
        poll_fn(|cx| self.poll_write(cx, &mut Outgoing::default())).await?;
        match &mut self.moved {
            Some(moved) => poll_fn(|cx| moved.channel.poll_finish(cx)).await?,
            None => self.socket.finish()?,
        }
        poll_fn(|cx| self.poll_peer_closed(cx)).await
    }

    /// Discards what still arrives, so that the peer isn't held up.
    fn poll_peer_closed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(moved) = &mut self.moved {
            let mut read = moved.channel.poll_read(cx, 0, usize::MAX);
            while let Poll::Ready(Ok(_)) = read {
                read = moved.channel.poll_read(cx, 0, usize::MAX);
            }
            // The peer is finishing too, and waits for our socket as we wait for its.
            if let Poll::Ready(Err(Error::PeerClosed)) = read {
                let _ = self.socket.finish();
            }
            let _ = moved.channel.poll_write(cx, &mut Outgoing::default());
        }
        self.socket.poll_discard(cx)
    }
}
