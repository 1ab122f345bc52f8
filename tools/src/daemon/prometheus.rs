//! `--prometheus-addr`: the one page of HTTP that a scrape needs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use osd_net::{Network, Thread};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};

const EXPORT_INTERVAL: Duration = Duration::from_secs(1);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: u64 = 16 << 10;

/// The `prometheus` thread, which stops when this is dropped.
pub struct Endpoint {
    _stop: oneshot::Sender<()>,
    _thread: Thread,
}

pub async fn start(addr: SocketAddr, network: Network) -> anyhow::Result<Endpoint> {
    let listener = TcpListener::bind(addr).await.and_then(TcpListener::into_std);
    let listener = listener
        .with_context(|| format!("cannot listen on {addr}: choose another --prometheus-addr"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    // The module's own buckets end below powers of two, so these split none of them.
    let powers =
        |range: std::ops::Range<u32>, step| range.step_by(step).map(|n| (1u64 << n) as f64);
    let seconds: Vec<_> = powers(10..35, 2).map(|nanos| nanos / 1e9).collect();
    let recorder = PrometheusBuilder::new()
        .set_buckets(&powers(1..11, 1).map(|it| it - 1.0).collect::<Vec<_>>())?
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
            .and_then(|it| it.block_on(work))
            .unwrap_or_else(|error| tracing::warn!("no metrics are served: {error}"));
    })?;
    Ok(Endpoint { _stop: stop, _thread: thread })
}

async fn serve(listener: TcpListener, network: Network, recorder: PrometheusHandle) {
    let (places, mut exports) =
        (Arc::new(Semaphore::new(MOST_CLIENTS)), tokio::time::interval(EXPORT_INTERVAL));
    loop {
        tokio::select! {
            _ = exports.tick() => {
                network.export_metrics();
                recorder.run_upkeep();
            }
            // After a failure, as when files run out, this waits for the next export.
            Ok((client, _)) = listener.accept() => {
                let Ok(place) = places.clone().try_acquire_owned() else { continue };
                let (network, recorder) = (network.clone(), recorder.clone());
                tokio::spawn(async move {
                    let _ = tokio::time::timeout(CLIENT_TIMEOUT, answer(client, &network, &recorder)).await;
                    drop(place);
                });
            }
        }
    }
}

async fn answer(
    mut client: TcpStream,
    network: &Network,
    recorder: &PrometheusHandle,
) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut client).take(LONGEST_REQUEST)).lines();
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
