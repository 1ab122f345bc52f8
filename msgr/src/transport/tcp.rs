//! The TCP transport.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpSocket, TcpStream};

use super::tcp_info::{WatchGuard, WatchedSocket};
use super::{ReadBuffer, Transport, TransportKind, tcp_options};
use crate::Error;
use crate::perf::{self, Stat};
use crate::proto::{Settings, SocketAddrs};
use crate::types::chunks::CHUNK;
use crate::wire::OutBuffer;

/// This is enough for 64 messages, each with its payload in one piece.
const SLICES_PER_WRITE: usize = 128;

/// A read takes at most this many bytes, which is no whole number of pages.
///
/// On AMD's Zen, the kernel's copy is 15 times slower if the target's offset in its page is up to 31
/// bytes past the source's. A reader that has fallen behind fills every chunk. With whole pages it
/// would keep those offsets, and so would never catch up.
const MAX_READ: usize = CHUNK - 1088;

pub(crate) struct TcpTransport {
    /// Fields are dropped in order, so this ends before the socket is closed.
    watch: Option<WatchGuard>,
    pub stream: TcpStream,
    read_buffer: ReadBuffer,
}

impl TcpTransport {
    /// Connects to `addr`. The kernel backs off between SYNs, so a fresh attempt begins twice in each
    /// `ms_tcp_reconnect_timeout`. The first attempt stays, for a path whose round trip is longer than that.
    pub(crate) async fn connect(
        addr: SocketAddr,
        settings: &Settings,
    ) -> Result<(Self, SocketAddrs), Error> {
        let (source, interval) = (settings.source_ip, settings.tcp_reconnect_timeout / 2);
        let attempt = async || {
            let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            source.iter().try_for_each(|ip| socket.bind(SocketAddr::new(*ip, 0)))?;
            tcp_options::mark_packets(&socket, addr.is_ipv6(), settings.marks)?;
            socket.connect(addr).await
        };
        let later_attempts = async {
            tokio::time::sleep(interval).await;
            loop {
                if let Ok(outcome) = tokio::time::timeout(interval, attempt()).await {
                    break outcome;
                }
            }
        };
        let (tcp, addrs) = Self::new(tokio::select! {
            biased;
            outcome = attempt() => outcome?,
            outcome = later_attempts => outcome?,
        })?;
        // A socket connects to itself if it is given the port of a local daemon that is down.
        if addrs.local == addrs.remote { Err(Error::Refused) } else { Ok((tcp, addrs)) }
    }

    /// Takes a socket that has just been connected or accepted.
    pub(crate) fn new(stream: TcpStream) -> io::Result<(Self, SocketAddrs)> {
        stream.set_nodelay(true)?;
        tcp_options::limit_unsent(&stream, 0)?;
        // An old kernel keeps only its own limit.
        let _ = tcp_options::limit_recv_buffer(&stream, 0);
        let canonical = |addr: SocketAddr| SocketAddr::new(addr.ip().to_canonical(), addr.port());
        let addrs = SocketAddrs {
            local: canonical(stream.local_addr()?),
            remote: canonical(stream.peer_addr()?),
            starts_on_rdma: false,
        };
        Ok((stream.into(), addrs))
    }

    /// Returns a way for other threads to read the socket's `TCP_INFO`.
    pub(super) fn watch(&mut self) -> WatchedSocket {
        #[allow(unsafe_code)]
        // SAFETY: Dropping the transport drops the guard first, and so does `into_std`.
        let (watched, guard) = unsafe { WatchedSocket::new(&self.stream) };
        self.watch = Some(guard);
        watched
    }

    /// Deregisters the socket from the current worker's runtime.
    pub(super) fn into_std(self) -> io::Result<std::net::TcpStream> {
        drop(self.watch);
        self.stream.into_std()
    }

    /// Reads what the socket has, without asking tokio whether it is readable. If that is nothing,
    /// no waker is registered.
    pub(crate) fn read_now(&mut self, wanted: usize, max: usize) -> Poll<Result<Bytes, Error>> {
        self.read_buffer.poll_fill(wanted, |chunk| {
            let limit = read_limit(chunk, wanted, max).min(chunk.capacity() - chunk.len());
            let spare = &mut chunk.spare_capacity_mut()[..limit];
            match rustix::net::recv(&self.stream, spare, RecvFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR) => Poll::Pending,
                Err(errno) => Poll::Ready(Err(io::Error::from(errno).into())),
                Ok((([], _), _)) => Poll::Ready(Err(Error::PeerClosed)),
                Ok(((filled, _), _)) => {
                    let len = filled.len();
                    perf::add(Stat::RecvSyscalls, 1);
                    // Each of tokio's safe reads waits for its reactor, which costs a fifth of the
                    // round trips at 4 KiB and depth 1.
                    #[allow(unsafe_code)]
                    // SAFETY: `recv` has initialised the first `len` bytes of the spare capacity.
                    unsafe {
                        chunk.advance_mut(len)
                    };
                    Poll::Ready(Ok(()))
                }
            }
        })
    }

    /// Discards all input up to the end of the stream. A reset is an error here, because it means
    /// that the peer has left bytes unread.
    pub(crate) fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while ready!(pin!(self.stream.read(&mut [0; 4096])).poll(cx))? > 0 {}
        Poll::Ready(Ok(()))
    }

    fn sendmsg(&self, out: &OutBuffer) -> io::Result<usize> {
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
}

impl Transport for TcpTransport {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    /// The kernel does all of this work for a socket.
    fn poll_progress(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        max: usize,
    ) -> Poll<Result<Bytes, Error>> {
        // Readiness is checked first, so that a turn with nothing to read takes no chunk.
        ready!(self.stream.poll_read_ready(cx))?;
        self.read_buffer.poll_fill(wanted, |chunk| {
            let limit = read_limit(chunk, wanted, max);
            // Unlike `try_read_buf`, this takes a short read as proof that no more is there.
            match ready!(pin!(self.stream.read_buf(&mut chunk.limit(limit))).poll(cx))? {
                0 => Poll::Ready(Err(Error::PeerClosed)),
                _ => {
                    perf::add(Stat::RecvSyscalls, 1);
                    Poll::Ready(Ok(()))
                }
            }
        })
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        while !out.is_empty() {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_io(Interest::WRITABLE, || self.sendmsg(out)) {
                Ok(sent) => out.advance(sent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let shut_down = rustix::net::shutdown(&self.stream, Shutdown::Write);
        Poll::Ready(shut_down.map_err(|_| Error::PeerClosed))
    }

    fn has_input(&self) -> bool {
        rustix::io::ioctl_fionread(&self.stream).is_ok_and(|bytes| bytes > 0)
    }

    fn footprint(&self) -> usize {
        self.read_buffer.footprint()
    }

    fn gathered(&self) -> usize {
        self.read_buffer.gathered()
    }

    fn unshare(&mut self) {
        self.read_buffer.unshare();
    }
}

/// Returns how many more bytes to read into `chunk`. A read of none would look like the end.
fn read_limit(chunk: &[u8], wanted: usize, max: usize) -> usize {
    max.max(wanted).min(MAX_READ).saturating_sub(chunk.len()).max(1)
}

impl From<TcpStream> for TcpTransport {
    fn from(stream: TcpStream) -> Self {
        Self { watch: None, stream, read_buffer: ReadBuffer::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_full_reads_start_at_different_offsets_in_a_page() {
        for wanted in [0, 4 << 20] {
            let shift = read_limit(&[], wanted, usize::MAX).min(CHUNK) % 4096;
            assert!((64..4096 - 64).contains(&shift), "{shift}");
        }
    }
}
