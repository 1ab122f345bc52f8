//! Counters, the admin socket, the Prometheus endpoint and `osd-netctl`, as an operator uses them.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use osd_net::{AdminSocket, Config, Connection, EntityName, EntityType, Message, Network};
use osd_net_tests::daemon::{Daemon, admin_request, command, expect_doctor_failure, fails};
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::{self, Process, free_addr, program, shell, succeed};
use osd_net_tests::metrics::{check_with_promtool, scrape};
use osd_net_tests::namespaces::Hosts;
use osd_net_tests::raw_peer::RawPeer;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use serde_json::{Value, json};

const OPS: &str = "AsyncMessenger::Type-osd_op";

/// Sums a counter over all the sections of a `perf dump`.
fn total(dump: &Value, counter: &str) -> u64 {
    dump.as_object().unwrap().values().filter_map(|section| section[counter].as_u64()).sum()
}

/// Starts a light load on the daemon, which runs until the result is dropped.
fn load(daemon: &Daemon) -> Process {
    let flags = format!("--addr {} --rate 1000 --seconds 300", daemon.addr);
    Process::spawn(command("bench-osd", &flags).stdout(Stdio::null()))
}

fn with_metrics() -> (Daemon, SocketAddr) {
    let addr = free_addr("127.0.0.1");
    (Daemon::start(&format!("--prometheus-addr {addr}")), addr)
}

#[test]
fn counters_match_a_known_workload_while_resets_race_it() {
    let (daemon, metrics) = with_metrics();
    let exported = || -> u64 {
        let series = r#"osd_net_type_recv_messages_total{type="osd_op"} "#;
        scrape(metrics).lines().find_map(|line| line.strip_prefix(series)?.parse().ok()).unwrap()
    };
    let (mut counted, mut busy_resets, mut latest) = ([0; 3], 0, 0);
    let mut add = |dump: &Value| {
        let ops = dump[OPS]["recv_messages"].as_u64().unwrap_or(0);
        let more = [ops, total(dump, "msgr_recv_messages"), total(dump, "msgr_send_messages")];
        counted = [0, 1, 2].map(|n| counted[n] + more[n]);
        ops > 0
    };
    std::thread::scope(|scope| {
        let run = scope.spawn(|| daemon.bench("--ops 200000 --connections 3 --depth 4"));
        while !run.is_finished() {
            busy_resets += u32::from(add(&daemon.admin("perf reset all")["before"]));
            let before = std::mem::replace(&mut latest, exported());
            assert!(before <= latest, "a reset reached Prometheus");
        }
    });
    add(&daemon.admin("perf dump"));
    // The count is 200,000 writes, and then a delete for each of the 12 objects.
    assert_eq!((counted, exported()), ([200_012; 3], 200_012));
    assert!(busy_resets > 3, "only {busy_resets} resets met the load");
}

