//! The sessions between OSDs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use osd_net::testing::{Host, Simulation};
use osd_net::{AskError, Connection, Inbox, Message, Received};
use osd_net_tests::osd::start_without_store;

use crate::store::Store;

#[test]
fn a_session_that_a_peer_has_opened_ends_when_the_map_shows_that_peer_down() {
    Simulation::run(1, async |sim| {
        sim.set_option("osd_heartbeat_min_peers", "0");
        let ((handler, inbox), builder) = (Inbox::new(), sim.osd(0));
        let _witness = start_without_store(builder, handler).await;
        let peer = Store::default().start(sim.osd(1)).await;
        peer.handle().peer(0).unwrap().connection().unwrap().ready().await.unwrap();
        let Some(Received::Event(session, _)) = inbox.recv().await else { panic!("no session") };

        sim.isolate(Host::Osd(1));
        sim.change_map(|map| map.mark_down(1));
        sim.settle().await;
        assert!(session.is_closed());
    });
}

/// The monitors give a new map to only one OSD, which may be the one that has just booted.
#[test]
fn a_peer_that_does_not_know_of_our_boot_is_sent_the_map() {
    Simulation::run(1, async |sim| {
        let peer = Store::default().start(sim.osd(0)).await;
        sim.cut(Host::Osd(0), Host::Monitor);
        let _booted = Store::default().start(sim.osd(1)).await;
        sim.settle().await;
        assert!(peer.handle().osd_map().is_up(1));
    });
}

#[test]
fn a_late_answer_is_not_taken_for_a_question() {
    Simulation::run(1, async |sim| {
        let (calls, mut osds) = (Arc::new(AtomicU32::new(0)), Vec::new());
        for id in [0, 1] {
            let calls = calls.clone();
            let echo = move |peer: &Connection, message: Message| {
                calls.fetch_add(1, Relaxed);
                peer.reply(message).unwrap();
            };
            osds.push(start_without_store(sim.osd(id), echo).await);
        }
        let osd = osds[1].handle();
        let session = osd.peer(0).unwrap().connection().unwrap();
        let ask =
            async || osd.ask(&session, Message::new(0x7000), Duration::from_secs(1)).await?.await;
        ask().await.unwrap();
        sim.cut(Host::Osd(0), Host::Osd(1));
        assert!(matches!(ask().await, Err(AskError::TimedOut)));
        sim.heal();
        sim.settle().await;
        assert_eq!(calls.load(Relaxed), 2);
    });
}
