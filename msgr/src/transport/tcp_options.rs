//! The socket options that bound the kernel's buffers and a socket's rate, and that mark its packets.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;
use rustix::net::sockopt::socket_recv_buffer_size;

use super::tcp_info;
use crate::proto::PacketMarks;

/// A socket always takes this many bytes that it cannot send yet.
const MIN_UNSENT: usize = 256 << 10;

/// This is the kernel's value for `SO_BUF_LOCK`, which libc lacks.
const SOCK_RCVBUF_LOCK: c_int = 2;

/// Neither tokio nor rustix has a call for all of these options.
fn set(socket: impl AsFd, level: c_int, option: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: The kernel reads `len` bytes, which `value` has.
    let status = unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Limits the bytes that a socket has taken and not sent. Without that, a peer that does not read holds 4 MiB of the
/// kernel's memory.
pub(super) fn limit_unsent(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    set(
        socket,
        libc::IPPROTO_TCP,
        libc::TCP_NOTSENT_LOWAT,
        bytes.clamp(MIN_UNSENT, 1 << 30) as c_int,
    )
}

/// Lets the receive buffer grow only up to `bytes`. It is never shrunk, since TCP cannot take back a window that it
/// has offered. Before Linux 5.15 this fails.
pub(super) fn limit_recv_buffer(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    let set = |option, value| set(&socket, libc::SOL_SOCKET, option, value);
    let size = socket_recv_buffer_size(&socket)?;
    if size <= bytes / 2 {
        set(libc::SO_BUF_LOCK, 0)?;
        // The kernel's next step makes room for a few times the latest bytes, and for 16 packets with their overhead.
        if 4 * size + 32 * tcp_info::path_mtu(&socket) <= bytes {
            return Ok(());
        }
        // So the last step is ours. The kernel makes room for a low-water mark, while `SO_RCVBUF` stops at `rmem_max`.
        set(libc::SO_RCVLOWAT, (bytes / 2).min(1 << 30) as c_int)?;
        set(libc::SO_RCVLOWAT, 1)?;
    }
    set(libc::SO_BUF_LOCK, SOCK_RCVBUF_LOCK)
}

/// Limits the bytes a second that a socket sends, also of those that it has taken already. `None` ends the limit.
pub(super) fn pace(socket: impl AsFd, rate: Option<u64>) -> io::Result<()> {
    let rate = rate.and_then(|it| c_int::try_from(it).ok()).unwrap_or(!0);
    set(socket, libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, rate)
}

/// Marks a socket's packets. Call this before it connects or listens, so that the handshake is marked too.
pub(crate) fn mark_packets(socket: impl AsFd, is_ipv6: bool, marks: PacketMarks) -> io::Result<()> {
    if marks.dscp > 0 {
        // An IPv6 socket may also carry IPv4.
        let class = c_int::from(marks.dscp) << 2;
        set(&socket, libc::IPPROTO_IP, libc::IP_TOS, class)?;
        if is_ipv6 {
            set(&socket, libc::IPPROTO_IPV6, libc::IPV6_TCLASS, class)?;
        }
    }
    // This comes last, because `IP_TOS` sets a priority of its own.
    if marks.priority > 0 {
        set(&socket, libc::SOL_SOCKET, libc::SO_PRIORITY, marks.priority.into())?;
    }
    Ok(())
}
