//! Heartbeats and replication between standalone daemons, over TCP.

use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use osd_net::{
    Cause, Config, Connection, Counter, EntityName, EntityType, Event, Inbox, Network, Networks,
    PeerEvent,
};
use osd_net_tests::daemon::{Daemon, command, fails};
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::{Process, free_addr};
use osd_net_tests::namespaces::{HOSTS, Hosts};
use osd_net_tests::numbered::message;
use osd_net_tests::replicas::{Writer, introduce, pairs, until_all};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::{PATIENCE, block_on, until};
use rustix::process::Signal;
use serde_json::json;

/// The grace leaves room for a busy machine. `make soak` runs with 0.5 s.
const BRISK: &str = "--osd-heartbeat-interval 0.1 --osd-heartbeat-grace 2";

fn on_loopback(count: usize, flags: &str) -> Vec<Daemon> {
    let daemons: Vec<_> =
        (0..count).map(|id| Daemon::start(&format!("-i {id} {BRISK} {flags}"))).collect();
    introduce(&daemons);
    daemons
}

/// Each gets the same list of peers, as an operator would give it.
fn on_hosts(hosts: &Hosts, flags: &str) -> Vec<Daemon> {
    let peers: String =
        (0..HOSTS).map(|id| format!(" --peer {id}=192.0.2.{}:6800", id + 1)).collect();
    let start = |id| {
        let addrs = format!("--public-addr 192.0.2.{0}:6800 --cluster-addr 198.51.100.{0}", id + 1);
        let flags = format!("-i {id} {addrs} {peers} --auth-service-required none {BRISK} {flags}");
        Daemon::start_under(&hosts.exec(id), &flags)
    };
    let daemons: Vec<_> = (0..HOSTS).map(start).collect();
    until_all(&daemons, "state", "up");
    daemons
}

#[tokio::test]
async fn acknowledged_writes_are_on_every_replica_after_link_cuts() {
    let Some(hosts) = Hosts::new() else { return };
    let daemons = on_hosts(&hosts, "--replicas 2");
    let mut writer = Writer::new(&daemons);
    for host in 0..HOSTS {
        // The sessions carry on through a cut that heartbeats do not notice.
        hosts.plug(host, "cluster", false);
        writer.start(150);
        hosts.plug(host, "cluster", true);
        writer.finish().await;

        writer.start(150);
        hosts.plug(host, "cluster", false);
        writer.start(150);
        assert!(writer.finish().await >= 150);
        hosts.plug(host, "cluster", true);
        until_all(&daemons, "state", "up");
    }
    writer.start(150);
    assert_eq!(writer.finish().await, 0);
    assert!(writer.acknowledged.len() >= 300);
    writer.check_every_replica().await;
}

/// The interval and the grace are the defaults, since TCP's pauses do not scale with them. Each
/// phase has its own hosts, so that they run at once.
#[test]
fn a_cut_shorter_than_the_grace_only_delays_a_write_at_any_phase_of_the_pings() {
    const CUT: Duration = Duration::from_secs(18);
    let cut_after = |phase: Duration| {
        let Some(hosts) = Hosts::new() else { return };
        let daemons =
            on_hosts(&hosts, "--replicas 2 --osd-heartbeat-interval 6 --osd-heartbeat-grace 20");
        let mut writer = Writer::new(&daemons);
        writer.start(HOSTS);
        assert_eq!(block_on(writer.finish()), 0);
        let round_trip = || daemons[0].peer(2)["cluster"]["round_trip_ms"].take();
        let before = round_trip();
        until("a ping is answered", || round_trip() != before);
        std::thread::sleep(phase);

        hosts.plug(2, "cluster", false);
        writer.start(HOSTS);
        std::thread::sleep(CUT);
        hosts.plug(2, "cluster", true);
        assert_eq!(block_on(writer.finish()), 0, "{phase:?} after a ping");
        // A verdict that is still to come would come before this answer.
        let before = round_trip();
        until("a ping is answered again", || round_trip() != before);
        for (daemon, other) in pairs(&daemons) {
            assert_eq!(daemon.peer(other)["failures"], 0, "{phase:?} after a ping");
        }
        block_on(writer.check_every_replica());
    };
    std::thread::scope(|scope| {
        for millis in [0, 1000, 2000, 3000, 4000, 5000, 5800] {
            scope.spawn(move || cut_after(Duration::from_millis(millis)));
        }
    });
}

