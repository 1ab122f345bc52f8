//! A PG is served only where its objects are, whether it splits, merges or moves.

use std::time::Duration;

use osd_net::client::Client;
use osd_net::cluster::PgId;
use osd_net::osd::Errno;
use osd_net::testing::Simulation;
use tokio::time::timeout;

use crate::raw_client::{RawClient, placed};
use crate::store::{Store, append, read, refusals};

const OBJECTS: u32 = 40;

async fn append_to_all(client: &Client, pool: i64, text: &str) {
    let replies = (0..OBJECTS).map(|object| client.submit(append(pool, &object.to_string(), text)));
    for reply in Vec::from_iter(replies) {
        reply.await.result().unwrap();
    }
}

async fn expect_in_all(client: &Client, pool: i64, text: &'static str) {
    for object in 0..OBJECTS {
        let reply = client.submit(read(pool, &object.to_string())).await;
        assert_eq!(reply.into_data(), Ok(text.into()), "object {object}");
    }
}

async fn stays_unanswered(client: &Client, pool: i64) -> bool {
    timeout(Duration::from_secs(120), client.submit(read(pool, "0"))).await.is_err()
}

#[test]
fn objects_are_found_after_their_pgs_split_and_move() {
    for seed in 0..10 {
        Simulation::run(seed, async |sim| {
            let (pool, stores) =
                (sim.create_pool("data", 1, &[0, 1]), [(); 3].map(|()| Store::default()));
            let _osds = [
                stores[0].start(sim.osd(0)).await,
                stores[1].start(sim.osd(1)).await,
                stores[2].start(sim.osd(2)).await,
            ];
            let client = sim.client(1).await;
            append_to_all(&client, pool, "a").await;
            sim.change_map(|map| map.set_pg_num(pool, 21));
            append_to_all(&client, pool, "b").await;
            sim.change_map(|map| map.place_pool(pool, &[2]));
            append_to_all(&client, pool, "c").await;
            expect_in_all(&client, pool, "abc").await;
            assert!(stores[2].content().objects.is_empty());
        });
    }
}

#[test]
fn a_request_from_before_a_split_or_a_merge_is_left_to_be_sent_again() {
    for pg_num in [16, 4] {
        Simulation::run(1, async |sim| {
            let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
            let osd = store.start(sim.osd(0)).await;
            let (client, old) =
                (RawClient::new(sim, 1, &osd), placed(sim, 1, append(pool, "log", "a")));
            sim.change_map(|map| map.set_pg_num(pool, pg_num));
            sim.settle().await;
            assert_eq!((client.run(old).await, refusals(&osd, "old_map")), (None, 1));
            client.run(placed(sim, 1, append(pool, "log", "a"))).await.unwrap().result().unwrap();
            assert_eq!(store.text("log"), "a");
        });
    }
}

#[test]
fn a_pg_waits_while_the_osd_with_its_objects_is_down() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (holder, _other) =
            (store.start(sim.osd(0)).await, Store::default().start(sim.osd(1)).await);
        let client = sim.client(1).await;
        append_to_all(&client, pool, "a").await;
        holder.shutdown().await.unwrap();
        sim.change_map(|map| map.place_pool(pool, &[1]));
        assert!(stays_unanswered(&client, pool).await);

        let _holder = store.start(sim.osd(0)).await;
        expect_in_all(&client, pool, "a").await;
    });
}

#[test]
fn a_lost_store_serves_nothing_and_says_so() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 1, &[0]);
        let (osd, client) =
            (Store::default().start(sim.osd(0).with_empty_store()).await, sim.client(1).await);
        append_to_all(&client, pool, "a").await;
        drop(osd);
        let _osd = Store::default().start(sim.osd(0).with_empty_store()).await;
        assert!(stays_unanswered(&client, pool).await);
        assert!(sim.cluster_log().concat().contains("force-create-pg"), "{:?}", sim.cluster_log());
    });
}

#[test]
fn a_pool_with_replicas_or_snapshots_is_declined() {
    Simulation::run(1, async |sim| {
        let [replicated, snapped] = [("replicated", 2), ("snapped", 1)]
            .map(|(name, size)| sim.create_pool(name, size, &[0]));
        let (_osd, client) = (Store::default().start(sim.osd(0)).await, sim.client(1).await);
        append_to_all(&client, snapped, "a").await;
        sim.change_map(|map| map.create_snapshot(snapped));
        sim.settle().await;
        assert!(stays_unanswered(&client, replicated).await);
        assert!(
            timeout(Duration::from_secs(120), client.submit(append(snapped, "0", "b")))
                .await
                .is_err()
        );
        expect_in_all(&client, snapped, "a").await;
    });
}

#[test]
fn the_service_hears_of_an_empty_pg_that_leaves_and_of_a_deleted_pool() {
    Simulation::run(1, async |sim| {
        let ([empty, filled], store) =
            (["empty", "filled"].map(|it| sim.create_pool(it, 1, &[0])), Store::default());
        let _osds = (store.start(sim.osd(0)).await, Store::default().start(sim.osd(1)).await);
        let client = sim.client(1).await;
        append_to_all(&client, filled, "a").await;
        sim.settle().await;
        sim.change_map(|map| map.place_pg(PgId::new(empty, 3), &[1]));
        sim.settle().await;
        assert_eq!(store.content().removed_pgs, [PgId::new(empty, 3)]);

        sim.change_map(|map| map.delete_pool(filled));
        sim.settle().await;
        assert_eq!(client.submit(read(filled, "0")).await.result(), Err(Errno::NO_ENTRY));
        let content = store.content();
        assert_eq!((content.removed_pgs.len(), content.objects.len()), (9, 0));
    });
}
