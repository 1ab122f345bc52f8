//! `bench-osd` without a cluster: its workloads, the honesty of its figures, its cleanup, and jobs on several hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use osd_net::osd::{Operation, OsdOp, OsdOpReply, Output};
use osd_net::{Connection, Message};
use osd_net_tests::daemon::{Daemon, bench, command, fails};
use osd_net_tests::lab::{finish, free_addr};
use osd_net_tests::mesh::Member;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};

/// One read or write: its object, whether it reads, its offset and its length.
type Access = (Vec<u8>, bool, u64, u64);

/// Returns the report of a run, and the last accesses that its server has seen: as many as it has measured.
async fn accesses(flags: &str) -> (Value, Vec<Access>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let handler = move |connection: &Connection, message: Message| {
        let request = OsdOp::decode(message).unwrap();
        let reply = OsdOpReply::performing(&request, |operation| {
            let (is_read, offset, len) = match operation {
                Operation::Read { offset, len, .. } => (true, offset, len),
                Operation::Write { offset, data, .. } => (false, offset, data.len() as u64),
                _ => return Ok(Output::default()),
            };
            log.lock().push((request.object().to_vec(), is_read, offset, len));
            Ok(Output::data(vec![0; if is_read { len as usize } else { 0 }]))
        });
        connection.reply(reply.encode()).unwrap();
    };
    let server = Rig::posix("127.0.0.1").osd(0).inline(handler).listen().await;
    let report = bench(&format!("--addr {} {flags}", server.addr()));
    let mut seen = seen.lock().clone();
    let measured = seen.split_off(seen.len() - report["ops"].as_u64().unwrap() as usize);
    (report, measured)
}

#[tokio::test]
async fn each_of_fios_modes_reads_writes_and_seeks_as_it_does_there() {
    for (mode, op, reads, is_random) in [
        ("write", "write", 0..1, false),
        ("read", "read", 400..401, false),
        ("rw", "mixed", 140..260, false),
        ("readwrite", "mixed", 140..260, false),
        ("randwrite", "write", 0..1, true),
        ("randread", "read", 400..401, true),
        ("randrw", "mixed", 140..260, true),
        ("randrw --rwmixread 90", "mixed", 320..395, true),
    ] {
        let (report, seen) = accesses(&format!(
            "--rw {mode} --bs 4k --iodepth 8 --objects 5 --object-size 64K --ops 400"
        ))
        .await;
        assert!(
            report["op"] == op && reads.contains(&seen.iter().filter(|it| it.1).count()),
            "{mode}"
        );
        let in_sequence =
            seen.windows(2).filter(|it| it[1].2 == (it[0].2 + 4096) % (64 << 10)).count();
        assert!(
            if is_random { in_sequence < 100 } else { in_sequence == 399 },
            "{mode}: {in_sequence}"
        );
        assert_eq!(BTreeSet::from_iter(seen.iter().map(|it| &it.0)).len(), 5);
        assert!(
            seen.iter().all(|(_, _, offset, len)| offset % 4096 == 0 && offset + len <= 64 << 10)
        );
    }
}

#[tokio::test]
async fn a_mix_of_sizes_has_its_shares_and_the_report_its_bytes() {
    let (report, seen) = accesses("--bssplit 1K/80:64K --read-percent 25 --ops 2000").await;
    let mut counts = BTreeMap::new();
    seen.iter().for_each(|it| *counts.entry(it.3).or_insert(0) += 1);
    assert!(counts.len() == 2 && (1480..1720).contains(&counts[&1024]), "{counts:?}");
    let bytes = report["bytes_per_sec"].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
    assert_eq!(bytes.round() as u64, seen.iter().map(|it| it.3).sum::<u64>());
    assert_eq!(report["reads"]["ops"], seen.iter().filter(|it| it.1).count());
}

#[test]
fn offsets_and_mixes_verify_and_flags_that_contradict_each_other_are_refused() {
    for load in [
        "--rw randrw --objects 3 --object-size 100000",
        "--rw rw --bssplit 1:5000:1M",
        "--rw randread -O 1M --warmup 0.1",
    ] {
        assert_eq!(bench(&format!("--verify --ops 3000 {load}"))["ops"], 3000);
    }
    for (flags, advice) in [
        ("--rw write --read-percent 30", "needs a mix"),
        ("--size 8K --object-size 4K", "raise --object-size"),
        ("--verify --objects 3", "a block for each operation"),
        ("--verify --size 1 --object-size 128M", "tracks at most"),
        ("--objects 16000000 --connections 2", "at most 16777216 objects"),
        ("--rate-process poisson", "--rate"),
        ("--hosts a,b", "needs a target"),
        ("--report page.html sweep", "sweep has no --report"),
        ("cleanup", "pass --pool"),
        ("cleanup --pool p --seconds 1", "cleanup has no --seconds"),
    ] {
        fails("bench-osd", flags, 2, advice);
    }
}

