//! `osd-netd`, `bench-osd` and the admin socket, as a user runs them.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Output};
use osd_net::{AdminSocket, Config, Connection, Message, Network};
use osd_net_tests::daemon::{Daemon, admin_request, bench, command, fails};
use osd_net_tests::lab::{Process, finish, free_addr, program, succeed};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn every_workload_verifies_against_either_dispatch() {
    for dispatch in ["inline", "queued"] {
        let daemon =
            Daemon::start(&format!("--dispatch {dispatch} --store-size 40M --public-addr [::1]:0"));
        for op in ["write", "read", "mixed"] {
            for size in ["0", "1", "4K", "3MiB"] {
                // The store has room for only one run, so each run must have removed its objects.
                let report = daemon.bench(&format!(
                    "--op {op} --size {size} --depth 4 --connections 3 --ops 50 --verify"
                ));
                assert_eq!(report["ops"], 50);
            }
        }
        daemon.stop();
    }
}

#[test]
fn the_report_has_the_keys_that_scripts_depend_on() {
    let report = bench("--seconds 0.2");
    assert_eq!(
        [&report["schema"], &report["transport"], &report["mode"]],
        [&json!(1), &json!("tcp"), &json!("crc")]
    );
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(
        ["ops", "ops_per_sec", "bytes_per_sec", "cpu_us_per_op"]
            .iter()
            .all(|key| number(&report[key]) > 0.0)
    );
    assert!(
        ["p50", "p99", "p999", "max"].map(|key| number(&report["latency_us"][key])).is_sorted()
    );
}

#[test]
fn a_fixed_rate_is_never_exceeded() {
    let report = bench("--rate 500 --ops 101 --connections 2");
    assert_eq!(report["ops"], 101);
    assert!(report["seconds"].as_f64().unwrap() >= 0.2);
}

#[test]
fn a_usage_error_gets_one_line_and_exit_code_2() {
    fails("bench-osd", "--dept 3", 2, "did you mean --depth");
    fails("bench-osd", "--size 4X", 2, "such as 4096, 4K or 4MiB");
    fails("bench-osd", "--addr v1:127.0.0.1:6789", 2, "give the peer's v2: address");
    fails("bench-osd", "--verify --store null", 2, "--store memory");
    fails("osd-netd", "--ms-type dpdk", 2, "async+posix or async+rdma");
    fails("osd-netd", "--store disk", 2, "memory, null");
    fails("osd-netd", "-c /no/ceph.conf", 2, "cannot read /no/ceph.conf");
    fails("osd-netd", "--public-addr 0.0.0.0:0", 2, "--auth-service-required none");
}

#[test]
fn a_busy_port_a_refusal_and_a_msgr1_peer_each_get_one_line() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = listener.local_addr().unwrap();
    fails("osd-netd", &format!("--public-addr {busy}"), 1, "use port 0");
    fails(
        "bench-osd",
        &format!("--addr {}", free_addr("127.0.0.1")),
        1,
        "check that the daemon runs",
    );
    let old_peer = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"ceph v027 and an address").map(|()| stream)
    });
    assert_eq!(
        fails("bench-osd", &format!("--addr {busy}"), 1, "speaks msgr1: use its v2: address"),
        ""
    );
    old_peer.join().unwrap().unwrap();
}

#[test]
fn a_missing_rdma_device_is_named_and_tcp_serves_unless_rdma_is_required() {
    let rdma = "--ms-type async+rdma --ms-async-rdma-device-name absent";
    let text = |output: Vec<u8>| String::from_utf8(output).unwrap();
    let output = finish(&mut command("bench-osd", &format!("{rdma} --ops 10 --json")));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let reason = report["fallback_reason"].as_str().unwrap();
    assert!(reason.contains("no RDMA device") || reason.contains("fit no port"), "{reason}");
    assert_eq!(text(output.stderr), format!("bench-osd: measured TCP, not RDMA: {reason}\n"));
    assert_eq!(report["transport"], "tcp");

    let daemon = Daemon::start(rdma);
    until("the daemon logs the reason", || daemon.log().contains(reason));
    fails("osd-netd", &format!("{rdma} --ms-async-rdma-required"), 1, reason);
    fails("osd-netd", &format!("{rdma} --ms-async-rdma-type iwarp"), 1, "set ms_async_rdma_cm");
}