#[test]
fn a_cut_or_a_path_that_drops_large_frames_is_named_by_its_network() {
    let Some(hosts) = Hosts::new() else { return };
    let daemons = on_hosts(&hosts, "");
    let until_fails = |network: &str| {
        until("it is down", || daemons[0].peer(2)["state"] == "down");
        assert_eq!(daemons[0].peer(2)["failing"], json!([network]));
        assert_eq!(daemons[0].peer(1)["failures"], 0);
    };
    for network in ["cluster", "public"] {
        hosts.plug(2, network, false);
        until_fails(network);
        let line = format!("osd.2 is down: no heartbeat on the {network} network");
        until("it is logged", || daemons[0].log().contains(&line));
        hosts.plug(2, network, true);
        until_all(&daemons, "state", "up");
    }
    hosts.limit_frames(2, "cluster", 1000);
    until_fails("cluster");
}

#[test]
fn a_frozen_peer_is_down_until_it_thaws_and_accuses_nobody() {
    let daemons = on_loopback(2, "");
    daemons[1].process.signal(Signal::STOP);
    until("it is down", || daemons[0].peer(1)["state"] == "down");
    assert_eq!(daemons[0].peer(1)["failing"], json!(["public", "cluster"]));
    daemons[1].process.signal(Signal::CONT);
    until_all(&daemons, "state", "up");
    assert_eq!([&daemons[0].peer(1)["failures"], &daemons[1].peer(0)["failures"]], [1, 0]);

    let entries = daemons[0].admin("dump_osd_network")["entries"].take();
    assert_eq!(entries.as_array().unwrap().len(), 2);
    assert!(
        entries[0]["max"]["1min"].as_f64() > Some(1000.0)
            && entries[0]["min"]["1min"].as_f64() < Some(1000.0)
    );
    assert_eq!(daemons[0].admin("dump_osd_network 1000000")["entries"], json!([]));
}

