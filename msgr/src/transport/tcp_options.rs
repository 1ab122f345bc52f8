//! The socket options that bound the kernel's buffers, and that mark a socket's packets.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;

use crate::proto::PacketMarks;

/// A socket takes no more while it has this many bytes that it has not sent. Without the limit, a peer that does not
/// read holds 4 MiB of the kernel's memory, and an urgent message waits behind all of that.
const MAX_UNSENT: c_int = 256 << 10;

/// Neither tokio nor rustix has a call for all of these options.
fn set(socket: impl AsFd, level: c_int, option: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: The kernel reads `len` bytes, which `value` has.
    let status = unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn limit_unsent(socket: impl AsFd) -> io::Result<()> {
    set(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, MAX_UNSENT)
}

pub(super) fn limit_window(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    set(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, bytes.min(1 << 30) as c_int)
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
