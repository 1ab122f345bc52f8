//! The admin socket, which `ceph --admin-daemon` speaks to.

mod builtin;
mod commands;
mod listener;
mod threads;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::thread::{self, Name, Thread};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, oneshot};

pub use self::commands::Arguments;
use self::commands::Commands;
use self::listener::SocketFile;
use crate::Network;

const LONGEST_REQUEST: u64 = 64 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_CLIENTS: usize = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A Unix socket that answers admin commands from its own thread, `admin-socket`.
/// Dropping it stops the thread and removes the file.
pub struct AdminSocket {
    commands: Arc<Commands>,
    _stop: oneshot::Sender<()>,
    _thread: Thread,
    _file: SocketFile,
}

impl AdminSocket {
    /// Listens at `path`, for this user alone. A socket that a dead process left there is
    /// replaced. A live one, or any other file, is an error.
    pub fn start(path: impl AsRef<Path>, network: &Network) -> io::Result<Self> {
        let (listener, file) = listener::bind(path.as_ref())?;
        let commands = builtin::commands(network);
        let served = commands.clone();
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = thread::spawn(Name::Sole("admin-socket"), "admin", move || {
            let outcome = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .and_then(|runtime| {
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
        Ok(Self { commands, _stop: stop, _thread: thread, _file: file })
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
        run: impl Fn(&Arguments) -> Result<serde_json::Value, String> + Send + Sync + 'static,
    ) {
        self.commands.add(usage, help, run);
    }
}

async fn accept_all(listener: UnixListener, commands: Arc<Commands>) {
    let places = Arc::new(Semaphore::new(MOST_CLIENTS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let commands = commands.clone();
        tokio::spawn(async move {
            // A client that stalls or hangs up has only itself to tell.
            let _ = tokio::time::timeout(CLIENT_TIMEOUT, serve(client, &commands)).await;
            drop(place);
        });
    }
}

/// A request ends with a NUL or a newline. The reply is its length, big-endian, and then JSON.
async fn serve(mut client: UnixStream, commands: &Commands) -> io::Result<()> {
    let mut reader = BufReader::new((&mut client).take(LONGEST_REQUEST));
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
    let reply = format!("{:#}\n", commands.run(&request));
    client.write_all(&[&(reply.len() as u32).to_be_bytes(), reply.as_bytes()].concat()).await
}