#[test]
fn a_ceph_conf_without_a_target_never_measures_a_local_daemon_quietly() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("-c {} --ops 5", file.path().display());
    let said =
        |flags: &str| String::from_utf8(finish(&mut command("bench-osd", flags)).stderr).unwrap();
    assert!(said(&flags).contains("this measures a local daemon"));
    std::fs::write(&file, "[global]\nmon host = 127.0.0.1:1\n").unwrap();
    fails("bench-osd", &flags, 2, "pass --pool NAME");
    assert_eq!(bench(&format!("{flags} --store memory"))["ops"], 5);
}

#[test]
fn a_full_send_queue_is_no_error() {
    let daemon = Daemon::start("--store null");
    let report = daemon.bench("--connections 8 --size 4M --depth 16 --ops 400 --ms-memory-budget 300M --ms-max-message-size 5M");
    assert_eq!(report["ops"], 400);
}

#[tokio::test]
async fn a_target_that_stalls_has_the_worst_row_and_the_wait_for_it_takes_no_cpu() {
    let answered = Mutex::new(0);
    let handler = move |connection: &Connection, message: Message| {
        let reply =
            OsdOpReply::performing(&OsdOp::decode(message).unwrap(), |_| Ok(Output::default()));
        *answered.lock() += 1;
        if *answered.lock() <= 20 {
            connection.reply(reply.encode()).unwrap();
        }
    };
    let (stalling, slow) = (
        Rig::posix("127.0.0.1").osd(0).inline(handler).listen().await,
        Daemon::start("--store-delay 10ms"),
    );
    let flags = format!(
        "--addr {},{} --depth 4 --seconds 1 --timeout 2 --json",
        stalling.addr(),
        slow.addr
    );
    let report: Value =
        serde_json::from_str(&fails("bench-osd", &flags, 1, "up to 4 objects are left: no reply"))
            .unwrap();
    let row = |index: usize| {
        let target = &report["targets"][index];
        [&target["ops_per_sec"], &target["latency_us"]["p99"]].map(|it| it.as_f64().unwrap())
    };
    assert!(row(0)[0] <= 10.0 && row(0)[0] < row(1)[0] && row(0)[1] > 2e6, "{report}");
    let cpu_seconds =
        report["cpu_us_per_op"].as_f64().unwrap() * report["ops"].as_f64().unwrap() / 1e6;
    assert!(cpu_seconds < 0.3, "{report}");
    let timeline = report["timeline"].as_array().unwrap();
    assert!(
        timeline.iter().any(|it| it["ops"] == 0)
            && timeline.last().unwrap()["until"] == report["seconds"]
    );
}

#[test]
fn each_signal_leaves_the_store_empty_and_nohup_keeps_the_run() {
    let daemon = Daemon::start("--store-size 5M");
    let start = |prefix| {
        let run = Member::bench(
            prefix,
            &format!("--addr {} --size 1M --depth 4 --rate 100 --seconds 300 -i 0.1", daemon.addr),
        );
        run.until_it_logs(" ops/s ");
        run
    };
    for signal in [Signal::HUP, Signal::TERM, Signal::QUIT] {
        let mut run = start("exec");
        // A closed terminal sends its signal twice.
        (0..2).for_each(|_| run.process.signal(signal));
        run.finish(0);
        // The store has room for only one run's objects.
        daemon.bench("--size 1M --depth 4 --ops 20");
    }
    let run = start("exec nohup");
    run.process.signal(Signal::HUP);
    let lines = run.log().lines().count();
    until("the run goes on", || run.log().lines().count() > lines + 20);
}

