//! The client side of Ceph's admin socket protocol. A request is JSON that ends with a NUL byte.
//! The reply is a big-endian 32-bit length, and then that much JSON.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::table::printable;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Runs an admin command, and returns its reply.
///
/// # Errors
///
/// Fails if the socket cannot be reached, the daemon does not answer in time or in JSON, or it
/// refuses the command.
pub(crate) async fn request(socket: &Path, command: &str) -> anyhow::Result<Value> {
    let name = socket.display();
    let reply = match tokio::time::timeout(TIMEOUT, exchange(socket, command)).await {
        Ok(reply) => reply.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::NotFound => "; start the daemon with --admin-socket",
                ErrorKind::ConnectionRefused => "; its daemon has gone",
                ErrorKind::PermissionDenied => "; run this as the daemon's user",
                _ => "",
            };
            anyhow!("{name}: {error}{advice}")
        })?,
        Err(_) => bail!("{name} does not answer within {TIMEOUT:?}: is its daemon stopped?"),
    };
    let reply: Value = serde_json::from_slice(&reply)
        .with_context(|| format!("{name} does not answer in JSON"))?;
    match reply["error"].as_str() {
        Some(error) => bail!("{}", printable(error)),
        None => Ok(reply),
    }
}

async fn exchange(socket: &Path, command: &str) -> std::io::Result<Vec<u8>> {
    let mut stream = UnixStream::connect(socket).await?;
    stream.write_all(format!("{}\0", json!({ "prefix": command })).as_bytes()).await?;
    let (len, mut reply) = (stream.read_u32().await?, Vec::new());
    stream.take(len.into()).read_to_end(&mut reply).await.map(|_| reply)
}
