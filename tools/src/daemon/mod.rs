//! `osd-netd`: a small OSD that shows how to embed osd-net, and gives the benchmarks a target.
//!
//! A client's request passes the library's `Requests`, and then runs against the `store`, on the worker that has
//! received it. With `--replicas`, `replication` also copies writes to the peers. With `--dispatch queued`, requests pass
//! through the thread `osd-op` first.

mod args;
mod exporter;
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
use self::store::{Routed, Store};
use crate::cli::{self, Options, Usage};
use crate::logging::Log;

/// How long a daemon that is stopped during its boot waits for the boot to finish, so that it can
/// have itself marked down.
const BOOT_FINISH_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the daemon until SIGTERM or SIGINT, or until its cluster stops it. SIGHUP has it read its keyring again.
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
    let hangups = cli::Hangups::catch()?;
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

    let (store, _file) = match (args.store, &args.store_path) {
        (StoreKind::Memory, None) => (Store::memory(args.store_size), None),
        (StoreKind::Null, None) => (Store::null(), None),
        (StoreKind::Scratch, Some(path)) => {
            Store::scratch(path, args.store_size).map(|(store, file)| (store, Some(file)))?
        }
        _ => anyhow::bail!(Usage("give --store scratch and --store-path FILE together".into())),
    };
    let store = store.with_delay(args.store_delay.unwrap_or_default());
    // The thread ends only once the OSD has dropped its service. It is declared first, so that it is
    // joined last.
    let _op_thread;
    let network = Network::new(&config)?;
    tokio::spawn(hangups.reload_keys(network.clone()));
    let _upkeep = store.start(network.workers()).await?;
    let _exporter = match args.prometheus_addr {
        Some(addr) => Some(exporter::start(addr, network.clone()).await?),
        None => None,
    };
    let builder = match args.osd_uuid {
        Some(uuid) => {
            let store = store.clone();
            let builder = match args.store {
                StoreKind::Null => network.osd(args.id).join(uuid).with_null_store(),
                _ => network.osd(args.id).join(uuid).with_empty_store(),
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
    let builder = if store.is_on_disk() { builder.with_block_checksums() } else { builder };
    let handle = builder.handle();
    let replicator = (args.replicas > 0).then(|| {
        let worker = &network.workers()[0];
        Replicator::start((&handle, worker), store.clone(), args.replicas, max_message_size)
    });
    let serve = {
        let store = store.clone();
        move |request| match &replicator {
            Some(replicator) => replicator.request(request),
            None => store.request(request),
        }
    };
    let clients = match args.dispatch {
        Dispatch::Inline => Requests::new(&handle, Routed { route: serve, store: store.clone() }),
        Dispatch::Queued => {
            // The clients' throttle bounds the queue.
            let (queue, mut requests) = tokio::sync::mpsc::unbounded_channel();
            _op_thread = osd_net::spawn_thread("osd-op", move || {
                while let Some(request) = osd_net::block_on(requests.recv()) {
                    serve(request);
                }
            })?;
            let route = move |request| _ = queue.send(request);
            Requests::new(&handle, Routed { route, store: store.clone() })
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
    let why = tokio::select! {
        () = stop => None,
        why = osd.must_stop() => Some(why),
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
