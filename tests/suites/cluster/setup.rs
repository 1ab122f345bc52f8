//! The ways in which cephadm, Rook and operators set a cluster and its hosts up.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use osd_net::cluster::Monitor;
use osd_net::osd::{Operation, OsdOp, OsdOpReply};
use osd_net::{EntityName, EntityType, Inbox, Network, Policy, Received};
use osd_net_msgr::wire::codec::Encoder;
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::daemon::{Daemon, command, fails};
use osd_net_tests::lab::{Process, finish, shell, succeed};
use osd_net_tests::namespaces::Hosts;
use osd_net_tests::osd::{locate, start_without_store};
use osd_net_tests::wait::{until, with_timeout};
use serde_json::json;

use crate::error_of;

/// Returns the flags with which `osd-netd` joins, apart from those that find the cluster. These tests restart
/// it often, and the null store loses nothing by that.
fn identity_flags(cluster: &Cluster) -> String {
    format!(
        "-i 1 --keyring {} --join --volatile-ok --osd-uuid {UUID} --store null",
        cluster.file("osd.1").display()
    )
}

/// Returns the flags to join with a ceph.conf that has only the monitors and `more`, as cephadm's has.
fn minimal_flags(cluster: &Cluster, more: &str) -> String {
    let path = cluster.file("minimal.conf");
    std::fs::write(
        &path,
        format!("[global]\n\tmon_host = [v2:{0}:3300/0,v1:{0}:6789/0]\n{more}\n", cluster.ip),
    )
    .unwrap();
    format!("-c {} {}", path.display(), identity_flags(cluster))
}

fn put(cluster: &Cluster) {
    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
}

/// Returns the addresses of `osd.1` in the OSD map, such as `v2:192.0.2.1:6800`.
fn addrs_in_map(cluster: &Cluster, list: &str) -> Vec<String> {
    let addrs = cluster.osd(1)[list]["addrvec"].as_array().unwrap().clone();
    addrs
        .iter()
        .map(|it| format!("{}:{}", it["type"].as_str().unwrap(), it["addr"].as_str().unwrap()))
        .collect()
}

/// Asks for a session as a client of msgr1 does, and waits until the daemon closes the socket.
fn request_msgr1_session(addr: &str) {
    let (client, protocol_version, cephx) = (8u32, 24u32, 2u32);
    let mut request = Encoder::default();
    request
        .put(b"ceph v027")
        .put([0; 136])
        .put(u64::MAX)
        .put(client)
        .put(0u64)
        .put(protocol_version)
        .put(cephx)
        .put([0; 5]);
    let mut socket = TcpStream::connect(addr).unwrap();
    socket.write_all(&request.finish()).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
}

