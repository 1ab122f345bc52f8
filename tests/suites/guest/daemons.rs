//! `osd-netd` and `bench-osd` over RDMA, with each other and with Ceph's programs.

use std::time::Duration;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::{Daemon, bench, command};
use osd_net_tests::keys::{AES_KEY, keyring};
use osd_net_tests::lab::{CephBenchmark, succeed};
use osd_net_tests::wait::until;
use serde_json::Value;

use crate::support::{RDMA, RXE0, daemon_flags, device_status, pinned_kib};

fn packets_received() -> u64 {
    let path = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts";
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Returns the bytes that have crossed loopback, which carries all of the guest's TCP traffic.
fn tcp_bytes() -> u64 {
    std::fs::read_to_string("/sys/class/net/lo/statistics/rx_bytes")
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

pub(crate) async fn bench_osd_verifies_and_the_device_counts_the_packets() {
    let daemon = Daemon::start(&daemon_flags(RXE0));
    for (size, ops) in [(4096, 1000), (1 << 20, 16)] {
        let (packets, over_tcp) = (packets_received(), tcp_bytes());
        let report = daemon.bench(&format!("{RDMA} --verify --size {size} --ops {ops} --depth 8"));
        assert_eq!((&report["transport"], &report["ops"]), (&"rdma".into(), &ops.into()));
        // Each byte is written and read back, in packets of at most 4 KiB.
        assert!(packets_received() - packets >= 2 * size * ops / 4096);
        assert!(tcp_bytes() - over_tcp < 20_000);
    }
    daemon.stop();
}

pub(crate) async fn dump_threads_shows_one_polling_thread_beside_the_workers() {
    let daemon = Daemon::start(&format!("{} --ms-async-op-threads 3", daemon_flags(RXE0)));
    daemon.bench(&format!("{RDMA} --ops 100"));
    let names = daemon.check_threads(&daemon.ceph_admin("dump_threads"));
    let workers = ["msgr-worker-0", "msgr-worker-1", "msgr-worker-2"];
    assert_eq!(
        names,
        [
            &["admin-socket", "heartbeat", "log"][..],
            &workers,
            &["osd-memory", "osd-netd", "rdma-polling", "rdma-setup"]
        ]
        .concat()
    );
    until("the pools have been given up", || pinned_kib(&daemon) == 0);
    let idle = daemon.cpu_share(Duration::from_secs(4));
    assert!(idle < 0.01, "the idle daemon uses {idle} of a CPU");
}

pub(crate) async fn one_listening_port_serves_all_three_transports_at_once() {
    let daemon = Daemon::start(&daemon_flags(RXE0));
    for workload in [[4096, 32, 2000], [1 << 20, 4, 20]] {
        std::thread::scope(|scope| {
            let ceph =
                scope.spawn(|| CephBenchmark::RDMA.client(daemon.addr.socket(), workload, &[]));
            while !ceph.is_finished() {
                assert_eq!(daemon.bench("--verify --ops 200")["transport"], "tcp");
                assert_eq!(
                    daemon.bench(&format!("{RDMA} --verify --ops 200"))["transport"],
                    "rdma"
                );
            }
        });
    }
    until("every QP and bulk buffer is freed", || {
        device_status(&daemon)["queue_pairs"] == 0
            && device_status(&daemon)["bulk_bytes_in_use"] == 0
    });
    daemon.stop();
}

pub(crate) async fn bench_osd_detects_a_ceph_server_on_rdma() {
    let (_server, addr) = CephBenchmark::RDMA.server(RXE0);
    for workload in ["--ops 1000", "--ops 20 --size 1M --depth 4"] {
        let flags = format!("{RDMA} --ms-async-rdma-gid-idx 1 --addr {addr} {workload}");
        assert_eq!(bench(&flags)["transport"], "rdma-ceph");
    }
}

pub(crate) async fn secure_mode_verifies_over_rdma_with_bulk_transfers() {
    let file = keyring(&[["osd.0", AES_KEY, ""], ["client.admin", AES_KEY, "allow *"]]);
    let secure = format!("{RDMA} --keyring {} --ms-client-mode secure", file.path().display());
    let daemon = Daemon::start(&format!("{secure} --public-addr {RXE0}"));
    let report = daemon.bench(&format!("{secure} --verify --size 1M --depth 2 --ops 6"));
    assert_eq!([&report["transport"], &report["mode"]], ["rdma", "secure"]);
    assert!(device_status(&daemon)["counters"]["reads"].as_u64().unwrap() >= 6);
}

pub(crate) async fn bench_osd_verifies_an_osd_of_a_cluster_on_rdma() {
    let lines = [
        "ms type = async+rdma",
        "ms async rdma device name = rxe0",
        "ms async rdma gid idx = 1",
        "ms async rdma local gid = 0000:0000:0000:0000:0000:ffff:c000:0201",
        "ms async rdma roce ver = 2",
        "ms async rdma receive buffers = 512",
        "ms async rdma receive queue len = 256",
        "ms async rdma send buffers = 256",
        "ms async rdma polling us = 0",
    ];
    let cluster = Cluster::start_with(RXE0, "16", &lines, &[("MGR", "false")]);
    // This write returns only when the pool is ready for I/O.
    succeed(&mut cluster.rados("-p bench put object /etc/passwd"));
    for mode in ["crc", "secure"] {
        let report = cluster.bench(&format!(
            "--osd 0 --pool bench --verify --depth 4 --size 64K --ops 20 --ms-client-mode {mode}"
        ));
        assert_eq!([&report["transport"], &report["mode"]], ["rdma-ceph", mode]);
    }
}

pub(crate) async fn three_hundred_connections_fit_the_default_budget() {
    // On a busy machine, the emulated card can leave one of so many handshakes or queue pairs waiting for longer than the default.
    let patience = "--ms-connection-ready-timeout 120 --ms-async-rdma-stall-timeout 120";
    let daemon = Daemon::start(&format!("{} {patience}", daemon_flags(RXE0)));
    let (mut max_pinned, mut max_qps) = (0, 0);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| {
            daemon.bench(&format!(
                "{RDMA} {patience} --timeout 300 --verify --connections 300 --depth 2 --size 20K --ops 1500"
            ))
        });
        until("the benchmark has finished", || {
            std::thread::sleep(Duration::from_millis(500));
            max_pinned = max_pinned.max(pinned_kib(&daemon));
            max_qps = max_qps.max(device_status(&daemon)["queue_pairs"].as_u64().unwrap());
            run.is_finished()
        });
        assert_eq!(run.join().unwrap()["transport"], "rdma");
    });
    assert!(
        max_qps == 300 && (24 << 10..200 << 10).contains(&max_pinned),
        "{max_qps}, {max_pinned} KiB"
    );
    until("nothing is pinned", || pinned_kib(&daemon) == 0);
}

