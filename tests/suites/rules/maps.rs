//! A request waits for its client's map, and is judged by that.

use std::time::Duration;

use osd_net::osd::{Backoff, Errno, OsdOp, Request, Requests, Service};
use osd_net::testing::{Host, Simulation};
use osd_net::{Connection, Message};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use crate::raw_client::{RawClient, placed, placed_at};
use crate::store::{Store, append, read, refusals};

#[test]
fn a_request_waits_for_its_map_and_later_ones_wait_behind_it() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let osd = store.start(sim.osd(0)).await;
        sim.settle().await;
        let (client, epoch) = (RawClient::new(sim, 1, &osd), sim.osd_map().epoch());
        client.send(placed_at(sim, epoch + 2, 1, append(pool, "log", "a"))).await;
        client.send(placed_at(sim, epoch, 2, append(pool, "log", "b"))).await;
        sim.change_map(|_| ());
        assert_eq!(client.reply().await, None);
        sim.change_map(|_| ());
        let (first, second) = (client.reply().await.unwrap(), client.reply().await.unwrap());
        assert_eq!((first.tid(), second.tid(), first.epoch()), (1, 2, epoch + 2));

        client.send(placed_at(sim, epoch + 3, 3, append(pool, "log", "c"))).await;
        sim.settle().await;
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        assert_eq!(client.reply().await.unwrap().result(), Err(Errno::BLOCKLISTED));
        assert_eq!(store.text("log"), "ab");
    });
}

#[test]
fn the_answer_to_a_backoff_does_not_pass_a_request_that_waits_for_its_map() {
    struct Kinds(UnboundedSender<u16>);
    impl Service for Kinds {
        fn request(&self, request: Request) {
            self.0.send(OsdOp::KIND).unwrap();
            request.fail(Errno::IO);
        }

        fn message(&self, _: &Connection, message: Message) {
            self.0.send(message.kind).unwrap();
        }
    }
    Simulation::run(1, async |sim| {
        let (pool, builder) = (sim.create_pool("data", 1, &[0]), sim.osd(0));
        let (sender, mut kinds) = unbounded_channel();
        let clients = Requests::new(&builder.handle(), Kinds(sender));
        let osd = builder.start(clients, ()).await.unwrap();
        sim.settle().await;
        let (client, epoch) = (RawClient::new(sim, 1, &osd), sim.osd_map().epoch());
        client.send(placed_at(sim, epoch + 1, 1, append(pool, "log", "a"))).await;
        client.connection.send(Message::new(Backoff::KIND)).await.unwrap();
        sim.settle().await;
        sim.change_map(|_| ());
        assert_eq!(
            [kinds.recv().await, kinds.recv().await],
            [OsdOp::KIND, Backoff::KIND].map(Some)
        );
    });
}

#[test]
fn a_request_knows_that_it_has_arrived_before_its_map() {
    Simulation::run(1, async |sim| {
        let (pool, builder) = (sim.create_pool("data", 1, &[0]), sim.osd(0));
        let (sender, mut requests) = unbounded_channel();
        let clients = Requests::new(&builder.handle(), move |request| _ = sender.send(request));
        let osd = builder.start(clients, ()).await.unwrap();
        sim.settle().await;
        let (client, epoch) = (RawClient::new(sim, 1, &osd), sim.osd_map().epoch());
        client.send(placed_at(sim, epoch + 1, 1, append(pool, "log", "a"))).await;
        tokio::time::sleep(Duration::from_millis(7500)).await;
        sim.change_map(|_| ());
        let arrived_at = requests.recv().await.unwrap().arrived_at();
        assert_eq!(Instant::from_std(arrived_at).elapsed().as_secs(), 7);
    });
}

#[test]
fn a_wait_for_a_map_is_limited_in_bytes_and_in_time() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 1, &[0]);
        let osd = Store::default().start(sim.osd(0)).await;
        let [patient, mut greedy] = [1, 2].map(|number| RawClient::new(sim, number, &osd));
        let early = |len| placed_at(sim, 1 << 30, 1, append(pool, "log", &"x".repeat(len)));
        patient.send(early(1)).await;
        let (started, large) = (Instant::now(), early(4 << 20));
        for _ in 0..33 {
            greedy.send(large.clone()).await;
        }
        greedy.connection.closed().await;
        assert!(!patient.connection.is_closed());

        greedy.reconnect();
        assert_eq!(
            greedy.run(placed(sim, 2, read(pool, "log"))).await.unwrap().result(),
            Err(Errno::NO_ENTRY)
        );
        patient.connection.closed().await;
        assert_eq!(started.elapsed().as_secs(), 30);
        assert_eq!(["map_backlog", "map_timeout"].map(|it| refusals(&osd, it)), [1, 1]);
    });
}

#[test]
fn a_client_without_a_monitor_gets_the_newer_maps_from_its_osd() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (_osd, client) = (store.start(sim.osd(0)).await, sim.client(1).await);
        sim.cut(Host::Client(1), Host::Monitor);
        sim.change_map(|map| map.set_pg_num(pool, 32));
        sim.settle().await;
        let started = Instant::now();
        client.submit(append(pool, "log", "a")).await.result().unwrap();
        assert!(started.elapsed() < Duration::from_secs(1));
        assert_eq!(client.osd_map().epoch(), sim.osd_map().epoch());
    });
}
