//! A true replica in the PGs of stock Ceph OSDs, which keeps its objects in memory. docs/replica.md walks through it.
//!
//! ```sh
//! CEPH_CONF=ceph.conf CEPH_KEYRING=keyring cargo run -p osd-net --example replica_osd -- ID UUID
//! ```

mod forgotten;
mod hand_over;
mod replica;
mod store;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use osd_net::cluster::{Monitor, Uuid, fetch_config};
use osd_net::osd::Requests;
use osd_net::serde_json::json;
use osd_net::{Config, Network};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use crate::replica::Replica;
use crate::store::{CAPACITY, Store};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, id, uuid] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: replica_osd ID UUID, as `ceph osd new` has made them");
    };
    let (id, uuid): (u32, _) = (id.parse()?, uuid.parse()?);
    let network =
        Network::new(&fetch_config(&Config::load(None, Some(&format!("osd.{id}")))?).await?)?;

    // The callback runs on a worker and must not block, so the events are handled here.
    let (queue, mut events) = mpsc::unbounded_channel();
    let store = Store::default();
    let used = store.used_bytes.clone();
    let builder = network
        .osd(id)
        .join(uuid)
        .with_empty_store()
        .with_store_usage(CAPACITY, move || used.load(Ordering::Relaxed))
        .on_pg_event(move |event| _ = queue.send(event));
    let clients = Requests::none(&builder.handle());
    avoid_being_primary(&network, id, uuid).await?;
    let osd = builder.start(clients, ()).await?;

    let (to_hand_over, unwanted) = watch::channel(Vec::new());
    tokio::spawn(hand_over::run(osd.handle(), unwanted));
    let replica = Arc::new(Mutex::new(Replica::new(osd.handle(), store, to_hand_over)));
    if let Some(admin) = osd.admin_socket() {
        let (copies, queries) = (replica.clone(), replica.clone());
        admin.register("dump_replicas", "show each copy of a PG", move |_| {
            Ok(copies.lock().unwrap().dump())
        });
        admin.register(
            "dump_held_queries",
            "show the PGs that wait for another member",
            move |_| Ok(queries.lock().unwrap().dump_held_queries()),
        );
    }
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    println!("ready {}", osd.addrs().public);
    let outcome = loop {
        tokio::select! {
            // An OSD that cannot do what its primary asks must go down, so that the PG goes on without it.
            Some(event) = events.recv() => if let Err(error) = replica.lock().unwrap().handle(event) {
                break Err(error);
            },
            why = osd.must_stop() => break Err(why.into()),
            _ = interrupt.recv() => break Ok(()),
            _ = terminate.recv() => break Ok(()),
        }
    };
    let marked_down = osd.shutdown().await;
    outcome.and(marked_down.map_err(Into::into))
}

/// Sets the OSD's primary affinity to 0, so that the map prefers any other member as a PG's primary.
async fn avoid_being_primary(network: &Network, id: u32, uuid: Uuid) -> anyhow::Result<()> {
    let monitor = Monitor::connect(network).await?;
    // Only the first boot does this, so that a mistyped id changes no other OSD.
    if monitor.osd_map().osd(id).is_some_and(|info| info.uuid == uuid && info.is_new()) {
        monitor
            .command(
                &json!({ "prefix": "osd primary-affinity", "id": id, "weight": 0.0 }).to_string(),
            )
            .await?;
    }
    Ok(())
}