#[tokio::test]
async fn bytes_are_counted_exactly_and_a_peer_cannot_add_a_series() {
    let ((daemon, metrics), rig) = (with_metrics(), Rig::posix("127.0.0.1"));
    let series = || scrape(metrics).lines().filter(|it| it.starts_with("osd_net_type")).count();
    let (before, client) = (series(), rig.client().start());
    let connection = client.connect(EntityType::OSD, daemon.addr).await.unwrap();
    daemon.admin("perf reset all");
    for kind in 1000..1500 {
        connection.send(Message::new(kind).with_data(vec![0; 10])).await.unwrap();
    }
    connection.close().await.unwrap();
    let dump = daemon.admin("perf dump");
    let other = &dump["AsyncMessenger::Type-other"];
    assert_eq!([&other["recv_messages"], &other["recv_bytes"]], [500, 5000]);
    // Each frame has 10 bytes of data, a preamble, a header with its CRC, and an epilogue.
    assert_eq!(total(&dump, "msgr_recv_bytes"), 500 * (10 + 32 + 45 + 13));
    assert_eq!(series(), before);
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn promtool_and_daemonperf_accept_our_counters() {
    let (daemon, metrics) = with_metrics();
    let (_load, _silent) = (load(&daemon), TcpStream::connect(metrics).unwrap());
    until("the load has started", || total(&daemon.admin("perf dump"), "msgr_recv_messages") > 0);
    let text = scrape(metrics);
    assert!(text.contains("osd_net_msgr_turn_seconds_bucket"), "{text}");
    check_with_promtool(&text);

    let shown =
        succeed(Command::new("ceph").arg("daemonperf").arg(&daemon.socket).args(["1", "2"]));
    let last = shown.lines().last().unwrap().replace("\x1b[0m", "");
    assert!(
        shown.contains("rmsg") && shown.contains("Worker-0") && last.contains(['k', 'M']),
        "{shown}"
    );
}

#[test]
fn messenger_dump_shows_each_connection_with_its_tcp_info() {
    for addr in ["127.0.0.1", "[::1]:0"] {
        let daemon = Daemon::start(&format!("--public-addr {addr}"));
        let _load = load(&daemon);
        let first =
            || daemon.admin("messenger dump public")["messengers"][0]["connections"][0].clone();
        until("the load has started", || first()["received_messages"].as_u64() > Some(10));
        let it = first();
        assert_eq!([&it["state"], &it["transport"], &it["mode"]], ["open", "tcp", "crc"]);

        let ss_output = shell(&format!("ss -Htin 'sport = {}'", daemon.addr.socket().port()));
        let pmtu = format!(" pmtu:{} ", it["tcp_info"]["tcpi_pmtu"]);
        assert!(
            ss_output.contains(&pmtu) && it["tcp_info"]["tcpi_rtt"].as_u64() > Some(0),
            "{it:#}\n{ss_output}"
        );
    }
}

#[tokio::test]
async fn a_worker_that_is_blocked_in_a_handler_is_flagged_and_every_dump_answers() {
    let (folder, network) = (tempfile::tempdir().unwrap(), Network::new(&Config::new()).unwrap());
    let socket = folder.path().join("asok");
    let _admin = AdminSocket::start(&socket, &network).unwrap();
    let admin = |command: &str| {
        admin_request(&socket, format!("{}\0", json!({ "prefix": command })).as_bytes())
    };

    let (release, released) = mpsc::channel::<()>();
    let released = parking_lot::Mutex::new(released);
    let server = network
        .messenger(EntityName::osd(0))
        .build(move |_: &Connection, _| _ = released.lock().recv());
    let addr = server.bind("127.0.0.1:0".parse().unwrap()).await.unwrap();
    let client = Rig::posix("127.0.0.1").client().start();
    client.connection(EntityType::OSD, addr).send(Message::new(1)).await.unwrap();

    // The dump has the other tests' threads too, which a busy machine can hold up.
    let flagged = || {
        let mut threads = admin("dump_threads")["threads"].as_array().unwrap().clone().into_iter();
        threads.find(|it| it["stuck"] == true && it["activity"] == "handler")
    };
    until("the worker is flagged", || flagged().is_some());
    let stuck = flagged().unwrap();
    assert_eq!([&stuck["role"], &stuck["state"]], ["worker", "sleeping"]);
    assert!(admin("dump_threads")["stuck"].as_array().unwrap().contains(&stuck["name"]));
    assert!(
        stuck["activity_seconds"].as_f64() >= Some(1.0) && stuck["busy_share"].as_f64() > Some(0.0)
    );
    assert!(stuck["affinity"].is_string() && stuck["voluntary_switches"].is_u64());
    assert_eq!(
        stuck["connection"],
        admin("messenger dump")["messengers"][0]["connections"][0]["id"]
    );
    assert_eq!(total(&admin("perf dump"), "msgr_recv_messages"), 1);
    let text = succeed(command("osd-netctl", "dump_threads -s").arg(&socket));
    assert!(text.lines().any(|it| it.starts_with("STUCK: ") && it.contains("msgr-worker-")));
    drop(release);
    until("the worker is no longer stuck", || flagged().is_none());
}

#[test]
fn a_registered_command_gets_its_arguments_and_its_reply_is_escaped() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("asok");
    let admin = AdminSocket::start(&socket, &Network::new(&Config::new()).unwrap()).unwrap();
    admin.register("pg query <pg> [depth]", "show a group", |arguments| {
        let pg: u32 = arguments.parse("pg")?;
        assert!(pg > 0);
        Ok(json!({ "pg": pg, "depth": arguments.get("depth"), "note": "\x1b[2J" }))
    });
    let flags = |words| format!("-s {} {words}", socket.display());
    assert_eq!(
        succeed(&mut command("osd-netctl", &flags("pg query 7"))),
        "pg     7\ndepth  -\nnote   \\u{1b}[2J\n"
    );
    assert_eq!(
        admin_request(
            &socket,
            br#"{"prefix": "pg query", "pg": 7, "depth": "x"}
"#
        )["depth"],
        "x"
    );
    fails("osd-netctl", &flags("pg query"), 1, "usage: pg query <pg> [depth]");
    fails("osd-netctl", &flags("pg query x"), 1, "pg cannot be \"x\"");
    fails("osd-netctl", &flags("pg query 0"), 1, "panicked");

    let _silent: Vec<_> = (0..200).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    assert!(succeed(&mut command("osd-netctl", &flags("help"))).contains("show a group"));
}

