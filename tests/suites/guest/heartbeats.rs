//! Heartbeats over UD queue pairs, and replication over RDMA.

use std::time::{Duration, Instant};

use osd_net::{Config, Network};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, keyring};
use osd_net_tests::lab::shell;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::replicas::{Writer, add_as_peers, until_all};
use osd_net_tests::wait::{WAIT_TIMEOUT, until};
use procfs::process::Task;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{BlockedRdma, RXE0, RXE1, RXE2, device_status, pinned_kib};

/// Starts `count` daemons, and waits until they exchange UD heartbeats. Their cluster network is
/// the link, with osd.0 on `rxe1` and all others on `rxe2`.
fn start_across_the_link(count: usize, flags: &str) -> Vec<Daemon> {
    let start = |id| {
        let cluster = if id == 0 { RXE1 } else { RXE2 };
        Daemon::start(&format!(
            "-i {id} --ms-cluster-type async+rdma --cluster-addr {cluster} --ms-async-rdma-pinned-bytes 16M \
             --ms-async-rdma-ceph-peers false --auth-service-required cephx,none \
             --osd-heartbeat-interval 0.3 {flags}"
        ))
    };
    let daemons: Vec<_> = (0..count).map(start).collect();
    add_as_peers(&daemons);
    until_all(&daemons, "heartbeat", "rdma-ud");
    daemons
}

fn device_counter(daemon: &Daemon, name: &str) -> u64 {
    device_status(daemon)["counters"][name].as_u64().unwrap()
}

pub(crate) async fn acknowledged_writes_are_on_every_replica_after_link_cuts() {
    let daemons = start_across_the_link(3, "--replicas 2 --osd-heartbeat-grace 60");
    let mut writer = Writer::new(&daemons);
    for _ in 0..2 {
        let before = device_counter(&daemons[0], "reads");
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while device_counter(&daemons[0], "reads") == before {
            assert!(Instant::now() < deadline, "replication does not use RDMA");
            writer.start(60);
            assert_eq!(writer.finish().await, 0);
        }
        writer.start(150);
        shell("ip link set va down");
        writer.start(60);
        assert_eq!(writer.finish().await, 0, "the sessions must continue over TCP");
        shell("ip link set va up");
    }
    until_all(&daemons, "heartbeat", "rdma-ud");
    writer.check_every_replica().await;
}

pub(crate) async fn lost_datagrams_degrade_the_network_and_a_frozen_peer_is_down() {
    let file = keyring(&[["osd.0", AES_KEY, ""], ["osd.1", AES_KEY, ""]]);
    let daemons = start_across_the_link(
        2,
        &format!("--osd-heartbeat-grace 5 --keyring {}", file.path().display()),
    );
    let view = || ["state", "heartbeat", "degraded"].map(|key| daemons[0].peer(1)[key].take());
    let until_view = |wanted: [Value; 3]| {
        until(&format!("osd.0 shows its peer as {wanted:?}"), || view() == wanted)
    };
    assert!(
        device_counter(&daemons[0], "datagrams_received") > 0
            && device_status(&daemons[0])["queue_pairs"] == 0
    );

    let blocked = BlockedRdma::new();
    until_view([json!("up"), json!("tcp"), json!(["cluster"])]);
    drop(blocked);
    until_view([json!("up"), json!("rdma-ud"), json!([])]);
    assert!(daemons[0].log().contains("RDMA datagrams are lost on the cluster network"));
    assert_eq!(daemons[0].peer(1)["failures"], 0);

    daemons[1].process.signal(Signal::STOP);
    until("the peer is down", || view()[0] == "down");
    daemons[1].process.signal(Signal::CONT);
    until_view([json!("up"), json!("rdma-ud"), json!([])]);
}

pub(crate) async fn two_hundred_peers_take_no_more_queue_pairs_or_memory_than_two() {
    let options = [
        ("ms_cluster_type", "async+rdma"),
        ("cluster_addr", RXE0),
        ("auth_service_required", "none"),
        ("ms_async_rdma_ceph_peers", "false"),
        ("osd_heartbeat_interval", "20"),
        ("osd_heartbeat_grace", "240"),
    ];
    let daemon = Daemon::start(&options.map(|(name, value)| format!("--{name}={value}")).join(" "));
    let config =
        options.iter().try_fold(Config::new(), |config, (name, value)| config.with(name, value));
    let network = Network::new(&config.unwrap()).unwrap();

    let (mut osds, mut costs) = (Vec::new(), Vec::new());
    for count in [2, 200] {
        for id in osds.len() as u32 + 1..=count {
            let osd = start_without_store(network.osd(id), ()).await;
            daemon.admin(&format!("peer add {id} {}", osd.addrs().public));
            osds.push(osd);
        }
        until("every peer answers UD heartbeats", || {
            std::thread::sleep(Duration::from_millis(500));
            let peers = daemon.admin("peers")["peers"].take();
            peers
                .as_array()
                .unwrap()
                .iter()
                .all(|peer| peer["state"] == "up" && peer["heartbeat"] == "rdma-ud")
        });
        // The kernel's list is used, because the daemon's own count could omit some QPs.
        let all = shell("rdma resource show qp");
        let created_by = |thread: Task| all.matches(&format!(" pid {} ", thread.tid)).count();
        let qps: usize = daemon.proc().tasks().unwrap().flatten().map(created_by).sum();
        costs.push((qps, pinned_kib(&daemon)));
    }
    assert_eq!((costs[0].0, costs[0]), (2, costs[1]));
}
