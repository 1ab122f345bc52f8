//! How our OSD boots, and when it stops.

use std::process::Stdio;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::{Daemon, command, fails, status_at};
use osd_net_tests::lab::{Process, succeed};
use osd_net_tests::wait::until;

use crate::joined;

fn expect_exit(mut daemon: Daemon, reason: &str) {
    assert!(daemon.process.wait().success() && daemon.log().contains(reason), "{}", daemon.log());
}

pub(crate) async fn the_daemon_obeys_noup_stop_and_destroy(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    let flags = cluster.join_flags(&cluster.file("osd.1"));
    let xinfo = || cluster.ceph_json("osd dump")["osd_xinfo"][1].take();

    cluster.ceph("osd set-group noup apart");
    cluster.ceph("osd down 1");
    until("the daemon waits", || {
        daemon.admin("status")["reason"].as_str().is_some_and(|it| it.contains("noup"))
    });
    until("the monitors know that it is dead", || {
        xinfo()["dead_epoch"].as_u64() >= cluster.osd(1)["down_at"].as_u64()
    });
    cluster.ceph("osd unset-group noup apart");
    until("it boots again", || cluster.is_up(1));
    // The monitors lengthen the grace of a process that turns out to have been alive.
    assert!(xinfo()["laggy_probability"].as_f64() > Some(0.0));
    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    assert_eq!(cluster.osd(1)["lost_at"], 0);

    cluster.ceph("osd stop 1");
    expect_exit(daemon, "stopped with `ceph osd stop`");
    cluster.join().stop();
    let osd = cluster.osd(1);
    assert!(
        osd["lost_at"].as_u64() > Some(0)
            && xinfo()["dead_epoch"].as_u64() >= osd["up_from"].as_u64(),
        "{osd}"
    );

    cluster.ceph("osd set noup");
    let socket = cluster.file("run/osd.1.asok");
    let mut waiting = Process::spawn(command("osd-netd", &flags).stderr(Stdio::null()));
    until("the daemon waits", || status_at(&socket).is_some_and(|it| it["state"] == "preboot"));
    cluster.ceph("osd destroy 1 --yes-i-really-mean-it");
    assert_eq!(waiting.wait().code(), Some(1));
    fails("osd-netd", &flags, 1, "refuses our key");
}

pub(crate) async fn a_flapping_or_replaced_daemon_gives_up(release: &'static str) {
    let (cluster, first) = joined(release, &["osd max markdown count = 2"]);
    let second = cluster.join_under("exec", "--osd-max-markdown-count 50");
    expect_exit(first, "stopping: ");
    until("the second process is up", || second.admin("status")["state"] == "active");
    second.stop();

    let daemon = cluster.join();
    for _ in 0..3 {
        until("the daemon is up", || cluster.is_up(1));
        cluster.ceph("osd down 1");
    }
    expect_exit(daemon, "marked down 3 times");
    assert!(!cluster.is_up(1));
}

pub(crate) async fn a_refused_boot_says_why_and_is_seldom_repeated(release: &'static str) {
    let cluster = Cluster::start(release, &["debug mon = 10"]);
    cluster.create_osd_1();
    succeed(cluster.program("ceph", "auth caps osd.1 mon").arg("allow r"));
    let flags = format!("{} --client-mount-timeout 12", cluster.join_flags(&cluster.file("osd.1")));
    fails("osd-netd", &flags, 1, "allow profile osd");
    let log = std::fs::read_to_string(cluster.file("log/mon.a.log")).unwrap();
    let boots = log.lines().filter(|line| line.contains("preprocess_query osd_boot(osd.1")).count();
    assert!((1..=3).contains(&boots), "{boots}");
}