#[test]
fn the_log_level_changes_at_run_time() {
    let daemon = Daemon::start("");
    drop(RawPeer::client(daemon.addr));
    until("the connection has ended", || {
        total(&daemon.admin("perf dump"), "msgr_active_connections") == 0
    });
    assert_eq!(daemon.log(), "");
    daemon.ctl("config set debug_ms 5");
    assert_eq!(daemon.admin("config get debug_ms"), json!({ "debug_ms": "5" }));
    drop(RawPeer::client(daemon.addr));
    until("the line is logged", || daemon.log().contains("DEBUG"));
    assert!(daemon.admin("config set ms_type async+rdma")["error"].is_string());
}

#[test]
fn every_command_has_a_table_and_every_program_its_completions_and_manual() {
    let other = Daemon::start("-i 1");
    let daemon = Daemon::start(&format!("--peer 1={} --ms-async-op-threads 2", other.addr));
    let _load = load(&daemon);
    until("the peer is up and the load has started", || {
        daemon.peer(1)["state"] == "up" && daemon.ctl("perf dump").contains("osd_op_reply")
    });
    for (words, part) in [
        ("peers", "  up  "),
        ("dump_osd_network", "  back  "),
        ("dump_threads", "msgr-worker-0"),
        ("messenger dump", "heartbeat-front"),
        ("perf dump", "Worker-0  Worker-1"),
        ("perf schema", "Messages handed to the handler."),
        ("perf histogram dump", "msgr_turn_lat"),
        ("rdma status", "none"),
        ("config show", "async+posix"),
        ("top --count 1", "client."),
        ("version --json", "\"release\": \"osd-net\""),
    ] {
        let text = daemon.ctl(words);
        assert!(
            text.contains(part) && text.contains('{') == words.contains("json"),
            "{words}:\n{text}"
        );
    }
    fails("osd-netctl", "peers", 2, "--socket PATH");
    fails("osd-netctl", "peers --socket /no/socket", 1, "--admin-socket");
    for name in ["osd-netd", "bench-osd", "osd-netctl"] {
        assert!(succeed(&mut command(name, "--manual")).contains(&format!(".TH {name}")));
        assert!(succeed(&mut command(name, "--completions zsh")).contains("--ms-type"));
    }
    let complete = "source <(\"$0\" --completions bash); COMP_WORDS=(osd-netctl doc) COMP_CWORD=1; \
                    _osd__netctl osd-netctl doc osd-netctl; echo $COMPREPLY";
    assert_eq!(
        succeed(Command::new("bash").args(["-c", complete]).arg(program("osd-netctl"))),
        "doctor\n"
    );
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn top_draws_in_a_terminal_and_restores_it() {
    let daemon = Daemon::start("");
    let (_load, server) = (load(&daemon), daemon.socket.with_file_name("tmux"));
    let tmux =
        |words: &str| shell(&format!("tmux -u -f /dev/null -S {} {words}", server.display()));
    let top = format!("{} -s {} top", program("osd-netctl").display(), daemon.socket.display());
    tmux(&format!("new -d -x 110 -y 30 'echo before; {top}; echo status $?; stty -a; read line'"));
    until("top shows the load", || {
        ["msgr-worker-0", "client."].iter().all(|it| tmux("capturep -p").contains(it))
    });
    tmux("send q");
    until("top has exited", || tmux("capturep -p").contains(" echo "));
    let screen = tmux("capturep -p");
    tmux("kill-server");
    assert!(screen.starts_with("before\nstatus 0\n") && screen.contains(" icanon"), "{screen}");
}

#[test]
fn doctor_names_a_missing_device_a_closed_port_and_a_wrong_key() {
    let mut absent = command("osd-netctl", "--ms-type async+rdma");
    if std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count) == 0 {
        expect_doctor_failure(&mut absent, "device", "there is no RDMA device", "modprobe");
    } else {
        expect_doctor_failure(
            absent.arg("--ms-async-rdma-device-name=absent"),
            "gid",
            "fit no port",
            "ibv_devinfo",
        );
    }
    let closed = format!("--addr {}", free_addr("127.0.0.1"));
    expect_doctor_failure(
        &mut command("osd-netctl", &closed),
        "tcp",
        "connection refused",
        "ss -ltnp",
    );

    let [right, wrong] = [AES_KEY, OTHER_KEY]
        .map(|key| keyring(&[["osd.0", AES_KEY, ""], ["client.admin", key, ""]]));
    let daemon = Daemon::start(&format!("--keyring {}", right.path().display()));
    let flags = |file: &tempfile::NamedTempFile| {
        format!("--addr {} --keyring {}", daemon.addr, file.path().display())
    };
    expect_doctor_failure(
        &mut command("osd-netctl", &flags(&wrong)),
        "authentication",
        "refuses our key",
        "ceph-authtool",
    );
    let printed = succeed(command("osd-netctl", &flags(&right)).arg("doctor"));
    assert!(
        printed.contains("osd.0 accepts us as client.admin") && printed.contains("there and back"),
        "{printed}"
    );
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn doctor_names_a_path_that_drops_large_frames() {
    let hosts = Hosts::new();
    let daemon =
        Daemon::start_under(&hosts.exec(0), "--public-addr 192.0.2.1 --auth-service-required none");
    hosts.limit_frames(0, "public", 1000);
    let mut doctor =
        command("osd-netctl", &format!("--addr {} --ms-connection-ready-timeout 6", daemon.addr));
    expect_doctor_failure(&mut doctor, "large frames", "did not get through", "same MTU");
}

#[test]
fn a_flag_without_an_effect_is_refused() {
    for (flags, takers) in [
        ("osd.0 peers --count 2", "--count is only for top,"),
        ("osd.0 top --timeout 5", "--timeout is only for survey,"),
        ("peers --ms-type async+rdma", "doctor, qualify, survey and watch"),
        ("survey --socket /run/a", "top and a daemon's commands"),
        ("survey --osd-heartbeat-grace 1", "doctor and qualify"),
        ("watch --json", "--json is only for"),
        ("qualify --osd 1", "--osd is only for doctor,"),
    ] {
        fails("osd-netctl", flags, 2, takers);
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn promtool_accepts_the_alert_rules_and_the_dashboards_queries() {
    let promtool = |args: &[&str]| succeed(Command::new(lab::file("promtool")).args(args));
    promtool(&[
        "test",
        "rules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/monitoring/alerts_test.yml"),
    ]);
    let dashboard: Value =
        serde_json::from_str(include_str!("../../tools/monitoring/dashboard.json")).unwrap();
    let rule = |panel: &Value| json!({ "record": "panel", "expr": panel["targets"][0]["expr"] });
    let rules: Value = dashboard["panels"].as_array().unwrap().iter().map(rule).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string(),
    )
    .unwrap();
    assert!(
        promtool(&["check", "rules", "--lint=none", file.path().to_str().unwrap()])
            .contains("7 rules found")
    );
}
