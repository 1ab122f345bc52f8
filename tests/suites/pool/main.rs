//! The suspects that `bench-osd` names among stock OSDs, on hosts that are network namespaces.
//!
//! These are judged by time, so they need the machine to themselves. `SOAK_RUNS` repeats each run.

use std::time::Duration;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::shell;
use osd_net_tests::namespaces::Hosts;
use osd_net_tests::pool::{QUICK_MANAGER, suspects};
use rustix::process::Signal;

/// Each host has two OSDs, so that a host and an OSD can be told apart.
const OSDS: std::ops::Range<u32> = 1..7;

struct Site {
    cluster: Cluster,
    _hosts: Hosts,
}

impl Site {
    fn start() -> Self {
        let hosts = Hosts::new();
        let cluster = Cluster::start_with("192.0.2.99", "20", &QUICK_MANAGER, &[]);
        for (id, host) in OSDS.map(|id| (id, (id as usize - 1) / 2)) {
            let (ip, place) =
                (format!("192.0.2.{}", host + 1), format!("root=site host=node{host}"));
            let flags = ["--public-addr", &ip, "--cluster-addr", &ip, "--crush-location", &place];
            hosts.within(host, || cluster.add_stock_osd_with(id, &flags));
        }
        cluster.until_osds_are_up(OSDS.end);
        cluster.ceph("osd crush rule create-replicated by-host site host");
        // In the second pool every write waits for every host.
        cluster.create_pool("two", "32 32 replicated by-host --size 2");
        cluster.create_pool("three", "32 32 replicated by-host --size 3");
        Self { cluster, _hosts: hosts }
    }

    /// Checks that each load names just these suspects, in nine runs of ten. Nobody else may ever be named.
    fn expect(&self, expected: &[&str], loads: &[&str]) {
        let runs = std::env::var("SOAK_RUNS").map_or(1, |it| it.parse().unwrap());
        for load in loads {
            let found = Vec::from_iter(
                (0..runs).map(|_| suspects(&self.cluster.bench(&format!("--seconds 2 {load}")))),
            );
            let hits = found.iter().filter(|it| *it == expected).count();
            println!("{expected:?} in {hits} of {runs} runs of {load}");
            let names_nobody_else = found.iter().flatten().all(|it| expected.contains(&&it[..]));
            assert!(hits * 10 >= runs * 9 && names_nobody_else, "{load}: {found:?}");
        }
    }
}

#[test]
#[cfg_attr(not(all(feature = "lab", feature = "root")), ignore = "it needs the lab and root")]
fn a_slow_osd_and_a_slow_port_are_named_and_a_healthy_pool_has_no_suspect() {
    let site = Site::start();
    let (cluster, writes) = (&site.cluster, ["--pool two -t 16", "--pool three -t 16"]);
    site.expect(&[], &[writes[0], writes[1], "--pool two -t 256 --read-percent 30"]);

    cluster.delay_osd(3, Duration::from_millis(2));
    site.expect(&["osd.3"], &[writes[0], writes[1], "--pool three --rw randread --rate 300"]);
    cluster.delay_osd(3, Duration::ZERO);

    shell("tc qdisc add dev public2 root tbf rate 20mbit burst 64k limit 4m");
    site.expect(&["node2"], &writes);
    shell("tc qdisc del dev public2 root");

    // The run gives up on an OSD that is frozen, and the others' objects are still removed.
    cluster.signal("osd.2", Signal::STOP);
    let output =
        osd_net_tests::lab::finish(&mut cluster.bench_command("--pool two --timeout 2 --json"));
    let (report, said) = (
        serde_json::from_slice(&output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    );
    assert_eq!(
        (output.status.code(), suspects(&report)),
        (Some(1), vec!["osd.2".into()]),
        "{report}"
    );
    assert!(
        said.contains("objects are left, which `bench-osd cleanup --pool two` removes"),
        "{said}"
    );
}
