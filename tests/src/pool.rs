//! Pools on several stock OSDs, and `rados bench` on them.

use std::time::Duration;

use serde_json::Value;

use crate::cluster::Cluster;
use crate::lab::succeed;
use crate::wait::until;

/// The lines of ceph.conf that keep the manager's figures fresh, and the PGs as they are made.
pub const QUICK_MANAGER: [&str; 4] = [
    "mgr stats period = 1",
    "mgr tick period = 1",
    "mon max pg per osd = 2000",
    "osd pool default pg autoscale mode = off",
];

impl Cluster {
    /// Starts a cluster with this many stock OSDs on one host.
    pub fn with_osds(release: &'static str, count: u32, lines: &[&str]) -> Self {
        let cluster = Self::start(release, &[&QUICK_MANAGER[..], lines].concat());
        (1..count).for_each(|id| cluster.add_stock_osd(id));
        cluster.until_osds_are_up(count);
        cluster
    }

    pub fn until_osds_are_up(&self, count: u32) {
        until("the OSDs are up", || self.ceph_json("osd stat")["num_up_osds"] == count);
    }

    /// Runs `ceph osd pool create` with these words, and waits until every PG answers.
    pub fn create_pool(&self, name: &str, words: &str) {
        self.ceph(&format!("osd pool create {name} {words}"));
        self.objects_in(name);
    }

    /// Returns the sorted names of a pool's objects in all namespaces.
    pub fn objects_in(&self, pool: &str) -> Vec<String> {
        let listed = succeed(&mut self.rados(&format!("-p {pool} ls --all")));
        let mut names = Vec::from_iter(listed.lines().map(|line| line.trim().replace('\t', "/")));
        names.sort();
        names
    }

    /// Makes an OSD sleep this long for each request and each write of a replica, as a failing disk would.
    pub fn delay_osd(&self, id: u32, delay: Duration) {
        let set = |name, value: f64| {
            self.ceph(&format!(
                "tell osd.{id} config set osd_debug_inject_dispatch_delay_{name} {value}"
            ))
        };
        set("duration", delay.as_secs_f64());
        set("probability", u8::from(!delay.is_zero()).into());
    }
}

/// Returns the name of each suspect in a report of `bench-osd`. One that is both an OSD and its host has both.
pub fn suspects(report: &Value) -> Vec<String> {
    let name = |suspect: &Value| {
        let osd = suspect["osd"].as_u64().map(|id| format!("osd.{id}"));
        Vec::from_iter(osd.into_iter().chain(suspect["host"].as_str().map(String::from))).join(" ")
    };
    report["suspects"].as_array().unwrap().iter().map(name).collect()
}
