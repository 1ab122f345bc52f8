//! The TCP transport.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes, BytesMut};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpSocket, TcpStream};

use super::tcp_info::{WatchGuard, WatchedSocket};
use super::{DataSegment, ReadRequest, Transport, TransportKind, read_into_chunk, tcp_options};
use crate::Error;
use crate::perf::{self, Stat};
use crate::proto::{Settings, SocketAddrs};
use crate::types::chunks::CHUNK;
use crate::wire::{LOOKAHEAD, OutBuffer};

/// This is enough for 64 messages, each with its payload in one piece.
const SLICES_PER_WRITE: usize = 128;

/// A read takes at most this many bytes, which is no whole number of pages.
///
/// On AMD's Zen, the kernel's copy is 15 times slower if the target's offset in its page is up to 31
/// bytes past the source's. A reader that has fallen behind fills every chunk. With whole pages it
/// would keep those offsets, and so would never catch up.
const MAX_READ: usize = CHUNK - 1088;
const _: () = assert!(MAX_READ % 4096 >= 64);

pub(crate) struct TcpTransport {
    /// Fields are dropped in order, so this ends before the socket is closed.
    watch: Option<WatchGuard>,
    pub stream: TcpStream,
}

impl TcpTransport {
    /// Connects to `addr`. The kernel backs off between SYNs, so a fresh attempt begins twice in each
    /// `ms_tcp_reconnect_timeout`. The first attempt stays, for a path whose round trip is longer than that.
    pub(crate) async fn connect(
        addr: SocketAddr,
        settings: &Settings,
    ) -> Result<(Self, SocketAddrs), Error> {
        let (ip, port) = (settings.source_ip, settings.source_port);
        let any: IpAddr = if addr.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let source = (ip.is_some() || port != 0).then(|| SocketAddr::new(ip.unwrap_or(any), port));
        let interval = settings.tcp_reconnect_timeout / 2;
        let attempt = async || {
            let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            source.iter().try_for_each(|source| socket.bind(*source))?;
            if port != 0 {
                // A port that was bound would be lost to the whole host for as long as its socket is in TIME_WAIT.
                rustix::net::sockopt::set_socket_linger(&socket, Some(std::time::Duration::ZERO))?;
            }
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
            // A given port makes one flow, so another socket would take the same path.
            outcome = later_attempts, if port == 0 => outcome?,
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
        #[allow(unsafe_code, reason = "a duplicate would cost each connection a second descriptor")]
        // SAFETY: Dropping the transport drops the guard first, and so does `into_std`.
        let (watched, guard) = unsafe { WatchedSocket::new(&self.stream) };
        self.watch = Some(guard);
        watched
    }

    /// Registers the socket with the current worker's runtime, in place of another.
    pub(super) fn register_here(self) -> io::Result<Self> {
        let Self { watch, stream } = self;
        // A step that fails closes the socket, which no other thread may be asking about then.
        let stream = match &watch {
            Some(watch) => watch.across(|| TcpStream::from_std(stream.into_std()?)),
            None => TcpStream::from_std(stream.into_std()?),
        }?;
        Ok(Self { watch, stream })
    }

    /// Deregisters the socket from the current worker's runtime.
    pub(super) fn into_std(self) -> io::Result<std::net::TcpStream> {
        drop(self.watch);
        self.stream.into_std()
    }

    /// Reads as [`poll_read`](Self::poll_read) does. If tokio knows of no input, it asks the socket itself, up to
    /// `tries` times.
    pub(crate) fn poll_busily(
        &self,
        cx: &mut Context<'_>,
        mut request: ReadRequest<'_>,
        tries: usize,
    ) -> Poll<Result<Bytes, Error>> {
        while self.stream.poll_read_ready(cx)?.is_ready() {
            let mut outcome = Poll::Pending;
            // A short read proves that no more is there, which saves the call that would find nothing.
            let _ = self.stream.try_io(Interest::READABLE, || {
                outcome = self.recv(&mut request);
                match outcome {
                    Poll::Pending | Poll::Ready(Ok((_, true))) => {
                        Err(io::ErrorKind::WouldBlock.into())
                    }
                    _ => Ok(()),
                }
            });
            if outcome.is_ready() {
                return outcome.map_ok(|(bytes, _)| bytes);
            }
        }
        let outcome = (0..tries).map(|_| self.recv(&mut request)).find(Poll::is_ready);
        outcome.unwrap_or(Poll::Pending).map_ok(|(bytes, _)| bytes)
    }

    /// Makes one system call. Returns the bytes that were not placed, and whether the socket is now empty.
    fn recv(&self, request: &mut ReadRequest<'_>) -> Poll<Result<(Bytes, bool), Error>> {
        let ReadRequest { max, data, before_data, .. } = request;
        let (bytes, outcome) = read_into_chunk(|chunk| match data {
            Some(data) if data.fits_in(*max) => self.recv_data(data, chunk),
            Some(_) => self.recv_into(chunk, *max),
            None => self.recv_into(chunk, *max.min(before_data)),
        });
        match outcome {
            Err(Errno::AGAIN) => Poll::Pending,
            Err(errno) => Poll::Ready(Err(io::Error::from(errno).into())),
            Ok((0, _)) => Poll::Ready(Err(Error::PeerClosed)),
            Ok((received, asked)) => {
                perf::add(Stat::RecvSyscalls, 1);
                Poll::Ready(Ok((bytes, received < asked)))
            }
        }
    }

    /// Appends up to `max` bytes to `chunk`. Returns how many it has got, and how many it has asked for.
    fn recv_into(&self, chunk: &mut BytesMut, max: usize) -> Result<(usize, usize), Errno> {
        // A read of no bytes would look like the end.
        let asked = max.clamp(1, MAX_READ).min(chunk.capacity() - chunk.len());
        let spare = &mut chunk.spare_capacity_mut()[..asked];
        let received = rustix::net::recv(&self.stream, spare, RecvFlags::empty())?.0.0.len();
        // Each of tokio's safe reads waits for its reactor, which costs a fifth of the round trips at 4 KiB and
        // depth 1.
        #[allow(unsafe_code, reason = "the bytes arrive in memory that was not cleared")]
        // SAFETY: `recv` has initialised this many bytes of the spare capacity.
        unsafe {
            chunk.advance_mut(received)
        };
        Ok((received, asked))
    }

    /// Fills the data's current piece. If that is its last, a few of the bytes after it go to `chunk`.
    fn recv_data(
        &self,
        data: &mut DataSegment,
        chunk: &mut BytesMut,
    ) -> Result<(usize, usize), Errno> {
        let (missing, room) = (data.missing(), data.room());
        chunk.resize(if room.len() == missing { LOOKAHEAD } else { 0 }, 0);
        let (room_len, asked) = (room.len(), room.len() + chunk.len());
        let slices = &mut [IoSliceMut::new(room), IoSliceMut::new(chunk)];
        let control = &mut RecvAncillaryBuffer::default();
        let outcome = rustix::net::recvmsg(&self.stream, slices, control, RecvFlags::empty());
        let received = outcome.as_ref().map_or(0, |it| it.bytes);
        data.advance(received.min(room_len));
        chunk.truncate(received.saturating_sub(room_len));
        outcome.map(|_| (received, asked))
    }

    /// Discards all input up to the end of the stream. A reset is an error here, because it means
    /// that the peer has left bytes unread.
    pub(crate) fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while ready!(pin!(self.stream.read(&mut [0; 4096])).poll(cx))? > 0 {}
        Poll::Ready(Ok(()))
    }