pub(crate) async fn the_monitors_options_are_fetched_and_followed(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    cluster.ceph("osd crush set-device-class nvme 1");
    for setting in [
        "osd ms_service_mode secure",
        "osd.1 ms_bind_port_min 7100",
        "osd.1 ms_bind_port_max 7400",
        "osd/class:nvme ms_async_op_threads 2",
        "global ms_max_backoff 1",
        "global ms_initial_backoff 1",
    ] {
        cluster.ceph(&format!("config set {setting}"));
    }
    let flags = minimal_flags(&cluster, "ms max backoff = 2");
    let daemon = Daemon::start(&format!("{flags} --ms-initial-backoff 0.5"));
    let shown = daemon.admin("config show");
    let with_source = |name: &str| json!([shown[name], shown["sources"][name]]);
    assert_eq!(
        json!(
            [
                "ms_service_mode",
                "ms_async_op_threads",
                "ms_max_backoff",
                "ms_initial_backoff",
                "ms_bind_ipv4"
            ]
            .map(with_source)
        ),
        json!([
            ["secure", "mon"],
            ["2", "mon"],
            ["2", "file"],
            ["0.5", "cmdline"],
            ["true", "default"]
        ])
    );
    assert_eq!(
        daemon
            .check_threads(&daemon.admin("dump_threads"))
            .iter()
            .filter(|it| it.starts_with("msgr-worker"))
            .count(),
        2
    );
    let listeners = shell(&format!(
        "ss -Hltnp | grep 'pid={},' | awk '{{ sub(/.*:/, \"\", $4); print $4 }}'",
        daemon.process.0.id()
    ));
    let ports: Vec<u16> = listeners.lines().map(|port| port.parse().unwrap()).collect();
    assert!(ports.len() == 5 && ports.iter().all(|port| (7100..=7400).contains(port)), "{ports:?}");
    put(&cluster);
    error_of(
        cluster
            .rados("--ms-client-mode crc --rados-osd-op-timeout 2 -p ours put object /etc/passwd"),
    );
    request_msgr1_session(&addrs_in_map(&cluster, "public_addrs")[1]["v1:".len()..]);
    until("msgr1 is refused", || daemon.log().contains("msgr1 cannot encrypt"));

    cluster.ceph("config set osd.1 osd_heartbeat_grace 33");
    cluster.ceph("config rm osd ms_service_mode");
    until("a restart is asked for", || {
        daemon.admin("config show")["needs_restart"] == json!({ "ms_service_mode": "crc,secure" })
    });
    assert_eq!(
        daemon.admin("config get osd_heartbeat_grace"),
        json!({ "osd_heartbeat_grace": "33" })
    );
    assert!(
        daemon.log().contains("ms_service_mode to \"crc,secure\", which needs a restart"),
        "{}",
        daemon.log()
    );
    cluster.ceph("tell osd.1 config set osd_heartbeat_grace 44");
    assert_eq!(daemon.admin("config show")["sources"]["osd_heartbeat_grace"], "override");
    daemon.stop();

    cluster.ceph("config set osd.1 ms_service_mode sekure");
    fails("osd-netd", &flags, 1, "in the monitors' configuration, ms_service_mode cannot be");
    Daemon::start(&format!("{flags} --no-mon-config")).stop();
}

pub(crate) async fn an_embedder_gets_the_monitors_options_without_asking(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    cluster.ceph("config set osd.1 ms_bind_port_min 7500");
    cluster.ceph("config set osd.1 ms_async_op_threads 9");
    let config =
        cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap()).unwrap();
    let network = Network::new(&config.with("admin_socket", "").unwrap()).unwrap();
    let osd = start_without_store(network.osd(1).join(UUID.parse().unwrap()), ()).await;
    assert_eq!(osd.addrs().public.socket().port(), 7500);
    osd.admin_socket().unwrap().register("greet <whom>", "greet someone", |arguments| {
        Ok(json!({ "hello": arguments.get("whom") }))
    });
    assert_eq!(cluster.ceph_json("tell osd.1 greet you"), json!({ "hello": "you" }));
    assert_eq!(
        cluster.ceph_json("tell osd.1 config show")["needs_restart"],
        json!({ "ms_async_op_threads": "9" })
    );
}

