//! A cluster with a pool of size 3, and the example in it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use osd_net::Network;
use osd_net::client::Client;
use osd_net::cluster::{Monitor, OsdMap, PgId, PgMapping};
use osd_net::osd::{Operation, OsdOp};
use osd_net_tests::cluster::{Cluster, UUID, loopback_ip};
use osd_net_tests::daemon::admin_request;
use osd_net_tests::lab::{self, Process, finish, succeed};
use osd_net_tests::wait::{block_on, until};
use serde_json::{Value, json};

pub(crate) const POOL: &str = "bench";

/// These only shorten Ceph's waits. Its log is short too, so that backfill happens.
const QUICK: [&str; 15] = [
    "paxos propose interval = 0.1",
    "mgr stats period = 1",
    "mgr tick period = 1",
    "osd pool default pg autoscale mode = off",
    "osd min pg log entries = 20",
    "osd max pg log entries = 40",
    "osd pg log trim min = 5",
    "osd max backfills = 8",
    "osd max scrubs = 8",
    "osd recovery sleep hdd = 0",
    "osd recovery sleep degraded hdd = 0",
    "osd snap trim sleep hdd = 0",
    "osd delete sleep hdd = 0",
    "osd max markdown count = 1000",
    "target max misplaced ratio = 1",
];

/// Starts so many stock OSDs, and gives the pool the size 3. `variables` are those of `lab/ceph-cluster`.
pub(crate) fn stock_cluster(
    release: &'static str,
    osds: u32,
    lines: &[&str],
    variables: &[(&str, &str)],
) -> Cluster {
    let cluster =
        Cluster::start_with(&loopback_ip(), release, &[&QUICK[..], lines].concat(), variables);
    (1..osds).for_each(|id| cluster.add_stock_osd(id));
    cluster.until_osds_are_up(osds);
    cluster.ceph(&format!("osd pool set {POOL} size 3"));
    cluster
}

