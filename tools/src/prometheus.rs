//! Serves `--prometheus-addr`, with just enough HTTP to answer a scrape.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 16 << 10;

/// The delay after `accept` fails, as it does while the process has no free descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(crate) async fn bind(addr: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(addr).await;
    let listener = listener
        .with_context(|| format!("cannot listen on {addr}: choose another --prometheus-addr"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

/// Answers each scrape with the text that `render` gives.
pub(crate) async fn serve(
    listener: TcpListener,
    render: impl Fn() -> String + Clone + Send + 'static,
) {
    let client_slots = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let Ok(permit) = client_slots.clone().try_acquire_owned() else { continue };
        let answering = answer(client, render.clone());
        tokio::spawn(async move {
            let _ = tokio::time::timeout(CLIENT_TIMEOUT, answering).await;
            drop(permit);
        });
    }
}

/// Answers one HTTP request, and closes the connection.
async fn answer(mut client: TcpStream, render: impl Fn() -> String) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut client).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
        ["GET", "/metrics" | "/"] => ("200 OK", render()),
        _ => ("404 Not Found", "try GET /metrics\n".into()),
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
}
