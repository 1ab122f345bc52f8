//! `osd-netctl watch`, with a read-only key, beside stock OSDs.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::command;
use osd_net_tests::lab::{Process, free_addr, shell};
use osd_net_tests::metrics::{check_with_promtool, scrape, try_scrape, value_of};
use osd_net_tests::namespaces::{Hosts, input_rule, on_one_member_of};
use osd_net_tests::wait::until;
use rustix::process::Signal;

struct Watch {
    process: Process,
    addr: SocketAddr,
    log: tempfile::NamedTempFile,
}

impl Watch {
    fn start(cluster: &Cluster) -> Self {
        let keyring = cluster.add_key("client.watch", "allow r", "allow r");
        let (addr, log) = (free_addr("127.0.0.1"), tempfile::NamedTempFile::new().unwrap());
        let flags = format!(
            "watch {} --id watch -k {} --prometheus-addr {addr}",
            cluster.conf_flag(),
            keyring.display()
        );
        Self {
            process: Process::spawn(command("osd-netctl", &flags).stderr(log.reopen().unwrap())),
            addr,
            log,
        }
    }

    /// Returns the verdict of each series, in the order of the OSDs.
    fn verdicts(&self) -> Vec<String> {
        let verdict =
            |line: &str| Some(line.strip_suffix("\"} 1")?.split_once("verdict=\"")?.1.into());
        try_scrape(self.addr).unwrap_or_default().lines().filter_map(verdict).collect()
    }

    fn until_verdicts_are(&self, expected: &[&str]) -> Duration {
        let began = Instant::now();
        until(&format!("the verdicts are {expected:?}"), || self.verdicts() == expected);
        began.elapsed()
    }

    fn until_monitor_up_is(&self, value: f64) {
        until("the watch sees its monitor so", || {
            value_of(&scrape(self.addr), "osd_net_watch_monitor_up") == Some(value)
        });
    }

    /// Stops the watch, and returns its log.
    fn stop(mut self) -> String {
        self.process.signal(Signal::TERM);
        assert!(self.process.wait().success());
        std::fs::read_to_string(&self.log).unwrap()
    }
}

pub(crate) async fn a_lossy_member_of_a_bond_is_reported_and_cleared(release: &'static str) {
    let _hosts = Hosts::with_count(0);
    let cluster = Cluster::start_with("192.0.2.99", release, &[], &[("MGR", "false")]);
    let watch = Watch::start(&cluster);
    watch.until_verdicts_are(&["ok"]);
    watch.process.signal(Signal::HUP);

    // The watch goes on without its monitor.
    cluster.signal("mon.a", Signal::KILL);
    watch.until_monitor_up_is(0.0);
    shell(&input_rule(&format!(
        "tcp dport 6800-7568 {} numgen random mod 50 0 drop",
        on_one_member_of(4)
    )));
    let found_after = watch.until_verdicts_are(&["lossy"]);
    let metrics = scrape(watch.addr);
    check_with_promtool(&metrics);
    assert!(
        value_of(&metrics, r#"osd_net_path_lost_packets_total{osd="0",host=""#) > Some(5.0),
        "{metrics}"
    );
    let dashboard = include_str!("../../../tools/monitoring/dashboard.json");
    for name in dashboard
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .filter(|it| it.starts_with("osd_net_"))
    {
        assert!(value_of(&metrics, name).is_some(), "the dashboard wants {name}");
    }

    shell("nft delete table ip wall");
    cluster.restart_monitor("a");
    println!(
        "found after {found_after:.0?}, and cleared after {:.0?}",
        watch.until_verdicts_are(&["ok"])
    );
    watch.until_monitor_up_is(1.0);
    cluster.add_stock_osd(1);
    watch.until_verdicts_are(&["ok", "ok"]);
    cluster.signal("osd.1", Signal::TERM);
    watch.until_verdicts_are(&["ok", "unreachable"]);
    // Without a manager, `osd purge` would wait for ever.
    until("the OSD is down", || !cluster.is_up(1));
    cluster.ceph("osd purge-actual 1 --yes-i-really-mean-it");
    watch.until_verdicts_are(&["ok"]);

    let log = watch.stop();
    let of_first: Vec<_> = log.lines().filter(|line| line.contains("osd.0 on")).collect();
    let [found, cleared] = of_first[..] else { panic!("{log}") };
    assert!(
        found.contains("is lossy on the public network") && found.contains(" of 32 flows"),
        "{log}"
    );
    assert!(cleared.contains("is ok on the public network, and was lossy"), "{log}");
}

/// `SOAK_SECONDS` sets the length. The tickets expire every minute, so the watch must renew its own.
pub(crate) async fn a_healthy_cluster_under_load_raises_no_alert(release: &'static str) {
    let seconds: u32 = std::env::var("SOAK_SECONDS").map_or(20, |it| it.parse().unwrap());
    let cluster = Cluster::with_osds(release, 2, &["auth service ticket ttl = 60"]);
    let watch = Watch::start(&cluster);
    watch.until_verdicts_are(&["ok", "ok"]);
    let resident = || {
        procfs::process::Process::new(watch.process.0.id() as i32)
            .unwrap()
            .status()
            .unwrap()
            .vmrss
            .unwrap()
    };
    let [halfway, at_the_end] = [0, 1].map(|_| {
        (0..seconds / 20).for_each(|_| _ = cluster.bench("--pool bench --rate 200 --seconds 10"));
        resident()
    });
    println!(
        "the watch had {halfway} KiB halfway through {seconds} s, and {at_the_end} KiB at the end"
    );
    assert!(at_the_end < halfway + 4096);
    assert_eq!((watch.verdicts(), watch.stop()), (vec!["ok".into(); 2], String::new()));
}