pub(crate) fn pgs(cluster: &Cluster) -> Vec<Value> {
    cluster.ceph_json(&format!("pg ls-by-pool {POOL}"))["pg_stats"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}

pub(crate) fn osd_map(cluster: &Cluster) -> OsdMap {
    OsdMap::decode(&finish(&mut cluster.program("ceph", "osd getmap")).stdout.into()).unwrap()
}

pub(crate) fn epoch(cluster: &Cluster) -> u64 {
    cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap()
}

/// Waits until each PG has been reported with the OSDs of the newest map, in a state for which `is_done` holds.
pub(crate) fn until_pgs(cluster: &Cluster, what: &str, is_done: impl Fn(&str) -> bool) {
    until(&format!("the PGs are {what}"), || {
        assert_no_abort(cluster);
        let pgs = pgs(cluster);
        let map = osd_map(cluster);
        let pool = map.pool_named(POOL).unwrap();
        let is_current = |(seed, pg): (u32, &Value)| {
            let PgMapping { up, acting, .. } = map.pg_mapping(PgId::new(pool.id, seed)).unwrap();
            let newest_boot =
                up.iter().flatten().map(|osd| u64::from(map.osd(*osd).unwrap().up_from)).max();
            pg["up"] == json!(up)
                && pg["acting"] == json!(acting)
                && pg["reported_epoch"].as_u64() >= newest_boot
        };
        pgs.len() == pool.pg_num as usize
            && (0..).zip(&pgs).all(is_current)
            && pgs.iter().all(|pg| is_done(pg["state"].as_str().unwrap()))
    });
}

pub(crate) fn until_clean(cluster: &Cluster) {
    until_pgs(cluster, "clean", |state| state == "active+clean");
}

/// Changes the pool's count of PGs, and waits until they have split or merged, and have moved.
pub(crate) fn set_pg_num(cluster: &Cluster, count: usize) {
    cluster.ceph(&format!("osd pool set {POOL} pg_num {count}"));
    until(&format!("the pool has {count} PGs"), || {
        assert_no_abort(cluster);
        let pool = cluster.ceph_json("osd pool ls detail")[0].take();
        pool["pg_num"] == count && pool["pg_placement_num"] == count && pgs(cluster).len() == count
    });
}

/// Keeps a stock OSD down for as long as `meanwhile` runs. Its store stays, which a restart's would not.
pub(crate) fn while_down(cluster: &Cluster, osd: u32, meanwhile: impl FnOnce()) {
    cluster.ceph(&format!("osd add-noup {osd}"));
    cluster.ceph(&format!("osd down {osd} --definitely-dead"));
    meanwhile();
    cluster.ceph(&format!("osd rm-noup {osd}"));
    until("the OSD is back", || cluster.is_up(osd as usize));
}

/// Has a scrub of this kind run on each PG, and returns the PGs that are inconsistent afterwards.
pub(crate) fn scrub(cluster: &Cluster, kind: &str) -> Vec<String> {
    let stamps = || {
        BTreeMap::from_iter(
            pgs(cluster)
                .into_iter()
                .map(|it| (it["pgid"].to_string(), it["last_deep_scrub_stamp"].clone())),
        )
    };
    let before = stamps();
    until(&format!("each PG has had a {kind}"), || {
        assert_no_abort(cluster);
        let waits = |pg: &Value| before[&pg["pgid"].to_string()] == pg["last_deep_scrub_stamp"];
        let waiting = Vec::from_iter(pgs(cluster).into_iter().filter(waits));
        // Ceph 18 forgets the request if a replica is busy.
        if !waiting.is_empty()
            && waiting.iter().all(|pg| !pg["state"].as_str().unwrap().contains("scrubbing"))
        {
            waiting.iter().for_each(|pg| {
                _ = cluster.ceph(&format!("pg {kind} {}", pg["pgid"].as_str().unwrap()))
            });
        }
        waiting.is_empty()
    });
    until_pgs(cluster, "not scrubbing", |state| !state.contains("scrubbing"));
    let inconsistent = pgs(cluster)
        .into_iter()
        .filter(|pg| pg["state"].as_str().unwrap().contains("inconsistent"));
    inconsistent.map(|pg| pg["pgid"].as_str().unwrap().to_owned()).collect()
}

pub(crate) fn assert_no_abort(cluster: &Cluster) {
    for file in std::fs::read_dir(cluster.file("log")).unwrap().map(|it| it.unwrap().path()) {
        let log = String::from_utf8_lossy(&std::fs::read(&file).unwrap()).into_owned();
        assert!(
            !log.contains("*** Caught signal"),
            "a stock daemon has aborted: see {}",
            file.display()
        );
    }
}

/// Checks that the copies agree, and that no stock daemon has had anything to complain of.
pub(crate) fn assert_sound(cluster: &Cluster) {
    until_clean(cluster);
    let inconsistent = scrub(cluster, "deep-scrub");
    let log = cluster.log();
    let errors =
        Vec::from_iter(log.lines().filter(|line| line.contains("[ERR]") && line.contains("(osd.")));
    assert!(inconsistent.is_empty() && errors.is_empty(), "{inconsistent:?}: {errors:#?}");
}

/// Returns the command of Ceph's model checker, with the operations of a replicated pool. It gets no watches, with which it hangs
/// against stock OSDs too. `copy_from` is left to the caller, since Ceph recovers such an object with its old omap.
pub(crate) fn model_checker(cluster: &Cluster, limits: &str) -> Command {
    let workload = format!(
        "--pool {POOL} {limits} --objects 40 --max-in-flight 16 --size 400000 --min-stride-size 40000 --max-stride-size 80000 \
         --op read 50 --op write 100 --op append 30 --op writesame 10 --op write_excl 10 --op delete 20 --op setattr 20 --op rmattr 20 \
         --op snap_create 10 --op snap_remove 12 --op rollback 15"
    );
    let mut checker = lab::ceph_program(cluster.release, "ceph_test_rados");
    checker.args(workload.split_whitespace()).env("CEPH_CONF", cluster.file("ceph.conf"));
    checker
        .stdout(Stdio::null())
        .stderr(std::fs::File::create(cluster.file("checker.log")).unwrap());
    checker
}

pub(crate) fn put(cluster: &Cluster, name: &str, data: &[u8]) {
    std::fs::write(cluster.file("object"), data).unwrap();
    succeed(
        &mut cluster.rados(&format!("-p {POOL} put {name} {}", cluster.file("object").display())),
    );
}

/// Makes the changes that neither `rados` nor the model checker has a way to.
pub(crate) fn write_ranges(cluster: &Cluster) {
    let entries = Vec::from_iter(["a", "b", "c", "d"].map(|key| (key.into(), "value".into())));
    let writes = [
        Operation::write(100, vec![1; 9000]),
        Operation::Zero { offset: 4000, len: 300 },
        Operation::OmapSet { entries },
        Operation::OmapRemoveRange { start: "b".into(), end: "d".into() },
    ];
    block_on(async {
        let monitor = Monitor::connect(&Network::new(&cluster.config("client.admin")).unwrap())
            .await
            .unwrap();
        let (client, pool) =
            (Client::new(&monitor), monitor.osd_map().pool_named(POOL).unwrap().id);
        for write in writes {
            client.submit(OsdOp::with_operations(pool, "ranges", [write])).await.result().unwrap();
        }
    });
}

/// The example, running as one OSD.
pub(crate) struct Replica<'a> {
    cluster: &'a Cluster,
    pub(crate) id: u32,
    pub(crate) process: Process,
}

