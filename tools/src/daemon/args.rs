//! The command line of `osd-netd`. The doc comments here are its `--help` text.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use osd_net::EntityAddr;
use osd_net::cluster::Uuid;

use crate::cli::{self, Usage};

/// An OSD daemon that embeds osd-net. It serves Ceph's object operations from memory or a scratch file, and keeps
/// nothing when it exits.
#[derive(Parser)]
#[command(name = "osd-netd", version)]
pub(super) struct Args {
    /// The OSD's number
    #[arg(short, long, default_value_t = 0)]
    pub(super) id: u32,
    /// Where objects go
    #[arg(long, value_enum, default_value_t = StoreKind::Memory)]
    pub(super) store: StoreKind,
    /// The most that the store holds
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = cli::size)]
    pub(super) store_size: u64,
    /// The file of the scratch store. It must not exist, unless an earlier osd-netd has left it
    #[arg(long, value_name = "FILE")]
    pub(super) store_path: Option<PathBuf>,
    /// Make each request wait this long in the store, as for a disk: 2ms, 100us, or a number of seconds
    #[arg(long, value_name = "TIME", value_parser = cli::delay)]
    pub(super) store_delay: Option<Duration>,
    /// Where operations are served
    #[arg(long, value_enum, default_value_t = Dispatch::Inline)]
    pub(super) dispatch: Dispatch,
    /// A standalone peer, by its public address. Give one for each
    #[arg(long, value_name = "ID=ADDR", value_parser = parse_peer, conflicts_with = "join")]
    peer: Vec<(u32, EntityAddr)>,
    /// Copy each write to this many peers, and answer once all of them have it
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "join")]
    pub(super) replicas: usize,
    /// Serve metrics over HTTP at this address, to anyone who reaches it
    #[arg(long, value_name = "IP:PORT")]
    pub(super) prometheus_addr: Option<SocketAddr>,
    /// Boot as an OSD of the Ceph cluster that -c, CEPH_CONF or /etc/ceph/ceph.conf names
    #[arg(long, requires_all = ["volatile_ok", "osd_uuid"])]
    pub(super) join: bool,
    /// Accept that the cluster loses all of this OSD's objects when it exits
    #[arg(long, requires = "join")]
    volatile_ok: bool,
    /// The UUID that `ceph osd new` was given for this OSD
    #[arg(long, value_name = "UUID", requires = "join")]
    pub(super) osd_uuid: Option<Uuid>,
    /// Exit when the process that started this one does
    #[arg(long, hide = true)]
    pub(super) exit_with_parent: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum StoreKind {
    /// Keep them in memory
    Memory,
    /// Discard writes, and read zeros
    Null,
    /// Keep their data in the file of --store-path, with O_DIRECT
    Scratch,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Dispatch {
    /// On the msgr-worker that received them
    Inline,
    /// On another thread
    Queued,
}

impl cli::Program for Args {}

impl Args {
    /// Checks the `--peer` flags, and returns each peer's public address by its id. This OSD's own
    /// entry is left out, so that every daemon can be given the same list.
    pub(super) fn peers(&self) -> Result<BTreeMap<u32, EntityAddr>, Usage> {
        let mut peers = BTreeMap::new();
        for (id, addr) in self.peer.iter().filter(|(id, _)| *id != self.id) {
            if let Some(other) = peers.insert(*id, *addr).filter(|other| other != addr) {
                return Err(Usage(format!(
                    "--peer gives osd.{id} two addresses, {other} and {addr}"
                )));
            }
        }
        // An empty list is allowed, since `peer add` on the admin socket can supply the peers.
        if !peers.is_empty() && peers.len() < self.replicas {
            let (wanted, given) = (self.replicas, peers.len());
            return Err(Usage(format!(
                "--replicas counts the copies on other daemons: {wanted} need more than the {given} of --peer"
            )));
        }
        Ok(peers)
    }
}

/// Parses `ID=ADDR`, where the id may be written as `1` or `osd.1`.
fn parse_peer(text: &str) -> Result<(u32, EntityAddr), String> {
    let parts = text
        .split_once('=')
        .and_then(|(id, addr)| Some((id.trim_start_matches("osd.").parse().ok()?, addr)));
    let (id, addr) = parts.ok_or("expected a number and an address, as in 1=192.0.2.2:6800")?;
    Ok((id, addr.parse().map_err(|error| format!("{error}"))?))
}
