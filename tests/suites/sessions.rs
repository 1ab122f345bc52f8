//! Sessions over real sockets, most of them through a proxy that damages their links.

use std::time::Duration;

use osd_net::{Counter, EntityType, Error, Event, Message, Policy, Priority, Received};
use osd_net_tests::numbered::{expect, message, send, stream};
use osd_net_tests::proxy::{Damage, Fault, Proxy};
use osd_net_tests::rig::{Node, NodeBuilder, Rig};
use osd_net_tests::wait::{until, with_timeout};

const LOOPBACK: &str = "127.0.0.1";

async fn lossless_pair(
    rig: &Rig,
    adjust: impl Fn(NodeBuilder<'_>) -> NodeBuilder<'_>,
) -> (Node, Node) {
    let client = adjust(rig.client().policy(Policy::lossless_client())).start();
    (client, adjust(rig.osd(0).policy(Policy::stateful_server())).echo().listen().await)
}

fn with_short_timeouts(builder: NodeBuilder<'_>) -> NodeBuilder<'_> {
    builder.set(|it| {
        (it.handshake_timeout, it.frame_timeout) =
            (Duration::from_millis(100), Duration::from_millis(100));
        it.keepalive_interval = Duration::from_millis(50);
    })
}

/// Repeats a short exchange, and damages every `step`th byte of it in turn, in each direction. The
/// first reconnect is damaged at the same byte. The client gives up on a silent link after `idle`.
async fn damage_each_byte(damage: Damage, step: usize, idle: Duration) {
    let rig = Rig::posix(LOOPBACK);
    for towards_server in [true, false] {
        let mut tried = 0;
        for after in (0..).step_by(step) {
            let server = with_short_timeouts(rig.osd(0))
                .policy(Policy::stateful_server())
                .echo()
                .listen()
                .await;
            let client = with_short_timeouts(rig.client()).policy(Policy::lossless_client());
            let client = client.set(|it| it.idle_timeout = idle).start();
            let proxy =
                Proxy::start(server.addr(), [Fault { towards_server, after, damage }; 2]).await;
            stream(&client.connection(EntityType::OSD, proxy.addr), &client, 0..3, |_| 20).await;
            assert_eq!(server.count(Counter::Resets), 0);
            if proxy.faults_injected() == 0 {
                break;
            }
            tried = after;
        }
        assert!(tried > 500, "the exchange has only {tried} bytes");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_at_every_byte_from_either_side_loses_and_repeats_nothing() {
    damage_each_byte(Damage::Cut, 1, Duration::from_secs(60)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_at_every_byte_is_detected_and_the_session_recovers() {
    damage_each_byte(Damage::Corrupt, 1, Duration::from_secs(60)).await;
}

/// The shortest frame has 32 bytes, so a step of 25 lands in every frame.
#[tokio::test(flavor = "multi_thread")]
async fn silence_at_any_stage_causes_a_timeout_and_a_reconnect() {
    damage_each_byte(Damage::Silence, 25, Duration::from_millis(300)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_million_messages_cross_a_thousand_cuts_exactly_once_and_in_order() {
    let rig = Rig::posix(LOOPBACK);
    let client = rig
        .client()
        .policy(Policy::lossless_client())
        .set(|it| it.send_queue_bytes = 1 << 20)
        .start();
    let server = rig.osd(0).policy(Policy::stateful_server()).listen().await;
    let mut rng = fastrand::Rng::with_seed(1);
    // The messages add up to 226 MB, and these links carry at most 200 MB. So every cut happens.
    let cuts = (0..1000).map(move |_| Fault {
        towards_server: true,
        after: rng.u64(1000..200_000),
        damage: Damage::Cut,
    });
    let proxy = Proxy::start(server.addr(), cuts).await;

    let connection = client.connection(EntityType::OSD, proxy.addr);
    stream(&connection, &server, 0..1_000_000, |n| n as usize % 256).await;
    with_timeout("the close", connection.close()).await.unwrap();
    assert_eq!(proxy.faults_injected(), 1000);
    assert!(client.count(Counter::Reconnects) >= 900);
    assert!(!matches!(server.inbox.try_recv(), Some(Received::Message(..))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_closes_a_lossy_session_on_both_sides() {
    let rig = Rig::posix(LOOPBACK);
    // The server decides whether the session is lossy, whatever the client's policy is.
    let (client, server) =
        (rig.client().policy(Policy::lossless_client()).start(), rig.osd(0).listen().await);
    let proxy = Proxy::start(
        server.addr(),
        [Fault { towards_server: true, after: 2000, damage: Damage::Cut }],
    )
    .await;
    let connection = client.connect(EntityType::OSD, proxy.addr).await.unwrap();
    assert!(!connection.is_lossless());
    send(&connection, 0..1, |_| 5000).await;
    for node in [client, server] {
        assert!(matches!(node.event(Event::is_final).await.1, Event::Closed(Error::PeerClosed)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keepalives_hold_an_idle_session_open() {
    let rig = Rig::posix(LOOPBACK);
    let idle = Duration::from_millis(900);
    let (client, server) =
        lossless_pair(&rig, |builder| builder.set(|it| it.idle_timeout = idle)).await;
    let connection = rig.connect(&client, &server).await;
    let interrupted = client.event(|event| matches!(event, Event::Interrupted(_)));
    assert!(tokio::time::timeout(3 * idle, interrupted).await.is_err());
    stream(&connection, &client, 0..1, |_| 10).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stateful_server_times_out_a_client_that_does_not_reconnect() {
    let rig = Rig::posix(LOOPBACK);
    let server = rig
        .osd(0)
        .policy(Policy::stateful_server())
        .set(|it| it.idle_timeout = Duration::from_millis(300));
    let (client, _, server) =
        rig.pair(rig.client().policy(Policy::lossless_client()), server).await;
    client.crash().await;
    assert!(matches!(server.event(Event::is_final).await.1, Event::Closed(Error::TimedOut { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_peer_that_connects_is_served_after_one_reset() {
    let rig = Rig::posix(LOOPBACK);
    let peer = |id| {
        rig.osd(id)
            .policy(Policy::lossless_peer())
            .set(|it| it.max_backoff = Duration::from_secs(600))
    };
    let (a, b) = (peer(0).listen().await, peer(1).listen().await);
    let old = rig.connect(&b, &a).await;
    send(&old, 0..3, |_| 10).await;
    old.close().await.unwrap();
    let addr = b.addr();
    b.crash().await;

    let b = peer(1).listen_on(addr).await;
    let new = b.connection(EntityType::OSD, a.addr());
    new.send(message(3, 10).with_priority(Priority::HIGHEST)).await.unwrap();
    new.close().await.unwrap();
    // Despite its priority, the new session's message arrives after the old session's reset.
    expect(&a, 0..3, |_| 10).await;
    assert!(matches!(a.event(Event::is_final).await.1, Event::Reset));
    assert_eq!(a.message().await.1.tid, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn closing_fails_if_the_peer_never_acknowledges() {
    let rig = Rig::posix(LOOPBACK);
    let (client, server) = lossless_pair(&rig, |builder| {
        builder.set(|it| it.close_timeout = Duration::from_millis(200))
    })
    .await;
    let connection = rig.connect(&client, &server).await;
    server.crash().await;
    send(&connection, 0..1, |_| 10).await;
    assert!(matches!(
        with_timeout("the close", connection.close()).await,
        Err(Error::TimedOut { .. })
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_inbox_serves_by_priority_and_starves_nobody() {
    let rig = Rig::posix(LOOPBACK);
    let (_client, connection, server) = rig.pair(rig.client(), rig.osd(0)).await;
    for (priority, numbers) in [(Priority::LOW, 0..100), (Priority::HIGH, 100..200)] {
        numbers
            .for_each(|n| connection.try_send(message(n, 4096).with_priority(priority)).unwrap());
    }
    // Once the close has finished, all the messages are in the server's inbox.
    connection.close().await.unwrap();
    let mut first: Vec<Message> = Vec::new();
    while first.len() < 100 {
        first.push(server.message().await.1);
    }
    let low: Vec<_> =
        first.iter().filter(|it| it.priority == Priority::LOW).map(|it| it.tid).collect();
    assert_eq!((first[0].tid, &low[..]), (100, &[0, 1, 2, 3, 4][..]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_throttle_is_visible_and_delays_no_other_policy() {
    let rig = Rig::posix(LOOPBACK);
    let mut server = rig.osd(0).policy(Policy::stateless_server().throttle(16_000, 100));
    server.policies.set(EntityType::OSD, Policy::lossless_peer());
    let (_client, flood, server) = rig.pair(rig.client(), server).await;
    send(&flood, 0..10, |_| 4000).await;
    let held = [server.message().await, server.message().await];
    until("the third message waits", || server.count(Counter::ThrottleWaits) == 1);

    let peer = rig.osd(1).policy(Policy::lossless_peer()).start();
    stream(&rig.connect(&peer, &server).await, &server, 50..60, |_| 4000).await;
    drop(held);
    expect(&server, 2..10, |_| 4000).await;
}

#[tokio::test]
async fn a_message_for_an_inbox_that_nobody_reads_ends_its_session() {
    let (rig, (handler, inbox)) = (Rig::posix("127.0.0.1"), osd_net::Inbox::new());
    let server = rig.osd(0).policy(Policy::stateful_server()).inline(handler);
    let (client, connection, _server) =
        rig.pair(rig.client().policy(Policy::lossless_client()), server).await;
    drop(inbox);
    connection.send(message(0, 10)).await.unwrap();
    client.event(|event| matches!(event, Event::Reset)).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
async fn a_session_leaves_a_flow_that_keeps_losing_packets_and_loses_nothing() {
    let _hosts = osd_net_tests::namespaces::Hosts::with_count(0);
    let rig = Rig::posix("127.0.0.1");
    let (sender, connection, receiver) = rig.lossless_pair(&rig).await;
    let port = || osd_net_msgr::messenger::socket_addrs(&connection).map(|it| it.local.port());
    let bad_port = port().unwrap();
    osd_net_tests::lab::shell(&osd_net_tests::namespaces::input_rule(&format!(
        "tcp sport {bad_port} numgen random mod 30 0 drop"
    )));
    let (mut sent, began) = (0, std::time::Instant::now());
    while port().is_none_or(|port| port == bad_port) {
        assert!(
            began.elapsed() < osd_net_tests::wait::WAIT_TIMEOUT,
            "the session stays on its port"
        );
        for tid in sent..sent + 10 {
            connection.send(Message::new(1).with_tid(tid).with_data(vec![0; 1000])).await.unwrap();
        }
        for tid in sent..sent + 10 {
            assert_eq!(receiver.message().await.1.tid, tid);
        }
        sent += 10;
    }
    assert_eq!(sender.count(osd_net::Counter::LossyFlows), 1);
}
