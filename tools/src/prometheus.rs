//! Implements `--prometheus-addr`, with just enough HTTP to answer a scrape.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use osd_net::{Network, Thread};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};

/// The counters are exported this often even without a scrape, so that no export has a long
/// backlog of histogram samples.
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 16 << 10;

/// Owns the `prometheus` thread. Dropping this stops the thread.
pub(super) struct Exporter {
    _stop: oneshot::Sender<()>,
    _thread: Thread,
}

/// Installs the process's `metrics` recorder, and serves it at `addr`.
pub(super) async fn start(addr: SocketAddr, network: Network) -> anyhow::Result<Exporter> {
    let listener = TcpListener::bind(addr).await.and_then(TcpListener::into_std);
    let listener = listener
        .with_context(|| format!("cannot listen on {addr}: choose another --prometheus-addr"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    // osd-net's histogram buckets end just below powers of two. These bounds lie there too, so that
    // none of them cuts a bucket in half.
    let powers =
        |range: std::ops::Range<u32>, step| range.step_by(step).map(|n| (1u64 << n) as f64);
    let seconds: Vec<_> = powers(10..35, 2).map(|nanos| nanos / 1e9).collect();
    let recorder = PrometheusBuilder::new()
        .set_buckets(&powers(1..11, 1).map(|power| power - 1.0).collect::<Vec<_>>())?
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &seconds)?
        .install_recorder()?;
    let (stop, stopped) = oneshot::channel();
    let thread = osd_net::spawn_thread("prometheus", move || {
        let work = async {
            tokio::spawn(serve(TcpListener::from_std(listener)?, network, recorder));
            stopped.await.or(Ok(()))
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime
            .and_then(|runtime| runtime.block_on(work))
            .unwrap_or_else(|error| tracing::warn!("no metrics are served: {error}"));
    })?;
    Ok(Exporter { _stop: stop, _thread: thread })
}

async fn serve(listener: TcpListener, network: Network, recorder: PrometheusHandle) {
    let client_slots = Arc::new(Semaphore::new(MAX_CLIENTS));
    let mut exports = tokio::time::interval(EXPORT_INTERVAL);
    loop {
        tokio::select! {
            _ = exports.tick() => {
                network.export_metrics();
                recorder.run_upkeep();
            }
            // If `accept` fails, as it does without free descriptors, this branch is disabled until
            // the next export. The loop therefore does not spin.
            Ok((client, _)) = listener.accept() => {
                let Ok(permit) = client_slots.clone().try_acquire_owned() else { continue };
                let (network, recorder) = (network.clone(), recorder.clone());
                tokio::spawn(async move {
                    let answering = answer(client, &network, &recorder);
                    let _ = tokio::time::timeout(CLIENT_TIMEOUT, answering).await;
                    drop(permit);
                });
            }
        }
    }
}

/// Answers one HTTP request, and closes the connection.
async fn answer(
    mut client: TcpStream,
    network: &Network,
    recorder: &PrometheusHandle,
) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut client).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
        ["GET", "/metrics" | "/"] => {
            network.export_metrics();
            ("200 OK", recorder.render())
        }
        _ => ("404 Not Found", "try GET /metrics\n".into()),
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
}
