//! A copy's statistics and hit sets, which a primary takes for its own when it fetches the copy's log.

use osd_net::cluster::{PgId, Pool};
use osd_net::pg::{EVersion, Info, LogEntry, LogOp, PgMeta, UpdateLogMissing};
use osd_net::testing::Simulation;

fn active_copy() -> PgMeta {
    let mut meta = PgMeta::new(PgId::new(1, 0));
    (meta.info.history.epoch_created, meta.is_active) = (1, true);
    meta
}

fn pool_of(pg_num: u32) -> Pool {
    Simulation::run(1, async |sim| {
        let id = sim.create_pool("pool", 1, &[0]);
        sim.change_map(|map| map.set_pg_num(id, pg_num));
        sim.osd_map().pool(id).unwrap().clone()
    })
}

#[test]
fn a_split_shares_out_the_counts_and_leaves_the_hit_sets_with_the_parent() {
    let mut parent = active_copy();
    parent.info.hit_set.history.push(Default::default());
    let sum = &mut parent.info.stats.stats.sum;
    (sum.num_objects, sum.num_wr, sum.num_large_omap_objects, sum.num_scrub_errors) =
        (11, 30, 1, 1);
    let mut parts = parent.split(&[PgId::new(1, 1), PgId::new(1, 2)], &pool_of(3), 5);
    parts.push(parent);
    let figures = parts.iter().map(|PgMeta { info, .. }| {
        let sum = &info.stats.stats.sum;
        (
            [sum.num_objects, sum.num_wr, sum.num_large_omap_objects, sum.num_scrub_errors],
            info.hit_set.history.len(),
        )
    });
    assert_eq!(
        Vec::from_iter(figures),
        [([4, 10, 1, 1], 0), ([4, 10, 0, 1], 0), ([3, 10, 0, 1], 1)]
    );
}

#[test]
fn a_merge_keeps_the_counts_and_the_results_of_both_pgs() {
    let [mut target, mut source] = [[1, 4], [2, 3]].map(|versions| {
        let mut meta = active_copy();
        let entry = |version| LogEntry {
            op: LogOp::Error,
            version: EVersion { epoch: 1, version },
            ..LogEntry::default()
        };
        meta.take_entries(&UpdateLogMissing {
            entries: versions.map(entry).into(),
            ..Default::default()
        })
        .unwrap();
        (meta.info.stats.stats.sum.num_wr, meta.info.stats.stats.sum.num_scrub_errors) = (2, 1);
        meta
    });
    source.info.stats.omap_stats_invalid = true;
    assert!(target.merge(source, &pool_of(1)));
    let (stats, log) = (&target.info.stats, &target.log);
    assert_eq!(
        (stats.stats.sum.num_wr, stats.stats.sum.num_scrub_errors, stats.omap_stats_invalid),
        (4, 2, true)
    );
    assert_eq!(Vec::from_iter(log.dups.iter().map(|dup| dup.version.version)), [1, 2, 3, 4]);
    assert_eq!((log.entries.len(), log.tail.version, log.head.version), (0, 4, 4));
}

#[test]
fn news_of_the_primary_clears_the_errors_of_a_scrub() {
    for (stats_invalid, left) in [(false, [0, 0, 0]), (true, [3, 1, 2])] {
        let mut meta = active_copy();
        meta.info.stats.stats_invalid = stats_invalid;
        let sum = &mut meta.info.stats.stats.sum;
        (sum.num_scrub_errors, sum.num_shallow_scrub_errors, sum.num_deep_scrub_errors) = (3, 1, 2);
        meta.take_info(Info::default()).unwrap();
        let sum = &meta.info.stats.stats.sum;
        assert_eq!(
            [sum.num_scrub_errors, sum.num_shallow_scrub_errors, sum.num_deep_scrub_errors],
            left
        );
    }
}

#[test]
fn an_entry_without_a_transaction_spoils_the_counts_unless_its_write_has_failed() {
    for (op, is_spoilt) in [(LogOp::Error, false), (LogOp::LostDelete, true)] {
        let mut meta = active_copy();
        let entry =
            LogEntry { op, version: EVersion { epoch: 1, version: 1 }, ..LogEntry::default() };
        meta.take_entries(&UpdateLogMissing { entries: vec![entry], ..Default::default() })
            .unwrap();
        assert_eq!(meta.info.stats.stats_invalid, is_spoilt, "{op:?}");
    }
}