pub(crate) async fn addresses_are_chosen_as_ceph_chooses_them(release: &'static str) {
    let hosts = Hosts::new();
    shell("ip addr add 2001:db8::99/64 dev public nodad");
    hosts.shell(0, "ip addr add 192.0.2.50/32 dev lo; ip addr add 2001:db8::1/64 dev public nodad; ip link set cluster down");
    let cluster = Cluster::start_with("192.0.2.99", release, &[], &[("MGR", "false")]);
    cluster.create_osd_1();
    let both = "public network = 192.0.2.0/24, 2001:db8::/64";
    let (ipv4, ipv6) = (
        ["v2:192.0.2.1:6800", "v1:192.0.2.1:6801"],
        ["v2:[2001:db8::1]:6800", "v1:[2001:db8::1]:6801"],
    );
    for (lines, expected) in [
        (String::new(), ipv4.to_vec()),
        ("ms bind msgr1 = false".into(), ipv4[..1].to_vec()),
        (both.into(), ipv4.to_vec()),
        (format!("{both}\nms bind ipv6 = true"), [ipv6, ipv4].concat()),
        (format!("{both}\nms bind ipv6 = true\nms bind prefer ipv4 = true"), [ipv4, ipv6].concat()),
        (format!("{both}\nms bind ipv6 = true\nms bind ipv4 = false"), ipv6.to_vec()),
    ] {
        let daemon = Daemon::start_under(&hosts.exec(0), &minimal_flags(&cluster, &lines));
        assert_eq!(addrs_in_map(&cluster, "public_addrs"), expected, "{lines}");
        put(&cluster);
        daemon.stop();
    }

    for (lines, advice) in [
        ("cluster network = 198.51.100.0/24", "on cluster, which is down"),
        ("public addr = 127.0.0.1", "cannot reach this OSD on loopback"),
    ] {
        let mut daemon = Command::new("sh");
        let program = osd_net_tests::lab::program("osd-netd");
        daemon.args([
            "-c",
            &format!("{} {} {}", hosts.exec(0), program.display(), minimal_flags(&cluster, lines)),
        ]);
        assert!(error_of(daemon).contains(advice), "{lines}");
    }

    // As in Kubernetes, a service's address leads to one port of the pod.
    shell(
        "ip route add 203.0.113.1 dev public; nft add table ip nat; nft add chain ip nat out '{ type nat hook output priority 0; }'; \
           nft add rule ip nat out ip daddr 203.0.113.1 tcp dport 6800 dnat to 192.0.2.1",
    );
    let lines =
        "public addr = 203.0.113.1:6800\npublic bind addr = 192.0.2.1\nms bind msgr1 = false";
    let _daemon = Daemon::start_under(&hosts.exec(0), &minimal_flags(&cluster, lines));
    assert_eq!(addrs_in_map(&cluster, "public_addrs"), ["v2:203.0.113.1:6800"]);
    assert_eq!(addrs_in_map(&cluster, "cluster_addrs"), ["v2:192.0.2.1:6801"]);
    put(&cluster);
}

pub(crate) async fn the_cluster_is_found_through_variables_and_dns(release: &'static str) {
    let _hosts = Hosts::new();
    let cluster = Cluster::start_with("192.0.2.99", release, &[], &[("MGR", "false")]);
    cluster.create_osd_1();
    let (flags, conf) = (identity_flags(&cluster), cluster.file("ceph.conf"));
    let daemon = Daemon::start_under(
        &format!(
            "exec env CEPH_CONF={} CEPH_ARGS='--ms-bind-port-min 7000 --log-to-stderr'",
            conf.display()
        ),
        &flags,
    );
    assert_eq!(
        (daemon.addr.socket().port(), &daemon.admin("config show")["sources"]["ms_bind_port_min"]),
        (7000, &json!("env"))
    );
    daemon.stop();

    let records =
        "--srv-host=_ceph-mon._tcp.ceph.test,a.ceph.test,6789 --host-record=a.ceph.test,192.0.2.99";
    let server = format!(
        "--keep-in-foreground --conf-file=/dev/null --pid-file --no-resolv --no-hosts --listen-address=127.0.0.1 {records}"
    );
    let _dns = Process::spawn(Command::new("/usr/sbin/dnsmasq").args(server.split(' ')));
    until("the name server listens", || shell("ss -Hlun").contains(":53 "));
    let resolv_conf = cluster.file("resolv.conf");
    let prefix = format!(
        "exec unshare --mount sh -c 'mount --bind {} /etc/resolv.conf && exec \"$@\"' sh",
        resolv_conf.display()
    );
    for (search, more) in
        [("search other.test ceph.test", ""), ("", "--mon-dns-srv-name ceph-mon_ceph.test")]
    {
        std::fs::write(&resolv_conf, format!("nameserver 127.0.0.1\n{search}\n")).unwrap();
        let daemon = Daemon::start_under(&prefix, &format!("{flags} -c /dev/null {more}"));
        put(&cluster);
        daemon.stop();
    }
}

pub(crate) async fn a_clock_that_is_hours_off_changes_nothing(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    for offset in ["+5h", "-5h"] {
        let library = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
        let daemon = cluster.join_under(
            &format!(
                "exec env LD_PRELOAD={library} FAKETIME={offset} FAKETIME_DONT_FAKE_MONOTONIC=1"
            ),
            "--debug-ms 1 --store null",
        );
        put(&cluster);
        until("heartbeats work", || daemon.log().contains("osd.0 is up"));
        // The log's own stamps show that the clock is off.
        assert!(!daemon.log().starts_with(shell("date -u +%FT%H").trim()), "{}", daemon.log());
        daemon.stop();
    }
}

