//! A mesh on loopback: its outputs, its keys, and the mistakes of a user or a peer.

use osd_net::{Config, EntityName, EntityType, Inbox, Message, Network, Received};
use osd_net_tests::cluster::loopback_ip;
use osd_net_tests::daemon::fails;
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::mesh::{Member, expect_suspects, paths};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::take_turn;

/// Starts one member for each entry of `flags`, on addresses of their own.
fn start(flags: &[&str]) -> (Vec<String>, Vec<Member>) {
    let ips: Vec<_> = flags.iter().map(|_| loopback_ip()).collect();
    let start = |(ip, flags)| {
        Member::start(
            "exec",
            &format!("--hosts {} --public-addr {ip} --seconds 0.2 {flags}", ips.join(",")),
        )
    };
    let members = ips.iter().zip(flags).map(start).collect();
    (ips, members)
}

#[test]
fn the_first_host_prints_a_matrix_and_writes_a_heat_map() {
    let (_turn, folder) = (take_turn(), tempfile::tempdir().unwrap());
    let page = folder.path().join("mesh.html");
    let (ips, mut members) = start(
        &[&*format!("-k unused --auth-service-required none --report {}", page.display()); 3],
    );
    let text = members[0].finish(0);
    assert!(text.contains("TCP, in MiB/s") && text.contains("all 6 paths are ok"), "{text}");
    let row: Vec<_> =
        text.lines().find(|it| it.starts_with("2 1")).unwrap().split_whitespace().collect();
    assert!(row[1] == ips[1] && row[2].parse::<f64>().is_ok() && row[3] == "-", "{text}");
    members[1..].iter_mut().for_each(|member| assert_eq!(member.finish(0), ""));
    let page = std::fs::read_to_string(page).unwrap();
    assert_eq!((page.matches("--heat:").count(), page.matches("<script").count()), (2 * 6, 0));
}

#[test]
fn hosts_that_share_a_key_measure_and_one_with_another_is_refused() {
    let _turn = take_turn();
    let [ours, other] =
        [AES_KEY, OTHER_KEY].map(|key| keyring(&[["client.admin", key, "allow *"]]));
    let [ours_flags, other_flags] = [&ours, &other]
        .map(|it| format!("-k {} --ms-client-mode secure --wait 4 --json", it.path().display()));
    let (ips, mut members) = start(&[&ours_flags, &ours_flags, &other_flags]);
    let report =
        expect_suspects(&mut members[..2], &json!([{ "host": ips[2], "verdict": "refused" }]));
    assert_eq!(paths(&report).filter(|path| path["verdict"] == "ok").count(), 2);
    assert!(members[0].log().contains("authentication failed"), "{}", members[0].log());
    members[2].finish(1);
}

#[test]
fn a_host_with_other_flags_is_told_so() {
    let _turn = take_turn();
    let (ips, mut members) = start(&["--wait 4 --json --seconds 9", "--wait 4 --json", "--wait 4"]);
    let suspects = json!([{ "host": ips[0], "verdict": "refused" }]);
    let own_view = expect_suspects(&mut members[..1], &suspects);
    assert!(
        paths(&own_view).all(|path| path["from"] == ips[0] || path["to"] == ips[0]),
        "{own_view}"
    );
    expect_suspects(&mut members[1..], &suspects);
    members.iter().for_each(|member| member.until_it_logs("--hosts or --seconds differs"));
}

#[test]
fn an_interrupted_mesh_prints_what_it_has_and_ends_every_host() {
    let _turn = take_turn();
    let (_, mut members) = start(&["--seconds 2 --json"; 3]);
    members[0].until_it_logs("rounds over TCP");
    members[0].process.signal(Signal::INT);
    let report: Value = serde_json::from_str(&members[0].finish(1)).unwrap();
    assert!(report["interrupted"] == true && paths(&report).count() > 0, "{report}");
    members[1..].iter_mut().for_each(|member| _ = member.finish(1));
}

#[test]
fn a_bad_command_line_names_the_fix() {
    for (flags, advice) in [
        ("", "--hosts"),
        ("--hosts 127.0.0.1", "needs 2 to 256 hosts"),
        ("--hosts 203.0.113.1,203.0.113.2", "no address in --hosts is this host's"),
        (
            "--hosts 127.0.0.1 127.0.0.2 -k keyring --auth-client-required none",
            "could not connect to each other",
        ),
        ("--hosts 127.0.0.1,127.0.0.2 --ops 5", "mesh has no --ops"),
    ] {
        fails("bench-osd", &format!("mesh {flags}"), 2, advice);
    }
    fails(
        "bench-osd",
        "mesh --hosts 127.0.0.1,127.0.0.2 --report /none/mesh.html",
        1,
        "cannot write",
    );
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_host_without_a_key_does_not_listen_on_a_network() {
    let _hosts = osd_net_tests::namespaces::Hosts::new();
    fails("bench-osd", "mesh --hosts 192.0.2.99,192.0.2.1", 2, "--auth-service-required none");
}

#[tokio::test]
async fn an_order_to_load_a_host_that_is_not_on_the_list_ends_the_connection() {
    let ips = [loopback_ip(), loopback_ip()];
    let member =
        Member::start("exec", &format!("--hosts {} --public-addr {}", ips.join(","), ips[1]));
    member.until_it_logs("this is");
    let (handler, inbox) = Inbox::new();
    let messenger =
        Network::new(&Config::new()).unwrap().messenger(EntityName::client(1)).build(handler);
    let connection = messenger
        .connect(EntityType::OSD, format!("{}:7300", ips[1]).parse().unwrap())
        .await
        .unwrap();
    let exchange = async |flags_hash: &Value, body: Value| {
        let envelope =
            json!({ "flags_hash": flags_hash, "from": 0, "to": 1, "via": 0, "body": body });
        connection.try_send(Message::new(2).with_front(envelope.to_string())).unwrap();
        loop {
            match inbox.recv().await.unwrap() {
                Received::Message(_, reply) => {
                    return serde_json::from_slice::<Value>(&reply.front).ok();
                }
                Received::Event(_, event) if event.is_final() => return None,
                _ => {}
            }
        }
    };
    let flags_hash = exchange(&json!(0), json!("Hello")).await.unwrap()["flags_hash"].take();
    let order = |task| json!({ "Order": { "serial": 7, "task": task } });
    let status = exchange(&flags_hash, order(json!("Wait"))).await.unwrap();
    assert_eq!(status["body"]["Status"]["serial"], 7);
    let elsewhere = json!({ "Measure": { "to": 2, "transport": "tcp", "purpose": "First" } });
    assert_eq!(exchange(&flags_hash, order(elsewhere)).await, None);
}
