//! Interoperation with real Ceph programs over TCP, without a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use osd_net::osd::{OsdOp, OsdOpReply};
use osd_net::{Config, Connection, Counter, Policy};
use osd_net_tests::daemon::{Daemon, bench};
use osd_net_tests::lab::{self, CephBenchmark, succeed};
use osd_net_tests::rig::Rig;
use serde_json::Value;

const LOOPBACK: &str = "127.0.0.1";

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn the_ceph_benchmark_client_completes_against_osd_netd() {
    for flags in ["--dispatch inline", "--dispatch queued --public-addr [::1]:0"] {
        let daemon = Daemon::start(flags);
        CephBenchmark::POSIX.client(daemon.addr.socket(), [4096, 32, 20_000], &[]);
        CephBenchmark::POSIX.client(daemon.addr.socket(), [4 << 20, 4, 50], &[]);
        assert_eq!(daemon.log(), "");
    }
}

/// The client is a script here, because the real one crashes only when its threads race.
#[test]
fn a_crash_of_the_ceph_benchmark_client_fails_a_run_only_before_its_total() {
    let folder = tempfile::tempdir().unwrap();
    let client = folder.path().join("ceph_perf_msgr_client");
    std::os::unix::fs::symlink("/bin/sh", client).unwrap();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let run = |script: String| {
        // The shell takes the first argument, which is the server's address, as its script's name.
        std::fs::write(folder.path().join("v2:server"), format!("ulimit -c 0; {script}")).unwrap();
        let mut command = lab::script("ceph-msgr");
        // The lab looks for the programs of Ceph 16 on the path.
        command.env("CEPH_RELEASE", "16").env("PATH", &path).current_dir(folder.path());
        let output = lab::finish(command.args(["client", "server", "4096", "4", "20"]));
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    for end in ["exit 0", "kill -SEGV $$", "kill -ABRT $$"] {
        let total = "echo ' Total op 20 run time 500000us.' >&2";
        assert_eq!(run(format!("{total}; {end}")).as_deref(), Some("40.0\n"), "{end}");
        assert_eq!(run(end.to_owned()), None, "{end}");
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn bench_osd_completes_against_the_ceph_benchmark_server() {
    for ip in [LOOPBACK, "::1"] {
        let (_server, addr) = CephBenchmark::POSIX.server(ip);
        assert_eq!(bench(&format!("--addr {addr} --ops 20000 --connections 2"))["ops"], 20_000);
        assert_eq!(bench(&format!("--addr {addr} --ops 50 --size 4M --depth 4"))["ops"], 50);
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn the_ceph_tool_runs_every_admin_command() {
    let daemon = Daemon::start("");
    for usage in daemon.ceph_admin("help").as_object().unwrap().keys() {
        let example = |word| match word {
            "<osd>" => "1",
            "<addr>" => "127.0.0.1:1",
            "<var>" if usage.starts_with("perf") => "all",
            "<var>" => "debug_ms",
            "<val...>" | "[value]" => "0",
            "<injected_args...>" => "-- --debug-ms=0",
            _ if word.starts_with('[') => "",
            _ => word,
        };
        let command = usage.split(' ').map(example).collect::<Vec<_>>().join(" ");
        assert_eq!(daemon.ceph_admin(command.trim())["error"], Value::Null, "{command}");
    }
    daemon.check_threads(&daemon.ceph_admin("dump_threads"));
}

/// Ceph's client does not number its operations, and exits without waiting for its last replies. So
/// a duplicate shows as a count above `OPS`. A loss shows as a hang: the client sends only when a
/// reply has freed a slot, and at depth 2 two losses leave it no slot.
#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
async fn a_ceph_client_with_injected_failures_has_each_operation_delivered_once() {
    const OPS: usize = 5000;
    for depth in [2, 32] {
        let delivered = Arc::new(AtomicUsize::new(0));
        let count = delivered.clone();
        let rig = Rig::posix(LOOPBACK);
        let server = rig.osd(0).policy(Policy::stateful_server()).inline(
            move |connection: &Connection, message| {
                count.fetch_add(1, Ordering::SeqCst);
                let request = OsdOp::decode(message).unwrap();
                connection
                    .reply(OsdOpReply::performing(&request, |_| Ok(Default::default())).encode())
                    .unwrap();
            },
        );
        let server = server.listen().await;
        let faults = [
            "--ms-inject-socket-failures=200",
            "--ms-initial-backoff=0.001",
            "--ms-max-backoff=0.01",
        ];
        CephBenchmark::POSIX.client(server.addr().socket(), [4096, depth, OPS], &faults);
        server.connections().iter().for_each(Connection::mark_down);
        server.shutdown().await;

        let (delivered, reconnects) =
            (delivered.load(Ordering::SeqCst), server.count(Counter::Reconnects));
        println!("depth {depth}: {delivered} of {OPS} delivered through {reconnects} reconnects");
        assert!((OPS - depth..=OPS).contains(&delivered), "{delivered} were delivered");
        assert!(reconnects >= 20 && server.count(Counter::Resets) == 0, "{reconnects} reconnects");
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn every_sample_gives_the_values_that_ceph_conf_gives() {
    const NAME: &str = "osd.3";
    // No sample has a dash in an option's name. We read that as an underscore, but Ceph ignores the
    // line.
    let samples: [&[u8]; 11] = [
        b"[global]\nadmin socket = /g\nmon host = a\n[osd]\nadmin_socket = /t\n[osd.3]\nadmin socket = /n\n[osd.4]\nmon host = no\n",
        b"[osd]\nadmin socket = /first\n[global]\nadmin socket = /g\n[osd]\nadmin   socket\t=/second\n",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n[global]\r\n\tadmin socket = /a b ; why\r\n  ms max backoff=2.5 # more\r\n",
        b"[global]\nadmin socket = \"/a  b\"\nmon host = 'x, y' # z\n",
        b"[global]\nadmin socket = /a\\#b\\;c\nmon host = 192.0.2.1,\\\n192.0.2.2\n",
        b"[global]\nrun dir = /r\nadmin socket = $run_dir/$cluster-${name}-$type.$id.$host.$num.$unknown\n",
        b"[global]\nosd data = /d/$cluster-$id\nadmin socket = $osd_data/s\n[osd.3]\nosd data = /own\n",
        b"[global]\nadmin socket = /a # a comment does not go on \\\nms service mode = secure\n",
        b"[global]\nclient mount timeout = 5m\nosd client message cap = 1K\nauth service required = cephx, none\n",
        b"[global]\nosd client message size cap = 3M\nms compress secure = 1\nms osd compress min size = 2K\nnot ours = 1\n[ osd ]\nms osd compress min size = 5\n",
        b"[global]\nmon host = [v2:192.0.2.1:3300/0,v1:192.0.2.1:6789/0] [v2:[::1]:3300]\nms async op threads = 5\n",
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ceph.conf");
    for sample in samples {
        std::fs::write(&path, sample).unwrap();
        let mut config = Config::new();
        config.read_file(&path, NAME).unwrap();
        // Ceph's parser cannot read past a byte order mark.
        std::fs::write(&path, sample.strip_prefix("\u{feff}".as_bytes()).unwrap_or(sample))
            .unwrap();
        let mut compared = 0;
        for option in Config::options()
            .iter()
            .filter(|it| it.name != "name" && config.get(it.name) != Config::new().get(it.name))
        {
            let mut oracle = lab::ceph_program("18", "ceph-conf");
            oracle.args(["--name", NAME, "--show-config-value", option.name, "-c"]).arg(&path);
            let (theirs, sample) = (succeed(&mut oracle), sample.escape_ascii());
            let theirs = Config::new().with(option.name, &theirs).unwrap().get(option.name);
            assert_eq!(config.get(option.name), theirs, "{} in {sample}", option.name);
            compared += 1;
        }
        assert!(compared > 0);
    }
}