#[test]
fn a_run_whose_connection_is_cut_comes_back_for_its_objects() {
    let daemon = Daemon::start("--store-size 5M --ms-inject-socket-failures 300");
    let output = finish(&mut command(
        "bench-osd",
        &format!("--addr {} --depth 2 --seconds 100 --json", daemon.addr),
    ));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["seconds"].as_f64() < Some(100.0), "{report}");
    // The second connection may be cut too, which the run must then say.
    let says_so = String::from_utf8(output.stderr).unwrap().contains("objects are left");
    assert!(
        report["errors"].as_u64() > Some(0) && says_so == (report["objects_left"] != 0),
        "{report}"
    );
}

#[test]
fn the_page_of_a_run_stands_alone_and_has_its_timeline() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let report = bench(&format!("--seconds 0.5 --rate 1000 --report {}", file.path().display()));
    let page = std::fs::read_to_string(&file).unwrap();
    assert_eq!(page.matches("<svg viewBox").count(), 2);
    assert_eq!(page.matches("<title>rate, ").count(), report["timeline"].as_array().unwrap().len());
    assert!(
        ["http", "src=", "href=", "<script", "NaN", "inf\""].iter().all(|it| !page.contains(it)),
        "{page}"
    );
}

/// Some hosts on loopback that load one daemon.
struct Crew {
    daemon: Daemon,
    hosts: Vec<String>,
}

impl Crew {
    fn new(size: usize) -> Self {
        Self {
            daemon: Daemon::start(""),
            hosts: (0..size).map(|_| free_addr("127.0.0.1").to_string()).collect(),
        }
    }

    fn start(&self, place: usize, flags: &str) -> Member {
        let (addr, hosts) = (self.daemon.addr, self.hosts.join(","));
        let run = Member::bench(
            "exec",
            &format!(
                "--addr {addr} --json --public-addr {} {flags} --hosts {hosts}",
                self.hosts[place]
            ),
        );
        run.until_it_logs(&format!("host {} of", place + 1));
        run
    }
}

fn ops_of_clients(output: &str) -> (Value, Vec<Value>) {
    let report: Value = serde_json::from_str(output).unwrap();
    (
        report["ops"].clone(),
        report["clients"].as_array().unwrap().iter().map(|it| it["ops"].clone()).collect(),
    )
}

#[test]
fn several_hosts_run_one_job_and_the_first_prints_its_sum() {
    let crew = Crew::new(3);
    let [mut third, mut first, mut second] =
        [2, 0, 1].map(|place| crew.start(place, "--ops 500 --rw rw --verify"));
    assert_eq!(ops_of_clients(&first.finish(0)), (json!(1500), vec![json!(500); 3]));
    assert_eq!(second.finish(0) + &third.finish(0), "");
}

#[test]
fn a_host_that_is_missing_or_has_other_flags_is_an_error_and_the_rest_still_run() {
    let crew = Crew::new(3);
    let [mut first, mut second] = [0, 1].map(|place| crew.start(place, "--ops 50 --wait 3"));
    let mut odd = crew.start(2, "--ops 60");
    odd.finish(1);
    assert!(odd.log().contains("the flags differ"), "{}", odd.log());
    assert_eq!(
        ops_of_clients(&first.finish(1)),
        (json!(100), vec![json!(50), json!(50), json!(0)])
    );
    assert!(first.log().contains(&format!("{}: it never came", crew.hosts[2])), "{}", first.log());
    second.finish(0);

    let mut alone = crew.start(1, "--wait 0.5");
    alone.finish(1);
    assert!(
        alone.log().contains("has not answered within --wait: connection refused"),
        "{}",
        alone.log()
    );
}

#[test]
fn a_host_that_starts_again_is_not_added_to_a_job_that_has_begun() {
    let crew = Crew::new(2);
    let [first, second] = [0, 1].map(|place| crew.start(place, "--rate 100 --seconds 3000 -i 0.1"));
    second.until_it_logs(" ops/s ");
    drop(second);
    let mut again = crew.start(1, "--rate 100 --seconds 3000 -i 0.1");
    again.finish(1);
    assert!(
        again.log().contains("has begun without this process"),
        "{}{}",
        again.log(),
        first.log()
    );
}

#[test]
fn the_other_hosts_stop_when_the_first_is_stopped_or_killed() {
    for (signal, code) in [(Signal::INT, 0), (Signal::KILL, 1)] {
        let crew = Crew::new(2);
        let [mut first, mut second] =
            [0, 1].map(|place| crew.start(place, "--rate 100 --seconds 3000 -i 0.1"));
        second.until_it_logs(" ops/s ");
        first.process.signal(signal);
        second.finish(code);
        assert_eq!(first.process.wait().success(), code == 0);
    }
}