impl<'a> Replica<'a> {
    /// Makes the OSD beside the stock ones, as the manual says, and starts it.
    pub(crate) fn create(cluster: &'a Cluster, id: u32) -> Self {
        cluster.ceph(&format!("osd new {UUID} {id}"));
        cluster.add_key(&format!("osd.{id}"), "allow profile osd", "allow *");
        let weight = cluster.ceph_json("osd df")["nodes"][0]["crush_weight"].take();
        cluster.ceph(&format!("osd crush add osd.{id} {weight} root=default host=replica"));
        Self::start(cluster, id)
    }

    pub(crate) fn start(cluster: &'a Cluster, id: u32) -> Self {
        let mut command = Command::new(lab::program("examples").join("replica_osd"));
        command.args([&id.to_string(), UUID]).stdout(Stdio::piped());
        command
            .env("CEPH_CONF", cluster.file("ceph.conf"))
            .env("CEPH_KEYRING", cluster.file(&format!("osd.{id}")));
        let mut process = Process::spawn(&mut command);
        let first_line = BufReader::new(process.0.stdout.take().unwrap()).lines().next();
        assert!(first_line.unwrap().unwrap().starts_with("ready"));
        Self { cluster, id, process }
    }

    /// Returns the example's copies, by their PGs.
    pub(crate) fn copies(&self) -> serde_json::Map<String, Value> {
        self.admin("dump_replicas").as_object().unwrap().clone()
    }

    pub(crate) fn admin(&self, prefix: &str) -> Value {
        let socket = self.cluster.file(&format!("run/osd.{}.asok", self.id));
        admin_request(&socket, format!("{}\0", json!({ "prefix": prefix })).as_bytes())
    }

    pub(crate) fn assert_running(&mut self) {
        assert_eq!(self.process.0.try_wait().unwrap(), None, "the example has stopped by itself");
    }

    /// Checks that the example has exactly the PGs that the map gives it, and as many objects in each as its primary.
    pub(crate) fn assert_has_its_pgs(&mut self) {
        until("the example has its PGs", || {
            self.assert_running();
            let is_ours = |pg: &Value| pg["acting"].as_array().unwrap().contains(&self.id.into());
            let summary = |pg: Value| {
                (pg["pgid"].as_str().unwrap().to_owned(), pg["stat_sum"]["num_objects"].clone())
            };
            let expected =
                BTreeMap::from_iter(pgs(self.cluster).into_iter().filter(is_ours).map(summary));
            assert!(!expected.is_empty());
            expected
                == self
                    .copies()
                    .into_iter()
                    .map(|(pg, copy)| (pg, copy["num_objects"].clone()))
                    .collect()
        });
    }
}
