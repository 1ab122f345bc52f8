//! Cases for lossless sessions: connection races, reconnects, resets and flow-control deadlocks.

use osd_net::{Connection, Counter, EntityType, Error, Event, Handler, Inbox, Message, Policy};

use crate::numbered::{expect, message, send, stream};
use crate::rig::{NodeBuilder, Rig};
use crate::wait::with_timeout;

fn peer(rig: &Rig, id: u32) -> NodeBuilder<'_> {
    rig.osd(id).policy(Policy::lossless_peer())
}

fn client(rig: &Rig) -> NodeBuilder<'_> {
    rig.client().policy(Policy::lossless_client())
}

fn server(rig: &Rig) -> NodeBuilder<'_> {
    rig.osd(0).policy(Policy::stateful_server())
}

pub(super) async fn a_connection_race_ends_with_one_session(rig: &Rig) {
    for _ in 0..10 {
        let (a, b) = (peer(rig, 0).listen().await, peer(rig, 1).listen().await);
        let (to_b, to_a) =
            (a.connection(EntityType::OSD, b.addr()), b.connection(EntityType::OSD, a.addr()));
        tokio::join!(stream(&to_b, &b, 0..20, |_| 100), stream(&to_a, &a, 0..20, |_| 100));
        assert!(to_a.is_lossless() && to_b.is_lossless());
        assert_eq!((a.connections(), b.connections()), (vec![to_b], vec![to_a]));
    }
}

pub(super) async fn injected_failures_lose_and_repeat_nothing(rig: &Rig) {
    let flaky = |id| {
        peer(rig, id).set(|it| {
            (it.inject_socket_failures, it.send_queue_bytes) = (100, 64 << 10);
            (it.inject_delay_types, it.inject_delay_probability) = (vec![EntityType::OSD], 0.01);
            it.inject_delay_max = std::time::Duration::from_millis(5);
        })
    };
    let (a, b) = (flaky(0).listen().await, flaky(1).listen().await);
    let (to_b, to_a) =
        (a.connection(EntityType::OSD, b.addr()), b.connection(EntityType::OSD, a.addr()));
    let len = |n| if n % 50 == 0 { 100_000 } else { n as usize % 3000 };
    let mut sent = 0;
    while a.count(Counter::Reconnects) < 10 {
        tokio::join!(
            stream(&to_b, &b, sent..sent + 100, len),
            stream(&to_a, &a, sent..sent + 100, len)
        );
        sent += 100;
        assert!(sent < 1_000_000, "no failures were injected");
    }
}

pub(super) async fn a_restarted_server_is_a_reset_and_is_served_again(rig: &Rig) {
    let (client, old, first) = rig.pair(client(rig), server(rig)).await;
    stream(&old, &first, 0..5, |_| 10).await;
    let addr = first.addr();
    first.crash().await;
    let second = server(rig).listen_on(addr).await;

    let (ended, event) = client.event(Event::is_final).await;
    assert!(matches!(event, Event::Reset) && ended == old, "{event:?}");
    assert!(matches!(with_timeout("the connection ends", old.closed()).await, Error::PeerReset));
    stream(&rig.connect(&client, &second).await, &second, 5..10, |_| 10).await;
}

pub(super) async fn a_restarted_peer_is_a_reset_even_with_nothing_to_send(rig: &Rig) {
    let (a, b) = (peer(rig, 0).listen().await, peer(rig, 1).listen().await);
    stream(&rig.connect(&b, &a).await, &a, 0..5, |_| 10).await;
    let addr = b.addr();
    b.crash().await;
    let _silent = peer(rig, 1).listen_on(addr).await;
    assert!(matches!(a.event(Event::is_final).await.1, Event::Reset));
}

pub(super) async fn messages_wait_for_a_peer_that_starts_later(rig: &Rig) {
    let absent = server(rig).listen().await;
    let addr = absent.addr();
    absent.crash().await;
    let client = client(rig).start();
    send(&client.connection(EntityType::OSD, addr), 0..5, |_| 10).await;
    client.event(|event| matches!(event, Event::Interrupted(Error::Refused))).await;
    expect(&server(rig).listen_on(addr).await, 0..5, |_| 10).await;
}

pub(super) async fn peers_that_send_each_other_large_replies_do_not_deadlock(rig: &Rig) {
    const REQUEST: u16 = 1;
    let start = async |id| {
        let (queue, answers) = Inbox::new();
        let builder = peer(rig, id).set(|it| it.send_queue_bytes = 6 << 20);
        let mut node = builder
            .inline(move |connection: &Connection, received: Message| match received.kind {
                REQUEST => connection.reply(message(received.tid, 1 << 20)).unwrap(),
                _ => queue.message(connection, received),
            })
            .listen()
            .await;
        node.inbox = answers;
        node
    };
    let (a, b) = (start(0).await, start(1).await);
    // The requests are queued before there is a link, so each side sends them all before any reply.
    for connection in
        [a.connection(EntityType::OSD, b.addr()), b.connection(EntityType::OSD, a.addr())]
    {
        (0..12).for_each(|n| connection.try_send(Message::new(REQUEST).with_tid(n)).unwrap());
    }
    tokio::join!(expect(&a, 0..12, |_| 1 << 20), expect(&b, 0..12, |_| 1 << 20));
}

pub(super) async fn a_new_connection_waits_for_the_one_that_is_closing(rig: &Rig) {
    let (client, old, server) = rig.pair(peer(rig, 1), server(rig)).await;
    send(&old, 0..20, |_| 300_000).await;
    let reconnect = async { client.connect(EntityType::OSD, server.addr()).await.unwrap() };
    let (closed, new) = tokio::join!(biased; old.close(), reconnect);
    assert!(closed.is_ok() && new != old, "{closed:?}");
    expect(&server, 0..20, |_| 300_000).await;
}

/// The replies fill the server's replay buffer, so it stops reading. But the acks that would empty
/// that buffer are behind the unread requests.
pub(super) async fn large_replies_do_not_deadlock_on_their_acks(rig: &Rig) {
    let server = server(rig).set(|it| it.send_queue_bytes = 100_000);
    let server = server.inline(|connection: &Connection, request: Message| {
        connection.reply(message(request.tid, 40_000)).unwrap();
    });
    let (client, connection, _server) = rig.pair(client(rig), server).await;
    send(&connection, 0..100, |_| 0).await;
    expect(&client, 0..100, |_| 40_000).await;
    assert_eq!(client.count(Counter::Reconnects), 0, "reading ahead should have been enough");

    // These requests are too large for the server to read past, so the ack has to come with the
    // handshake of a new link.
    send(&connection, 100..108, |_| 60_000).await;
    expect(&client, 100..108, |_| 40_000).await;
}
