//! Tests heartbeats and replication between standalone daemons, over TCP.

use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Request, Requests};
use osd_net::{
    Cause, Config, Connection, EntityName, EntityType, Event, Inbox, Message, Network, Networks,
    Peer, PeerEvent, Received,
};
use osd_net_tests::daemon::{Daemon, command, count, fails};
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::{Process, free_addr};
use osd_net_tests::namespaces::{HOSTS, Hosts};
use osd_net_tests::osd::start_without_store;
use osd_net_tests::replicas::{Writer, add_as_peers, pairs, until_all};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::{WAIT_TIMEOUT, block_on, until, with_timeout};
use rustix::process::Signal;
use serde_json::json;

/// The grace is long enough for a busy machine. `make soak` shortens it to 0.5 s.
const FAST_HEARTBEATS: &str = "--osd-heartbeat-interval 0.1 --osd-heartbeat-grace 2";

/// Starts `count` daemons on loopback, and waits until they are all peers and up.
fn start_on_loopback(count: usize, flags: &str) -> Vec<Daemon> {
    let daemons: Vec<_> =
        (0..count).map(|id| Daemon::start(&format!("-i {id} {FAST_HEARTBEATS} {flags}"))).collect();
    add_as_peers(&daemons);
    daemons
}

/// Starts a daemon in each network namespace, and waits until they are all up. They all get the
/// same list of peers, as an operator would give it.
fn start_on_hosts(hosts: &Hosts, flags: &str) -> Vec<Daemon> {
    let peers: String =
        (0..HOSTS).map(|id| format!(" --peer {id}=192.0.2.{}:6800", id + 1)).collect();
    let start = |id| {
        let addrs = format!("--public-addr 192.0.2.{0}:6800 --cluster-addr 198.51.100.{0}", id + 1);
        let flags = format!(
            "-i {id} {addrs} {peers} --auth-service-required none {FAST_HEARTBEATS} {flags}"
        );
        Daemon::start_under(&hosts.exec(id), &flags)
    };
    let daemons: Vec<_> = (0..HOSTS).map(start).collect();
    until_all(&daemons, "state", "up");
    daemons
}

