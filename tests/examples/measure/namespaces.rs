//! Measures bulk writes between two network namespaces, whose link has an MTU of 1,500.

use std::process::Command;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{self, CephBenchmark};
use osd_net_tests::namespaces::Hosts;
use rustix::process::Signal;

use crate::ceilings::rate_of;
use crate::{medians, rounds};

const SERVER: &str = "192.0.2.1";

pub(crate) fn run() {
    if !rustix::process::geteuid().is_root() {
        return println!("The rows between network namespaces need root, and are left out.");
    }
    // The thread stays in the namespace that it makes.
    std::thread::spawn(measure).join().unwrap();
}

fn measure() {
    println!("TCP between namespaces, with an MTU of 1,500: writes a second on one connection");
    println!("     size depth   ceiling   Ceph 20    inline  ratio  fresh data  ratio  copied");
    let (hosts, ceph) =
        (Hosts::with_count(1), CephBenchmark { release: 20, ..CephBenchmark::POSIX });
    let flags = format!("--store null --public-addr {SERVER} --auth-service-required none");
    let daemon = Daemon::start_under(&hosts.exec(0), &flags);
    let (server, addr) = hosts.within(0, || ceph.server(SERVER));
    for (size, depth, ops) in [(64 << 10, 16, 25_000), (1 << 20, 8, 3000), (4 << 20, 8, 700)] {
        let counts = || ["msgr_copied_bytes", "msgr_recv_bytes"].map(|it| daemon.count(it) as f64);
        let ours = |data| {
            let report = daemon.bench(&format!("--size {size} --depth {depth} --seconds 1 {data}"));
            report["ops_per_sec"].as_f64().unwrap()
        };
        let before = counts();
        let [ceiling, theirs, inline, fresh] = medians(rounds(3), || {
            server.signal(Signal::CONT);
            let theirs = ceph.client(addr, [size, depth, ops], &[]);
            server.signal(Signal::STOP);
            let mut bare = Command::new(lab::file("polling_tcp"));
            bare.args([size, depth, ops].map(|it| it.to_string())).arg(hosts.path(0)).arg(SERVER);
            [rate_of(&mut bare), theirs, ours(""), ours("--fresh-data")]
        });
        let [copied, received] = std::array::from_fn(|n| counts()[n] - before[n]);
        println!(
            "{:5} KiB {depth:5} {ceiling:9.0} {theirs:9.0} {inline:9.0} {:5.2}x {fresh:11.0} {:5.2}x {:6.2}%",
            size >> 10,
            inline / theirs,
            fresh / theirs,
            100.0 * copied / received
        );
    }
}
