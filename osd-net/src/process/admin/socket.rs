//! [`AdminSocket`]: the thread that accepts admin clients, and the protocol that it speaks.
//!
//! As in Ceph, a connection carries one command. The request is JSON that ends with a NUL or a
//! newline. The reply is a length of 32 bits, big-endian, and then that many bytes of JSON.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::runtime::OwnThread;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::builtin;
use super::commands::{Arguments, CommandTable, MAX_REQUEST_BYTES};
use super::listener::{self, SocketFile};
use super::tell::TellQueue;
use crate::process::config::LiveConfig;
use crate::process::network::Network;

const MAX_CLIENTS: usize = 128;

/// How long a client has to send its request, and again to take the reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The delay after `accept` fails, as it does while the process has no free descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A Unix socket that answers admin commands, like Ceph's `AdminSocket`. It has its own thread,
/// named `admin-socket`. In a cluster, `ceph tell` reaches the same commands.
///
/// Dropping it stops the thread and removes the socket's file.
pub struct AdminSocket {
    commands: Arc<CommandTable>,
    config: Arc<LiveConfig>,
    pub(crate) tell_queue: TellQueue,
    _thread: OwnThread,
    _file: Option<SocketFile>,
}

impl AdminSocket {
    /// Listens at `path`, which only this user may connect to. A socket that a dead process left
    /// there is replaced.
    ///
    /// # Errors
    /// Fails if a running process listens at `path`, if a file of another kind is there, or if the
    /// socket or its thread cannot be made.
    pub fn start(path: impl AsRef<Path>, network: &Network) -> io::Result<Self> {
        Self::start_at(Some(path.as_ref()), network)
    }

    /// Without a path there is no socket, and only `ceph tell` reaches the commands.
    pub(crate) fn start_at(path: Option<&Path>, network: &Network) -> io::Result<Self> {
        let (listener, file) = path.map(listener::bind).transpose()?.unzip();
        let (config, commands) = (network.live_config.clone(), builtin::command_table(network));
        let mut thread = network.workers.start_own_thread("admin-socket", "admin")?;
        if let Some(listener) = listener {
            let registered = thread.runtime().enter();
            let listener = UnixListener::from_std(listener)?;
            drop(registered);
            thread.spawn(accept_clients(listener, commands.clone()));
        }
        let (tell_queue, answer_told) = TellQueue::new(commands.clone());
        thread.spawn(answer_told);
        Ok(Self { commands, config, tell_queue, _thread: thread, _file: file })
    }

    /// Adds a command, or replaces the one of the same name. `usage` gives the name, the required
    /// arguments and then the optional ones, as in `pg query <pg> [depth]`. The last may take all the remaining words, as in
    /// `note <text...>`.
    ///
    /// `run` is called on the socket's thread, and other commands wait until it returns. An error
    /// or a panic reaches the operator as `{"error": TEXT}`.
    pub fn register(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(&Arguments) -> Result<Value, String> + Send + Sync + 'static,
    ) {
        self.commands.add(usage, help, run);
    }

    /// Adds a command that awaits something, such as a peer's answer. Its future runs on
    /// the socket's thread, in a tokio runtime with timers, and other commands run while it waits.
    pub fn register_async<F>(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(Arguments) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<Value, String>> + Send + 'static,
    {
        self.commands.add_async(usage, help, run);
    }

    /// Has `apply` called with each new value of `debug_ms`. The embedder owns the logger, so without this,
    /// `config set` cannot change the level.
    pub fn on_log_level(&self, apply: impl Fn(u8) + Send + Sync + 'static) {
        self.config.on_log_level(Box::new(apply));
    }
}

/// Serves each client in a task of its own. At the limit the oldest client is dropped, so that
/// silent clients cannot lock an operator out.
async fn accept_clients(listener: UnixListener, commands: Arc<CommandTable>) {
    let mut clients = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        clients.retain(|task| !task.is_finished());
        if clients.len() >= MAX_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let commands = commands.clone();
        // The task's error is ignored, since it concerns only a client that stalled or hung up.
        let task = tokio::spawn(async move { serve(client, &commands).await });
        clients.push_back(task.abort_handle());
        // The new client gets a turn before a flood of later ones can displace it.
        tokio::task::yield_now().await;
    }
}

/// Reads one request, runs its command, and writes the reply.
async fn serve(mut client: UnixStream, commands: &CommandTable) -> io::Result<()> {
    let request = timeout(CLIENT_TIMEOUT, read_request(&mut client)).await??;
    let reply = format!("{:#}\n", commands.run(&request).await);
    let reply = [&(reply.len() as u32).to_be_bytes(), reply.as_bytes()].concat();
    timeout(CLIENT_TIMEOUT, client.write_all(&reply)).await?
}

/// Reads up to a NUL, a newline, the end of the stream or the size limit.
async fn read_request(client: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut reader = BufReader::new(client.take(MAX_REQUEST_BYTES));
    let mut request = Vec::new();
    loop {
        let bytes = reader.fill_buf().await?;
        let end = bytes.iter().position(|byte| matches!(byte, 0 | b'\n'));
        let len = end.unwrap_or(bytes.len());
        request.extend_from_slice(&bytes[..len]);
        reader.consume(len);
        if end.is_some() || len == 0 {
            break;
        }
    }
    Ok(request)
}

impl fmt::Debug for AdminSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AdminSocket")
    }
}
