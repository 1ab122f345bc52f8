//! A monitor's maps, which our client builds up from incremental ones. They have what `osdmaptool`
//! cannot generate: erasure coding, a pool in mid-split, upmaps, temporary mappings and primary affinity.

use osd_net::Network;
use osd_net::cluster::{Monitor, OsdMap};

use osd_net_tests::cluster::{Cluster, UUID, loopback_ip};
use osd_net_tests::osd::start_without_store;
use osd_net_tests::wait::{block_on, until};
use rustix::process::Signal;

use crate::compare;

const CHANGES: [&str; 19] = [
    "pool create three 20 12 replicated --size 3",
    "erasure-code-profile set small k=2 m=1 crush-failure-domain=osd",
    "pool create coded 12 12 erasure small",
    "set-require-min-compat-client reef",
    "reweight 1 0.4",
    "primary-affinity 2 0.3",
    "primary-affinity 3 0",
    "pg-upmap 2.0 5 4 3",
    "pg-upmap 3.0 3 2 4",
    "pg-temp 2.1 5 1",
    "pg-temp 3.1 5 4 2",
    "primary-temp 2.1 1",
    "pool set three pgp_num_actual 15",
    "crush weight-set create-compat",
    "crush weight-set reweight-compat osd.2 0.2",
    "out 4",
    "stop 5",
    "rm 5",
    "pool rm bench bench --yes-i-really-really-mean-it",
];

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn each_kind_of_change_is_placed_as_osdmaptool_places_it() {
    block_on(follow_changes());
}

async fn follow_changes() {
    let lines = [
        "auth cluster required = none",
        "auth service required = none",
        "auth client required = none",
        "mon allow pool delete = true",
    ];
    let cluster = Cluster::start_with(&loopback_ip(), "20", &lines, &[("MGR", "false")]);
    // Ceph's OSD would undo the temporary mappings.
    cluster.signal("osd.0", Signal::KILL);
    let network =
        Network::new(&cluster.config("client.admin").with("admin_socket", "").unwrap()).unwrap();
    let monitor = Monitor::connect(&network).await.unwrap();
    let mut osds = Vec::new();
    for id in 1..6 {
        let uuid = format!("{}{id}", &UUID[..35]);
        cluster.ceph(&format!("osd new {uuid}"));
        cluster.ceph(&format!("osd crush add osd.{id} 1 root=default"));
        osds.push(start_without_store(network.osd(id).join(uuid.parse().unwrap()), ()).await);
    }

    let change = |change: &str| {
        cluster.ceph(&format!("osd {change}"));
        let epoch = cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32;
        until("our client has the map", || monitor.osd_map().epoch() >= epoch);
        let (map, file) = (monitor.osd_map(), cluster.file("osdmap"));
        cluster.ceph(&format!("osd getmap {} -o {}", map.epoch(), file.display()));
        compare(&map, &file, change);
        compare(&OsdMap::decode(&std::fs::read(&file).unwrap().into()).unwrap(), &file, change);
    };
    let (before_the_losses, losses) = CHANGES.split_at(CHANGES.len() - 4);
    before_the_losses.iter().copied().for_each(change);
    for pg in ["2.2", "3.2"] {
        let up = cluster.ceph_json(&format!("pg map {pg}"))["up"].take();
        let (from, to) =
            (1..6).partition::<Vec<_>, _>(|id| up.as_array().unwrap().contains(&(*id).into()));
        change(&format!("pg-upmap-items {pg} {} {}", from[0], to[0]));
    }
    change(&format!("pg-upmap-primary 2.3 {}", cluster.ceph_json("pg map 2.3")["up"][1]));
    let dump = cluster.ceph_json("osd dump");
    for table in ["pg_upmap", "pg_upmap_items", "pg_upmap_primaries", "pg_temp", "primary_temp"] {
        assert!(!dump[table].as_array().unwrap().is_empty(), "{table} is empty");
    }
    losses.iter().copied().for_each(change);
}
