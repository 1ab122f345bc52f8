//! How maps reach our OSD and its clients where the usual way is closed.

use std::process::Stdio;
use std::time::Duration;

use osd_net::osd::Operation;
use osd_net::{EntityType, Inbox, Network, Received};
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::lab::{Process, ceph_program, succeed};
use osd_net_tests::namespaces::Hosts;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::wait::{until, with_timeout};
use serde_json::json;

use crate::client::Client;
use crate::declined::send;
use crate::{error_of, joined};

/// Makes this many epochs.
async fn churn(cluster: &Cluster, epochs: usize) -> osd_net::cluster::Monitor {
    let network = Network::new(&cluster.config("client.admin")).unwrap();
    let monitor = osd_net::cluster::Monitor::connect(&network).await.unwrap();
    for verb in ["add-noout", "rm-noout"].into_iter().cycle().take(epochs) {
        let command = json!({ "prefix": format!("osd {verb}"), "ids": ["0"] });
        monitor.command(&command.to_string()).await.unwrap();
    }
    monitor
}

const QUICK_EPOCHS: [&str; 2] = ["paxos propose interval = 0.01", "paxos min wait = 0.001"];

pub(crate) async fn an_osd_without_monitors_learns_from_its_peers(release: &'static str) {
    let hosts = Hosts::new();
    let lines = ["osd heartbeat interval = 1", "osd max markdown count = 0"];
    let cluster = Cluster::start_with("192.0.2.99", release, &lines, &[("MGR", "false")]);
    cluster.create_osd_1();
    let daemon =
        cluster.join_under(&hosts.exec(0), "--public-addr 192.0.2.1 --cluster-addr 192.0.2.1");
    let put = || cluster.rados("-p ours put object /etc/passwd");
    succeed(&mut put());
    let client = Client::new(&cluster, "ours").await;
    hosts.filter(0, "tcp sport { 3300, 6789 } drop");

    // The monitors give each map to one OSD, which may be the one that is cut off.
    let change_the_map = |command| {
        cluster.ceph(command);
        cluster.ceph("tell osd.0 get_latest_osdmap");
    };
    change_the_map("osd blocklist range add 192.0.2.96/29");
    assert!(error_of(put()).contains("(108)"));
    change_the_map("osd blocklist range rm 192.0.2.96/29");
    succeed(&mut put());

    // Nobody sends maps to an OSD that is down. A client with an old map must still get no answer.
    change_the_map("osd down 1");
    until("osd.0 has said that we are down", || daemon.log().contains("has seen this OSD down"));
    let write = client.request(1, [Operation::WriteFull { data: "late".into() }]);
    client.connection.send(write.encode()).await.unwrap();
    tokio::select! {
        reply = client.reply() => panic!("{reply:?}"),
        _ = client.connection.closed() => {}
    }
}

pub(crate) async fn a_client_that_is_far_behind_or_older_still_learns_of_new_maps(
    release: &'static str,
) {
    const OSD_MAP: u16 = 41;
    let (cluster, daemon) = joined(release, &QUICK_EPOCHS);
    let stale = Client::new(&cluster, "ours").await.request(1, [Operation::Stat]);
    let monitor = churn(&cluster, 50).await;
    let epoch = || cluster.ceph_json("osd stat")["epoch"].as_u64();
    until("the daemon has every map", || daemon.admin("status")["newest_map"].as_u64() >= epoch());
    let (handler, inbox) = Inbox::new();
    let network = Network::new(&cluster.config("client.admin")).unwrap();
    let name = osd_net::cluster::Monitor::connect(&network).await.unwrap().client_name();
    let messenger = network.messenger(name).build(handler);
    messenger.connection(EntityType::OSD, daemon.addr).send(stale.encode()).await.unwrap();
    while !matches!(
        with_timeout("the maps", inbox.recv()).await,
        Some(Received::Message(_, message)) if message.kind == OSD_MAP
    ) {}
    drop(monitor);

    // Ceph 16 cannot be sent these maps, and a client that gets its replies never asks for one.
    let socket = cluster.file("run/older.asok");
    let mut load = ceph_program("16", "rados");
    load.arg("-c").arg(cluster.file("ceph.conf")).arg("--admin-socket").arg(&socket);
    load.args("-p ours bench 600 write -b 64 -t 1 --no-cleanup".split(' ')).stderr(Stdio::null());
    let _load: Process = send(&daemon, load);
    cluster.ceph("osd pause");
    let paused = epoch();
    until("the older client has the pause", || {
        let counters = cluster.ceph_json(&format!("--admin-daemon {} perf dump", socket.display()));
        counters["objecter"]["map_epoch"].as_u64() >= paused
    });
}

pub(crate) async fn a_long_history_of_maps_is_read_past_the_time_limit(release: &'static str) {
    let cluster = Cluster::start(release, &QUICK_EPOCHS);
    cluster.create_osd_1();
    churn(&cluster, 200).await;
    let config = cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap());
    let network =
        Network::new(&config.unwrap().with("client_mount_timeout", "5").unwrap()).unwrap();
    // This stands for the work of many more maps, and makes these take twice the limit.
    let slowly = |_: &_, _: &_| std::thread::sleep(Duration::from_millis(50));
    let builder = network.osd(1).join(UUID.parse().unwrap()).on_osd_map(slowly);
    let osd = start_without_store(builder, ()).await;
    assert!(osd.handle().osd_map().epoch() > 200);
}
