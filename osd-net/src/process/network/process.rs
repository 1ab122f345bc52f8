//! Helps the embedder start threads and child processes.

use std::io;

use osd_net_msgr::thread::{self, Name};

use crate::Thread;

/// Starts a named thread, and returns once the kernel shows the name.
///
/// A name has at most 15 bytes. If another thread that was started this way has the name, a number
/// is appended, so that `dump_threads` and `top -H` can tell the two apart.
///
/// # Errors
/// Fails if the system cannot start the thread.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    thread::spawn(Name::Single(name), "embedder", work)
}

/// Makes it safe to fork or to run a child process while RDMA is in use, with `ibv_fork_init`.
///
/// This crate does so itself before it opens a device. Call this function at the start of `main`
/// if other code in the process may use libibverbs first.
///
/// A child must not use the parent's messengers or received payloads. A daemon that detaches must
/// therefore make its [`Network`](crate::Network) afterwards.
///
/// # Errors
/// Fails if libibverbs refuses, as it may once memory has been registered.
pub fn before_fork() -> io::Result<()> {
    #[cfg(feature = "rdma")]
    osd_net_rdma::verbs::prepare_for_fork()?;
    Ok(())
}
