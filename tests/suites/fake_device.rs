//! RDMA faults whose order of events matters, on the fake device.

use std::net::TcpListener;
use std::time::Duration;

use bytes::Bytes;
use osd_net::{Connection, Counter, EntityType, Error, Event, Policy, Transport};
use osd_net_msgr::wire::banner::{REVISION_1, UPGRADE};
use osd_net_msgr::wire::control::Control;
use osd_net_msgr::wire::upgrade::{Upgrade, Verb};
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::fake::{Card, Fabric};
use osd_net_tests::numbered::{expect, message, send, stream};
use osd_net_tests::raw::RawPeer;
use osd_net_tests::rig::{Node, Plan, Rig};
use osd_net_tests::wait::{soon, until};

const LOOPBACK: &str = "127.0.0.1";
const MIB: usize = 1 << 20;

fn host(fabric: &Fabric, card: Card, adjust: impl FnOnce(&mut Settings)) -> Rig {
    let mut settings = Settings::default();
    adjust(&mut settings);
    Rig::rdma(LOOPBACK, fabric.host([card]), settings)
}

fn usual_host(fabric: &Fabric) -> Rig {
    host(fabric, Card::default(), |_| ())
}

fn mixed_len(n: u64) -> usize {
    [10, 4096, 40_000, 300_000][n as usize % 4]
}

