//! Reads the kernel's `TCP_INFO`, for the checks of a socket and its peer, and for `messenger dump`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::fairness::FlowCounts;

/// This much of `struct tcp_info` has every field that is read. The `libc` crate's struct ends too soon.
const LEN: usize = 232;

// These are the offsets of its fields of one byte.
const STATE: usize = 0;
const RETRANSMITS: usize = 2;
const PROBES: usize = 3;
const BACKOFF: usize = 4;

// These are two of the socket's states.
const TCP_CLOSE: u8 = 7;
const TCP_CLOSE_WAIT: u8 = 8;

/// The kernel's figures for one socket.
pub struct TcpInfo {
    bytes: [u8; LEN],
    /// An older kernel gives fewer bytes.
    len: usize,
    unread_bytes: Option<u32>,
}

macro_rules! fields {
    ($($name:ident at $offset:literal,)+) => {
        impl TcpInfo {
            $(
                /// Returns the field of `struct tcp_info` with this name, unless the kernel is too old.
                pub fn $name(&self) -> Option<u32> {
                    Some(u32::from_ne_bytes(*self.bytes.get($offset..self.len)?.first_chunk()?))
                }
            )+

            /// Returns each figure with its name.
            pub fn fields(&self) -> impl Iterator<Item = (&'static str, Option<u32>)> {
                [$((stringify!($name), self.$name()),)+ ("unread_bytes", self.unread_bytes)].into_iter()
            }
        }
    };
}

fields! {
    tcpi_rto at 8,
    tcpi_snd_mss at 16,
    tcpi_unacked at 24,
    tcpi_lost at 32,
    tcpi_last_data_recv at 52,
    tcpi_last_ack_recv at 56,
    tcpi_pmtu at 60,
    tcpi_rtt at 68,
    tcpi_rttvar at 72,
    tcpi_snd_cwnd at 80,
    tcpi_rcv_space at 96,
    tcpi_total_retrans at 100,
    tcpi_notsent_bytes at 144,
    tcpi_min_rtt at 148,
    tcpi_data_segs_out at 156,
    tcpi_delivered at 192,
    tcpi_dsack_dups at 216,
    tcpi_rcv_ooopack at 224,
    tcpi_snd_wnd at 228,
}

impl TcpInfo {
    fn read(socket: BorrowedFd<'_>) -> Option<Self> {
        let (mut bytes, mut len) = ([0; LEN], LEN as libc::socklen_t);
        let (fd, buffer) = (socket.as_raw_fd(), bytes.as_mut_ptr().cast());
        // SAFETY: The kernel writes at most `len` bytes to `buffer`, which has that many.
        let status =
            unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut len) };
        (status == 0).then_some(Self { bytes, len: len as usize, unread_bytes: None })
    }
}

/// The progress of the bytes that were written to a socket.
pub(crate) enum SendProgress {
    /// The peer's host has acknowledged all of them.
    Done,
    /// Some of them are not acknowledged yet.
    InFlight,
    /// The peer's host has been silent for the whole timeout, and TCP has backed off as far.
    Stuck,
}

/// Finds a socket whose bytes do not get through. `TCP_USER_TIMEOUT` would not do, because it also ends a
/// connection whose peer is alive and only pushes back.
pub(super) fn send_progress(socket: impl AsFd, timeout: Duration) -> SendProgress {
    let Some(info) = TcpInfo::read(socket.as_fd()) else { return SendProgress::Done };
    let [retransmits, probes, backoff] = [RETRANSMITS, PROBES, BACKOFF].map(|at| info.bytes[at]);
    let [rto, silence, unacked] = [info.tcpi_rto(), info.tcpi_last_ack_recv(), info.tcpi_unacked()]
        .map(|it| u64::from(it.unwrap_or(0)));
    let is_backing_off = retransmits > 1 && Duration::from_micros(rto) >= timeout;
    // TCP sends probes instead of retransmissions while the window is shut or the route is gone.
    if Duration::from_millis(silence) >= timeout && (is_backing_off || probes > 1) {
        SendProgress::Stuck
    } else if unacked > 0 || backoff > 0 || probes > 0 {
        SendProgress::InFlight
    } else {
        SendProgress::Done
    }
}

/// A socket whose round trips are longer by this than twice their shortest has filled a queue.
const QUEUEING_US: u32 = 1000;

/// Returns a socket's packets and losses, unless the kernel is too old to tell a late packet from a lost one.
pub(super) fn flow_counts(socket: impl AsFd, messages: u64) -> Option<FlowCounts> {
    let info = TcpInfo::read(socket.as_fd())?;
    let unqueued_rtt = info.tcpi_min_rtt()?.saturating_mul(2).saturating_add(QUEUEING_US);
    Some(FlowCounts {
        sent: info.tcpi_data_segs_out()?.into(),
        lost: info.tcpi_total_retrans()?.saturating_sub(info.tcpi_dsack_dups()?).into(),
        messages,
        is_congesting: info.tcpi_notsent_bytes()? > 0 && info.tcpi_rtt()? > unqueued_rtt,
    })
}

