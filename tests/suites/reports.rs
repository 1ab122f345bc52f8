//! The features of `bench-osd` that qualify a network: fixed rates, warm-ups, sweeps, saved results
//! and the HTML report.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use osd_net::Connection;
use osd_net::osd::{OsdOp, OsdOpReply};
use osd_net_tests::daemon::{Daemon, bench, command, fails};
use osd_net_tests::lab::{free_addr, succeed};
use osd_net_tests::rig::Rig;
use serde_json::Value;

/// Results that the first release wrote. Never change the file: add one for each new schema.
const SCHEMA_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/saved/schema-1.json");

fn compare(before: &str, after: &str) -> Vec<Value> {
    let printed = succeed(&mut command("bench-osd", &format!("compare {before} {after} --json")));
    serde_json::from_str::<Value>(&printed).unwrap()["comparisons"].as_array().unwrap().clone()
}

#[tokio::test]
async fn at_a_fixed_rate_a_stall_counts_against_every_operation_that_it_delays() {
    let stalled = AtomicBool::new(false);
    let handler = move |connection: &Connection, message| {
        if !stalled.swap(true, Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(500));
        }
        let reply =
            OsdOpReply::performing(&OsdOp::decode(message).unwrap(), |_| Ok(Default::default()));
        connection.reply(reply.encode()).unwrap();
    };
    let server = Rig::posix("127.0.0.1").osd(0).inline(handler).listen().await;
    // All operations are due within 100 ms, though only the first is in flight during the stall.
    let report = bench(&format!("--addr {} --depth 1 --rate 1000 --ops 100", server.addr()));
    assert!(report["latency_us"]["p50"].as_f64() > Some(400_000.0), "{report}");
}

#[test]
fn a_rate_that_cannot_be_kept_is_reported() {
    let report = bench("--rate 100000000 --seconds 0.1");
    let total = report["ops"].as_f64().unwrap() + report["not_started"].as_f64().unwrap();
    assert!((total - 1e7).abs() < 10.0, "{report}");
}

#[test]
fn a_warm_up_is_run_and_not_counted_and_several_targets_share_the_load() {
    let daemons = [Daemon::start(""), Daemon::start("")];
    let report = daemons[0]
        .bench(&format!("--addr {} --connections 2 --warmup 0.2 --ops 400", daemons[1].addr));
    assert_eq!(report["ops"], 400);
    for (daemon, target) in daemons.iter().zip(report["targets"].as_array().unwrap()) {
        assert_eq!(
            (&target["addr"], &target["ops"]),
            (&daemon.addr.to_string().into(), &200.into())
        );
        let served =
            daemon.admin("perf dump")["AsyncMessenger::Type-osd_op"]["recv_messages"].as_u64();
        assert!(served > Some(200 + 64), "{served:?}");
    }
}

#[test]
fn a_sweep_writes_a_standalone_page_and_results_that_compare_with_schema_1() {
    let folder = tempfile::tempdir().unwrap();
    let [page, saved, single] = ["page.html", "saved.json", "single.json"]
        .map(|it| folder.path().join(it).display().to_string());
    let table = succeed(&mut command(
        "bench-osd",
        &format!("sweep --sizes 4K,1M --depths 1,8 --ops 40 --report {page} --save {saved}"),
    ));
    assert_eq!(table.lines().filter(|line| line.starts_with("tcp")).count(), 4, "{table}");
    let page = std::fs::read_to_string(page).unwrap();
    assert_eq!(page.matches("<svg viewBox").count(), 3 * 2);
    assert!(
        ["http", "src=", "href=", "<script", "NaN", "inf\""].iter().all(|it| !page.contains(it)),
        "{page}"
    );

    let rows = compare(SCHEMA_1, &saved);
    let old: Value = serde_json::from_slice(&std::fs::read(SCHEMA_1).unwrap()).unwrap();
    assert_eq!(
        (rows.len(), &rows[0]["ops_per_sec"]["before"]),
        (4, &old["runs"][0]["ops_per_sec"])
    );

    let mut run = bench("--ops 40");
    std::fs::write(&single, run.to_string()).unwrap();
    run["ops_per_sec"] = (run["ops_per_sec"].as_f64().unwrap() * 2.0).into();
    std::fs::write(&saved, run.to_string()).unwrap();
    assert!(
        succeed(&mut command("bench-osd", &format!("compare {single} {saved}")))
            .contains("+100.0%")
    );
}

#[test]
fn a_bad_file_is_named_and_a_run_that_fails_leaves_the_old_results() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().display();
    for (text, advice) in [
        ("", "no result of"),
        ("[1]", "no schema"),
        (r#"{"schema": 1}"#, "missing field"),
        (r#"{"schema": 2}"#, "upgrade bench-osd"),
    ] {
        std::fs::write(&file, text).unwrap();
        fails("bench-osd", &format!("compare {path} {SCHEMA_1}"), 1, advice);
    }
    fails("bench-osd", "--save /no/folder/file", 1, "cannot write /no/folder/file");
    fails(
        "bench-osd",
        &format!("--addr {} --save {path}", free_addr("127.0.0.1")),
        1,
        "cannot connect",
    );
    assert_eq!(std::fs::read(&file).unwrap(), br#"{"schema": 2}"#);
}
