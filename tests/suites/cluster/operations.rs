//! Our OSD is run, watched and told like any other.

use std::process::Stdio;

use osd_net_tests::cluster::{Cluster, loopback_ip};
use osd_net_tests::daemon::{Daemon, command, fails};
use osd_net_tests::lab::{Process, finish, free_addr, shell, succeed};
use osd_net_tests::metrics::{scrape, try_scrape, value_of};
use osd_net_tests::namespaces::{Hosts, input_rule};
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::joined;

fn put(cluster: &Cluster, pool: &str) -> std::process::Command {
    cluster.rados(&format!("-p {pool} put name {}", cluster.file("ceph.conf").display()))
}

fn health_check(cluster: &Cluster, name: &str) -> Value {
    cluster.ceph_json("health detail")["checks"][name].take()
}

/// Returns the path of each key within a reply, such as `ops/type_data/events/time`.
fn keys(value: &Value) -> Vec<String> {
    match value {
        Value::Array(all) => all.first().map(keys).unwrap_or_default(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| {
                keys(value).into_iter().map(move |it| format!("{key}/{it}")).chain([key.clone()])
            })
            .collect(),
        _ => Vec::new(),
    }
}

pub(crate) async fn a_request_that_the_store_holds_raises_slow_ops(release: &'static str) {
    let cluster =
        Cluster::start(release, &["osd op history slow op threshold = 0", "mgr stats period = 1"]);
    cluster.create_osd_1();
    let daemon = cluster.join_under("exec", "--store-delay 1h");
    cluster.ceph("config set osd.1 osd_op_complaint_time 2");
    let writer = Process::spawn(put(&cluster, "ours").stderr(Stdio::null()));
    until("Ceph warns", || {
        health_check(&cluster, "SLOW_OPS").to_string().contains("osd.1 has slow ops")
    });
    let blocked = cluster.ceph_json("tell osd.1 dump_blocked_ops");
    let (op, details) = (&blocked["ops"][0], &blocked["ops"][0]["type_data"]);
    assert_eq!(
        (&blocked["num_blocked_ops"], &details["flag_point"]),
        (&json!(1), &json!("waiting for the store"))
    );
    assert!(
        details["waits"]["store"].as_f64() > Some(1.0)
            && op["description"].as_str().unwrap().contains(":::name:head [writefull 0~"),
        "{op}"
    );
    assert!(daemon.ctl("top --count 1").contains("waiting for the store"));
    assert!(daemon.log().contains("1 slow requests"), "{}", daemon.log());

    drop((writer, daemon));
    let _daemon = cluster.join_under("exec", "--store null --store-delay 20ms");
    until("the warning ends", || health_check(&cluster, "SLOW_OPS").is_null());
    ["bench", "ours"].into_iter().for_each(|pool| _ = succeed(&mut put(&cluster, pool)));
    for dump in
        ["dump_ops_in_flight", "dump_blocked_ops", "dump_historic_ops", "dump_historic_slow_ops"]
    {
        let [stock, ours] =
            [0, 1].map(|id| keys(&cluster.ceph_json(&format!("tell osd.{id} {dump}"))));
        assert!(stock.iter().all(|key| ours.contains(key)), "{dump}: {stock:?} {ours:?}");
    }
    // The manager decodes each daemon's counter by the type that any of them has given it.
    let [stock, ours] =
        [0, 1].map(|id| cluster.ceph_json(&format!("tell osd.{id} perf schema"))["osd"].take());
    ours.as_object()
        .unwrap()
        .iter()
        .for_each(|(name, it)| assert_eq!(it["type"], stock[name]["type"], "{name}"));
}