/// Returns the size of the socket's largest packets.
pub(super) fn path_mtu(socket: impl AsFd) -> usize {
    TcpInfo::read(socket.as_fd()).and_then(|info| info.tcpi_pmtu()).unwrap_or(0) as usize
}

/// What the kernel knows of a socket's peer, and of the path to it. A link without a socket has the default.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketHealth {
    pub hangup: Option<Hangup>,
    /// The bytes that the socket has taken, and has never sent.
    pub unsent: u64,
    /// The bytes that wait to be read, if they are so few that our window must be open.
    pub few_unread: Option<u64>,
    /// Our packets that were lost, on the network or in this host's own queue.
    pub send_losses: u64,
    /// The peer's packets that have arrived behind a gap.
    pub recv_losses: u64,
    /// Whether the peer's kernel has no room for another packet.
    pub is_window_shut: bool,
    pub round_trip: Duration,
}

#[derive(Clone, Copy)]
pub(crate) enum Hangup {
    /// The peer sends no more, and may still read.
    HasFinished,
    Gone,
}

pub(super) fn health(socket: impl AsFd) -> SocketHealth {
    let Some(info) = TcpInfo::read(socket.as_fd()) else { return SocketHealth::default() };
    let number = |field: Option<u32>| u64::from(field.unwrap_or(0));
    // Kernels before 5.4 do not give the window. A shut one leaves bytes unsent with none in flight.
    let has_stopped = info.tcpi_unacked() == Some(0) && info.tcpi_notsent_bytes() > Some(0);
    let buffer = rustix::net::sockopt::socket_recv_buffer_size(&socket).unwrap_or(0) as u64;
    // A packet that this host's queue refuses counts as sent, but its repetition is no retransmission.
    let missing = info.tcpi_delivered().map(|delivered| {
        let undelivered = info.tcpi_data_segs_out().unwrap_or(0).wrapping_sub(delivered) as i32;
        (undelivered.max(0) as u64).saturating_sub(number(info.tcpi_unacked()))
    });
    SocketHealth {
        // The buffer also holds the kernel's overhead, which can be several times the bytes.
        few_unread: rustix::io::ioctl_fionread(&socket).ok().filter(|bytes| *bytes < buffer / 8),
        hangup: match info.bytes[STATE] {
            TCP_CLOSE => Some(Hangup::Gone),
            TCP_CLOSE_WAIT => Some(Hangup::HasFinished),
            _ => None,
        },
        unsent: number(info.tcpi_notsent_bytes()),
        send_losses: missing.unwrap_or(0).max(number(info.tcpi_total_retrans())),
        recv_losses: number(info.tcpi_rcv_ooopack()),
        is_window_shut: info
            .tcpi_snd_wnd()
            .map_or(has_stopped, |it| Some(it) < info.tcpi_snd_mss()),
        round_trip: Duration::from_micros(number(info.tcpi_rtt())),
    }
}

/// Lets any thread ask about a socket that a worker owns. A duplicate of the descriptor would keep the socket
/// open, and would double the files of a process.
#[derive(Clone)]
pub(crate) struct WatchedSocket(Arc<Mutex<Option<RawFd>>>);

/// Ends the watching when it is dropped, which must be before the socket is closed.
pub(super) struct WatchGuard(WatchedSocket);

impl WatchedSocket {
    /// # Safety
    /// The caller must drop the guard before it closes the socket.
    pub(super) unsafe fn new(socket: impl AsFd) -> (Self, WatchGuard) {
        let watched = Self(Arc::new(Mutex::new(Some(socket.as_fd().as_raw_fd()))));
        (watched.clone(), WatchGuard(watched))
    }

    pub(crate) fn info(&self) -> Option<TcpInfo> {
        let fd = self.0.lock();
        // SAFETY: The guard takes the descriptor away under this lock, before it is closed.
        let socket = unsafe { BorrowedFd::borrow_raw((*fd)?) };
        let unread_bytes = rustix::io::ioctl_fionread(socket).ok().map(|bytes| bytes as u32);
        Some(TcpInfo { unread_bytes, ..TcpInfo::read(socket)? })
    }
}

impl WatchGuard {
    /// Runs a step that closes the socket if it fails. Nobody asks about the socket meanwhile, or after a failure.
    pub(super) fn across<T, E>(&self, step: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mut fd = self.0.0.lock();
        step().inspect_err(|_| *fd = None)
    }
}

impl Drop for WatchGuard {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}
