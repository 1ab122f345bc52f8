//! Uses `TCP_INFO` to find a socket whose bytes do not get through. `TCP_USER_TIMEOUT` would not
//! do, because it also ends a connection whose peer is alive and only pushes back.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// The progress of the bytes that were written to a socket.
pub(crate) enum SendProgress {
    /// The peer's host has acknowledged all of them.
    Done,
    /// Some of them are not acknowledged yet.
    InFlight,
    /// The peer's host has been silent for the whole timeout, and TCP has backed off as far.
    Stuck,
}

pub(super) fn send_progress(socket: impl AsFd, timeout: Duration) -> SendProgress {
    let Some(info) = read(socket) else { return SendProgress::Done };
    let is_backing_off =
        info.tcpi_retransmits > 1 && Duration::from_micros(info.tcpi_rto.into()) >= timeout;
    let is_silent = Duration::from_millis(info.tcpi_last_ack_recv.into()) >= timeout;
    // TCP sends probes instead of retransmissions while the window is shut or the route is gone.
    if is_silent && (is_backing_off || info.tcpi_probes > 1) {
        SendProgress::Stuck
    } else if info.tcpi_unacked > 0 || info.tcpi_backoff > 0 || info.tcpi_probes > 0 {
        SendProgress::InFlight
    } else {
        SendProgress::Done
    }
}

fn read(socket: impl AsFd) -> Option<libc::tcp_info> {
    // SAFETY: The struct has only integers, for which zeros are valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: The kernel writes at most `len` bytes to `info`, which has that many.
    let status = unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    (status == 0).then_some(info)
}
