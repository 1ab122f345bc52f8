//! A copy's statistics, which a primary takes for its own when it fetches the copy's log.

use osd_net::cluster::PgId;
use osd_net::pg::{EVersion, Info, LogEntry, LogOp, PgMeta, UpdateLogMissing};

fn active_copy() -> PgMeta {
    let mut meta = PgMeta::new(PgId::new(1, 0));
    (meta.info.history.epoch_created, meta.is_active) = (1, true);
    meta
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
