//! `osd-netd`.

mod service;
mod store;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, ValueEnum};
use osd_net::{
    AdminSocket, Config, EntityName, EntityType, Handler, Inbox, Messenger, Network, Policy,
};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::service::Service;
use self::store::Store;
use crate::cli::{self, Options, Usage};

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
    check_exposure(&config)?;
    cli::start_logging(&config, tracing::Level::WARN);
    cli::raise_file_limit();
    let stop = cli::stop_signal()?;
    if args.exit_with_parent {
        set_parent_process_death_signal(Some(Signal::TERM))?;
    }

    let service = Service::new(match args.store {
        StoreKind::Memory => Store::memory(args.store_size),
        StoreKind::Null => Store::Null,
    });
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
    let [public, cluster] = messengers(&network, &config, name, handler);
    let addr = public.bind(config.public_addr()).await?;
    cluster.bind(config.cluster_addr()).await?;

    // Whoever started us may have gone, which is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "ready {addr}");
    stop.await;
    tokio::join!(public.shutdown(), cluster.shutdown());
    Ok(())
}

/// Ceph's policies: clients are lossy and throttled, and other OSDs get lossless sessions.
fn messengers(
    network: &Network,
    config: &Config,
    name: EntityName,
    handler: Arc<dyn Handler>,
) -> [Arc<dyn Messenger>; 2] {
    let serving = || network.messenger(name).default_policy(config.client_policy());
    let cluster = serving().on_cluster_network().policy(EntityType::OSD, Policy::lossless_peer());
    [serving().build(handler.clone()), cluster.build(handler)]
}

fn check_exposure(config: &Config) -> Result<(), Usage> {
    let exposed = [config.public_addr(), config.cluster_addr()]
        .into_iter()
        .find(|addr| !addr.socket().ip().to_canonical().is_loopback());
    match exposed {
        Some(addr) if !config.allows_unauthenticated() => Err(Usage(format!(
            "anyone who reaches {addr} could read and write without a key: if that is intended, \
             pass --auth-service-required none"
        ))),
        _ => Ok(()),
    }
}