fn hasty(plan: Plan<'_>) -> Plan<'_> {
    plan.set(|it| it.upgrade_timeout = Duration::from_millis(300))
}

/// Connects, and checks that the connection works over TCP and says why.
async fn expect_fallback(client: &Node, server: &Node, why: &str) -> Connection {
    let connection = client.connect(EntityType::OSD, server.addr()).await.unwrap();
    let reason = connection.fallback_reason().unwrap();
    assert!(connection.transport() == Transport::Tcp && reason.contains(why), "{reason}");
    assert!(client.count(Counter::RdmaFallbacks) > 0);
    stream(&connection, server, 0..8, mixed_len).await;
    connection
}

#[tokio::test]
async fn the_poller_has_its_own_name_though_a_worker_starts_it_and_is_joined_at_the_end() {
    let threads = || {
        let tasks = procfs::process::Process::myself().unwrap().tasks().unwrap();
        tasks
            .filter_map(|task| task.ok()?.stat().ok())
            .map(|it| (it.pid, it.comm))
            .collect::<Vec<_>>()
    };
    let is_poller =
        |tid: i32| osd_net_msgr::thread::look_at(tid).map(|(role, _)| role) == Some("rdma-poller");
    let fabric = Fabric::new(1);
    let server = usual_host(&fabric).osd(0).listen().await;
    // A messenger that never binds first needs the dispatcher on a worker, in mid-handshake.
    let rig = host(&fabric, Card::default(), |it| it.pollers = 2);
    let client = rig.client().start();
    rig.connect(&client, &server).await;

    // Other tests' pollers come and go meanwhile, so the names may have numbers.
    let pollers: Vec<_> = threads().into_iter().filter(|(tid, _)| is_poller(*tid)).collect();
    assert!(
        pollers.len() >= 3 && pollers.iter().all(|(_, name)| name.starts_with("rdma-polling")),
        "{pollers:?}"
    );
    drop((client, server, rig));
    assert_eq!(fabric.open_devices(), 0, "a thread still holds its device");
}

#[tokio::test]
async fn a_queue_pair_that_cannot_be_made_affects_only_its_connection() {
    let fabric = Fabric::new(2);
    let rig = usual_host(&fabric);
    let (_first, working, server) = rig.pair(rig.client(), rig.osd(0)).await;
    fabric.set(|it| it.refuse_pairs = true);
    let second = rig.client().start();
    let fallen_back = expect_fallback(&second, &server, "cannot make a queue pair").await;
    stream(&working, &server, 0..8, mixed_len).await;
    assert_eq!(working.transport(), Transport::Rdma);

    fabric.set(|it| it.refuse_pairs = false);
    until("it moves after all", || fallen_back.transport() == Transport::Rdma);
    assert_eq!(fallen_back.fallback_reason(), None);
    stream(&fallen_back, &server, 0..8, mixed_len).await;
}

#[tokio::test]
async fn a_tcp_only_peer_and_a_fabric_that_drops_rdma_both_fall_back() {
    let fabric = Fabric::new(3);
    let rig = usual_host(&fabric);
    let client = hasty(rig.client()).start();
    expect_fallback(&client, &Rig::posix(LOOPBACK).osd(0).listen().await, "offers only TCP").await;
    fabric.set(|it| it.black_hole = true);
    expect_fallback(&client, &rig.osd(0).listen().await, "though TCP works").await;
}

#[tokio::test]
async fn when_rdma_is_required_no_message_crosses_over_tcp() {
    let fabric = Fabric::new(4);
    let rig = usual_host(&fabric);
    let server = rig.osd(0).set(|it| it.require_fabric = true).listen().await;
    fabric.set(|it| it.black_hole = true);
    for (client, why) in [
        (Rig::posix(LOOPBACK).client().start(), "offers only TCP"),
        (hasty(rig.client()).start(), "RDMA is required"),
    ] {
        let connection = client.connection(EntityType::OSD, server.addr());
        let _ = connection.try_send(message(99, 10));
        let reason = soon("it ends", connection.closed()).await.to_string();
        assert!(reason.contains(why), "{reason}");
    }
    server.event(Event::is_final).await;

    fabric.set(|it| it.black_hole = false);
    let client = rig.client().start();
    stream(&client.connection(EntityType::OSD, server.addr()), &server, 0..8, mixed_len).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn after_churn_under_load_every_buffer_is_back() {
    for seed in 0..4 {
        let fabric = Fabric::new(seed);
        fabric.set(|it| it.late_completions = seed % 2 == 0);
        let (rig, mut rng) = (usual_host(&fabric), fastrand::Rng::with_seed(seed));
        let server = rig.osd(0).echo().listen().await;
        for _ in 0..25 {
            let client = rig.client().start();
            let connection = rig.connect(&client, &server).await;
            send(&connection, 0..40, mixed_len).await;
            expect(&client, 0..rng.u64(..40), mixed_len).await;
            if rng.bool() {
                connection.mark_down()
            } else {
                server.connections().iter().for_each(Connection::mark_down)
            }
        }
        rig.expect_all_returned();
        assert_eq!((fabric.bound_windows(), rig.device().stat(Stat::DrainTimeouts)), (0, 0));
        fabric.expect_no_violation();
    }
}

#[tokio::test]
async fn a_dead_host_does_not_slow_other_connections() {
    let fabric = Fabric::new(5);
    let rig = usual_host(&fabric);
    let patient = rig.client().set(|it| it.handshake_timeout = Duration::from_secs(3600));
    let (client, connection, server) = rig.pair(patient, rig.osd(0)).await;
    // More of them than there are workers, and none ever answers.
    let dead: Vec<_> = (0..4).map(|_| TcpListener::bind((LOOPBACK, 0)).unwrap()).collect();
    let stuck: Vec<_> = dead
        .iter()
        .map(|it| client.connection(EntityType::OSD, it.local_addr().unwrap().into()))
        .collect();
    // And some whose TCP works, but whose card the fabric can't find.
    let ip = [127, 0, 0, 9].into();
    fabric.set(|it| it.dead_host = Some(ip));
    let unfindable = host(&fabric, Card { name: "dead", ip, ..Card::default() }, |_| ());
    let dialers: Vec<_> = (0..4).map(|_| unfindable.client().start()).collect();
    dialers.iter().for_each(|it| drop(it.connection(EntityType::OSD, server.addr())));
    until("they are being connected", || rig.device().queue_pairs >= 6);

    stream(&connection, &server, 0..100, mixed_len).await;
    rig.connect(&client, &rig.osd(1).listen().await).await;
    fabric.set(|it| it.dead_host = None);
    assert!(stuck.iter().all(|it| it.peer_name().is_none() && !it.is_closed()));
}

#[tokio::test]
async fn a_handler_that_keeps_every_payload_starves_nobody() {
    let fabric = Fabric::new(6);
    let (sender, rig) =
        (usual_host(&fabric), host(&fabric, Card::default(), |it| it.pinned_bytes = 4 * MIB));
    let (_client, connection, server) = rig.pair(sender.client(), rig.osd(0)).await;
    // Nobody reads the inbox, so it keeps ten times what is registered.
    send(&connection, 0..80, |n| [MIB, 10_000][n as usize % 2]).await;
    soon("all are taken", connection.close()).await.unwrap();
    assert!(rig.device().stat(Stat::BulkBytesCopied) > 30 << 20);
    expect(&server, 0..80, |n| [MIB, 10_000][n as usize % 2]).await;
    fabric.expect_no_violation();
}

#[tokio::test]
async fn pinned_memory_stays_fixed_and_peers_beyond_it_use_tcp() {
    let fabric = Fabric::new(7);
    let (others, rig) =
        (usual_host(&fabric), host(&fabric, Card { pinnable: 2 * MIB, ..Card::default() }, |_| ()));
    let server = rig.osd(0).listen().await;
    let pinned = rig.device().pinned_bytes;
    assert!((MIB..=2 * MIB).contains(&pinned));
    let (buffers, mut clients, mut on_rdma) = (rig.device().receive_buffers, Vec::new(), 0);
    for _ in 0..buffers / 4 {
        clients.push(others.client().start());
        let connection = clients.last().unwrap().connect(EntityType::OSD, server.addr()).await;
        on_rdma += usize::from(connection.unwrap().transport() == Transport::Rdma);
    }
    // Each takes four buffers, and a quarter of all may be lent to the busy ones.
    assert!(on_rdma >= buffers * 3 / 16, "{on_rdma} peers on {buffers} buffers");
    expect_fallback(&others.client().start(), &server, "raise ms_async_rdma_pinned_bytes").await;
    assert_eq!(rig.device().pinned_bytes, pinned);
    fabric.expect_no_violation();
}

#[tokio::test]
async fn a_busy_peer_gets_the_credits_that_an_idle_one_borrowed() {
    let fabric = Fabric::new(8);
    let (others, rig) =
        (usual_host(&fabric), host(&fabric, Card::default(), |it| it.pinned_bytes = 4 * MIB));
    let (_first, idle, server) = rig.pair(others.client(), rig.osd(0)).await;
    let all_lent = |peers: usize| {
        rig.device().credits_promised == 4 * peers + rig.device().receive_buffers / 4
    };
    let mut rounds = 0..100_000;
    while !all_lent(1) {
        stream(&idle, &server, 0..200, |_| 40_000).await;
        rounds.next().unwrap();
    }
    let second = others.client().start();
    let busy = others.connect(&second, &server).await;
    while rig.device().stat(Stat::CreditsRecalled) == 0 || !all_lent(2) {
        stream(&busy, &server, 0..200, |_| 40_000).await;
        rounds.next().unwrap();
    }
    stream(&idle, &server, 0..200, |_| 40_000).await;
    fabric.expect_no_violation();
}

#[tokio::test]
async fn a_queue_of_depth_4_with_late_completions_never_overflows() {
    for seed in 0..10 {
        let fabric = Fabric::new(seed);
        fabric.set(|it| it.late_completions = true);
        let rig = host(&fabric, Card::default(), |it| it.send_queue_depth = 4);
        let (client, connection, _server) = rig.pair(rig.client(), rig.osd(0).echo()).await;
        stream(&connection, &client, 0..200, mixed_len).await;
        fabric.expect_no_violation();
    }
}

#[tokio::test]
async fn teardown_ends_by_its_deadline_when_no_flush_or_event_comes() {
    let fabric = Fabric::new(9);
    let rig = usual_host(&fabric);
    let (_client, connection, _server) = rig.pair(rig.client(), rig.osd(0)).await;
    fabric.set(|it| it.mute_flushes = true);
    connection.mark_down();
    rig.expect_all_returned();
    assert_eq!(rig.device().stat(Stat::DrainTimeouts), 2);
}

#[tokio::test]
async fn peers_with_different_mtus_agree_on_the_smaller() {
    let fabric = Fabric::new(10);
    let (large, small) =
        (usual_host(&fabric), host(&fabric, Card { mtu: 1024, ..Card::default() }, |_| ()));
    for (from, to) in [(&large, &small), (&small, &large)] {
        let (_client, connection, server) = from.pair(from.client(), to.osd(0)).await;
        stream(&connection, &server, 0..8, mixed_len).await;
    }
    assert_eq!(fabric.connected_mtus(), [1024; 4]);
    fabric.expect_no_violation();
}

#[tokio::test]
async fn a_stale_answer_does_not_configure_a_newer_queue_pair() {
    let fabric = Fabric::new(11);
    let (client, listener) =
        (usual_host(&fabric).client().start(), TcpListener::bind((LOOPBACK, 0)).unwrap());
    let connection = client.connection(EntityType::OSD, listener.local_addr().unwrap().into());
    let mut peer = RawPeer::server(listener.accept().unwrap().0, REVISION_1 | UPGRADE);
    let hear_offer = |peer: &mut RawPeer| match peer.control() {
        Control::Upgrade { step: Upgrade { attempt, verb: Verb::Offer(endpoint) } } => {
            (attempt, endpoint)
        }
        other => panic!("expected an offer, got {other:?}"),
    };
    let say = |peer: &mut RawPeer, attempt, verb| {
        peer.send(Control::Upgrade { step: Upgrade { attempt, verb } })
    };

    let (first, endpoint): (_, Bytes) = hear_offer(&mut peer);
    say(&mut peer, first, Verb::Decline("not now".into()));
    let (second, _) = hear_offer(&mut peer);
    say(&mut peer, first, Verb::Answer(endpoint));
    // Had the stale one been taken, this would be ignored, and its fault never reported.
    say(&mut peer, second, Verb::Answer(Bytes::new()));
    assert!(
        matches!(peer.control(), Control::Upgrade { step: Upgrade { verb: Verb::Decline(why), .. } } if why.contains("too soon"))
    );
    assert!(fabric.connected_mtus().is_empty());

    let (third, _) = hear_offer(&mut peer);
    say(&mut peer, third, Verb::Decline("\x1b[2J\n".into()));
    until("the reason is text", || {
        connection.fallback_reason().is_some_and(|it| it == "the peer declined: ?[2J?")
    });
}

#[tokio::test]
async fn a_peer_that_keeps_asking_to_move_or_never_moves_is_dropped() {
    let fabric = Fabric::new(17);
    let rig = usual_host(&fabric);
    let connect = |server: &Node| {
        let stream = std::net::TcpStream::connect(server.addr().socket()).unwrap();
        RawPeer::greet(stream, EntityType::CLIENT, REVISION_1 | UPGRADE).begin(server.addr())
    };
    let server = rig.osd(0).listen().await;
    let mut pest = connect(&server);
    (0..100).for_each(|attempt| {
        pest.send(Control::Upgrade { step: Upgrade { attempt, verb: Verb::Unknown } })
    });
    assert!(matches!(server.event(Event::is_final).await.1, Event::Closed(Error::Protocol(_))));

    let strict =
        rig.osd(0).set(|it| (it.require_fabric, it.idle_timeout) = (true, Duration::from_secs(1)));
    let strict = strict.listen().await;
    let mut idler = connect(&strict);
    let (connection, _) = strict.event(|_| true).await;
    until("it is dropped", || {
        idler.send(Control::Keepalive { stamp: 0 });
        connection.is_closed()
    });
    assert!(connection.closed().await.to_string().contains("move to RDMA"));
}

#[tokio::test]
async fn connect_reports_that_required_rdma_fails_though_the_session_tries_on() {
    let fabric = Fabric::new(18);
    fabric.set(|it| it.black_hole = true);
    let rig = usual_host(&fabric);
    let server = rig.osd(0).policy(Policy::stateful_server()).listen().await;
    let client = hasty(rig.client())
        .policy(Policy::lossless_client())
        .set(|it| it.require_fabric = true)
        .start();
    let error = soon("it fails", client.connect(EntityType::OSD, server.addr())).await.unwrap_err();
    assert!(error.to_string().contains("RDMA is required"), "{error}");
}

#[tokio::test]
async fn a_peer_that_dies_during_a_read_leaves_no_buffer_or_window_behind() {
    for sender_dies in [true, false] {
        let fabric = Fabric::new(12);
        let (from, to) = (usual_host(&fabric), usual_host(&fabric));
        let (client, connection, server) = from.pair(from.client(), to.osd(0)).await;
        fabric.set(|it| it.hold_reads = true);
        send(&connection, 0..4, |_| 2 * MIB).await;
        until("READs are under way", || fabric.pending_reads() > 0 && fabric.bound_windows() > 0);
        if sender_dies {
            client.crash().await
        } else {
            server.crash().await
        }
        from.expect_all_returned();
        to.expect_all_returned();
        assert_eq!(fabric.bound_windows(), 0);
        fabric.expect_no_violation();
    }
}

#[tokio::test]
async fn flushed_unsignalled_requests_are_counted_and_let_go() {
    let fabric = Fabric::new(13);
    let rig = usual_host(&fabric);
    let (_client, connection, _server) = rig.pair(rig.client(), rig.osd(0)).await;
    fabric.set(|it| it.black_hole = true);
    let sends = rig.device().stat(Stat::Sends);
    send(&connection, 0..1, |_| 1000).await;
    until("it is posted", || rig.device().stat(Stat::Sends) > sends);
    connection.mark_down();
    rig.expect_all_returned();
    assert!(rig.device().stat(Stat::FlushedUnsignalled) > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lossless_session_follows_its_port_down_and_up_and_outlives_its_device() {
    let fabric = Fabric::new(14);
    let rig = usual_host(&fabric);
    let (client, server) = (
        rig.client().policy(Policy::lossless_client()),
        rig.osd(0).policy(Policy::stateful_server()),
    );
    let (_client, connection, server) = rig.pair(client, server).await;
    let changes: [(&dyn Fn(), _); 3] = [
        (&|| fabric.set_port("fake0", false), Transport::Tcp),
        (&|| fabric.set_port("fake0", true), Transport::Rdma),
        (&|| fabric.remove("fake0"), Transport::Tcp),
    ];
    for (change, transport) in changes {
        send(&connection, 0..100, mixed_len).await;
        change();
        expect(&server, 0..100, mixed_len).await;
        until("it has moved", || connection.transport() == transport);
    }
    until("the device is closed", || fabric.open_devices() == 0);
    stream(&connection, &server, 0..8, mixed_len).await;
}

#[tokio::test]
async fn a_lossy_session_ends_with_the_cause_when_its_port_goes_down() {
    let fabric = Fabric::new(15);
    let (rig, other) =
        (usual_host(&fabric), host(&fabric, Card { name: "other", ..Card::default() }, |_| ()));
    let (_client, connection, _server) = rig.pair(rig.client(), other.osd(0)).await;
    fabric.set_port("fake0", false);
    let reason = soon("it ends", connection.closed()).await;
    assert!(matches!(&reason, Error::Rdma(why) if why.contains("port 1 went down")), "{reason}");
}

#[tokio::test]
async fn strangers_in_ceph_s_dialect_are_capped_and_can_be_shut_out() {
    use std::io::{Read, Write};
    let line = b"0000:00000011:00000001:00000000:00000000000000000000ffff7f000001\0";
    let knock = |server: &Node| {
        let mut stream = std::net::TcpStream::connect(server.addr().socket()).unwrap();
        stream.write_all(line).unwrap();
        let mut answer = [0; 65];
        (
            stream.read_exact(&mut answer).is_ok() && osd_net_rdma::Line::parse(&answer).is_some(),
            stream,
        )
    };
    let fabric = Fabric::new(16);
    let rig = usual_host(&fabric);
    let server = rig.osd(0).set(|it| it.max_dialect_handshakes = 2).listen().await;
    let strangers = [(); 3].map(|()| knock(&server));
    assert_eq!(strangers.each_ref().map(|(answered, _)| *answered), [true, true, false]);
    assert_eq!(rig.device().queue_pairs, 2);
    until("it is counted", || server.count(Counter::OverLimit) == 1);
    drop(strangers);
    rig.expect_all_returned();

    let closed = host(&fabric, Card::default(), |it| it.ceph_peers = false);
    assert!(!knock(&closed.osd(0).listen().await).0);
    assert_eq!(closed.device().queue_pairs, 0);
    fabric.expect_no_violation();
}