/// Runs 10 operations against a server that answers with `serve`. The run must fail with `advice`.
/// Returns its report.
async fn bench_against(flags: &str, advice: &str, serve: fn(&Connection, OsdOp)) -> Value {
    let handler = move |connection: &Connection, message: Message| {
        serve(connection, OsdOp::decode(message).unwrap())
    };
    let server = Rig::posix("127.0.0.1").osd(0).inline(handler).listen().await;
    let flags = format!("--addr {} --ops 10 --depth 2 --json {flags}", server.addr());
    serde_json::from_str(&fails("bench-osd", &flags, 1, advice)).unwrap()
}

#[tokio::test]
async fn operations_that_fail_or_go_unanswered_are_errors_and_have_no_rate() {
    let counts =
        |report: Value| ["ops", "errors", "ops_per_sec"].map(|key| report[key].as_f64().unwrap());
    assert_eq!(
        counts(bench_against("--timeout 0.3", "no reply for", |_, _| ()).await),
        [0.0, 2.0, 0.0]
    );
    assert_eq!(
        counts(bench_against("", "closed", |connection, _| connection.mark_down()).await),
        [0.0, 2.0, 0.0]
    );
    let full = bench_against("", "the store is full", |connection, request| {
        let outcome =
            |op| Err(if op == Operation::Delete { Errno::NO_ENTRY } else { Errno::NO_SPACE });
        connection.reply(OsdOpReply::performing(&request, outcome).encode()).unwrap();
    });
    assert_eq!(counts(full.await), [0.0, 10.0, 0.0]);
    let wrong_data =
        bench_against("--verify", "differs from what was written", |connection, request| {
            connection
                .reply(
                    OsdOpReply::performing(&request, |_| Ok(Output::data(vec![0; 4096]))).encode(),
                )
                .unwrap();
        });
    assert_eq!(counts(wrong_data.await), [0.0, 10.0, 0.0]);
}

#[test]
fn an_interrupted_benchmark_removes_its_objects() {
    let daemon = Daemon::start("--store-size 5M --debug-ms 5");
    let flags = format!("--addr {} --size 1M --depth 4 --seconds 100", daemon.addr);
    let mut run = Process::spawn(command("bench-osd", &flags).stdout(Stdio::null()));
    until("the benchmark writes", || daemon.cpu_share(Duration::from_millis(50)) > 0.1);
    run.signal(Signal::INT);
    assert!(run.wait().success());
    daemon.bench("--size 1M --depth 4 --ops 20");
}

#[test]
fn the_thread_dump_agrees_with_the_kernel() {
    let daemon =
        Daemon::start("--dispatch queued --ms-async-op-threads 2 --ms-async-affinity-cores 0");
    daemon.bench("--ops 100");
    let dump = daemon.admin("dump_threads");
    let names = daemon.check_threads(&dump);
    assert_eq!(
        names,
        [
            "admin-socket",
            "heartbeat",
            "log",
            "msgr-worker-0",
            "msgr-worker-1",
            "osd-memory",
            "osd-netd",
            "osd-op"
        ]
    );
    let worker = dump["threads"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "msgr-worker-1")
        .unwrap();
    assert_eq!([&worker["role"], &worker["cpu"]], [&json!("worker"), &json!(0)]);
    assert!(
        worker["state"].is_string()
            && worker["user_seconds"].is_f64()
            && worker["system_seconds"].is_f64()
    );
}

