//! What a map says to an OSD that peers, against what the monitors say of it.

use std::collections::BTreeMap;

use osd_net::cluster::PoolOption::{Float, Integer, Text};

use crate::rig::{POOL, osd_map, stock_cluster, while_down};

pub(crate) fn the_map_has_a_pools_options_and_each_osds_place(release: &'static str) {
    let cluster = stock_cluster(release, 2, &[], &[]);
    let options = BTreeMap::from([
        ("scrub_min_interval", Float(1.5)),
        ("recovery_priority", Integer(-3)),
        ("compression_mode", Text("force".into())),
        ("compression_min_blob_size", Integer(8192)),
        ("pg_autoscale_bias", Float(2.0)),
        ("pg_num_max", Integer(64)),
        ("pct_update_delay", Integer(7)),
    ]);
    for (name, value) in &options {
        let value = match value {
            Text(text) => text.clone(),
            Integer(number) => number.to_string(),
            Float(number) => number.to_string(),
            _ => unreachable!(),
        };
        cluster.ceph(&format!("osd pool set -- {POOL} {name} {value}"));
    }
    for (osd, site) in ["east", "west"].into_iter().enumerate() {
        cluster.ceph(&format!(
            "osd crush set osd.{osd} 1 root=default datacenter={site} host={site}-host"
        ));
    }
    cluster.ceph("osd crush rule create-replicated sites default datacenter");
    cluster.ceph(&format!("osd pool stretch set {POOL} 2 2 datacenter sites 2 1"));

    let map = osd_map(&cluster);
    let pool = map.pool_named(POOL).unwrap();
    options
        .iter()
        .for_each(|(name, value)| assert_eq!(pool.options.get(name), Some(value), "{name}"));
    assert_eq!(
        map.location_of(1),
        [("host", "west-host"), ("datacenter", "west"), ("root", "default")]
    );
    let (stretch, theirs) =
        (pool.stretch.unwrap(), cluster.ceph_json("osd pool ls detail")[0].take());
    assert_eq!(theirs["peering_crush_bucket_barrier"], stretch.bucket_barrier);
    assert_eq!(theirs["peering_crush_bucket_count"], stretch.bucket_count);
    assert!(map.may_be_written(pool, &[Some(0), Some(1)]) && !map.may_be_written(pool, &[Some(0)]));

    while_down(&cluster, 1, || {
        let dead_epoch = osd_map(&cluster).osd(1).unwrap().dead_epoch;
        assert!(dead_epoch >= map.epoch());
        assert!(
            cluster.ceph_json("osd dump")["osd_xinfo"][1]["dead_epoch"].as_u64()
                >= Some(dead_epoch.into())
        );
    });
}
