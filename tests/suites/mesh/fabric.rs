//! Plants one fault between hosts in network namespaces. The mesh must name it, and nothing else.

use osd_net_tests::lab::shell;
use osd_net_tests::mesh::{Member, expect_suspects, paths};
use osd_net_tests::namespaces::{Hosts, on_one_member_of};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::take_turn;

fn ip(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

fn host_suspect(host: usize, verdict: &str) -> Value {
    json!([{ "host": ip(host), "verdict": verdict }])
}

fn path_suspect(from: usize, to: usize, verdict: &str) -> Value {
    json!({ "from": ip(from), "to": ip(to), "verdict": verdict })
}

/// Starts the mesh on each of `count` hosts but those that are `missing`, the last one first.
fn start(hosts: &Hosts, count: usize, missing: &[usize], flags: &str) -> Vec<Member> {
    let list = (0..count).map(ip).collect::<Vec<_>>().join(",");
    let flags = format!("--hosts {list} --auth-service-required none --json {flags}");
    let present = (0..count).rev().filter(|host| !missing.contains(host));
    let mut members: Vec<_> =
        present.map(|host| Member::start(&hosts.exec(host), &flags)).collect();
    members.reverse();
    members
}

/// Runs a mesh of eight hosts after `plant`, and returns its report.
fn expect_after(plant: impl FnOnce(&Hosts), suspects: Value) -> Value {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(8));
    plant(&hosts);
    let report = expect_suspects(&mut start(&hosts, 8, &[], "--seconds 0.3"), &suspects);
    assert_eq!(paths(&report).count(), 8 * 7);
    report
}

