//! Crowds of clients on a link that the kernel shapes.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::shell;
use osd_net_tests::namespaces::Hosts;
use serde_json::Value;

/// Where the link's queue is.
#[derive(Clone, Copy, PartialEq)]
enum Queue {
    /// It is on the sender's host, whose TCP knows at once of each packet that is dropped.
    Sender,
    /// It is in a switch between the hosts.
    Switch,
}

/// Shapes the way from the daemon on host 0 to this thread's namespace, or the way back. Returns a function that
/// gives the bytes which have passed.
fn shape(hosts: &Hosts, op: &str, queue: Queue, rate: &str) -> impl Fn() -> f64 {
    let is_on_daemons_host = (op == "read") == (queue == Queue::Sender);
    let run = move |line: &str| if is_on_daemons_host { hosts.shell(0, line) } else { shell(line) };
    let mut device = if is_on_daemons_host { "public" } else { "public0" };
    if queue == Queue::Switch {
        run(&format!(
            "ip link add shaper up type ifb && tc qdisc add dev {device} handle ffff: ingress && \
             tc filter add dev {device} parent ffff: u32 match u32 0 0 action mirred egress redirect dev shaper"
        ));
        device = "shaper";
    }
    run(&format!("tc qdisc add dev {device} root tbf rate {rate} burst 128k latency 50ms"));
    move || {
        let queues = run(&format!("tc -s -j qdisc show dev {device} root"));
        serde_json::from_str::<Value>(&queues).unwrap()[0]["bytes"].as_f64().unwrap()
    }
}

/// Each client moves one object, while the daemon has room for only a few. `FULL_SIZE` gives the daemon its default
/// budget, and the clients more data.
fn crowd_moves_its_data(op: &str) {
    let (limits, budget, scale) = match std::env::var_os("FULL_SIZE") {
        Some(_) => ("", 1 << 30, 4),
        None => ("--ms-memory-budget 32M --ms-max-message-size 8M", 32 << 20, 1),
    };
    for (rate, queue, clients, kib) in [
        ("100mbit", Queue::Switch, 10_u32, 4096_u32),
        ("100mbit", Queue::Switch, 1000, 64),
        ("100mbit", Queue::Sender, 1000, 200),
        ("1gbit", Queue::Switch, 1000, 512),
    ] {
        let hosts = Hosts::with_count(1);
        let flags =
            format!("--store null --public-addr 192.0.2.1 --auth-service-required none {limits}");
        let daemon = Daemon::start_under(&hosts.exec(0), &flags);
        let carried = shape(&hosts, op, queue, rate);
        let size = (kib * scale) << 10;
        let load = format!(
            "--op {op} --size {size} --connections {clients} --depth 1 --ops {clients} --timeout 300"
        );
        assert_eq!(daemon.bench(&load)["ops"], clients);
        let drops = ["msgr_memory_drops", "msgr_timeouts"].map(|name| daemon.count(name));
        assert_eq!(drops, [0, 0], "{load}: {}", daemon.log());
        // A socket takes a smaller reply whole.
        let must_wait = size >= 512 << 10 && u64::from(size) * u64::from(clients) > budget;
        assert!(!must_wait || daemon.count("msgr_memory_waits") > 0, "{load}");
        let ratio = carried() / f64::from(clients) / f64::from(size);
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