pub(crate) async fn forced_compression_spares_a_stock_osds_public_address(release: &'static str) {
    let cluster = Cluster::start(release, &["ms osd compress mode = force"]);
    cluster.create_osd_1();
    succeed(&mut cluster.rados("-p bench put object /etc/passwd"));
    let config = cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap());
    let network = Network::new(&config.unwrap()).unwrap();
    let monitor = Monitor::connect(&network).await.unwrap();
    let (place, map) = (locate(&monitor, "bench", "", "object").await, monitor.osd_map());
    let (handler, inbox) = Inbox::new();
    let builder = network.messenger(EntityName::osd(1));
    let messenger = builder.default_policy(Policy::lossless_client()).build(handler);
    let public_addr = map.osd(0).unwrap().addrs.unwrap().public;
    let connection = messenger.connect(EntityType::OSD, public_addr).await.unwrap();
    for tid in 1..=3 {
        let write = OsdOp::with_operations(
            map.pools()[0].id,
            "object",
            [Operation::write_full(vec![0; 1 << 20])],
        );
        let write = write.with_tid(tid).placed(place.group, place.hash, place.epoch);
        connection.send(write.encode()).await.unwrap();
        let is_reply = |it| matches!(it, Received::Message(_, it) if it.kind == OsdOpReply::KIND);
        while !is_reply(with_timeout("a reply", inbox.recv()).await.unwrap()) {}
    }
    assert_eq!(connection.compression(), None);
    succeed(&mut cluster.rados("-p bench stat object"));
}

pub(crate) async fn a_request_over_the_largest_message_gets_emsgsize(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    let daemon = cluster.join_under("exec", "--ms-max-message-size 1M");
    let file = cluster.file("large");
    std::fs::write(&file, vec![7; 3 << 20]).unwrap();
    for flags in ["--ms-client-mode crc", "--ms-client-mode secure"] {
        let said =
            error_of(cluster.rados(&format!("{flags} -p ours put large {}", file.display())));
        assert!(said.contains("(90) Message too long"), "{flags}: {said}");
    }
    assert!(error_of(cluster.rados("-p ours stat large")).contains("No such file"));
    assert!(daemon.log().contains("raise ms_max_message_size"), "{}", daemon.log());
    assert_eq!(daemon.count("msgr_over_limit"), 0);
}

pub(crate) async fn a_named_cluster_is_joined_with_the_key_and_mode_in_ceph_args(
    release: &'static str,
) {
    let cluster = Cluster::start(release, &["[mon]", "ms mon service mode = secure"]);
    cluster.create_osd_1();
    std::fs::create_dir(cluster.file(".ceph")).unwrap();
    std::fs::write(cluster.file(".ceph/second.conf"), format!("mon host = {}", cluster.ip))
        .unwrap();
    let (home, key) = (cluster.file(""), cluster.ceph("auth get-key osd.1"));
    let args = format!("--cluster second --key {key} --ms-mon-client-mode crc");
    let prefix = format!("exec env HOME={} CEPH_ARGS='{args}'", home.display());
    let flags = format!("-i 1 --join --volatile-ok --osd-uuid {UUID}");

    let mut in_crc_mode = command("osd-netd", &format!("{flags} --ms-mon-cluster-mode crc"));
    in_crc_mode.env("HOME", &home).env("CEPH_ARGS", &args);
    let said = error_of(in_crc_mode);
    assert!(said.contains("mode"), "{said}");

    let other_cluster = format!("{} --fsid {UUID}", cluster.conf_flag());
    fails("bench-osd", &format!("{other_cluster} --osd 0 --pool bench"), 1, "but fsid is");
    let daemon_flags = format!("{other_cluster} {}", identity_flags(&cluster));
    fails("osd-netd", &daemon_flags, 1, "but fsid is");

    let daemon = Daemon::start_under(&prefix, &flags);
    put(&cluster);
    let shown = || {
        String::from_utf8(finish(&mut cluster.program("ceph", "config show osd.1")).stdout).unwrap()
    };
    until("the manager has our options", || shown().contains("(hidden)"));
    assert!(!shown().contains(&key) && !daemon.log().contains(&key));
}
