//! Runs `bench-osd` and stock `rados bench` in turn on one pool of four stock OSDs.

use std::process::Command;
use std::time::Duration;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::succeed;
use serde_json::Value;

use crate::{at_least, at_most, medians, rounds};

const SECONDS: u32 = 5;
const DEPTH: u32 = 16;
const SIZE: u32 = 4096;

/// Both programs read from this many objects.
const OBJECTS: u32 = 1024;

/// Runs a program, and returns its output and the CPU seconds of its whole process.
fn timed(command: &mut Command) -> (String, f64) {
    let children = || {
        let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
        (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
    };
    let (before, output) = (children(), succeed(command));
    (output, children() - before)
}

/// Returns the operations a second and the CPU microseconds for each: of `rados bench`, and then of `bench-osd`.
fn side_by_side(cluster: &Cluster, pool: &str, is_read: bool) -> [f64; 4] {
    let rados =
        |words: String| cluster.rados(&format!("-p {pool} bench {words} -t {DEPTH} --no-cleanup"));
    if is_read {
        succeed(&mut rados(format!("100 write -b {SIZE} --max-objects {OBJECTS}")));
    }
    let load = if is_read { "rand --no-verify".into() } else { format!("write -b {SIZE}") };
    let (text, their_cpu) = timed(&mut rados(format!("{SECONDS} {load}")));
    succeed(&mut cluster.rados(&format!("-p {pool} cleanup")));
    let figure = |label: &str| -> f64 {
        let line =
            text.lines().find(|line| line.starts_with("Total") && line.contains(label)).unwrap();
        line.split_whitespace().last().unwrap().parse().unwrap()
    };
    let (their_ops, their_seconds) = (figure("made:"), figure("time run:"));

    // Each write of `rados bench` makes a new object, and so must each of ours.
    let load = if is_read {
        format!("--rw randread --objects {OBJECTS}")
    } else {
        format!("--objects {}", 2 * their_ops as u64)
    };
    let report: Value = cluster.bench(&format!(
        "--pool {pool} -b {SIZE} -t {DEPTH} --seconds {SECONDS} --fresh-data -i 0 {load}"
    ));
    let ours = |key: &str| report[key].as_f64().unwrap();
    // Our figure leaves out the start and the end of the process, so an idle run of `rados` is taken off theirs.
    let their_start = timed(&mut cluster.rados("lspools")).1;
    [
        their_ops / their_seconds,
        (their_cpu - their_start) / their_ops * 1e6,
        ours("ops_per_sec"),
        ours("cpu_us_per_op"),
    ]
}

pub(crate) fn run() {
    let cluster = Cluster::with_osds("20", 4, &[]);
    cluster.create_pool("two", "64 64 --size 2");
    cluster.create_pool("three", "64 64 --size 3");
    println!(
        "A pool of four stock OSDs of Ceph 20 on memstore, at depth {DEPTH}: operations a second, and CPU µs for each"
    );
    println!("osd.2     size  load       rados bench   CPU  bench-osd   CPU  ratio    CPU");
    let (mut rates, mut deviations, mut cpu_shares) = (Vec::new(), Vec::new(), Vec::new());
    for (state, delay) in [("healthy", Duration::ZERO), ("slow", Duration::from_millis(2))] {
        cluster.delay_osd(2, delay);
        for (pool, copies, is_read) in [("two", 2, false), ("three", 3, false), ("three", 3, true)]
        {
            let [theirs, their_cpu, ours, our_cpu] =
                medians(rounds(3), || side_by_side(&cluster, pool, is_read));
            let (load, ratio, cpu_share) =
                (if is_read { "reads" } else { "writes" }, ours / theirs, our_cpu / their_cpu);
            println!(
                "{state:9} {copies:4}  {load:10} {theirs:11.0} {their_cpu:5.1} {ours:10.0} {our_cpu:5.1} {ratio:6.2} {cpu_share:6.2}"
            );
            if delay.is_zero() {
                rates.push(ratio)
            } else {
                deviations.push((ratio - 1.0).abs())
            }
            cpu_shares.push(cpu_share);
        }
    }
    at_least(
        "The least rate, as a share of that of rados bench",
        rates.into_iter().fold(f64::MAX, f64::min),
        1.0,
    );
    at_most(
        "The most that it differs while one OSD is slow",
        deviations.into_iter().fold(0.0, f64::max),
        1.0 / 3.0,
    );
    at_most(
        "The most CPU for each operation, as a share",
        cpu_shares.into_iter().fold(0.0, f64::max),
        0.5,
    );
}
