//! Plants one fault between hosts in network namespaces. The mesh must name it, and nothing else.

use osd_net_tests::lab::shell;
use osd_net_tests::mesh::{Member, expect_suspects, paths};
use osd_net_tests::namespaces::Hosts;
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
#[test]
#[cfg_attr(not(feature = "root"), ignore = "it needs root")]
fn a_healthy_fabric_has_no_suspect() {
    for _ in 0..std::env::var("SOAK_RUNS").map_or(1, |runs| runs.parse().unwrap()) {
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
        hosts.filter(
            0,
            "tcp flags syn limit rate over 10/second burst 4 packets update @flooded { ip daddr }",
        );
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
