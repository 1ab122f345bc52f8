//! The TCP transport.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::ReadBuffer;
use crate::Error;
use crate::engine::Ends;
use crate::perf::{self, Stat};
use crate::wire::Outgoing;

/// Enough for 64 messages, each with its payload in one piece.
const SLICES_PER_WRITE: usize = 128;

pub(super) struct Socket {
    pub stream: TcpStream,
    pub buffer: ReadBuffer,
}

impl Socket {
    /// SYNs back off as data does, so fresh attempts run beside the first. That one stays, for a
    /// path whose round trip is longer than `interval`.
    pub async fn dial(addr: SocketAddr, interval: Duration) -> Result<(Self, Ends), Error> {
        let again = async {
            tokio::time::sleep(interval).await;
            loop {
                if let Ok(outcome) = tokio::time::timeout(interval, TcpStream::connect(addr)).await
                {
                    break outcome;
                }
            }
        };
        let (socket, ends) = Self::new(tokio::select! {
            biased;
            outcome = TcpStream::connect(addr) => outcome?,
            outcome = again => outcome?,
        })?;
        // TCP lets a socket connect to itself, if it draws the port of a daemon that is down.
        if ends.local == ends.remote { Err(Error::Refused) } else { Ok((socket, ends)) }
    }

    pub fn new(stream: TcpStream) -> io::Result<(Self, Ends)> {
        stream.set_nodelay(true)?;
        let plain = |addr: SocketAddr| SocketAddr::new(addr.ip().to_canonical(), addr.port());
        let ends = Ends {
            local: plain(stream.local_addr()?),
            remote: plain(stream.peer_addr()?),
            on_fabric: false,
        };
        Ok((stream.into(), ends))
    }

    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        most: usize,
    ) -> Poll<Result<Bytes, Error>> {
        // Asked first, so that a turn with nothing to read doesn't touch the buffers.
        ready!(self.stream.poll_read_ready(cx))?;
        self.buffer.poll_fill(wanted, |chunk| {
            let most = most.max(wanted).saturating_sub(chunk.len()).max(1);
            // Unlike `try_read_buf`, this takes a short read as proof that no more is there.
            match ready!(pin!(self.stream.read_buf(&mut chunk.limit(most))).poll(cx))? {
                0 => Poll::Ready(Err(Error::PeerClosed)),
                _ => {
                    perf::add(Stat::RecvSyscalls, 1);
                    Poll::Ready(Ok(()))
                }
            }
        })
    }

    /// Discards all up to the stream's end. A reset is an error here: the peer left bytes unread.
    pub fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while ready!(pin!(self.stream.read(&mut [0; 4096])).poll(cx))? > 0 {}
        Poll::Ready(Ok(()))
    }

    /// Ready once `out` is empty.
    pub fn poll_write(&self, cx: &mut Context<'_>, out: &mut Outgoing) -> Poll<Result<(), Error>> {
        while !out.is_empty() {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_io(Interest::WRITABLE, || self.send(out)) {
                Ok(sent) => out.advance(sent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send(&self, out: &Outgoing) -> io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
        let mut count = 0;
        for (slot, slice) in slices.iter_mut().zip(out.slices()) {
            *slot = IoSlice::new(slice);
            count += 1;
        }
        perf::add(Stat::SendSyscalls, 1);
        // `writev` would raise SIGPIPE, which the embedder may not ignore.
        let (control, flags) = (&mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
        Ok(rustix::net::sendmsg(&self.stream, &slices[..count], control, flags)?)
    }

    /// Tells the peer that no more bytes will come.
    pub fn finish(&self) -> Result<(), Error> {
        rustix::net::shutdown(&self.stream, Shutdown::Write).map_err(|_| Error::PeerClosed)
    }
}

impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self { stream, buffer: ReadBuffer::default() }
    }
}
