//! Measures many connections at depth 1, beside bare sockets and Ceph 20's benchmark server.

use osd_net_tests::daemon::{Daemon, bench};
use osd_net_tests::lab::CephBenchmark;
use rustix::process::Signal;

use crate::ceilings::shallow_sockets;
use crate::{at_least, medians, rounds};

pub(crate) fn run() {
    println!(
        "TCP on loopback: writes of 4 KiB a second from bench-osd, at depth 1 with fresh data"
    );
    let daemons =
        ["inline", "queued"].map(|it| Daemon::start(&format!("--store null --dispatch {it}")));
    let (server, ceph_addr) =
        CephBenchmark { release: 20, ..CephBenchmark::POSIX }.server("127.0.0.1");
    for connections in [32, 256] {
        let rate = |addr: String| {
            let load = "--depth 1 --fresh-data --warmup 0.15 --seconds 0.5";
            let report = bench(&format!("--addr {addr} --connections {connections} {load}"));
            report["ops_per_sec"].as_f64().unwrap()
        };
        let [bare, ceph, inline, queued, inline_share, queued_share] = medians(rounds(9), || {
            // Ceph's server is frozen between its runs, because its threads use CPU even when idle.
            server.signal(Signal::CONT);
            let ceph = rate(ceph_addr.to_string());
            server.signal(Signal::STOP);
            let inline = rate(daemons[0].addr.to_string());
            let (bare, queued) =
                (shallow_sockets(connections, 4096), rate(daemons[1].addr.to_string()));
            [bare, ceph, inline, queued, inline / bare, queued / bare]
        });
        println!(
            "{connections} connections: bare {bare:.0}, Ceph 20 {ceph:.0}, inline {inline:.0} ({:.2}x), queued {queued:.0} ({:.2}x)",
            inline / ceph,
            queued / ceph
        );
        at_least("  Inline, as a share of bare sockets", inline_share, 0.85);
        at_least("  Queued, as a share of bare sockets", queued_share, 0.6);
    }
}
