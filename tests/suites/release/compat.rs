//! Runs the latest release's programs against the current ones. `make compat` builds them and runs
//! this suite.

mod programs;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, AES256K_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::succeed;
use osd_net_tests::replicas::{Writer, add_as_peers, pairs, until_all};
use osd_net_tests::wait::{block_on, until};
use rustix::process::Signal;
use serde_json::Value;

use crate::programs::{Programs, RXE0, is_in_guest, rerun_in_guest};

struct Stack {
    ip: &'static str,
    flags: &'static str,
    transport: &'static str,
    heartbeat: &'static str,
}

const TCP: Stack = Stack { ip: "127.0.0.1", flags: "", transport: "tcp", heartbeat: "tcp" };
const RDMA: Stack = Stack {
    ip: RXE0,
    flags: "--ms-type async+rdma --ms-async-rdma-pinned-bytes 16M --ms-async-rdma-connect-timeout 60",
    transport: "rdma",
    heartbeat: "rdma-ud",
};

#[test]
fn tcp_in_crc_mode() {
    both_ways(&TCP, "crc");
}

#[test]
fn tcp_in_secure_mode() {
    both_ways(&TCP, "secure");
}

#[test]
fn rdma_in_crc_mode() {
    both_ways(&RDMA, "crc");
}

#[test]
fn rdma_in_secure_mode() {
    both_ways(&RDMA, "secure");
}

/// Runs one daemon of each build, first with the release as `osd.0` and then with it as `osd.1`.
fn both_ways(stack: &Stack, mode: &str) {
    if stack.ip == RXE0 && !is_in_guest() {
        return print!("{}", rerun_in_guest());
    }
    let released =
        Programs::released().expect("this needs the release, which `make compat` builds");
    let current = Programs::current();
    let keys = keyring(&[
        ["osd.0", AES_KEY, "allow *"],
        ["osd.1", OTHER_KEY, "allow *"],
        ["client.admin", AES256K_KEY, "allow *"],
    ]);
    let flags = format!(
        "{} --keyring {} --ms-client-mode {mode} --ms-cluster-mode {mode}",
        stack.flags,
        keys.path().display()
    );
    for (first, builds) in
        [("the release", [&released, &current]), ("the current build", [&current, &released])]
    {
        println!("osd.0 is {first}, over {} in {mode} mode", stack.transport);
        // The daemons also accept clients without a key, because `Writer` has none.
        let daemons = [0, 1].map(|id| {
            builds[id].daemon(&format!(
                "-i {id} {flags} --public-addr {} --auth-service-required cephx,none --replicas 1 \
                 --osd-heartbeat-interval 0.2 --osd-heartbeat-grace 600",
                stack.ip
            ))
        });
        add_as_peers(&daemons);
        heartbeats_are_answered(&daemons, stack);
        tools_work(builds[1], &daemons[0], &flags, [stack.transport, mode]);
        block_on(writes_reach_both(&daemons));
        for daemon in &daemons {
            let dump = daemon.admin("messenger dump cluster");
            let session = &dump["messengers"][0]["connections"][0];
            assert_eq!(
                [&session["transport"], &session["mode"]],
                [stack.transport, mode],
                "{dump}"
            );
        }
        heartbeats_are_answered(&daemons, stack);
        assert!(pairs(&daemons).all(|(daemon, other)| daemon.peer(other)["failures"] == 0));

        let [survivor, other] = daemons;
        other.process.signal(Signal::KILL);
        until("the dead peer is down", || survivor.peer(1)["state"] == "down");
        survivor.stop();
    }
}

fn heartbeats_are_answered(daemons: &[Daemon], stack: &Stack) {
    until_all(daemons, "heartbeat", stack.heartbeat);
    for (daemon, other) in pairs(daemons) {
        for network in ["public", "cluster"] {
            let path = || daemon.peer(other)[network].take();
            let before = path()["round_trip_ms"].take();
            until(&format!("osd.{other} answers again on the {network} network"), || {
                let now = path();
                now["heartbeat"] == stack.heartbeat && now["round_trip_ms"] != before
            });
        }
    }
}

/// Checks one build's `bench-osd` and `osd-netctl` against the other build's daemon.
fn tools_work(tools: &Programs, daemon: &Daemon, flags: &str, path: [&str; 2]) {
    let target = format!("--addr {} {flags}", daemon.addr);
    // Over RDMA, the first size travels in SENDs, and the second by RDMA READ.
    for (size, ops) in [("4K", 200), ("1M", 6)] {
        let workload = format!("--op mixed --verify --depth 2 --size {size} --ops {ops}");
        let report = tools.json(&format!("bench-osd {target} {workload}"));
        assert_eq!([&report["transport"], &report["mode"]], path, "{report}");
        assert_eq!([&report["ops"], &report["errors"]], [ops, 0], "{report}");
    }
    let doctor = tools.json(&format!("osd-netctl doctor {target}"));
    let expected = format!("over {} went", path[0]);
    let matches = |it: &Value| it["detail"].as_str().unwrap().contains(&expected);
    assert!(doctor["findings"].as_array().unwrap().iter().any(matches), "{doctor:#}");
    for (command, shown) in [
        ("peers", "up"),
        ("messenger dump", path[1]),
        ("dump_threads", "msgr-worker-0"),
        ("perf dump", "msgr_recv_messages"),
        ("top --count 1", "msgr-worker-0"),
    ] {
        let mut ctl = tools.command(&format!("osd-netctl {command} --socket"));
        let printed = succeed(ctl.arg(&daemon.socket));
        assert!(printed.contains(shown), "{command}: {printed}");
    }
}

async fn writes_reach_both(daemons: &[Daemon]) {
    let mut writer = Writer::new(daemons);
    writer.start(40);
    assert_eq!(writer.finish().await, 0);
    writer.check_every_replica().await;
}
