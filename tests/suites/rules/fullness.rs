//! A write waits while its pool or its store has no room.

use std::time::Duration;

use osd_net::OsdNetwork;
use osd_net::osd::Errno;
use osd_net::testing::Simulation;
use tokio::time::timeout;

use crate::raw_client::{RawClient, placed, placed_at};
use crate::store::{Store, append, delete, read, refusals};

/// This is `CEPH_OSD_FLAG_FULL_TRY`.
const FULL_TRY: u32 = 0x80_0000;

/// Starts `osd.0` with a store that reports 100 bytes, and holds `capacity`.
async fn start_small(sim: &Simulation, capacity: u64) -> (OsdNetwork, Store) {
    let store = Store::default();
    let measured = store.clone();
    store.content().capacity = Some(capacity);
    let builder = sim.osd(0).with_store_usage(100, move || measured.content().used_bytes());
    (store.start(builder).await, store)
}

#[test]
fn a_write_to_a_full_pool_gets_no_answer() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 1, &[0]);
        let (osd, store) = start_small(sim, 1000).await;
        let (client, write) = (RawClient::new(sim, 1, &osd), || append(pool, "log", "a"));
        let from_before = placed(sim, 4, write());
        client.run(placed(sim, 1, append(pool, "filler", &"x".repeat(100)))).await.unwrap();
        sim.settle().await;
        assert_eq!(client.run(placed(sim, 2, write())).await, None);
        assert_eq!(
            client.run(placed(sim, 0, read(pool, "filler"))).await.unwrap().result(),
            Ok(())
        );
        let without_map = client.run(placed_at(sim, 0, 3, write())).await;
        assert_eq!(without_map.unwrap().result(), Err(Errno::NO_SPACE));

        store.content().objects.clear();
        sim.settle().await;
        assert_eq!(client.run(placed(sim, 2, write())).await.unwrap().result(), Ok(()));
        // Its client sends this again, since it has seen the pool full.
        assert_eq!(client.run(from_before).await, None);
        assert_eq!((&store.text("log")[..], refusals(&osd, "full")), ("a", 2));
    });
}

#[test]
fn at_its_quota_a_pool_takes_only_removals_that_will_not_wait() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (_osd, client) = (store.start(sim.osd(0)).await, sim.client(1).await);
        client.submit(append(pool, "old", "a")).await.result().unwrap();
        sim.change_map(|map| map.set_full(pool, true));
        sim.settle().await;
        let mut waiting = client.submit(append(pool, "log", "a"));
        for (request, result) in
            [(append(pool, "new", "a"), Err(Errno::OVER_QUOTA)), (delete(pool, "old"), Ok(()))]
        {
            let flags = request.flags() | FULL_TRY;
            assert_eq!(client.submit(request.with_flags(flags)).await.result(), result);
        }
        assert!(timeout(Duration::from_secs(600), &mut waiting).await.is_err());
        sim.change_map(|map| map.set_full(pool, false));
        assert_eq!((waiting.await.result(), store.content().objects.len()), (Ok(()), 1));
    });
}

#[test]
fn a_write_that_does_not_fit_waits_and_no_later_one_overtakes_it() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 1, &[0]);
        let (_osd, store) = start_small(sim, 94).await;
        let (client, other) = (sim.client(1).await, sim.client(2).await);
        other.submit(append(pool, "filler", &"x".repeat(90))).await.result().unwrap();
        let [mut large, small] =
            ["too large ", "a"].map(|text| client.submit(append(pool, "log", text)));
        assert!(timeout(Duration::from_secs(60), &mut large).await.is_err());
        client.submit(append(pool, "apart", "b")).await.result().unwrap();
        assert_eq!(store.text("log"), "");

        other.submit(delete(pool, "filler")).await.result().unwrap();
        assert_eq!([large.await.result(), small.await.result()], [Ok(()), Ok(())]);
        assert_eq!(store.text("log"), "too large a");
    });
}
