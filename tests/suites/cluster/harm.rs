//! What a cluster can do without our OSD, it can do with it.

use std::collections::BTreeSet;
use std::process::Stdio;

use osd_net::Network;
use osd_net::cluster::Monitor;
use osd_net_tests::cluster::{Cluster, UUID, loopback_ip};
use osd_net_tests::lab::{Process, finish, succeed};
use osd_net_tests::wait::until;
use serde_json::json;
use tokio::task::JoinSet;

use crate::{error_of, joined};

/// Returns the names of the cluster's health warnings.
fn warnings(cluster: &Cluster) -> BTreeSet<String> {
    let health = cluster.ceph_json("health");
    // The manager of the lab has no modules, and reports that at a time of its own.
    health["checks"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|name| !name.starts_with("MGR_MODULE"))
        .cloned()
        .collect()
}

pub(crate) async fn our_osd_and_its_pool_leave_the_cluster_healthy(release: &'static str) {
    let trim_soon = [
        "mon min osdmap epochs = 5",
        "paxos service trim min = 1",
        "osd beacon report interval = 2",
        "mon tick interval = 1",
    ];
    let cluster =
        Cluster::start(release, &[&trim_soon[..], &["mon allow pool delete = true"]].concat());
    cluster.until_pgs_are(&[("active+clean", 8)]);
    cluster.ceph("osd pool application enable bench rados");
    let ok_to_stop = || {
        let answer = finish(&mut cluster.program("ceph", "osd ok-to-stop 0"));
        (answer.status.code(), String::from_utf8_lossy(&answer.stdout).contains("unknown_pgs"))
    };
    let (stock_warnings, stock_answer) = (warnings(&cluster), ok_to_stop());

    cluster.create_osd_1();
    cluster.ceph("osd pool application enable ours rados");
    let daemon = cluster.join();
    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    cluster.ceph("osd pool set ours pg_num 8");
    cluster.until_pgs_are(&[("active+clean", 16)]);
    until("only a stock OSD's warnings are left", || warnings(&cluster).is_subset(&stock_warnings));
    assert_eq!(ok_to_stop(), stock_answer);
    let epoch = cluster.ceph_json("osd dump")["epoch"].as_u64();
    (0..4).for_each(|_| {
        ["set", "unset"].into_iter().for_each(|verb| _ = cluster.ceph(&format!("osd {verb} noout")))
    });
    until("old maps are trimmed", || {
        cluster.ceph_json("report")["osdmap_first_committed"].as_u64() > epoch
    });

    let usage = &cluster.ceph_json("osd df")["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["id"] == 1)
        .cloned()
        .unwrap();
    assert_eq!([&usage["kb"], &usage["pgs"]], [1 << 20, 8]);
    assert_eq!(cluster.ceph_json("versions")["overall"].as_object().unwrap().len(), 1);
    assert_eq!(cluster.ceph_json("osd metadata 1")["osd_objectstore"], "osd-net");
    assert!(cluster.ceph("config show osd.1").contains("osd_beacon_report_interval"));
    assert_eq!(cluster.ceph("tell osd.* version").matches("release_type").count(), 2);
    let [theirs, ours] = [0, 1].map(|id| cluster.ceph_json(&format!("tell osd.{id} status")));
    assert!(
        theirs.as_object().unwrap().keys().all(|key| key == "maps" || !ours[key].is_null()),
        "{theirs} {ours}"
    );
    assert_eq!(
        [&ours["state"], &ours["osd_fsid"], &ours["num_pgs"]],
        [&json!("active"), &json!(UUID), &json!(8)]
    );
    let keyring = cluster.add_key("client.user", "allow r", "allow rwx");
    let tell = cluster
        .program("ceph", &format!("--id user --keyring {} tell osd.1 status", keyring.display()));
    assert!(error_of(tell).contains("EPERM"));
    assert_eq!(daemon.log(), "");

    // These are the manual's steps to leave.
    cluster.ceph("osd pool rm ours ours --yes-i-really-really-mean-it");
    daemon.stop();
    for step in ["purge 1 --yes-i-really-mean-it", "crush rule rm apart", "crush rm apart"] {
        cluster.ceph(&format!("osd {step}"));
    }
    cluster.until_pgs_are(&[("active+clean", 8)]);
    assert!(
        !cluster.ceph("auth ls").contains("osd.1")
            && !cluster.ceph("osd crush dump").contains("apart")
    );
}

pub(crate) async fn blocklisted_addresses_and_ranges_are_refused(release: &'static str) {
    let (cluster, mut daemon) = joined(release, &[]);
    let put = || cluster.rados("-p ours put object /etc/passwd");
    cluster.ceph("osd blocklist range add 192.0.2.0/24");
    // A client on loopback has this address, whichever one it connects to.
    for (kind, entry) in [("", "127.0.0.1"), ("range", "127.0.0.0/24")] {
        succeed(&mut put());
        cluster.ceph(&format!("osd blocklist {kind} add {entry}"));
        assert!(error_of(put()).contains("(108)"));
        cluster.ceph(&format!("osd blocklist {kind} rm {entry}"));
    }
    daemon.stop();
    daemon = cluster.join_under("exec", "--store null");
    succeed(&mut put());
    assert_eq!(daemon.log(), "");
}

pub(crate) async fn an_epoch_of_a_thousand_osds_costs_only_its_change(release: &'static str) {
    let (cluster, daemon) =
        joined(release, &["osd heartbeat min size = 0", "paxos propose interval = 0.1"]);
    let monitor =
        Monitor::connect(&Network::new(&cluster.config("client.admin")).unwrap()).await.unwrap();
    let bytes_when_current = || {
        let epoch = cluster.ceph_json("osd stat")["epoch"].as_u64();
        until("the daemon has the newest map", || {
            daemon.admin("status")["newest_map"].as_u64() >= epoch
        });
        daemon.count("msgr_recv_bytes")
    };
    let bytes_for_an_epoch = || {
        let before = bytes_when_current();
        (0..6).for_each(|n| _ = cluster.ceph(&format!("osd {}-noout 0", ["add", "rm"][n % 2])));
        (bytes_when_current() - before) / 6
    };
    let with_two_osds = bytes_for_an_epoch();

    let mut commands = JoinSet::new();
    for id in 2..1000 {
        let (monitor, uuid) =
            (monitor.clone(), format!("{}{id:04}", &UUID[..32]).replace('f', "a"));
        commands.spawn(async move {
            monitor
                .command(&json!({ "prefix": "osd create", "uuid": uuid, "id": id }).to_string())
                .await
                .unwrap()
        });
    }
    commands.join_all().await;
    let map_len = monitor.command(r#"{"prefix": "osd getmap"}"#).await.unwrap().len() as u64;
    let with_all = bytes_for_an_epoch();
    let figures =
        format!("an epoch cost {with_two_osds} bytes, and {with_all} with a map of {map_len}");
    println!("{figures}");
    assert!(with_all < map_len / 20, "{figures}");

    // A new process reads the whole history, which takes several messages.
    for verb in ["add-noout", "rm-noout"].repeat(50) {
        monitor
            .command(&json!({ "prefix": format!("osd {verb}"), "ids": ["0"] }).to_string())
            .await
            .unwrap();
    }
    daemon.stop();
    let status = cluster.join().admin("status");
    assert!(
        status["oldest_map"] == 1
            && status["newest_map"].as_u64() > Some(100)
            && status["num_pgs"] == 4,
        "{status}"
    );
}

pub(crate) async fn a_rolling_restart_of_the_monitors_fails_no_operation(release: &'static str) {
    let ips = [(); 3].map(|()| loopback_ip());
    let cluster = Cluster::start_with(&ips[0], release, &[], &[("MONITORS", &ips.join(" "))]);
    cluster.create_osd_1();
    let daemon = cluster.join_under("exec", "--store null");
    let up_from = cluster.osd(1)["up_from"].take();
    let mut load = cluster.rados("-p ours bench 600 write -b 4096 -t 1 --no-cleanup");
    let mut load = Process::spawn(load.stdout(Stdio::null()));
    for name in ["a", "b", "c"] {
        let before = daemon.count("msgr_recv_messages");
        until("the benchmark writes", || daemon.count("msgr_recv_messages") > before + 1000);
        cluster.restart_monitor(name);
        until("the quorum is whole", || {
            cluster.ceph_json("quorum_status")["quorum"] == json!([0, 1, 2])
        });
        // A new map and a new client show that the daemon has a monitor again.
        cluster.ceph(&format!("osd pool set-quota ours max_objects {}", 1_000_000_000 + before));
        succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    }
    // `rados bench` exits at its first error.
    assert_eq!(load.0.try_wait().unwrap(), None);
    assert_eq!(cluster.osd(1)["up_from"], up_from);
}
