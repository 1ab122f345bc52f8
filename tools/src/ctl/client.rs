//! The client side of Ceph's admin socket protocol. A request is JSON that ends with a NUL byte.
//! The reply is a big-endian 32-bit length, and then that much JSON.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::stock;
use crate::table::printable;

const TIMEOUT: Duration = Duration::from_secs(20);

/// A stock Ceph daemon begins its reply with this if the command has failed.
const STOCK_ERROR: &[u8] = b"ERROR: ";

/// The daemon has answered, but not with what was asked for.
#[derive(Debug)]
pub(crate) struct Refused(String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&printable(&self.0))
    }
}

impl std::error::Error for Refused {}

/// Runs an admin command on one of our daemons or on a stock one, and returns its reply.
///
/// # Errors
///
/// Fails if the socket cannot be reached, or if the daemon does not answer in time. Fails with [`Refused`] if it
/// refuses the command.
pub(crate) async fn request(socket: &Path, command: &str) -> anyhow::Result<Value> {
    let mut reply = send(socket, &json!({ "prefix": command })).await?;
    if reply.starts_with(STOCK_ERROR) {
        let descriptions = send(socket, &json!({ "prefix": "get_command_descriptions" })).await?;
        let Some(request) =
            stock::request_for(&serde_json::from_slice(&descriptions).unwrap_or_default(), command)
        else {
            bail!(Refused(format!(
                "this is a stock Ceph daemon, which has no command {command:?}: try \"help\""
            )));
        };
        if request["prefix"] != command {
            reply = send(socket, &request).await?;
        }
    }
    let text = || String::from_utf8_lossy(&reply).trim().to_owned();
    if reply.starts_with(STOCK_ERROR) {
        bail!(Refused(text().replace('\n', ": ")));
    }
    // Some of Ceph's commands answer with plain text, or with nothing.
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_else(|_| text().into());
    match reply["error"].as_str() {
        Some(error) => bail!(Refused(error.into())),
        None => Ok(reply),
    }
}

async fn send(socket: &Path, request: &Value) -> anyhow::Result<Vec<u8>> {
    let name = socket.display();
    match tokio::time::timeout(TIMEOUT, exchange(socket, request)).await {
        Ok(reply) => reply.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::NotFound => "; start the daemon with --admin-socket",
                ErrorKind::ConnectionRefused => "; its daemon has gone",
                ErrorKind::PermissionDenied => "; run this as the daemon's user",
                _ => "",
            };
            anyhow!("{name}: {error}{advice}")
        }),
        Err(_) => bail!("{name} does not answer within {TIMEOUT:?}: is its daemon stopped?"),
    }
}

async fn exchange(socket: &Path, request: &Value) -> std::io::Result<Vec<u8>> {
    let mut stream = UnixStream::connect(socket).await?;
    stream.write_all(format!("{request}\0").as_bytes()).await?;
    let (len, mut reply) = (stream.read_u32().await?, Vec::new());
    let read = stream.take(len.into()).read_to_end(&mut reply).await?;
    if read == len as usize { Ok(reply) } else { Err(ErrorKind::UnexpectedEof.into()) }
}