pub(crate) async fn the_manager_has_our_counters_latency_and_heartbeats(release: &'static str) {
    let prometheus = free_addr("127.0.0.1");
    let lines = ["mgr stats period = 1", "mon warn on slow ping time = 50"];
    let cluster =
        Cluster::start_with(&loopback_ip(), release, &lines, &[("MGR_MODULES", "prometheus")]);
    cluster.create_osd_1();
    // Only what our OSD receives is late, and the stock OSD's pings are answered that late too.
    let late =
        "--ms-inject-delay-type osd --ms-inject-delay-probability 1 --ms-inject-delay-max 0.5";
    let _daemon = cluster
        .join_under("exec", &format!("--store-delay 30ms --osd-heartbeat-interval 1 {late}"));
    for (option, value) in [
        ("server_addr", "127.0.0.1"),
        ("server_port", &prometheus.port().to_string()),
        ("cache", "false"),
        ("exclude_perf_counters", "false"),
    ] {
        cluster.ceph(&format!("config set mgr mgr/prometheus/{option} {value} --force"));
    }
    until("the module is enabled", || {
        finish(&mut cluster.program("ceph", "mgr module enable prometheus")).status.success()
    });
    // The manager starts itself again for a new module, which it cannot do under the lab's loader.
    cluster.restart_manager();

    let _load = Process::spawn(
        cluster.bench_command("--pool ours --rate 20 --seconds 600").stderr(Stdio::null()),
    );
    until("`ceph osd perf` has our latency", || {
        let perf = cluster.ceph_json("osd perf")["osdstats"]["osd_perf_infos"].take();
        perf.as_array()
            .unwrap()
            .iter()
            .any(|it| it["id"] == 1 && it["perf_stats"]["commit_latency_ms"].as_f64() >= Some(30.0))
    });
    until("the manager exports our counters", || {
        let of_ours =
            |metrics: &str, name| value_of(metrics, &format!(r#"{name}{{ceph_daemon="osd.1"}}"#));
        let metrics = try_scrape(prometheus).unwrap_or_default();
        [
            "ceph_osd_op_w",
            "ceph_osd_op_w_latency_sum",
            "ceph_osd_numpg",
            "ceph_osd_net_msgr_recv_bytes",
        ]
        .into_iter()
        .all(|it| of_ours(&metrics, it) > Some(0.0))
    });
    for network in ["FRONT", "BACK"] {
        let check = format!("OSD_SLOW_PING_TIME_{network}");
        until("Ceph warns of our heartbeats", || {
            health_check(&cluster, &check).to_string().contains("from osd.1")
        });
    }
}

pub(crate) async fn what_runbooks_send_to_every_osd_succeeds(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    let tell = |osd: &str, line: &str| {
        let output = finish(&mut cluster.program("ceph", &format!("-- tell osd.{osd} {line}")));
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    for (line, answer) in [
        ("config set debug_ms 0/5", "debug_ms = 0"),
        ("config set osd_max_backfills 2", "osd_max_backfills has no effect here"),
        ("config set ms_tcp_listen_backlog 99", "it cannot change while the daemon runs"),
        ("config get osd_max_backfills", "no effect here"),
        ("injectargs --debug-osd=0 --osd-op-history-size 7", "osd_op_history_size = 7"),
        ("dump_historic_ops", "\"size\": 7"),
        ("config unset osd_op_history_size", "osd_op_history_size = 20"),
        ("cache drop", "no effect here"),
        ("heap stats", "no effect here"),
        ("counter dump", "\"labels\""),
    ] {
        let said = tell("1", line);
        assert!(said.contains(answer), "{line}: {said}");
    }
    ["config diff", "compact", "injectargs --debug-ms=0", "dump_ops_in_flight"]
        .into_iter()
        .for_each(|line| _ = tell("*", line));
    assert_eq!(daemon.admin("config get ms_tcp_listen_backlog")["ms_tcp_listen_backlog"], "4096");
    assert!(daemon.admin("config set osd_max_backfills 2")["error"].is_string());
    for other in ["--osd-max-backfills=2", "--debug-ms=loud"] {
        let reply = daemon.admin(&format!("injectargs --osd-op-history-size=9 {other}"));
        assert!(reply["error"].as_str().unwrap().contains("osd_op_history_size = 9"), "{reply}");
    }
    let number: u64 = tell("1", "flush_pg_stats").trim().parse().unwrap();
    assert_eq!(cluster.osd(1)["up_from"], number >> 32);
    until("the monitors have that report", || {
        cluster.ceph("osd last-stat-seq osd.1").trim().parse::<u64>().unwrap() >= number
    });

    // On a stock OSD's socket, osd-netctl shows what it can, and says what it cannot.
    succeed(&mut put(&cluster, "bench"));
    let socket = cluster.file("run/osd.0.asok");
    for (words, shown) in [
        ("top --count 1", "does not show its threads"),
        ("dump_historic_ops", ":::name:head"),
        ("config get osd_heartbeat_grace", "20"),
        ("perf dump osd", "op_w_latency"),
        ("dump_osd_network 0", ""),
    ] {
        let text = succeed(&mut command("osd-netctl", &format!("{} {words}", socket.display())));
        assert!(text.contains(shown), "{words}: {text}");
    }
    fails(
        "osd-netctl",
        &format!("{} peers", socket.display()),
        1,
        "a stock Ceph daemon, which has no command",
    );
}

pub(crate) async fn keys_rotate_and_a_hangup_ends_nothing(release: &'static str) {
    let (cluster, mut daemon) = joined(release, &[]);
    let boot = cluster.osd(1)["up_from"].take();
    // The next session with the monitor must be made with the new key.
    let expect_new_session = |daemon: &Daemon| {
        let session = || {
            let dump = daemon.admin("messenger dump monitor");
            let connection = &dump["messengers"][0]["connections"][0];
            (connection["state"] == "open").then(|| connection["id"].clone())
        };
        let before = session();
        cluster.restart_monitor("a");
        until("the OSD has a new session", || session().is_some() && session() != before);
        succeed(&mut put(&cluster, "ours"));
    };
    let rotate = || {
        let key = cluster.ceph_json("auth get-or-create-pending osd.1")[0]["pending_key"].take();
        key.as_str().unwrap().to_owned()
    };

    // This is cephadm's way. The file still has the old key, which a hangup must not bring back.
    std::fs::write(cluster.file("new"), rotate()).unwrap();
    ["rotate-stored-key", "rotate-key"].into_iter().for_each(|it| {
        _ = cluster.ceph(&format!("tell osd.1 {it} -i {}", cluster.file("new").display()))
    });
    cluster.ceph("auth commit-pending osd.1");
    daemon.process.signal(Signal::HUP);
    expect_new_session(&daemon);

    // A key that is only put into the file is found when the monitors refuse the old one.
    std::fs::write(cluster.file("osd.1"), format!("[osd.1]\nkey = {}\n", rotate())).unwrap();
    cluster.ceph("auth commit-pending osd.1");
    expect_new_session(&daemon);

    // Another entity's key does not lock the OSD out.
    std::fs::write(cluster.file("new"), cluster.ceph("auth get-key osd.0")).unwrap();
    cluster.ceph(&format!("tell osd.1 rotate-key -i {}", cluster.file("new").display()));
    expect_new_session(&daemon);
    assert_eq!(
        (cluster.osd(1)["up_from"].take(), daemon.process.0.try_wait().unwrap()),
        (boot, None)
    );
}

pub(crate) async fn it_boots_after_a_power_cut(release: &'static str) {
    let _hosts = Hosts::with_count(0);
    let cluster = Cluster::start_with("192.0.2.99", release, &[], &[("MGR", "false")]);
    cluster.create_osd_1();
    shell("ip link add back up type veth peer name switch; ip address add 203.0.113.1/24 dev back");
    let (log, metrics) = (cluster.file("ours.log"), free_addr("127.0.0.1"));
    let late = "--cluster-addr= --cluster-network 203.0.113.0/24";
    fails("osd-netd", &format!("{late} --auth-service-required none"), 1, "which is down");

    let socket = cluster.file("emptied/osd.asok");
    let flags = format!(
        "{} {late} --admin-socket {} --prometheus-addr {metrics}",
        cluster.join_flags(&cluster.file("osd.1")),
        socket.display()
    );
    let _daemon = Process::spawn(
        command("osd-netd", &flags)
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log).unwrap()),
    );
    let logs = |text| std::fs::read_to_string(&log).unwrap().contains(text);
    until("it waits", || {
        logs("waiting for the network: cluster_network: 203.0.113.1 is on back, which is down")
    });
    shell("ip link set switch up");
    until("it has booted", || cluster.is_up(1));
    assert!(logs("only `ceph tell` reaches"));
    until("it answers", || cluster.ceph_json("tell osd.1 status")["state"] == "active");

    // Its own metrics say which peer fails on which network.
    let failing = |network| {
        value_of(
            &scrape(metrics),
            &format!(r#"osd_net_peer_failing{{osd="1",peer="0",network="{network}"}}"#),
        )
    };
    until("the peer is up", || cluster.ceph_json("tell osd.1 peers")["peers"][0]["state"] == "up");
    assert_eq!(["public", "cluster"].map(failing), [Some(0.0); 2]);
    cluster.ceph("osd set nodown");
    cluster.ceph("tell osd.1 config set osd_heartbeat_grace 8");
    let port = cluster.osd(0)["heartbeat_back_addrs"]["addrvec"][0]["addr"].take();
    shell(&input_rule(&format!(
        "tcp dport {} drop",
        port.as_str().unwrap().rsplit(':').next().unwrap()
    )));
    until("the cluster network fails", || {
        ["public", "cluster"].map(failing) == [Some(0.0), Some(1.0)]
    });
}

pub(crate) async fn a_cluster_without_data_checksums_is_joined_and_measured(release: &'static str) {
    let (cluster, _daemon) = joined(release, &["ms crc data = false"]);
    succeed(&mut put(&cluster, "ours"));
    for pool in ["bench", "ours"] {
        assert_eq!(cluster.bench(&format!("--pool {pool} --ops 50 --verify"))["errors"], 0);
    }
    let strict =
        format!("{} --pool bench --ms-crc-data true --client-mount-timeout 3", cluster.conf_flag());
    fails("bench-osd", &strict, 1, "if the cluster has ms_crc_data = false, set that here too");
}
