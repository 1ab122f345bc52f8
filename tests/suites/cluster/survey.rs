//! `osd-netctl survey`, with a read-only key.

use std::process::Command;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::command;
use osd_net_tests::lab::{finish, program, shell, succeed};
use osd_net_tests::namespaces::{Hosts, input_rule, on_one_member_of};
use rustix::process::Signal;
use serde_json::{Value, json};

/// Creates a read-only key, and returns the flags of a survey with it.
fn survey_flags(cluster: &Cluster) -> String {
    let keyring = cluster.add_key("client.survey", "allow r", "allow r");
    format!("survey {} --id survey -k {}", cluster.conf_flag(), keyring.display())
}

/// Runs a survey, checks its exit code against its verdicts, and returns its OSDs.
fn osds(survey: &mut Command) -> Vec<Value> {
    let output = finish(survey.arg("--json"));
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let osds = report["osds"].as_array().unwrap().clone();
    let is_healthy = osds.iter().all(|osd| osd["verdict"] == "ok");
    assert_eq!((output.status.code(), &report["schema"]), (Some((!is_healthy).into()), &json!(1)));
    osds
}

pub(crate) async fn a_healthy_a_lossy_and_a_blocked_osd_are_told_apart(release: &'static str) {
    let hosts = Hosts::new();
    let cluster = Cluster::start_with("192.0.2.99", release, &[], &[("MGR", "false")]);
    let line = format!(
        "{} {} {} \"$@\"",
        hosts.exec(0),
        program("osd-netctl").display(),
        survey_flags(&cluster)
    );
    let survey = || osds(Command::new("sh").args(["-c", &line, "sh"])).remove(0);
    let operations = || {
        let socket = cluster.file("run/osd.0.asok");
        let dump = cluster.ceph_json(&format!("--admin-daemon {} perf dump", socket.display()));
        ["op", "op_w", "op_rw", "op_in_bytes"].map(|name| dump["osd"][name].as_u64().unwrap())
    };
    let before = operations();

    let osd = survey();
    assert_eq!(
        [&osd["osd"], &osd["mode"], &osd["verdict"]],
        [&json!(0), &json!("crc"), &json!("ok")],
        "{osd}"
    );
    assert!(
        osd["latency_us"]["p50"].as_f64().unwrap() > 0.0 && osd["retransmits"].is_u64(),
        "{osd}"
    );
    assert!(
        osd["addr"].as_str().unwrap().starts_with("v2:192.0.2.99:68") && osd["host"].is_string(),
        "{osd}"
    );

    let [there, back] = ["ip saddr 192.0.2.1 tcp dport 6800-7568", "tcp sport 6800-7568"];
    let (loss, large) = ("numgen random mod 100 0 drop", "meta length > 1200 drop");
    let dead_member = format!("{} drop", on_one_member_of(4));
    for (path, action, verdict) in [
        (there, &dead_member[..], "lossy"),
        (there, loss, "lossy"),
        (back, loss, "lossy"),
        (there, large, "mtu"),
        (back, large, "mtu"),
        (there, "drop", "unreachable"),
        (there, "reject with tcp reset", "refused"),
    ] {
        // The cluster runs in the switch's namespace, which is this thread's.
        let run = |line: &str| if path == there { shell(line) } else { hosts.shell(0, line) };
        run(&input_rule(&format!("{path} {action}")));
        let osd = survey();
        assert_eq!(osd["verdict"], verdict, "{path} {action}: {osd}");
        run("nft delete table ip wall");
    }
    // Two classes of different rates make some packets overtake others, and lose none.
    for line in [
        "qdisc add dev public0 root handle 1: htb default 1",
        "class add dev public0 parent 1: classid 1:1 htb rate 10gbit quantum 60000",
        "class add dev public0 parent 1: classid 1:2 htb rate 200kbit burst 1 cburst 1 quantum 1500",
    ] {
        shell(&format!("tc {line}"));
    }
    shell(
        "nft add table ip mix; nft add chain ip mix out '{ type filter hook output priority 0; }'",
    );
    shell(
        "nft add rule ip mix out tcp sport 6800-7568 numgen random mod 20 0 meta priority set 1:2",
    );
    let osd = survey();
    assert!(osd["verdict"] != "lossy" && osd["loss"] == 0.0, "{osd}");
    shell("nft delete table ip mix; tc qdisc del dev public0 root");

    hosts.shell(0, "tc qdisc add dev public root tbf rate 50mbit burst 256k latency 20ms");
    let osd = survey();
    assert!(
        osd["verdict"] == "slow" && osd["detail"].as_str().unwrap().contains("Mbit/s"),
        "{osd}"
    );
    assert_eq!(operations(), before);
}

