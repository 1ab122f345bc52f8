//! Cases for what an embedder needs for quality of service.

use std::time::{Duration, Instant};

use osd_net::{Bandwidth, Connection, Counter, Event, Message, Policy, Priority, SendError};
use osd_net_msgr::messenger::Inspection;

use crate::numbered::{expect, message, send, stream};
use crate::rig::Rig;
use crate::wait::until;

const KIB: usize = 1 << 10;

pub(super) async fn holding_one_clients_messages_stops_no_other_client(rig: &Rig) {
    let server = rig.osd(0).policy(Policy::stateless_server().throttle(1 << 20, 16));
    let (_tenant, flooding, server) = rig.pair(rig.client(), server).await;
    send(&flooding, 0..100, |_| KIB).await;
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(server.message().await.1);
    }
    until("the tenant waits", || server.count(Counter::ThrottleWaits) > 0);
    let other = rig.client().start();
    stream(&rig.connect(&other, &server).await, &server, 1000..1100, |_| 60 * KIB).await;
    drop(held);
    expect(&server, 8..100, |_| KIB).await;
}

pub(super) async fn a_paused_connection_delivers_nothing_and_loses_nothing(rig: &Rig) {
    let (client, connection, server) = rig.pair(rig.client(), rig.osd(0)).await;
    let (paused, _) = server.event(|_| true).await;
    paused.pause();
    send(&connection, 0..20, |n| n as usize * 10 * KIB).await;
    until("a message waits", || Inspection::of(&paused).queues.is_throttled);
    let other = rig.client().start();
    stream(&rig.connect(&other, &server).await, &server, 100..110, |_| KIB).await;
    stream(&paused, &client, 0..10, |_| KIB).await;
    assert_eq!(Inspection::of(&paused).state, "paused");
    paused.resume();
    expect(&server, 0..20, |n| n as usize * 10 * KIB).await;
}

pub(super) async fn a_client_that_has_gone_is_noticed_while_it_is_throttled(rig: &Rig) {
    // No keepalive or timeout may come to the test's help.
    let never = Duration::from_secs(86_400);
    let server = rig.osd(0).policy(Policy::stateless_server().throttle(usize::MAX, 1));
    let server = server.set(|it| (it.keepalive_interval, it.idle_timeout) = (never, never));
    let (client, connection, server) = rig.pair(rig.client(), server).await;
    send(&connection, 0..3, |_| KIB).await;
    let _held = server.message().await;
    until("the client waits", || server.count(Counter::ThrottleWaits) > 0);
    client.crash().await;
    server.event(Event::is_final).await;
}

pub(super) async fn a_queue_that_is_full_of_recovery_takes_more_urgent_messages(rig: &Rig) {
    let client =
        rig.client().policy(Policy::lossless_client()).set(|it| it.send_queue_bytes = 1 << 20);
    let server = rig.osd(0).policy(Policy::stateful_server());
    let (_client, connection, server) = rig.pair(client, server).await;
    let (paused, _) = server.event(|_| true).await;
    paused.pause();
    let fill = |priority| {
        let is_taken =
            |n: &u64| match connection.try_send(message(*n, 32 * KIB).with_priority(priority)) {
                Err(SendError::Full(_)) => false,
                outcome => outcome.map(|()| true).unwrap(),
            };
        (0..).take_while(is_taken).count()
    };
    let priorities = [Priority::LOW, Priority::DEFAULT, Priority::HIGH, Priority::LOW, Priority(0)];
    assert_eq!(priorities.map(fill), [32, 4, 4, 0, 0]);
}

/// A rate is a promise never to be faster, so a slow machine cannot fail this.
pub(super) async fn a_class_limits_the_requests_and_replies_of_all_its_connections(rig: &Rig) {
    let class = Bandwidth::new(2_000_000).class(1);
    let server = rig.osd(0).inline(move |connection: &Connection, request: Message| {
        connection.set_class(Some(&class));
        _ = connection.reply(message(request.tid, 30_000));
    });
    let (server, clients) = (server.listen().await, [(); 2].map(|()| rig.client().start()));
    let began = Instant::now();
    for client in &clients {
        send(&rig.connect(client, &server).await, 0..25, |_| 10_000).await;
    }
    for client in &clients {
        expect(client, 0..25, |_| 30_000).await;
    }
    assert!(began.elapsed() > Duration::from_millis(900), "{:?}", began.elapsed());
}