/// `make soak` sets the number of runs.
fn runs() -> std::ops::Range<usize> {
    0..std::env::var("SOAK_RUNS").map_or(1, |runs| runs.parse().unwrap())
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_healthy_fabric_has_no_suspect() {
    for _ in runs() {
        let report = expect_after(|_| (), json!([]));
        for path in paths(&report) {
            let latency = &path["latency_us"];
            let figures = [&path["bytes_per_sec"], &latency["p50"], &latency["p99"]];
            assert!(figures.iter().all(|it| it.as_f64().unwrap() > 0.0), "{path}");
            assert!(path["transport"] == "tcp" && path["retransmits"].is_u64(), "{path}");
        }
        assert_eq!(report["all_to_one"][0]["senders"], 7);
    }
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn one_percent_of_loss_is_blamed_on_its_direction() {
    let rule = format!("ip saddr {} numgen random mod 100 0 drop", ip(2));
    expect_after(|hosts| hosts.filter(5, &rule), json!([path_suspect(2, 5, "lossy")]));
}

/// Runs a mesh of four hosts, of which the third has this fault on one member of its bond. Returns its worst path.
fn worst_path_to_a_bond(members: u32, action: &str, verdict: &str) -> Value {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(4));
    hosts.filter(2, &format!("{} {action}", on_one_member_of(members)));
    let report =
        expect_suspects(&mut start(&hosts, 4, &[], "--seconds 0.5"), &host_suspect(2, verdict));
    let worst = paths(&report)
        .filter(|it| it["verdict"] == verdict)
        .max_by_key(|it| it["flows"]["bad"].as_u64());
    let worst = worst.unwrap().clone();
    let Value::Number(port) = &worst["flows"]["source_port"] else { panic!("{worst}") };
    let share = worst["flows"]["bad_share"].as_f64().unwrap();
    assert!(
        share > 0.0 && share < 1.0 && worst["detail"].as_str().unwrap().contains(" of 32 flows"),
        "{worst}"
    );
    if action == "drop" && worst["to"] == ip(2) {
        let from = (0..4).find(|host| worst["from"] == ip(*host)).unwrap();
        let hangs = format!(
            "import socket; s = socket.socket(); s.bind(('', {port})); s.settimeout(0.5); print(s.connect_ex(('{}', 7300)))",
            ip(2)
        );
        assert_eq!(
            hosts.shell(from, &format!("python3 -c \"{hangs}\"")).trim(),
            "11",
            "the flow that is named must be a bad one"
        );
    }
    worst
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_dead_member_of_a_bond_is_found() {
    let worst = worst_path_to_a_bond(2, "drop", "lossy");
    assert!(worst["detail"].as_str().unwrap().starts_with("nothing gets through"), "{worst}");
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn two_percent_of_loss_on_one_member_of_a_bond_is_found() {
    for members in runs().flat_map(|_| [4, 2]) {
        worst_path_to_a_bond(members, "numgen random mod 50 0 drop", "lossy");
    }
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn half_of_the_hosts_can_be_slow_and_all_can_be_slower_than_their_cards() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(4));
    for (host, rate) in ["200mbit", "40mbit", "200mbit", "40mbit"].into_iter().enumerate() {
        let shape = format!("root tbf rate {rate} burst 64k latency 20ms");
        shell(&format!("tc qdisc add dev public{host} {shape}"));
        hosts.shell(host, &format!("tc qdisc add dev public {shape}"));
    }
    let slow =
        |hosts: &[usize]| hosts.iter().map(|host| host_suspect(*host, "slow")[0].take()).collect();
    expect_suspects(
        &mut start(&hosts, 4, &[], "--seconds 0.3 --link-speed 200Mb/s"),
        &slow(&[3, 1]),
    );
    let report = expect_suspects(
        &mut start(&hosts, 3, &[], "--seconds 0.2 --link-speed 1G"),
        &slow(&[0, 1, 2]),
    );
    assert!(
        paths(&report)
            .any(|it| it["detail"].as_str().unwrap().contains("the cards should give 119"))
    );
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_switch_port_that_drops_large_frames_is_named() {
    expect_after(
        |_| _ = shell("ip link set public mtu 1499; ip link set public0 mtu 1450"),
        host_suspect(0, "mtu"),
    );
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_host_with_a_smaller_mtu_is_named_although_tcp_adapts() {
    expect_after(|hosts| _ = hosts.shell(3, "ip link set public mtu 1400"), host_suspect(3, "mtu"));
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_slow_port_is_not_called_lossy_although_its_queue_overflows() {
    let shape = "tc qdisc add dev public4 root tbf rate 100mbit burst 32k latency 5ms";
    expect_after(|_| _ = shell(shape), host_suspect(4, "slow"));
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_closed_firewall_is_named_even_on_the_first_host() {
    expect_after(|hosts| hosts.filter(0, "tcp dport 7300 drop"), host_suspect(0, "unreachable"));
    expect_after(
        |hosts| hosts.filter(6, "tcp dport 7300 reject with tcp reset"),
        host_suspect(6, "refused"),
    );
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_host_that_the_first_cannot_reach_is_still_measured() {
    let suspects = json!([path_suspect(0, 5, "unreachable"), path_suspect(5, 0, "unreachable")]);
    expect_after(|hosts| hosts.filter(5, &format!("ip saddr {} drop", ip(0))), suspects);
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_host_that_never_comes_is_named_and_the_rest_go_on() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(8));
    for missing in [5, 0] {
        let mut members = start(&hosts, 8, &[missing], "--seconds 0.2 --wait 5");
        let report = expect_suspects(&mut members, &host_suspect(missing, "unreachable"));
        assert_eq!(paths(&report).filter(|path| path["verdict"] == "ok").count(), 7 * 6);
    }
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn the_rest_go_on_without_the_first_three_hosts() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(6));
    let suspects = (0..3).map(|host| host_suspect(host, "unreachable")[0].take()).collect();
    let report =
        expect_suspects(&mut start(&hosts, 6, &[0, 1, 2], "--seconds 0.2 --wait 3"), &suspects);
    assert_eq!(paths(&report).filter(|path| path["verdict"] == "ok").count(), 3 * 2);
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_host_that_dies_or_freezes_is_named_and_the_rest_go_on() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(4));
    for (victim, signal) in [(2, Signal::STOP), (0, Signal::KILL)] {
        let mut members = start(&hosts, 4, &[], "--wait 5");
        members[0].until_it_logs("rounds over TCP");
        let victims_process = members.remove(victim);
        victims_process.process.signal(signal);
        let report = expect_suspects(&mut members, &host_suspect(victim, "unreachable"));
        let among_the_rest =
            paths(&report).filter(|it| it["from"] != ip(victim) && it["to"] != ip(victim));
        assert_eq!(among_the_rest.filter(|path| path["verdict"] == "ok").count(), 3 * 2);
    }
}

#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_first_host_that_is_cut_off_names_itself_as_the_others_do() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(4));
    let mut members = start(&hosts, 4, &[], "--wait 5");
    members[0].until_it_logs("rounds over TCP");
    hosts.plug(0, "public", false);
    let (first, others) = members.split_at_mut(1);
    for members in [first, others] {
        expect_suspects(members, &host_suspect(0, "unreachable"));
    }
}

/// The filter drops large packets for half a second whenever many hosts connect at once.
#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_port_that_collapses_under_many_senders_is_named() {
    let plant = |hosts: &Hosts| {
        hosts.shell(0, "nft add table ip wall; nft add set ip wall flooded '{ type ipv4_addr; timeout 500ms; }'");
        hosts.shell(
            0,
            "nft add set ip wall recent '{ type ipv4_addr; flags dynamic; timeout 200ms; }'",
        );
        let is_new_sender = "tcp flags syn ip saddr != @recent add @recent { ip saddr }";
        hosts.filter(0, &format!("{is_new_sender} limit rate over 10/second burst 4 packets update @flooded {{ ip daddr }}"));
        hosts.filter(0, "ip daddr @flooded meta length > 1400 drop");
    };
    let report = expect_after(plant, host_suspect(0, "slow"));
    assert!(paths(&report).all(|path| path["verdict"] == "ok"));
    assert_eq!(report["all_to_one"][0]["verdict"], "slow");
}

#[test]
#[ignore = "it takes minutes, so `make soak` runs it"]
fn sixty_four_healthy_hosts_have_no_suspect() {
    let (_turn, hosts) = (take_turn(), Hosts::with_count(64));
    let began = std::time::Instant::now();
    let report = expect_suspects(&mut start(&hosts, 64, &[], ""), &json!([]));
    assert_eq!(paths(&report).count(), 64 * 63);
    println!("64 hosts took {:.0?}", began.elapsed());
}