#[tokio::test]
async fn a_dead_peer_is_down_without_the_grace_and_is_followed_through_its_restart() {
    let patient = [("osd_heartbeat_interval", "1000"), ("osd_heartbeat_grace", "10000")];
    let config =
        patient.iter().try_fold(Config::new(), |it, (name, value)| it.with(name, value)).unwrap();
    let ((tell, told), ignore) = (mpsc::channel(), |_: &Connection, _| ());
    let osd =
        Network::new(&config).unwrap().osd(0).on_peer_event(move |_, event| _ = tell.send(event));
    let osd = osd.start(ignore, ignore).await.unwrap();
    let next = || told.recv_timeout(PATIENCE).unwrap();

    let addr = free_addr("127.0.0.1");
    let peer = osd.add_peer(1, addr.into()).unwrap();
    let mut addrs = Vec::new();
    for _ in 0..2 {
        while !matches!(
            next(),
            PeerEvent::Down { cause: Cause::Refused, networks: Networks::Both, .. }
        ) {}
        let _daemon = Daemon::start(&format!("-i 1 --public-addr {addr}"));
        assert_eq!(next(), PeerEvent::Up);
        peer.connection().unwrap().ready().await.unwrap();
        addrs.push(peer.addrs().unwrap());
    }
    assert_ne!(addrs[0], addrs[1]);
    osd.remove_peer(1);
    assert!(osd.peers().is_empty() && peer.connection().is_none() && !peer.is_up());
    osd.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_osd_that_claims_the_address_of_another_gets_no_session_there() {
    let daemon = Daemon::start("-i 1");
    let network = Network::new(&Config::new()).unwrap();
    let osd = network.osd(0).start(|_: &Connection, _| (), |_: &Connection, _| ()).await.unwrap();
    let peer = osd.add_peer(1, daemon.addr).unwrap();
    until("its addresses are known", || peer.addrs().is_some());

    let rig = Rig::posix("127.0.0.1");
    let impostor = rig.osd(7).posing_as(peer.addrs().unwrap().cluster).start();
    let _claim = impostor.connection(EntityType::OSD, osd.addrs().cluster);
    impostor.event(Event::is_final).await;
    let connection = peer.connection().unwrap();
    connection.ready().await.unwrap();
    assert_eq!(connection.peer_name(), Some(EntityName::osd(1)));
}

#[tokio::test]
async fn a_full_throttle_delays_no_heartbeat() {
    let config = Config::new().with("osd_client_message_cap", "1").unwrap();
    let (network, (handler, _never_read)) = (Network::new(&config).unwrap(), Inbox::new());
    let osd = network.osd(1).start(handler, |_: &Connection, _| ()).await.unwrap();
    let watcher = Daemon::start(&format!("{BRISK} --peer 1={}", osd.addrs().public));
    until("it is up", || watcher.peer(1)["state"] == "up");

    let client = network.messenger(EntityName::client(1)).build(|_: &Connection, _| ());
    let connection = client.connection(EntityType::OSD, osd.addrs().public);
    while connection.try_send(message(0, 1 << 20)).is_ok() {}
    until("the throttle is full", || osd.public().count(Counter::ThrottleWaits) > 0);
    let mut replies = std::collections::HashSet::new();
    until("heartbeats go on", || {
        replies.insert(watcher.peer(1)["public"]["round_trip_ms"].to_string());
        replies.len() > 25
    });
    assert_eq!(watcher.peer(1)["failures"], 0);
}

/// `SOAK_SECONDS` sets its length, and shortens the grace to 0.5 s.
#[test]
fn a_saturating_load_brings_no_false_report() {
    let soak = std::env::var("SOAK_SECONDS").ok();
    let grace = if soak.is_some() { "--osd-heartbeat-grace 0.5" } else { "" };
    let (daemons, seconds) =
        (on_loopback(3, &format!("--replicas 2 {grace}")), soak.unwrap_or("5".into()));
    let workloads =
        ["--size 4K --depth 64 --connections 8", "--size 4M --depth 8", "--size 64K --op mixed"];
    let start = |(daemon, workload): (&Daemon, &str)| {
        let flags = format!("--addr {} --seconds {seconds} {workload}", daemon.addr);
        Process::spawn(command("bench-osd", &flags).stdout(Stdio::null()))
    };
    let loads: Vec<_> = daemons.iter().zip(workloads).map(start).collect();
    std::thread::sleep(Duration::from_secs(seconds.parse().unwrap()));
    loads.into_iter().for_each(|mut load| assert!(load.wait().success()));
    pairs(&daemons).for_each(|(daemon, other)| assert_eq!(daemon.peer(other)["failures"], 0));

    let slowest =
        |it: &Daemon| it.admin("dump_osd_network")["entries"][0]["max"]["15min"].as_f64().unwrap();
    println!("the slowest round trip: {} ms", daemons.iter().map(slowest).fold(0.0, f64::max));
    let frozen_at = Instant::now();
    daemons[1].process.signal(Signal::STOP);
    until("it is down", || daemons[0].peer(1)["state"] == "down");
    println!("a frozen peer was reported after {:.2?}", frozen_at.elapsed());
}

#[tokio::test]
async fn replicas_use_the_keyring_and_a_write_fails_while_one_is_missing() {
    let entries = [
        ["osd.0", AES_KEY, "allow *"],
        ["osd.1", OTHER_KEY, "allow *"],
        ["client.admin", AES_KEY, "allow *"],
    ];
    let file = keyring(&entries);
    let keys = format!("--keyring {} --ms-cluster-mode secure", file.path().display());
    let mut daemons = on_loopback(2, &format!("--replicas 1 --dispatch queued {keys}"));
    daemons[0].bench(&format!("--verify --ops 500 {keys}"));
    daemons.remove(1).stop();
    fails(
        "bench-osd",
        &format!("--addr {} --ops 5 {keys}", daemons[0].addr),
        1,
        "a replica is down",
    );
}

#[test]
fn a_wrong_peer_is_explained() {
    fails("osd-netd", "--peer 127.0.0.1:1", 2, "as in 1=192.0.2.2:6800");
    fails("osd-netd", "--peer 1=127.0.0.1:1 --peer 1=127.0.0.1:2", 2, "two addresses");
    fails("osd-netd", "--peer 1=127.0.0.1:1 --replicas 2", 2, "copies on other daemons");
    let other = Daemon::start("-i 7");
    let daemon = Daemon::start(&format!("--peer 1={}", other.addr));
    until("it says why", || daemon.peer(1)["reason"].as_str().unwrap().contains("is osd.7"));
    assert_eq!(daemon.admin("peer rm 1")["removed"], 1);
    assert_eq!(daemon.admin("peers")["peers"], json!([]));
    assert_eq!(daemon.admin("peer add 1")["error"], "usage: peer add <osd> <addr>");
}