pub(crate) async fn the_cluster_network_is_seen_from_a_host_that_is_on_it(release: &'static str) {
    let hosts = Hosts::new();
    let cluster = Cluster::start_with(
        "192.0.2.99",
        release,
        &["[osd]", "cluster addr = 198.51.100.99"],
        &[("MGR", "false")],
    );
    cluster.create_osd_1();
    let (_daemon, flags) = (cluster.join(), survey_flags(&cluster));
    let on_host = |host, flags: &str| {
        let mut shell = Command::new("sh");
        shell.args([
            "-c",
            &format!("{} {} {flags} \"$@\"", hosts.exec(host), program("osd-netctl").display()),
            "sh",
        ]);
        shell
    };
    let verdicts = |host| {
        let osds = osds(&mut on_host(host, &flags));
        osds.iter().map(|osd| json!([osd["verdict"], osd["cluster"]["verdict"]])).collect::<Value>()
    };
    assert_eq!(verdicts(0), json!([["ok", "ok"], ["ok", "ok"]]));

    // The doctor takes an OSD by its id, and by each address that the survey prints.
    let (text, keys) = (succeed(&mut on_host(0, &flags)), flags.trim_start_matches("survey"));
    let addrs: Vec<_> = text
        .split_whitespace()
        .filter(|word| word.contains(".99:"))
        .map(|it| format!("--addr {it}"))
        .collect();
    assert_eq!(addrs.len(), 4, "{text}");
    for target in addrs.into_iter().chain(["--osd 0".into(), "--osd osd.1".into()]) {
        let findings = succeed(&mut on_host(0, &format!("doctor {target} {keys}")));
        assert!(findings.contains("accepts us as client.survey"), "{findings}");
    }
    assert!(
        crate::error_of(on_host(0, &format!("doctor --osd 7 {keys}"))).contains("has no osd.7")
    );

    hosts.plug(0, "cluster", false);
    assert_eq!(
        verdicts(0),
        json!([["unreachable", "unreachable"], ["unreachable", "unreachable"]])
    );
    hosts.shell(1, "ip address flush dev cluster");
    assert_eq!(verdicts(1), json!([["ok", null], ["ok", null]]));
}

pub(crate) async fn osds_that_never_answer_do_not_hold_up_the_rest(release: &'static str) {
    let (cluster, _daemon) = crate::joined(release, &["osd heartbeat grace = 3600"]);
    cluster.ceph("osd create");
    let flags = survey_flags(&cluster) + " --timeout 12";
    let verdicts = |flags: &str| {
        let mut osds = osds(&mut command("osd-netctl", flags));
        osds.sort_by_key(|osd| osd["osd"].as_u64());
        osds.into_iter().map(|mut osd| osd["verdict"].take()).collect::<Value>()
    };
    assert_eq!(
        verdicts(&format!("survey {}", cluster.conf_flag())),
        json!(["ok", "ok", "unreachable"])
    );
    cluster.signal("osd.0", Signal::STOP);
    assert_eq!(verdicts(&flags), json!(["unreachable", "ok", "unreachable"]));
    let text = String::from_utf8(finish(&mut command("osd-netctl", &flags)).stdout).unwrap();
    assert!(text.contains("osd.2: unreachable (it is down in the OSD map)"), "{text}");
}
