//! The test kit itself.

use std::collections::BTreeSet;
use std::time::Duration;

use osd_net::testing::{Host, Simulation};
use tokio::time::sleep;

use crate::resends::append_through_faults;
use crate::store::Store;

#[test]
fn one_seed_gives_one_run_and_another_seed_another() {
    let runs: Vec<_> = (0..8).map(append_through_faults).collect();
    assert!((0..8).map(append_through_faults).eq(runs.iter().cloned()));
    assert!(BTreeSet::from_iter(runs.iter().map(|(_, time)| time)).len() > 4);
}

#[test]
#[should_panic = "a task or a handler has panicked"]
fn a_panic_in_a_task_fails_the_test() {
    Simulation::run(1, async |_| _ = tokio::spawn(async { panic!("on purpose") }).await);
}

#[test]
#[should_panic = "after a virtual hour"]
fn a_test_that_hangs_fails() {
    Simulation::run(1, async |sim| {
        let _osd = Store::default().start(sim.osd(0)).await;
        std::future::pending::<()>().await;
    });
}

#[test]
fn a_placed_pg_has_the_first_osd_that_is_up_for_its_primary() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 2, &[0, 1]);
        let mut osds = Vec::new();
        for id in [0, 1] {
            osds.push(Store::default().start(sim.osd(id).with_own_peering()).await);
        }
        let pg = sim.pg_of(pool, "name");
        for order in [[0, 1], [1, 0]] {
            sim.change_map(|map| map.place_pg(pg, &order));
            assert_eq!(sim.primary_of(pool, "name"), Some(order[0]));
        }
        sim.change_map(|map| map.mark_down(1));
        assert_eq!(sim.primary_of(pool, "name"), Some(0));
    });
}

#[test]
fn a_crashed_osd_is_down_at_once_and_an_isolated_one_after_the_grace() {
    Simulation::run(1, async |sim| {
        let mut osds = Vec::new();
        for id in 0..4 {
            osds.push(Store::default().start(sim.osd(id)).await);
        }
        let up = || Vec::from_iter(sim.osd_map().up_osds());
        sleep(Duration::from_secs(60)).await;
        assert_eq!(up(), [0, 1, 2, 3]);

        osds.pop();
        sim.isolate(Host::Osd(2));
        sleep(Duration::from_secs(10)).await;
        assert_eq!(up(), [0, 1, 2]);
        sleep(Duration::from_secs(20)).await;
        assert_eq!(up(), [0, 1]);
        sim.heal();
        sleep(Duration::from_secs(30)).await;
        assert_eq!(up(), [0, 1, 2]);
    });
}