    fn sendmsg(&self, out: &OutBuffer) -> io::Result<usize> {
        perf::add(Stat::SendSyscalls, 1);
        // `write` would raise SIGPIPE, which the embedder may not ignore.
        let flags = SendFlags::NOSIGNAL;
        // One slice spares the kernel the copy of a list, and a short list spares us the clearing of a long one.
        Ok(match out.slices().len() {
            1 => rustix::net::send(&self.stream, out.slices().next().unwrap_or_default(), flags),
            ..=4 => self.send_slices::<4>(out, flags),
            _ => self.send_slices::<SLICES_PER_WRITE>(out, flags),
        }?)
    }

    fn send_slices<const N: usize>(
        &self,
        out: &OutBuffer,
        flags: SendFlags,
    ) -> Result<usize, Errno> {
        let mut slices = [IoSlice::new(&[]); N];
        slices.iter_mut().zip(out.slices()).for_each(|(slot, slice)| *slot = IoSlice::new(slice));
        let (slices, control) =
            (&slices[..out.slices().len().min(N)], &mut SendAncillaryBuffer::default());
        rustix::net::sendmsg(&self.stream, slices, control, flags)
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
        request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        self.poll_busily(cx, request, 0)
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
}

impl From<TcpStream> for TcpTransport {
    fn from(stream: TcpStream) -> Self {
        Self { watch: None, stream }
    }
}
