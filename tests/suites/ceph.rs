//! Real Ceph programs over TCP.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use osd_net::osd::{Errno, Op, OsdOp, OsdOpReply, Stat};
use osd_net::{Connection, Counter, EntityAddr, EntityType, Message, Payload, Policy};
use osd_net_tests::daemon::{Daemon, bench};
use osd_net_tests::lab::{self, ceph_client, ceph_server, free_addr, succeed};
use osd_net_tests::numbered::random_bytes;
use osd_net_tests::rig::{Node, Rig};
use serde_json::Value;

const LOOPBACK: &str = "127.0.0.1";

#[test]
fn ceph_s_benchmark_client_completes_against_osd_netd() {
    if lab::is_installed() {
        for flags in ["--dispatch inline", "--dispatch queued --public-addr [::1]:0"] {
            let daemon = Daemon::start(flags);
            ceph_client("posix", daemon.addr.socket(), [4096, 32, 20_000], &[]);
            ceph_client("posix", daemon.addr.socket(), [4 << 20, 4, 50], &[]);
            assert_eq!(daemon.log(), "");
        }
    }
}

#[test]
fn bench_osd_completes_against_ceph_s_benchmark_server() {
    if lab::is_installed() {
        for ip in [LOOPBACK, "::1"] {
            let (_server, addr) = ceph_server("posix", ip);
            assert_eq!(bench(&format!("--addr {addr} --ops 20000 --connections 2"))["ops"], 20_000);
            assert_eq!(bench(&format!("--addr {addr} --ops 50 --size 4M --depth 4"))["ops"], 50);
        }
    }
}

#[test]
fn ceph_s_tool_runs_every_admin_command() {
    if lab::is_installed() {
        let daemon = Daemon::start("");
        for command in daemon.ceph_admin("help").as_object().unwrap().keys() {
            assert_eq!(daemon.ceph_admin(command)["error"], Value::Null, "{command}");
        }
        daemon.check_threads(&daemon.ceph_admin("dump_threads"));
    }
}

/// Ceph's client numbers no operation, and leaves without waiting for its last replies. So a
/// repeat shows as a count above `OPS`. A loss shows as a hang: it sends only when a reply has
/// made room, and with a depth of 2 two losses leave it none.
#[tokio::test(flavor = "multi_thread")]
async fn ceph_s_client_with_injected_failures_has_each_operation_delivered_once() {
    const OPS: usize = 5000;
    if !lab::is_installed() {
        return;
    }
    for depth in [2, 32] {
        let delivered = Arc::new(AtomicUsize::new(0));
        let count = delivered.clone();
        let rig = Rig::posix(LOOPBACK);
        let server = rig.osd(0).policy(Policy::stateful_server()).inline(
            move |connection: &Connection, message| {
                count.fetch_add(1, Ordering::SeqCst);
                let request = OsdOp::decode(message).unwrap();
                connection
                    .reply(OsdOpReply::answering(&request, |_| Ok(Payload::new())).encode())
                    .unwrap();
            },
        );
        let server = server.listen().await;
        let faults = [
            "--ms-inject-socket-failures=200",
            "--ms-initial-backoff=0.001",
            "--ms-max-backoff=0.01",
        ];
        ceph_client("posix", server.addr().socket(), [4096, depth, OPS], &faults);
        server.connections().iter().for_each(Connection::mark_down);
        server.shutdown().await;

        let (delivered, reconnects) =
            (delivered.load(Ordering::SeqCst), server.count(Counter::Reconnects));
        println!("depth {depth}: {delivered} of {OPS} delivered through {reconnects} reconnects");
        assert!((OPS - depth..=OPS).contains(&delivered), "{delivered} were delivered");
        assert!(reconnects >= 20 && server.count(Counter::Resets) == 0, "{reconnects} reconnects");
    }
}

/// A monitor and an OSD that ask for no keys.
struct Cluster(tempfile::TempDir);

