//! The client's side of an admin socket.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::table::printable;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Runs a command. One that the daemon refuses is an error.
pub async fn ask(socket: &Path, command: &str) -> anyhow::Result<Value> {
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