#[tokio::test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
async fn acknowledged_writes_are_on_every_replica_after_link_cuts() {
    let hosts = Hosts::new();
    let daemons = start_on_hosts(&hosts, "--replicas 2");
    let mut writer = Writer::new(&daemons);
    for host in 0..HOSTS {
        // The sessions survive a cut that is too short for the heartbeats to detect.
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

/// This test uses the default interval and grace, since TCP's retransmission timeouts do not scale
/// with them. Each phase has its own hosts, so that all phases run in parallel.
#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_cut_shorter_than_the_grace_only_delays_a_write_at_any_phase_of_the_pings() {
    const CUT: Duration = Duration::from_secs(18);
    let cut_after = |phase: Duration| {
        let hosts = Hosts::new();
        let daemons = start_on_hosts(
            &hosts,
            "--replicas 2 --osd-heartbeat-interval 6 --osd-heartbeat-grace 20",
        );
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
        // If the peer were still going to be reported down, that would happen before this reply.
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
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_cut_or_a_path_that_drops_large_frames_is_named_by_its_network() {
    let hosts = Hosts::new();
    let daemons = start_on_hosts(&hosts, "");
    let until_fails = |network: &str| {
        until("the peer is down", || daemons[0].peer(2)["state"] == "down");
        assert_eq!(daemons[0].peer(2)["failing"], json!([network]));
        assert_eq!(daemons[0].peer(1)["failures"], 0);
    };
    for network in ["cluster", "public"] {
        hosts.plug(2, network, false);
        until_fails(network);
        let line = format!("osd.2 is down: no heartbeat on the {network} network");
        until("the failure is logged", || daemons[0].log().contains(&line));
        hosts.plug(2, network, true);
        until_all(&daemons, "state", "up");
    }
    hosts.limit_frames(2, "cluster", 1000);
    until_fails("cluster");
}

#[test]
fn a_stopped_peer_is_down_until_it_continues_and_then_reports_no_failure() {
    let daemons = start_on_loopback(2, "");
    daemons[1].process.signal(Signal::STOP);
    until("the peer is down", || daemons[0].peer(1)["state"] == "down");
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
    let slow_heartbeats = [("osd_heartbeat_interval", "1000"), ("osd_heartbeat_grace", "10000")];
    let config = slow_heartbeats
        .iter()
        .try_fold(Config::new(), |it, (name, value)| it.with(name, value))
        .unwrap();
    let (event_sender, events) = mpsc::channel();
    let osd = Network::new(&config)
        .unwrap()
        .osd(0)
        .on_peer_event(move |_, event| _ = event_sender.send(event));
    let osd = start_without_store(osd, ()).await;
    let next = || events.recv_timeout(WAIT_TIMEOUT).unwrap();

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
    assert!(osd.handle().peers().is_empty() && peer.connection().is_none() && !peer.is_up());
    osd.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_osd_that_claims_the_address_of_another_gets_no_session_there() {
    let daemon = Daemon::start("-i 1");
    let network = Network::new(&Config::new()).unwrap();
    let osd = start_without_store(network.osd(0), ()).await;
    let peer = osd.add_peer(1, daemon.addr).unwrap();
    until("the peer's addresses are known", || peer.addrs().is_some());

    let rig = Rig::posix("127.0.0.1");
    let impostor = rig.osd(7).with_my_addr(peer.addrs().unwrap().cluster).start();
    let _claim = impostor.connection(EntityType::OSD, osd.addrs().cluster);
    impostor.event(Event::is_final).await;
    let connection = peer.connection().unwrap();
    connection.ready().await.unwrap();
    assert_eq!(connection.peer_name(), Some(EntityName::osd(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cluster_handler_hears_only_from_osds() {
    let (network, (handler, inbox)) = (Network::new(&Config::new()).unwrap(), Inbox::new());
    let osd = start_without_store(network.osd(0), handler).await;
    let rig = Rig::posix("127.0.0.1");
    let (client, other_osd) = (rig.client().start(), rig.osd(1).start());
    let _ = client.connection(EntityType::OSD, osd.addrs().cluster).try_send(Message::new(112));
    client.event(Event::is_final).await;
    let _session = other_osd.connection(EntityType::OSD, osd.addrs().cluster);
    let first = with_timeout("an event arrives", inbox.recv()).await.unwrap();
    assert!(matches!(&first, Received::Event(from, _) if from.peer_type() == EntityType::OSD));
}

#[tokio::test]
async fn a_full_throttle_delays_no_heartbeat() {
    let config = Config::new().with("osd_client_message_cap", "1").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("asok");
    let config = config.with("admin_socket", socket.to_str().unwrap()).unwrap();
    let (network, (queue, _never_read)) = (Network::new(&config).unwrap(), mpsc::channel());
    let builder = network.osd(1);
    let clients = Requests::new(&builder.handle(), move |it: Request| _ = queue.send(it));
    let osd = builder.start(clients, ()).await.unwrap();
    let pinging_daemon =
        Daemon::start(&format!("{FAST_HEARTBEATS} --peer 1={}", osd.addrs().public));
    until("the peer is up", || pinging_daemon.peer(1)["state"] == "up");

    let client = network.messenger(EntityName::client(1)).build(|_: &Connection, _| ());
    let connection = client.connection(EntityType::OSD, osd.addrs().public);
    let write =
        OsdOp::with_operations(1, "object", [Operation::write_full(vec![0; 1 << 20])]).encode();
    while connection.try_send(write.clone()).is_ok() {}
    until("the throttle is full", || count(&socket, "msgr_throttle_waits") > 0);
    let mut replies = std::collections::HashSet::new();
    until("heartbeats go on", || {
        replies.insert(pinging_daemon.peer(1)["public"]["round_trip_ms"].to_string());
        replies.len() > 25
    });
    assert_eq!(pinging_daemon.peer(1)["failures"], 0);
}

/// If `SOAK_SECONDS` is set, it gives the length of the load, and the grace is only 0.5 s.
#[test]
fn a_saturating_load_causes_no_false_failure_report() {
    let soak = std::env::var("SOAK_SECONDS").ok();
    let grace = if soak.is_some() { "--osd-heartbeat-grace 0.5" } else { "" };
    let (daemons, seconds) =
        (start_on_loopback(3, &format!("--replicas 2 {grace}")), soak.unwrap_or("5".into()));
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
    let stopped_at = Instant::now();
    daemons[1].process.signal(Signal::STOP);
    until("the peer is down", || daemons[0].peer(1)["state"] == "down");
    println!("a stopped peer was reported after {:.2?}", stopped_at.elapsed());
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
    let mut daemons = start_on_loopback(2, &format!("--replicas 1 --dispatch queued {keys}"));
    daemons[0].bench(&format!("--verify --ops 500 {keys}"));
    daemons.remove(1).stop();
    fails(
        "bench-osd",
        &format!("--addr {} --ops 5 {keys}", daemons[0].addr),
        1,
        "a replica is down",
    );
}

#[tokio::test]
async fn the_peers_after_an_id_wrap_around_and_leave_that_id_out() {
    let network = Network::new(&Config::new()).unwrap();
    let osd = start_without_store(network.osd(4), ()).await;
    for id in [9, 0, u32::MAX, 5] {
        osd.add_peer(id, free_addr("127.0.0.1").into()).unwrap();
    }
    let after =
        |id, count| osd.handle().peers_after(id, count).iter().map(Peer::id).collect::<Vec<_>>();
    assert_eq!(after(4, 2), [5, 9]);
    assert_eq!(after(9, 10), [u32::MAX, 0, 5]);
    assert_eq!(after(u32::MAX, 1), [0]);
    assert!(after(4, 0).is_empty());
}

/// A replica's copy is encoded anew, so it can be longer than the request that the client sent.
#[tokio::test]
async fn a_write_whose_copy_is_too_large_is_not_applied_and_leaves_the_session_up() {
    const MAX_MESSAGE_SIZE: usize = 64 << 10;
    let flags = format!("--replicas 1 --ms-max-message-size {MAX_MESSAGE_SIZE}");
    let daemons = start_on_loopback(2, &flags);
    let (network, (handler, inbox)) = (Network::new(&Config::new()).unwrap(), Inbox::new());
    let client = network.messenger(EntityName::client(1)).build(handler);
    let connection = client.connect(EntityType::OSD, daemons[0].addr).await.unwrap();
    let reply_to = async |request: Message| {
        connection.send(request).await.unwrap();
        loop {
            let received = tokio::time::timeout(WAIT_TIMEOUT, inbox.recv()).await.unwrap();
            if let Received::Message(_, reply) = received.unwrap() {
                return OsdOpReply::decode(reply).unwrap();
            }
        }
    };
    let write =
        |len| OsdOp::with_operations(1, "object", [Operation::write_full(vec![1; len])]).encode();
    let session_id = || {
        let dump = daemons[0].admin("messenger dump cluster");
        dump["messengers"][0]["connections"][0]["id"].as_u64().unwrap()
    };

    let max_len = MAX_MESSAGE_SIZE - write(0).front.len();
    assert_eq!(reply_to(write(max_len)).await.result(), Ok(()));
    let session_before = session_id();

    // The request id is cut out of the front, and the data grows by as much.
    const REQID: std::ops::Range<usize> = 42..63;
    let request = write(max_len + REQID.len());
    let front = [&request.front[..REQID.start - 4], &[0; 4], &request.front[REQID.end..]].concat();
    assert_eq!(reply_to(request.with_front(front)).await.result(), Err(Errno::TOO_LARGE));
    let read = OsdOp::with_operations(1, "object", [Operation::read(max_len as u64, 100)]).encode();
    let beyond_first_write = reply_to(read).await;
    assert_eq!(beyond_first_write.encode().data.len(), 0);
    assert_eq!(reply_to(write(1)).await.result(), Ok(()));
    assert_eq!(session_id(), session_before);
}

#[test]
fn a_wrong_peer_is_explained() {
    fails("osd-netd", "--peer 127.0.0.1:1", 2, "as in 1=192.0.2.2:6800");
    fails("osd-netd", "--peer 1=127.0.0.1:1 --peer 1=127.0.0.1:2", 2, "two addresses");
    fails("osd-netd", "--peer 1=127.0.0.1:1 --replicas 2", 2, "copies on other daemons");
    let other = Daemon::start("-i 7");
    let daemon = Daemon::start(&format!("--peer 1={}", other.addr));
    until("`peers` gives the reason", || {
        daemon.peer(1)["reason"].as_str().unwrap().contains("is osd.7")
    });
    assert_eq!(daemon.admin("peer rm 1")["removed"], 1);
    assert_eq!(daemon.admin("peers")["peers"], json!([]));
    assert_eq!(daemon.admin("peer add 1")["error"], "usage: peer add <osd> <addr>");
}
