//! A small OSD whose objects outlast it, each in a file. It serves pools of size 1 in a real cluster.
//!
//! ```sh
//! CEPH_CONF=ceph.conf CEPH_KEYRING=keyring cargo run --example file_osd -- ID UUID FOLDER
//! ```
//!
//! This file sets up the network and the threads. `store` keeps the files, and `object` performs the
//! operations. The manual's page on embedding walks through all three.

mod object;
mod store;

use std::sync::{Arc, mpsc};

use anyhow::{Context, bail};
use osd_net::cluster::fetch_config;
use osd_net::osd::{Errno, Request, Requests};
use osd_net::serde_json::json;
use osd_net::{Config, Connection, Message, Network, OsdHandle};
use tokio::signal::unix::{SignalKind, signal};

use crate::store::Store;

const SHARDS: usize = 4;

/// The cluster marks the OSD full as its files approach this size.
const CAPACITY: u64 = 10 << 30;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, id, uuid, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: file_osd ID UUID FOLDER");
    };
    let store =
        Arc::new(Store::open(folder.as_ref()).with_context(|| format!("cannot open {folder}"))?);
    let mut terminated = signal(SignalKind::terminate())?;

    // The threads end when the OSD drops its handler. They are declared first, to be joined last.
    let mut threads = Vec::new();
    let config = fetch_config(&Config::load(None, Some(&format!("osd.{id}")))?).await?;
    let network = Network::new(&config)?;
    let counted = store.clone();
    let builder = network
        .osd(id.parse()?)
        .join(uuid.parse()?)
        .with_store_usage(CAPACITY, move || counted.used_bytes());

    // Files block, so each shard has a thread. The clients' throttle bounds the queues.
    let mut shards = Vec::new();
    for _ in 0..SHARDS {
        let ((queue, requests), store, osd) = (mpsc::channel(), store.clone(), builder.handle());
        threads.push(osd_net::spawn_thread("osd-op", move || serve(requests, &store, &osd))?);
        shards.push(queue);
    }
    // An object keeps its hash when its PG splits, so its requests stay in order.
    let clients = Requests::new(&builder.handle(), move |request: Request| {
        let _ = shards[request.op().hash() as usize % SHARDS].send(request);
    });

    let osd = builder.start(clients, |_: &Connection, _: Message| ()).await?;
    if let Some(admin) = osd.admin_socket() {
        admin.register("store usage", "show the bytes that the files take", move |_| {
            Ok(json!({ "bytes": store.used_bytes() }))
        });
    }
    println!("ready {}", osd.addrs().public);
    tokio::select! {
        _ = terminated.recv() => {}
        why = osd.must_stop() => eprintln!("stopping: {why}"),
    }
    Ok(osd.shutdown().await?)
}

/// Answers one shard's requests in order.
fn serve(requests: mpsc::Receiver<Request>, store: &Store, osd: &OsdHandle) {
    for request in requests {
        // While this request was queued, an earlier one of its client may have been given up.
        if request.is_void() {
            request.discard();
            continue;
        }
        match store.execute(&request) {
            Ok(reply) => request.reply(reply),
            Err(error) if error.kind() == std::io::ErrorKind::StorageFull => {
                request.fail(Errno::NO_SPACE)
            }
            Err(error) => {
                // An OSD that stops answering heartbeats is marked down by its peers.
                eprintln!("the store has failed: {error}");
                osd.set_healthy(false);
                request.fail(Errno::IO);
            }
        }
    }
}
