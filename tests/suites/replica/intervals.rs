//! The intervals that the library finds in the maps, against those of each PG's primary.

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::succeed;
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{
    POOL, Replica, assert_sound, pgs, set_pg_num, stock_cluster, until_clean, until_pgs, while_down,
};

/// Checks that each of the example's copies has been in its interval since the epoch that `ceph pg query` shows.
fn compare_present(cluster: &Cluster, replica: &mut Replica<'_>) {
    until_clean(cluster);
    replica.assert_has_its_pgs();
    for (pg, copy) in replica.copies() {
        let query = cluster.ceph_json(&format!("pg {pg} query"));
        assert_eq!(
            copy["same_interval_since"], query["info"]["history"]["same_interval_since"],
            "{pg}"
        );
    }
}

/// Returns the first and the last epoch of each past interval of a PG. Ceph shows them only while the PG peers.
fn past_intervals(query: &Value) -> Option<Value> {
    let past =
        query["recovery_state"].as_array()?.iter().find_map(|state| state.get("past_intervals"))?;
    let epoch = |text: &Value| text.as_str().unwrap().parse::<u32>().unwrap();
    let intervals = past[0]["intervals"].as_array()?.iter();
    Some(intervals.map(|it| vec![epoch(&it["first"]), epoch(&it["last"])]).collect())
}

pub(crate) fn our_intervals_are_cephs_through_splits_and_merges(release: &'static str) {
    let cluster = stock_cluster(release, 3, &[], &[]);
    let mut replica = Replica::create(&cluster, 3);
    until_clean(&cluster);
    succeed(
        &mut cluster
            .rados(&format!("-p {POOL} bench 60 write -b 1000 --max-objects 100 --no-cleanup")),
    );
    for pg_num in [10, 7] {
        set_pg_num(&cluster, pg_num);
        compare_present(&cluster, &mut replica);
    }

    // With an OSD down, PGs are not clean, and keep their past. With another frozen, they peer for as long as we look.
    cluster.ceph("osd set nodown");
    while_down(&cluster, 0, || {
        for setting in ["min_size 1", "pg_num 9"] {
            cluster.ceph(&format!("osd pool set {POOL} {setting}"));
            until_pgs(&cluster, "active", |state| state.contains("active"));
        }
        until("the PGs have split", || pgs(&cluster).len() == 9);
        until_pgs(&cluster, "active", |state| state.contains("active"));
        let is_held = |pg: &Value| {
            pg["acting"] == serde_json::json!([1, 3]) || pg["acting"] == serde_json::json!([2, 3])
        };
        let undersized = Vec::from_iter(pgs(&cluster).into_iter().filter(is_held));
        assert!(!undersized.is_empty());
        replica.process.signal(Signal::STOP);
        cluster.ceph(&format!("osd pool set {POOL} min_size 2"));
        let changed = cluster.ceph_json("osd pool ls detail")[0]["last_change"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
        let theirs = undersized.iter().map(|pg| {
            let (pg, mut past) = (pg["pgid"].as_str().unwrap(), None);
            until("the PG peers", || {
                past = past_intervals(&cluster.ceph_json(&format!("pg {pg} query")));
                past.is_some()
            });
            (pg, past.unwrap())
        });
        let theirs = Vec::from_iter(theirs);
        replica.process.signal(Signal::CONT);
        until("the example is active again", || {
            let copies = replica.copies();
            let is_active = |copy: &Value| {
                copy["active"] == true && copy["same_interval_since"].as_u64() >= Some(changed)
            };
            theirs.iter().all(|(pg, _)| is_active(&copies[*pg]))
        });
        let copies = replica.copies();
        theirs
            .iter()
            .for_each(|(pg, past)| assert_eq!(copies[*pg]["past_intervals"], *past, "{pg}"));
        assert!(theirs.iter().all(|(_, past)| past[0].is_array()), "{theirs:?}");
    });
    set_pg_num(&cluster, 9);
    compare_present(&cluster, &mut replica);
    assert_sound(&cluster);
}
