//! `osd-netd`.

mod access;
mod service;
mod store;

use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::{Parser, ValueEnum};
use osd_net::cluster::{Membership, OsdAddrs, Uuid};
use osd_net::osd::PingResponder;
use osd_net::{
    AdminSocket, Config, EntityAddr, EntityName, EntityType, Handler, Inbox, Messenger, Network,
    Policy,
};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::access::Access;
use self::service::Service;
use self::store::Store;
use crate::cli::{self, Options, Usage};

/// How long the monitors get to mark a stopping OSD down. After that, its peers will.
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

async fn run(args: Args, options: Options) -> anyhow::Result<()> {
    let name = EntityName::osd(args.id);
    let config = options.config(&name.to_string())?;
    let addrs = [config.public_addr()?, config.cluster_addr()?];
    check_exposure(&config, addrs, args.join)?;
    cli::start_logging(&config, tracing::Level::WARN);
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
    let service = Service::new(store, Access::new(args.join.then(|| monitor.clone())));
    // Declared first, so that it is joined after the messengers have closed its inbox.
    let _op_thread;
    let network = Network::new(&config)?;
    let _admin =
        config.admin_socket().map(|path| AdminSocket::start(path, &network)).transpose()?;
    let handler: Arc<dyn Handler> = match args.dispatch {
        Dispatch::Inline => Arc::new(service),
        Dispatch::Queued => {
            let (handler, inbox) = Inbox::new();
            _op_thread = osd_net::spawn_thread("osd-op", move || service.serve_queue(&inbox))?;
            Arc::new(handler)
        }
    };
    let messengers = messengers(&network, &config, name, handler);

    let membership = match args.osd_uuid {
        None => {
            messengers[0].bind(addrs[0]).await?;
            messengers[1].bind(addrs[1]).await?;
            None
        }
        Some(uuid) => {
            let addrs = bind_all(&messengers, addrs).await?;
            let mut joining = std::pin::pin!(Membership::join(&network, args.id, uuid, addrs));
            let membership = tokio::select! {
                joined = &mut joining => joined?,
                // The boot may be on its way, and must not leave a dead OSD marked up.
                () = &mut stop => {
                    let _ = tokio::time::timeout(FAREWELL, async { joining.await?.leave().await }).await;
                    return Ok(());
                }
            };
            monitor.get_or_init(|| membership.monitor().clone());
            Some(membership)
        }
    };
    // Whoever started us may have gone, which is no reason to stop serving.
    let _ = messengers[0].local_addr().map(|addr| writeln!(std::io::stdout(), "ready {addr}"));
    stop.await;

    if let Some(membership) = membership
        && !matches!(tokio::time::timeout(FAREWELL, membership.leave()).await, Ok(Ok(())))
    {
        tracing::warn!("no monitor has marked {name} down");
    }
    let [public, cluster, front, back] = &messengers;
    tokio::join!(public.shutdown(), cluster.shutdown(), front.shutdown(), back.shutdown());
    Ok(())
}

/// Public, cluster, and the two for heartbeats, with Ceph's policies: clients are lossy and
/// throttled, and other OSDs get lossless sessions.
fn messengers(
    network: &Network,
    config: &Config,
    name: EntityName,
    handler: Arc<dyn Handler>,
) -> [Arc<dyn Messenger>; 4] {
    let serving = || network.messenger(name).default_policy(config.client_policy());
    let cluster = serving().on_cluster_network().policy(EntityType::OSD, Policy::lossless_peer());
    let heartbeat = || network.messenger(name).default_policy(Policy::stateless_server());
    [
        serving().build(handler.clone()),
        cluster.build(handler),
        heartbeat().build(PingResponder::default()),
        heartbeat().on_cluster_network().build(PingResponder::default()),
    ]
}

/// The nonce tells the cluster that this is a new process, even if its ports are the old ones.
async fn bind_all(
    messengers: &[Arc<dyn Messenger>; 4],
    [public, cluster]: [EntityAddr; 2],
) -> anyhow::Result<OsdAddrs> {
    let (nonce, beside) =
        (fastrand::u32(1..), |addr: EntityAddr| SocketAddr::new(addr.socket().ip(), 0));
    let mut addrs = [public.socket(), cluster.socket(), beside(public), beside(cluster)]
        .map(|it| EntityAddr::new(it, nonce));
    for (messenger, addr) in messengers.iter().zip(&mut addrs) {
        *addr = messenger.bind(*addr).await?;
    }
    Ok(OsdAddrs::new(addrs))
}

fn check_exposure(config: &Config, addrs: [EntityAddr; 2], joins: bool) -> Result<(), Usage> {
    if joins && addrs.iter().any(|addr| addr.socket().ip().is_unspecified()) {
        return Err(Usage(
            "a cluster needs one address to reach this OSD at: set public_addr or public_network"
                .into(),
        ));
    }
    match addrs.into_iter().find(|addr| !addr.socket().ip().to_canonical().is_loopback()) {
        Some(addr) if !config.has_keyring() && !config.allows_unauthenticated() => {
            Err(Usage(format!(
                "anyone who reaches {addr} could read and write without a key: pass --keyring, or if \
             that is intended, --auth-service-required none"
            )))
        }
        _ => Ok(()),
    }
}
