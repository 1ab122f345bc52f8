//! Gives the daemon's counters to Prometheus, from a thread of its own.

use std::net::SocketAddr;
use std::time::Duration;

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use osd_net::{Network, Thread};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::prometheus;

/// The counters are exported this often even without a scrape, so that no export has a long
/// backlog of histogram samples.
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Owns the `prometheus` thread. Dropping this stops the thread.
pub(super) struct Exporter {
    _stop: oneshot::Sender<()>,
    _thread: Thread,
}

/// Installs the process's `metrics` recorder, and serves it at `addr`.
pub(super) async fn start(addr: SocketAddr, network: Network) -> anyhow::Result<Exporter> {
    let listener = prometheus::bind(addr).await?.into_std()?;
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
    let (exported, rendered) = (network.clone(), recorder.clone());
    tokio::spawn(prometheus::serve(listener, move || {
        exported.export_metrics();
        rendered.render()
    }));
    let mut exports = tokio::time::interval(EXPORT_INTERVAL);
    loop {
        exports.tick().await;
        network.export_metrics();
        recorder.run_upkeep();
    }
}