/// Starts a daemon as the user `nobody`, with this memlock limit. The program is copied, because
/// that user may have no access to the build folder.
fn start_unprivileged(memlock_kib: u32) -> Daemon {
    let prefix = format!(
        "chmod 777 \"$FOLDER\" /dev/infiniband/*; cp \"$1\" \"$FOLDER\"; shift; ulimit -l {memlock_kib}; \
         exec setpriv --reuid 65534 --regid 65534 --clear-groups \"$FOLDER/osd-netd\""
    );
    Daemon::start_under(&prefix, &daemon_flags(RXE0))
}

pub(crate) async fn an_unprivileged_daemon_works_with_8_mib_of_memlock() {
    let daemon = start_unprivileged(8192);
    for workload in ["--size 4K --ops 500", "--size 2M --depth 4 --ops 8"] {
        assert_eq!(
            daemon.bench(&format!("{RDMA} --verify --connections 2 {workload}"))["transport"],
            "rdma"
        );
    }
    assert!(pinned_kib(&daemon) <= 8192);
    let advice = "may pin 8 MiB, enough for 30 RDMA connections: raise `ulimit -l`";
    assert!(daemon.log().contains(advice), "{}", daemon.log());
}

pub(crate) async fn too_little_memlock_names_the_fix() {
    let report = start_unprivileged(64).bench(&format!("{RDMA} --verify --ops 10"));
    assert_eq!(report["transport"], "tcp");
    assert!(report["fallback_reason"].as_str().unwrap().contains("raise `ulimit -l`"), "{report}");
}

pub(crate) async fn a_sweep_uses_both_transports_and_perf_reset_covers_port_counters() {
    let daemon = Daemon::start(&daemon_flags(RXE0));
    let sweep = format!("sweep --addr {} --sizes 4K,128K --depths 2 --ops 50 --json", daemon.addr);
    let sweep: Value = serde_json::from_str(&succeed(&mut command("bench-osd", &sweep))).unwrap();
    let transports: Vec<_> =
        sweep["runs"].as_array().unwrap().iter().map(|run| &run["transport"]).collect();
    assert_eq!(transports, ["tcp", "rdma", "tcp", "rdma"]);

    until("the queue pairs have gone", || device_status(&daemon)["queue_pairs"] == 0);
    let counts = || {
        let dump = daemon.admin("perf dump");
        [("RDMADispatcher-rxe0", "reads"), ("RDMAPort-rxe0-1", "rcvd_pkts")].map(
            |(section, name)| dump[format!("AsyncMessenger::{section}")][name].as_u64().unwrap(),
        )
    };
    // Each of the two connections has also read its probe.
    assert_eq!(counts(), [52, packets_received()]);
    daemon.admin("perf reset all");
    assert_eq!(counts(), [0, 0]);
}
