//! The admin socket, which `ceph --admin-daemon` speaks to.

mod builtin;
mod commands;
mod connections;
mod listener;
mod tcp_info;
mod threads;

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net_msgr::perf::activity::{self, Doing};
use osd_net_msgr::thread::{self, Name, Thread};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::timeout;

pub use self::commands::Arguments;
use self::commands::Commands;
use self::listener::SocketFile;
use crate::{Config, Network};

const LONGEST_REQUEST: u64 = 64 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_CLIENTS: usize = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A Unix socket that answers admin commands from its own thread, `admin-socket`.
/// Dropping it stops the thread and removes the file.
pub struct AdminSocket {
    commands: Arc<Commands>,
    /// As `config show` gives it.
    config: Arc<Mutex<Config>>,
    _stop: oneshot::Sender<()>,
    _thread: Thread,
    _file: SocketFile,
}

impl AdminSocket {
    /// Listens at `path`, for this user alone. A socket that a dead process left there is
    /// replaced. A live one, or any other file, is an error.
    pub fn start(path: impl AsRef<Path>, network: &Network) -> io::Result<Self> {
        let (listener, file) = listener::bind(path.as_ref())?;
        let config = Arc::new(Mutex::new(network.config().clone()));
        let commands = builtin::commands(network, &config);
        let served = commands.clone();
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = thread::spawn(Name::Sole("admin-socket"), "admin", move || {
            let outcome = activity::runtime().and_then(|runtime| {
                runtime.block_on(async {
                    tokio::spawn(accept_all(UnixListener::from_std(listener)?, served));
                    let _ = report.send(Ok(()));
                    let _ = stopped.await;
                    Ok(())
                })
            });
            let _ = report.send(outcome);
        })?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { commands, config, _stop: stop, _thread: thread, _file: file })
    }

    /// Adds a command, or replaces one. In `usage`, such as `pg query <pg> [depth]`, its name comes
    /// before its required and its optional arguments.
    ///
    /// `run` is called on the socket's thread, and other commands wait for it. An error reaches
    /// the operator as `{"error": TEXT}`.
    pub fn register(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(&Arguments) -> Result<Value, String> + Send + Sync + 'static,
    ) {
        self.commands.add(usage, help, run);
    }

    /// Adds `config set debug_ms LEVEL`, which calls `apply`. The logger is the embedder's.
    pub fn on_log_level(&self, apply: impl Fn(u8) + Send + Sync + 'static) {
        let config = self.config.clone();
        self.register("config set <var> <val>", "set the log level, debug_ms", move |arguments| {
            if arguments.parse::<String>("var")?.replace('-', "_") != "debug_ms" {
                return Err("only debug_ms can change while the daemon runs".into());
            }
            let mut config = config.lock();
            config
                .set("debug_ms", &arguments.parse::<String>("val")?)
                .map_err(|it| it.to_string())?;
            apply(config.options.debug_ms.0);
            Ok(json!({ "success": format!("debug_ms = {}", config.options.debug_ms.0) }))
        });
    }
}

/// When too many clients wait, the oldest goes, so that silent ones can't shut an operator out.
async fn accept_all(listener: UnixListener, commands: Arc<Commands>) {
    let mut clients = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        clients.retain(|it| !it.is_finished());
        clients.drain(..(clients.len() + 1).saturating_sub(MOST_CLIENTS)).for_each(|it| it.abort());
        let commands = commands.clone();
        // A client that stalls or hangs up has only itself to tell.
        clients
            .push_back(tokio::spawn(async move { serve(client, &commands).await }).abort_handle());
        tokio::task::yield_now().await;
    }
}

/// The reply is its length, big-endian, and then JSON.
async fn serve(mut client: UnixStream, commands: &Commands) -> io::Result<()> {
    let request = timeout(CLIENT_TIMEOUT, read_request(&mut client)).await??;
    activity::begin(Doing::Command, Instant::now());
    let reply = format!("{:#}\n", commands.run(&request));
    let reply = [&(reply.len() as u32).to_be_bytes(), reply.as_bytes()].concat();
    timeout(CLIENT_TIMEOUT, client.write_all(&reply)).await?
}

/// A request ends with a NUL or a newline.
async fn read_request(client: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut reader = BufReader::new(client.take(LONGEST_REQUEST));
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
