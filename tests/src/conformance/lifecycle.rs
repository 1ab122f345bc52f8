//! Cases for how connections begin and end, and for the events and errors that report it.

use osd_net::{
    Connection, Counter, EntityAddr, EntityName, EntityType, Error, Event, Message, Received,
    SendError,
};

use crate::numbered::{expect, message, send, stream};
use crate::rig::Rig;
use crate::wait::with_timeout;

pub(super) async fn both_sides_learn_of_the_session_and_of_each_other(rig: &Rig) {
    let (client, connection, server) = rig.pair(rig.client(), rig.osd(3)).await;
    assert!(
        matches!(client.next().await, Received::Event(it, Event::Connected) if it == connection)
    );
    assert_eq!(connection.peer_name(), Some(EntityName::osd(3)));
    assert_eq!(connection.peer_addr(), server.addr());
    assert!(!connection.is_lossless());

    let Received::Event(accepted, Event::Accepted) = server.next().await else {
        panic!("no event")
    };
    assert_eq!(accepted.peer_name(), Some(client.name()));
    assert_eq!(accepted.transport(), rig.transport());
    assert_eq!(server.connections(), std::slice::from_ref(&accepted));
    stream(&accepted, &client, 0..1, |_| 10).await;
}

pub(super) async fn one_address_has_one_connection_until_that_ends(rig: &Rig) {
    let (client, first, server) = rig.pair(rig.client(), rig.osd(0).echo()).await;
    assert_eq!(client.connection(EntityType::OSD, server.addr()), first);
    first.mark_down();
    let second = rig.connect(&client, &server).await;
    assert_ne!(second, first);
    assert_eq!(client.event(Event::is_final).await.0, first);
    stream(&second, &client, 0..1, |_| 10).await;
}

pub(super) async fn mark_down_ends_both_sides(rig: &Rig) {
    let (client, connection, server) = rig.pair(rig.client(), rig.osd(0)).await;
    client.mark_down(server.addr());
    let refused = connection.send(message(0, 0)).await;
    assert!(matches!(refused, Err(SendError::Closed(_, Error::MarkedDown))), "{refused:?}");
    assert!(matches!(client.event(Event::is_final).await.1, Event::Closed(Error::MarkedDown)));
    let (accepted, event) = server.event(Event::is_final).await;
    assert!(matches!(event, Event::Closed(Error::PeerClosed)), "{event:?}");
    with_timeout("both end", async { tokio::join!(connection.closed(), accepted.closed()) }).await;
    assert!(client.connections().is_empty() && server.connections().is_empty());
}

pub(super) async fn shutdown_delivers_what_was_queued_and_frees_the_port(rig: &Rig) {
    let (client, connection, server) = rig.pair(rig.client(), rig.osd(0)).await;
    let len = |n| [100, 100_000][n as usize % 2];
    send(&connection, 0..100, len).await;
    with_timeout("shutdown", client.shutdown()).await;
    assert!(connection.close().await.is_ok());
    expect(&server, 0..100, len).await;
    server.event(Event::is_final).await;

    client.event(Event::is_final).await;
    assert!(client.inbox.recv().await.is_none());
    assert!(matches!(client.connect(EntityType::OSD, server.addr()).await, Err(Error::Shutdown)));
    with_timeout("shutdown", server.shutdown()).await;
    rig.osd(1).listen_on(server.addr()).await;
}

pub(super) async fn both_sides_can_close_at_once(rig: &Rig) {
    for _ in 0..10 {
        let (_client, connection, server) = rig.pair(rig.client(), rig.osd(0)).await;
        let (accepted, _) = server.event(|_| true).await;
        let (ours, theirs) = tokio::join!(connection.close(), accepted.close());
        // The slower side may see the other's close before it begins its own.
        assert!([ours, theirs].iter().all(|it| matches!(it, Ok(()) | Err(Error::PeerClosed))));
    }
}

pub(super) async fn a_refused_connection_and_a_busy_port_name_the_fix(rig: &Rig) {
    let (server, other) = (rig.osd(0).listen().await, rig.osd(1).start());
    let busy = other.bind(server.addr()).await.unwrap_err();
    assert!(busy.to_string().contains("use port 0"), "{busy}");
    with_timeout("shutdown", server.shutdown()).await;
    let refused = other.connect(EntityType::OSD, server.addr()).await.unwrap_err();
    assert!(matches!(refused, Error::Refused), "{refused}");
}

pub(super) async fn a_peer_with_the_wrong_type_or_nonce_is_refused(rig: &Rig) {
    let (server, client) = (rig.osd(0).listen().await, rig.client().start());
    let wrong_type = client.connect(EntityType::MON, server.addr()).await.unwrap_err();
    assert!(wrong_type.to_string().contains("its type is osd, not mon"), "{wrong_type}");
    let earlier_process = EntityAddr::new(server.addr().socket(), 5);
    let wrong_nonce = client.connect(EntityType::OSD, earlier_process).await.unwrap_err();
    assert!(
        wrong_nonce.to_string().contains(&format!("calls itself {}:", server.addr())),
        "{wrong_nonce}"
    );
    assert_eq!(server.count(Counter::Sessions), 0);
}

pub(super) async fn a_panicking_handler_closes_only_its_connection(rig: &Rig) {
    let server = rig.osd(0).inline(|connection: &Connection, request: Message| {
        if request.tid == 13 {
            // Unlike `panic!`, this prints nothing into a passing run.
            std::panic::resume_unwind(Box::new("a bug in the embedder"));
        }
        connection.reply(request).unwrap();
    });
    let (_client, panicking, server) = rig.pair(rig.client(), server).await;
    // With three more connections, at least one shares a worker with the one that panics.
    let mut others = Vec::new();
    for _ in 0..3 {
        let client = rig.client().start();
        others.push((rig.connect(&client, &server).await, client));
    }
    panicking.send(message(13, 0)).await.unwrap();
    with_timeout("the connection ends", panicking.closed()).await;
    for (connection, client) in &others {
        stream(connection, client, 0..3, |_| 10).await;
    }
    crate::wait::until("the counter has risen", || server.count(Counter::HandlerPanics) == 1);
}
