//! Stock Ceph's RDMA messenger, in the set-ups that are not like ours.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use osd_net::EntityAddr;
use osd_net_msgr::runtime::ListenPlan;
use osd_net_rdma::CmMeta;
use osd_net_tests::daemon::{Daemon, bench, fails};
use osd_net_tests::lab::CephBenchmark;
use osd_net_tests::wait::until;

use crate::support::{RDMA, RXE0, daemon_flags, device_status, rig};

const CM: [&str; 2] = ["--ms-async-rdma-cm=true", "--ms-async-rdma-type=iwarp"];

pub(crate) async fn a_server_on_its_default_gid_survives_our_dial() {
    for release in [18, 20] {
        let default_gid = ["--ms-async-rdma-gid-idx=0", "--ms-async-rdma-local-gid="];
        let (mut server, addr) =
            CephBenchmark { release, ..CephBenchmark::RDMA }.server_with(RXE0, &default_gid);
        let (dial, probe) = (format!("{RDMA} --addr {addr}"), "--ms-async-rdma-ceph-gid-probe");
        for refused in [String::new(), format!("{probe} --ms-async-rdma-gid-idx 1")] {
            fails("bench-osd", &format!("{dial} {refused}"), 1, "ms_async_rdma_gid_idx");
        }
        for choice in ["--ms-async-rdma-gid-idx 0", probe] {
            assert_eq!(bench(&format!("{dial} --ops 50 {choice}"))["transport"], "rdma-ceph");
        }
        assert_eq!(server.0.try_wait().unwrap(), None);
    }
}

pub(crate) async fn a_client_that_dials_the_msgr1_port_is_sent_no_banner() {
    let rig = rig(RXE0);
    let server = rig.osd(0).start();
    let plan =
        ListenPlan { has_msgr1: true, ..EntityAddr::from(SocketAddr::new(rig.ip, 0)).into() };
    let msgr1 = server.listen(&plan).await.unwrap().msgr1().next().unwrap();
    let (mut socket, mut answer) = (TcpStream::connect(msgr1.socket()).unwrap(), [0; 65]);
    socket
        .write_all(b"0000:00000011:00000001:00000000:00000000000000000000ffffc0000201\0")
        .unwrap();
    socket.read_exact(&mut answer).unwrap();
    assert!(CmMeta::parse(&answer).is_some(), "{}", answer.escape_ascii());
}

pub(crate) async fn the_benchmark_runs_both_ways_over_rdma_cm() {
    let (mut server, addr) = CephBenchmark::RDMA.server_with(RXE0, &CM);
    for workload in ["--ops 1000", "--ops 20 --size 1M --depth 4", "--ops 100 --connections 12"] {
        assert_eq!(
            bench(&format!("{RDMA} {} --addr {addr} {workload}", CM.join(" ")))["transport"],
            "rdma-ceph"
        );
    }
    assert_eq!(server.0.try_wait().unwrap(), None);

    let daemon = Daemon::start(&format!("{} {}", daemon_flags(RXE0), CM.join(" ")));
    for workload in [[4096, 32, 2000], [1 << 20, 4, 20]] {
        CephBenchmark::RDMA.client(daemon.addr.socket(), workload, &CM);
    }
    assert_eq!(
        daemon.bench(&format!("{RDMA} {} --verify --ops 100", CM.join(" ")))["transport"],
        "rdma"
    );
    until("every QP and buffer is freed", || {
        ["queue_pairs", "bulk_bytes_in_use"].iter().all(|key| device_status(&daemon)[key] == 0)
    });
    let addr = daemon.addr;
    daemon.stop();
    fails("bench-osd", &format!("{RDMA} {} --addr {addr}", CM.join(" ")), 1, "connection refused");
}
