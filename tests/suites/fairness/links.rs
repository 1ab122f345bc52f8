//! Crowds of clients on a link that the kernel shapes.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::shell;
use osd_net_tests::namespaces::Hosts;
use serde_json::Value;

/// Each client moves one object, while the daemon has room for only a few. `FULL_SIZE` gives the daemon its default
/// budget, and the clients more data.
fn crowd_moves_its_data(op: &str) {
    let (limits, scale) = match std::env::var_os("FULL_SIZE") {
        Some(_) => ("", 8),
        None => ("--ms-memory-budget 32M --ms-max-message-size 8M", 1),
    };
    for (rate, clients, kib) in [("100mbit", 10, 4096), ("100mbit", 1000, 64), ("1gbit", 1000, 512)]
    {
        let hosts = Hosts::with_count(1);
        let flags =
            format!("--store null --public-addr 192.0.2.1 --auth-service-required none {limits}");
        let daemon = Daemon::start_under(&hosts.exec(0), &flags);
        // The shaper lies between the two hosts, as a switch's port does.
        shell("ip link add shaper up type ifb && tc qdisc add dev public0 handle ffff: ingress");
        let device = if op == "read" { "shaper" } else { "public0" };
        if op == "read" {
            shell(
                "tc filter add dev public0 parent ffff: u32 match u32 0 0 action mirred egress redirect dev shaper",
            );
        }
        shell(&format!("tc qdisc add dev {device} root tbf rate {rate} burst 128k latency 50ms"));
        let size = (kib * scale) << 10;
        let load = format!(
            "--op {op} --size {size} --connections {clients} --depth 1 --ops {clients} --timeout 300"
        );
        assert_eq!(daemon.bench(&load)["ops"], clients);
        let drops = ["msgr_memory_drops", "msgr_timeouts"].map(|name| daemon.count(name));
        assert_eq!(drops, [0, 0], "{load}: {}", daemon.log());
        // A socket takes a smaller reply whole.
        assert!(size < 512 << 10 || daemon.count("msgr_memory_waits") > 0, "{load}");
        let queues: Value =
            serde_json::from_str(&shell(&format!("tc -s -j qdisc show dev {device} root")))
                .unwrap();
        let ratio = queues[0]["bytes"].as_f64().unwrap() / f64::from(clients) / f64::from(size);
        println!("{load} at {rate}: the link has carried {ratio:.3} times the data");
        assert!(ratio <= 1.1, "{load}");
    }
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "this needs root")]
fn readers_on_a_full_link_all_finish_and_none_is_dropped() {
    crowd_moves_its_data("read");
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "this needs root")]
fn writers_on_a_full_link_all_finish_and_none_is_dropped() {
    crowd_moves_its_data("write");
}
