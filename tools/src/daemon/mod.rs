//! `osd-netd`: a small OSD that shows how to embed osd-net, and gives the benchmarks a target.
//!
//! A client's request passes the library's `Requests`, and then runs against the `store`. That happens
//! in one of three places:
//!
//! | Flags | The request is served on |
//! | --- | --- |
//! | By default | The worker that received it |
//! | `--dispatch queued` | The `osd-op` thread |
//! | `--replicas N` | The main thread, where `replication` also copies writes to the peers |

mod args;
mod prometheus;
mod replication;
mod store;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use osd_net::cluster::{ClusterErrorKind, fetch_config};
use osd_net::osd::{Requests, Service};
use osd_net::{Error, Network, OsdNetwork, PeerEvent, StartError};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::args::{Args, Dispatch, StoreKind};
use self::replication::{Replica, Replicator};
use self::store::{Queued, Store};
use crate::cli::{self, Options, Usage};
use crate::logging::Log;

/// How long a daemon that is stopped during its boot waits for the boot to finish, so that it can
/// have itself marked down.
const BOOT_FINISH_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the daemon until SIGTERM or SIGINT, or until its cluster stops it.
pub fn main() -> ExitCode {
    cli::main(run)
}

async fn run(args: Args, options: Options) -> anyhow::Result<()> {
    let name = format!("osd.{}", args.id);
    let mut config =
        if args.join { options.cluster_config(Some(&name)) } else { options.config(&name) }?;
    let peers = args.peers()?;
    let log = Log::start(&config, tracing::Level::WARN)?;
    cli::raise_file_limit();
    let mut stop = std::pin::pin!(cli::stop_signal()?);
    if args.exit_with_parent {
        set_parent_process_death_signal(Some(Signal::TERM))?;
    }
    if args.join {
        config = tokio::select! {
            fetched = fetch_config(&config) => fetched?,
            () = &mut stop => return Ok(()),
        };
    }
    let max_message_size = config.get("ms_max_message_size").unwrap_or_default().parse()?;

    let store = match args.store {
        StoreKind::Memory => Store::memory(args.store_size),
        StoreKind::Null => Store::Null,
    };
    let _upkeep = store.start_upkeep()?;
    // The thread ends only once the OSD has dropped its service. It is declared first, so that it is
    // joined last.
    let _op_thread;
    let network = Network::new(&config)?;
    let _exporter = match args.prometheus_addr {
        Some(addr) => Some(prometheus::start(addr, network.clone()).await?),
        None => None,
    };
    let builder = match args.osd_uuid {
        Some(uuid) => {
            let store = store.clone();
            let builder = match args.store {
                StoreKind::Memory => network.osd(args.id).join(uuid).with_empty_store(),
                StoreKind::Null => network.osd(args.id).join(uuid).with_null_store(),
            };
            builder.with_store_usage(args.store_size, move || store.used_bytes())
        }
        // Ending the session with a peer that is down fails the writes that wait for its acks.
        None => network.osd(args.id).on_peer_event(|peer, event| {
            if let PeerEvent::Down { .. } = event {
                peer.disconnect();
            }
        }),
    };
    let handle = builder.handle();
    let (queued, mut queue) = Queued::new(store.clone());
    let mut replicated = None;
    let clients = match (args.replicas, args.dispatch) {
        (0, Dispatch::Inline) => Requests::new(&handle, store.clone()),
        (0, Dispatch::Queued) => {
            let store = store.clone();
            _op_thread = osd_net::spawn_thread("osd-op", move || {
                while let Some(request) = osd_net::block_on(queue.recv()) {
                    store.request(request);
                }
            })?;
            Requests::new(&handle, queued)
        }
        _ => {
            replicated = Some(queue);
            Requests::new(&handle, queued)
        }
    };
    // In a cluster the map says who holds an object, so no OSD may push a write here.
    let replica = Replica { store: args.osd_uuid.is_none().then(|| store.clone()) };

    let mut starting = std::pin::pin!(builder.start(clients, replica));
    let osd = tokio::select! {
        started = &mut starting => match started {
            Err(StartError::Config(error)) => anyhow::bail!(Usage(error.to_string())),
            Err(StartError::Bind(error @ Error::Exposed(_))) => anyhow::bail!(Usage(error.to_string())),
            started => started?,
        },
        // An `MOSDBoot` may already have been sent, and must not leave a dead OSD marked up.
        () = &mut stop => {
            if let Ok(Ok(osd)) = tokio::time::timeout(BOOT_FINISH_TIMEOUT, starting).await {
                shut_down(&osd).await;
            }
            return Ok(());
        }
    };
    if let Some(admin) = osd.admin_socket() {
        log.register_commands(admin);
    }
    for (id, addr) in peers {
        osd.add_peer(id, addr)?;
    }

    // The parent may have closed our standard output, which is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "ready {}", osd.addrs().public);
    let replicator =
        Replicator { osd: handle, replica_count: args.replicas, max_message_size, store: &store };
    let why = tokio::select! {
        () = stop => None,
        why = osd.must_stop() => Some(why),
        () = replicator.run(replicated) => None,
    };
    shut_down(&osd).await;
    match why {
        Some(why) if why.kind() == ClusterErrorKind::Panicked => return Err(why.into()),
        // As with `ceph-osd`, the exit code is 0, so that systemd does not start the daemon again.
        Some(why) => tracing::warn!("stopping: {why}"),
        None => {}
    }
    Ok(())
}

async fn shut_down(osd: &OsdNetwork) {
    if let Err(error) = osd.shutdown().await {
        tracing::warn!("{error}");
    }
}