impl Cluster {
    fn start(release: &str) -> Self {
        let cluster = Self(tempfile::tempdir().unwrap());
        let no_keys =
            ["cluster", "service", "client"].map(|whom| format!("auth {whom} required = none"));
        let mut start = lab::script("ceph-cluster");
        start.env("RELEASE", release).env("PORT", free_addr(LOOPBACK).port().to_string());
        succeed(start.arg("start").arg(cluster.0.path()).args(no_keys));
        cluster
    }

    fn tool(&self, program: &str, args: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-c").arg(self.0.path().join("ceph.conf")).args(args.split(' '));
        command
    }

    fn ask(&self, question: &str) -> Value {
        serde_json::from_str(&succeed(self.tool("ceph", question).args(["-f", "json"]))).unwrap()
    }

    fn rados(&self, args: &str, file: &Path) {
        succeed(self.tool("rados", &format!("-p bench {args}")).arg(file));
    }

    fn osd_addr(&self) -> EntityAddr {
        let addr = &self.ask("osd dump")["osds"][0]["public_addrs"]["addrvec"][0];
        format!("{}/{}", addr["addr"].as_str().unwrap(), addr["nonce"]).parse().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = lab::script("ceph-cluster").arg("stop").arg(self.0.path()).status();
    }
}

/// One object of a real OSD.
struct Object {
    client: Node,
    connection: Connection,
    place: Value,
    tid: u64,
}

impl Object {
    async fn run(&mut self, op: Op) -> Result<Payload, Errno> {
        let seed = |key: &str| {
            u32::from_str_radix(self.place[key].as_str().unwrap().split_once('.').unwrap().1, 16)
                .unwrap()
        };
        let (pool, epoch) =
            (self.place["pool_id"].as_i64().unwrap(), self.place["epoch"].as_u64().unwrap());
        self.tid += 1;
        let request = OsdOp::new(pool, "object", op).with_tid(self.tid).placed(
            seed("pgid"),
            seed("raw_pgid"),
            epoch as u32,
        );
        self.connection.send(request.encode()).await.unwrap();
        let reply = OsdOpReply::decode(self.next_reply().await).unwrap();
        assert_eq!(reply.tid(), self.tid);
        reply.into_data()
    }

    /// The OSD may send its map first.
    async fn next_reply(&self) -> Message {
        loop {
            let (_, message) = self.client.message().await;
            if message.kind == OsdOpReply::KIND {
                return message;
            }
        }
    }
}

async fn a_real_osd_does_all_five_operations(release: &str) {
    let cluster = Cluster::start(release);
    let (file, content) = (cluster.0.path().join("file"), random_bytes(1, 1 << 20));
    std::fs::write(&file, &content).unwrap();
    cluster.rados("put object", &file);

    let client = Rig::posix(LOOPBACK).client().start();
    let connection = client.connect(EntityType::OSD, cluster.osd_addr()).await.unwrap();
    let mut object =
        Object { client, connection, place: cluster.ask("osd map bench object"), tid: 0 };
    assert_eq!(object.run(Op::read(0, 0)).await, Ok(content.clone().into()));
    assert_eq!(object.run(Op::read(5, 10)).await, Ok(content.slice(5..15).into()));

    object.run(Op::write_full("replaced")).await.unwrap();
    object.run(Op::write(10, "tail")).await.unwrap();
    cluster.rados("get object", &file);
    assert_eq!(std::fs::read(&file).unwrap(), b"replaced\0\0tail");
    let stat = Stat::decode(object.run(Op::Stat).await.unwrap()).unwrap();
    assert!(stat.size == 14 && stat.modified.elapsed().unwrap().as_secs() < 600, "{stat:?}");

    object.run(Op::Delete).await.unwrap();
    assert_eq!(object.run(Op::Stat).await, Err(Errno::NO_ENTRY));
}

#[tokio::test]
async fn a_ceph_16_osd_does_all_five_operations() {
    if lab::is_installed() {
        a_real_osd_does_all_five_operations("16").await;
    }
}

#[tokio::test]
async fn a_ceph_18_osd_does_all_five_operations() {
    if lab::is_installed() {
        a_real_osd_does_all_five_operations("18").await;
    }
}