#[test]
fn the_thread_dump_shows_embedder_threads_and_their_duplicate_names() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "twin) \"\n(");
    let socket = folder.path().join("asok");
    let _admin = AdminSocket::start(&socket, &Network::new(&Config::new()).unwrap()).unwrap();
    let barrier = std::sync::Barrier::new(3);
    let dump = std::thread::scope(|scope| {
        for _ in 0..2 {
            let twin = std::thread::Builder::new().name(name.into());
            twin.spawn_scoped(scope, || [barrier.wait(), barrier.wait()]).unwrap();
        }
        barrier.wait();
        let dump = admin_request(&socket, b"{\"prefix\": \"dump_threads\"}\n");
        barrier.wait();
        dump
    });
    assert!(dump["duplicate_names"].as_array().unwrap().contains(&json!(name)), "{dump:#}");
    let twins = dump["threads"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["name"] == name && it["role"] == "embedder");
    assert_eq!(twins.count(), 2);
}

#[test]
fn the_admin_socket_is_private_and_replaces_only_a_stale_one() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, file) = (folder.path().join("stale"), folder.path().join("notes"));
    drop(UnixListener::bind(&socket).unwrap());
    let _daemon =
        Daemon::start_under("umask 0; exec", &format!("--admin-socket {}", socket.display()));
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    fails(
        "osd-netd",
        &format!("--admin-socket {}", socket.display()),
        1,
        "a running process has it",
    );
    assert!(admin_request(&socket, b"{\"prefix\": \"version\"}\0")["version"].is_string());
    std::fs::write(&file, "keep").unwrap();
    fails("osd-netd", &format!("--admin-socket {}", file.display()), 1, "no socket");
    assert_eq!(std::fs::read(file).unwrap(), b"keep");
}

#[test]
fn a_silent_or_malformed_admin_client_blocks_no_other() {
    let daemon = Daemon::start("");
    let _silent = UnixStream::connect(&daemon.socket).unwrap();
    for request in [
        &b"\xff\xfe\0"[..],
        b"{\"prefix\": 3}\0",
        b"{\"prefix\": \"no such\"}\0",
        &[b'['; 64 << 10],
    ] {
        assert!(admin_request(&daemon.socket, request)["error"].is_string());
    }
    assert!(daemon.admin("help")["dump_threads"].is_string());
}

#[test]
fn flags_override_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[osd.4]\nms max backoff = 7\nms_frame_timeout = 8\n").unwrap();
    let daemon = Daemon::start(&format!("-i 4 -c {} --ms_frame_timeout=9", file.path().display()));
    let shown = daemon.admin("config show");
    assert_eq!([&shown["ms_max_backoff"], &shown["ms_frame_timeout"]], ["7", "9"]);
}

#[test]
fn an_idle_daemon_uses_under_a_hundredth_of_a_cpu() {
    let daemon = Daemon::start("");
    let _idle = osd_net_tests::raw_peer::RawPeer::client(daemon.addr);
    assert!(daemon.cpu_share(Duration::from_secs(1)) < 0.01);
}

#[test]
fn the_example_of_a_plain_messenger_runs() {
    assert_eq!(
        succeed(&mut Command::new(program("examples/embed"))),
        "hello from osd.0 over tcp\n"
    );
}

#[test]
fn each_snippet_of_the_manual_is_compiled_and_the_readmes_is_the_example() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let read = |path: &str| std::fs::read_to_string(root.join(path)).unwrap();
    let (example, doctests) = (read("osd-net/examples/osd.rs"), read("tests/src/manual.rs"));
    assert!(read("README.md").contains(example.split_once("\n\n").unwrap().1));
    for file in std::fs::read_dir(root.join("docs")).unwrap() {
        let page = format!("docs/{}", file.unwrap().file_name().display());
        let has_snippet = page.ends_with(".md") && read(&page).contains("```rust");
        assert!(!has_snippet || doctests.contains(&page), "add {page} to tests/src/manual.rs");
    }
}

#[test]
fn the_manual_matches_the_option_table() {
    let row = |it: &osd_net::OptionInfo| {
        let default =
            if it.default.is_empty() { String::new() } else { format!("`{}`", it.default) };
        format!("| `{}` | {default} | {} |\n", it.name, it.help)
    };
    let table: String = Config::options().iter().map(row).collect();
    assert!(
        include_str!("../../docs/configuration.md").contains(&table),
        "the table should be:\n{table}"
    );
}
