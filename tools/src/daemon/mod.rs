//! `osd-netd`.

mod access;
mod content;
mod prometheus;
mod replication;
mod service;
mod store;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::{Parser, ValueEnum};
use osd_net::cluster::Uuid;
use osd_net::{EntityAddr, Handler, Inbox, Network, OsdNetwork, PeerEvent, StartError};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::access::Access;
use self::replication::{Acks, Replicator};
use self::service::Service;
use self::store::Store;
use crate::cli::{self, Options, Usage};
use crate::logging::Log;

/// How long a daemon that is stopped while it joins waits to leave in good order.
const FAREWELL: Duration = Duration::from_secs(5);

/// An OSD daemon that embeds osd-net. It serves Ceph's object operations from memory, and keeps
/// nothing when it exits.
#[derive(Parser)]
#[command(name = "osd-netd", version)]
struct Args {
    /// The OSD's number
    #[arg(short, long, default_value_t = 0)]
    id: u32,
    /// Where objects go
    #[arg(long, value_enum, default_value_t = StoreKind::Memory)]
    store: StoreKind,
    /// The most that the memory store holds
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = cli::size)]
    store_size: u64,
    /// Where operations are served
    #[arg(long, value_enum, default_value_t = Dispatch::Inline)]
    dispatch: Dispatch,
    /// A standalone peer, by its public address. Give one for each
    #[arg(long, value_name = "ID=ADDR", value_parser = peer, conflicts_with = "join")]
    peer: Vec<(u32, EntityAddr)>,
    /// Copy each write to this many peers, and answer once all of them have it
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "join")]
    replicas: usize,
    /// Serve metrics over HTTP at this address, to anyone who reaches it
    #[arg(long, value_name = "IP:PORT")]
    prometheus_addr: Option<SocketAddr>,
    /// Boot as an OSD of the Ceph cluster that -c names
    #[arg(long, requires_all = ["volatile_ok", "osd_uuid"])]
    join: bool,
    /// Accept that the cluster loses all of this OSD's objects when it exits
    #[arg(long, requires = "join")]
    volatile_ok: bool,
    /// The UUID that `ceph osd new` was given for this OSD
    #[arg(long, value_name = "UUID", requires = "join")]
    osd_uuid: Option<Uuid>,
    /// Exit when the process that started this one does
    #[arg(long, hide = true)]
    exit_with_parent: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StoreKind {
    /// Keep them in memory
    Memory,
    /// Discard writes, and read zeros
    Null,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dispatch {
    /// On the msgr-worker that received them
    Inline,
    /// On another thread
    Queued,
}

/// Runs the daemon.
pub fn main() -> ExitCode {
    cli::main(run)
}

fn peer(text: &str) -> Result<(u32, EntityAddr), String> {
    let parts = text
        .split_once('=')
        .and_then(|(id, addr)| Some((id.trim_start_matches("osd.").parse().ok()?, addr)));
    let (id, addr) = parts.ok_or("expected a number and an address, as in 1=192.0.2.2:6800")?;
    Ok((id, addr.parse().map_err(|error| format!("{error}"))?))
}

async fn run(args: Args, options: Options) -> anyhow::Result<()> {
    let config = options.config(&format!("osd.{}", args.id))?;
    let peers = check_peers(&args)?;
    let log = Log::start(&config, tracing::Level::WARN)?;
    cli::raise_file_limit();
    let mut stop = std::pin::pin!(cli::stop_signal()?);
    if args.exit_with_parent {
        set_parent_process_death_signal(Some(Signal::TERM))?;
    }

    let store = match args.store {
        StoreKind::Memory => Store::memory(args.store_size),
        StoreKind::Null => Store::Null,
    };
    let monitor = Arc::new(OnceLock::new());
    let service = Arc::new(Service::new(store, Access::new(args.join.then(|| monitor.clone()))));
    // Declared first, so that it is joined after the messengers have closed its inbox.
    let _op_thread;
    let network = Network::new(&config)?;
    let _metrics = match args.prometheus_addr {
        Some(addr) => Some(prometheus::start(addr, network.clone()).await?),
        None => None,
    };
    let handler: Arc<dyn Handler> = match args.dispatch {
        Dispatch::Inline => service.clone(),
        Dispatch::Queued => {
            let ((handler, inbox), service) = (Inbox::new(), service.clone());
            _op_thread = osd_net::spawn_thread("osd-op", move || service.serve_queue(&inbox))?;
            Arc::new(handler)
        }
    };
    let (acks, (to_replicator, requests)) = (Arc::new(Acks::new(handler.clone())), Inbox::new());
    let clients = if args.replicas > 0 { Arc::new(to_replicator) } else { handler };

    let builder = match args.osd_uuid {
        Some(uuid) => network.osd(args.id).join(uuid),
        // This fails the writes that wait for the peer.
        None => network.osd(args.id).on_peer_event(|peer, event| {
            if let PeerEvent::Down { .. } = event {
                peer.disconnect();
            }
        }),
    };
    let mut starting = std::pin::pin!(builder.start(clients, acks.clone()));
    let osd = tokio::select! {
        started = &mut starting => match started {
            Err(StartError::Config(error)) => anyhow::bail!(Usage(error.to_string())),
            started => started?,
        },
        // The boot may be on its way, and must not leave a dead OSD marked up.
        () = &mut stop => {
            if let Ok(Ok(osd)) = tokio::time::timeout(FAREWELL, starting).await {
                shut_down(&osd).await;
            }
            return Ok(());
        }
    };
    if let Some(admin) = osd.admin_socket() {
        log.register_commands(admin);
    }
    osd.monitor().into_iter().for_each(|it| _ = monitor.set(it.clone()));
    peers.into_iter().try_for_each(|(id, addr)| osd.add_peer(id, addr).map(drop))?;

    // Whoever started us may have gone, which is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "ready {}", osd.addrs().public);
    let replicator = Replicator { osd: &osd, id: args.id, copies: args.replicas, service, acks };
    tokio::select! {
        () = stop => {}
        () = replicator.serve(requests), if args.replicas > 0 => {}
    }

    shut_down(&osd).await;
    Ok(())
}

async fn shut_down(osd: &OsdNetwork) {
    osd.shutdown().await.unwrap_or_else(|error| tracing::warn!("{error}"));
}

/// The peers less ourselves, so that every daemon can be given the same list.
fn check_peers(args: &Args) -> Result<BTreeMap<u32, EntityAddr>, Usage> {
    let mut peers = BTreeMap::new();
    for (id, addr) in args.peer.iter().filter(|(id, _)| *id != args.id) {
        if let Some(other) = peers.insert(*id, *addr).filter(|other| other != addr) {
            return Err(Usage(format!("--peer gives osd.{id} two addresses, {other} and {addr}")));
        }
    }
    // With none, they are to come through the admin socket.
    if !peers.is_empty() && peers.len() < args.replicas {
        let (wanted, given) = (args.replicas, peers.len());
        return Err(Usage(format!(
            "--replicas counts the copies on other daemons: {wanted} need more than the {given} of --peer"
        )));
    }
    Ok(peers)
}
