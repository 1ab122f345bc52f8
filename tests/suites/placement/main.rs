//! Compares our placement with `osdmaptool`'s, on generated maps and on those of a live monitor.

mod generated;
mod live;

use std::path::Path;

use osd_net::cluster::{OsdMap, PgId};
use osd_net_tests::lab::{ceph_program, succeed};

fn osdmaptool(file: &Path, args: &str) -> String {
    succeed(
        ceph_program("20", "osdmaptool")
            .args(["-c", "/dev/null"])
            .arg(file)
            .args(args.split_whitespace()),
    )
}

/// Checks that `map` places each PG as `osdmaptool` does with the map in `file`. Returns how many
/// PGs there are.
fn compare(map: &OsdMap, file: &Path, context: &str) -> usize {
    let show = |osds: &[Option<u32>], primary: Option<u32>| {
        let osds: Vec<_> =
            osds.iter().map(|osd| osd.unwrap_or(i32::MAX as u32).to_string()).collect();
        format!("([{}], p{})", osds.join(","), primary.map_or(-1, i64::from))
    };
    let dump = osdmaptool(file, "--test-map-pgs-dump-all");
    let theirs: Vec<_> = dump
        .lines()
        .filter_map(|line| Some((line.split_once(" raw ")?.0, line.split_once(" up ")?.1)))
        .collect();
    let pgs: Vec<_> = map
        .pools()
        .iter()
        .flat_map(|pool| (0..pool.pg_num).map(|seed| PgId::new(pool.id, seed)))
        .collect();
    assert_eq!(pgs.len(), theirs.len(), "{context}");
    for (pg, theirs) in pgs.iter().zip(theirs) {
        let mapping = map.pg_mapping(*pg).unwrap_or_else(|error| panic!("{context}: {error}"));
        let ours = format!(
            "{} acting {}",
            show(&mapping.up, mapping.up_primary),
            show(&mapping.acting, mapping.acting_primary)
        );
        assert_eq!((&*pg.to_string(), &*ours), theirs, "{context}");
    }
    pgs.len()
}
