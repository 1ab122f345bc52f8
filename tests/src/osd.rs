//! Short ways to start an OSD and to address its objects.

use osd_net::cluster::Monitor;
use osd_net::osd::{Errno, Request, Requests};
use osd_net::{Handler, OsdBuilder, OsdNetwork};
use serde_json::{Value, json};

/// Starts an OSD that has no store, and so fails every request.
pub async fn start_without_store(builder: OsdBuilder, osds: impl Handler) -> OsdNetwork {
    let clients = Requests::new(&builder.handle(), |it: Request| it.fail(Errno::NOT_SUPPORTED));
    builder.start(clients, osds).await.unwrap()
}

/// Where the monitors say that an object is.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub group: u32,
    pub hash: u32,
    pub epoch: u32,
    pub primary: Option<u32>,
}

/// Asks the monitors with `osd map`, so that a test does not rest on our own placement.
pub async fn locate(monitor: &Monitor, pool: &str, namespace: &str, object: &str) -> Placement {
    let command = json!({
        "prefix": "osd map", "pool": pool, "nspace": namespace, "object": object, "format": "json",
    });
    let answer = monitor.command(&command.to_string()).await.unwrap();
    let answer: Value = serde_json::from_slice(&answer).unwrap();
    let seed = |key: &str| {
        let (_pool, seed) = answer[key].as_str().unwrap().split_once('.').unwrap();
        u32::from_str_radix(seed, 16).unwrap()
    };
    Placement {
        group: seed("pgid"),
        hash: seed("raw_pgid"),
        epoch: answer["epoch"].as_u64().unwrap() as u32,
        primary: answer["acting_primary"].as_u64().map(|id| id as u32),
    }
}
