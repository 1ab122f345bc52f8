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

use std::ops::Range;
use std::sync::{Arc, mpsc};

use anyhow::{Context, bail};
use osd_net::cluster::fetch_config;
use osd_net::osd::{Errno, ObjectId, Request, Requests, Service, Support, Usage};
use osd_net::serde_json::json;
use osd_net::{Config, Network, OsdHandle};
use tokio::signal::unix::{SignalKind, signal};

use crate::store::Store;

const SHARDS: usize = 4;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, id, uuid, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: file_osd ID UUID FOLDER");
    };
    let store =
        Arc::new(Store::open(folder.as_ref()).with_context(|| format!("cannot open {folder}"))?);
    let uuid = uuid.parse()?;
    let is_new = store.is_new(uuid).with_context(|| format!("cannot use {folder}"))?;
    let mut terminated = signal(SignalKind::terminate())?;

    // The threads end when the OSD drops its handler. They are declared first, to be joined last.
    let mut threads = Vec::new();
    let config = fetch_config(&Config::load(None, Some(&format!("osd.{id}")))?).await?;
    let network = Network::new(&config)?;
    let counted = store.clone();
    let builder = network
        .osd(id.parse()?)
        .join(uuid)
        .with_store_usage(store.capacity()?, move || counted.used_bytes());
    let builder = if is_new { builder.with_empty_store() } else { builder };

    // Files block, so each shard has a thread. The clients' throttle bounds the queues.
    let mut queues = Vec::new();
    for _ in 0..SHARDS {
        let ((queue, requests), store, osd) = (mpsc::channel(), store.clone(), builder.handle());
        threads.push(osd_net::spawn_thread("osd-op", move || serve(requests, &store, &osd))?);
        queues.push(queue);
    }
    let clients = Requests::new(&builder.handle(), Shards { queues, store: store.clone() });

    let osd = builder.start(clients, ()).await?;
    store.claim(uuid)?;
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

/// Passes each request to a shard's thread, and the questions about whole PGs and pools to the store.
struct Shards {
    queues: Vec<mpsc::Sender<Request>>,
    store: Arc<Store>,
}

impl Service for Shards {
    fn request(&self, request: Request) {
        // An object keeps its hash when its PG splits, so its requests stay in order.
        let _ = self.queues[request.op().hash() as usize % SHARDS].send(request);
    }

    fn support(&self) -> Support {
        Support::default().with_growth_check()
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        Some(self.store.usage(objects))
    }

    fn pool_removed(&self, pool: i64) {
        if let Err(error) = self.store.remove_pool(pool) {
            eprintln!("cannot remove the objects of pool {pool}: {error}");
        }
    }
}

/// Answers one shard's requests in order.
fn serve(requests: mpsc::Receiver<Request>, store: &Store, osd: &OsdHandle) {
    for request in requests {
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
