//! Measures the cost of counters, of a dump, of a full send queue and of idle peers.

use std::time::{Duration, Instant};

use osd_net::{Config, Connection, Message, Network, Priority};
use osd_net_msgr::Workers;
use osd_net_msgr::thread::pin_to;
use osd_net_tests::daemon::{Daemon, command};
use osd_net_tests::lab::Process;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::raw_peer::RawPeer;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::echo::{EchoLoop, message};
use crate::{allocations, at_most, medians, quantile, rounds};

const LOOPBACK: &str = "127.0.0.1";

pub(crate) async fn run() {
    println!("Overheads, over TCP");
    counting().await;
    priority().await;
    std::thread::spawn(dumping).join().unwrap();
}

pub(crate) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Measures the cost of the counters. It compares many short runs in pairs, because the machine
/// drifts by more than that cost.
async fn counting() {
    let rig = |counts| {
        Rig::posix(LOOPBACK).with_workers(Workers::start_counting(2, &[0, 1], counts).unwrap())
    };
    let mut ratios = Vec::new();
    // Each round has new connections, since the placement of their buffers affects the time too.
    for round in 0..rounds(5) * 4 {
        let rigs = [true, false].map(rig);
        let loops = [
            EchoLoop::new(&rigs[0], &rigs[0], 4096).await,
            EchoLoop::new(&rigs[1], &rigs[1], 4096).await,
        ];
        for turn in 0..40 {
            let (first, mut times) = ((round + turn) % 2, [Duration::ZERO; 2]);
            for which in [first, 1 - first] {
                times[which] = loops[which].run(3000, 32).await;
            }
            ratios.push(times[0].div_duration_f64(times[1]));
        }
    }
    at_most(
        "Counting at 4 KiB, depth 32, in % of the time",
        (quantile(ratios, 0.5) - 1.0) * 100.0,
        2.0,
    );

    let rig = rig(true);
    let echo = EchoLoop::new(&rig, &rig, 4096).await;
    echo.run(100_000, 32).await;
    let before = allocations::so_far();
    echo.run(100_000, 32).await;
    println!(
        "Heap allocations for each message: {:.4}",
        (allocations::so_far() - before) as f64 / 200_000.0
    );
}

/// Measures what it costs to record each request, with many pairs of short runs.
pub(crate) fn tracker() {
    let rate = |is_on: bool| {
        let daemon = Daemon::start(&format!("--store null --osd-enable-op-tracker {is_on}"));
        daemon.bench("--depth 32 --warmup 0.05 --seconds 0.15")["ops_per_sec"].as_f64().unwrap()
    };
    let [ratio] = medians(rounds(151), || {
        let first = fastrand::bool();
        let rates = [first, !first].map(rate);
        [rates[usize::from(first)] / rates[usize::from(!first)]]
    });
    at_most("Tracking requests at 4 KiB, depth 32, in % of the time", (ratio - 1.0) * 100.0, 3.0);
}

/// Measures the latency of a small message that is queued behind 13 of 4 MiB on one connection. With
/// the message before those, which may not have been released yet, they fit into the send queue.
async fn priority() {
    const LARGE: u64 = 2;
    const URGENT: u64 = 3;
    let rig = Rig::posix(LOOPBACK);
    let server = rig.osd(0).inline(|connection: &Connection, it: Message| {
        _ = connection.reply(message(0).with_tid(it.tid))
    });
    let ((answer_tx, answers), large) = (std::sync::mpsc::channel(), message(4 << 20));
    // Sending and timing run on the client's worker, since this thread may have to wait for a CPU.
    let client = rig.client().inline(move |connection: &Connection, answer: Message| {
        if let Some(priority) = [Priority::HIGH, Priority::DEFAULT].get(answer.tid as usize) {
            (0..12).for_each(|_| connection.try_send(large.clone().with_tid(LARGE)).unwrap());
            connection.try_send(message(4096).with_priority(*priority).with_tid(URGENT)).unwrap();
        }
        let _ = answer_tx.send((answer.tid, Instant::now()));
    });
    let (_client, connection, _server) = rig.pair(client, server).await;
    let medians = medians(rounds(5) * 10, || {
        [0, 1].map(|which| {
            // The first reply starts the trial, while the second large message is on the wire.
            [which, LARGE]
                .into_iter()
                .for_each(|tid| connection.try_send(message(4 << 20).with_tid(tid)).unwrap());
            let all: Vec<_> = answers.iter().take(15).collect();
            (all.iter().find(|(tid, _)| *tid == URGENT).unwrap().1 - all[0].1).as_secs_f64() * 1e3
        })
    });
    let what = format!(
        "4 KiB behind 13 of 4 MiB: {:.2} ms at high priority against {:.2} ms",
        medians[0], medians[1]
    );
    at_most(&what, medians[0] / medians[1], 0.5);
}

/// Measures whether `messenger dump` blocks the daemon's only worker, from the daemon's own
/// histogram of the worker's turns.
fn dumping() {
    raise_file_limit();
    // The worker runs on CPU 0 and all else on CPU 1, so that only a lock could delay the worker.
    pin_to(1).unwrap();
    let daemon = Daemon::start("--ms-async-op-threads 1 --ms-async-affinity-cores 0");
    let _idle: Vec<_> = (0..10_000).map(|_| RawPeer::client(daemon.addr)).collect();

    let load = format!("--addr {} --rate 5000 --seconds 600", daemon.addr);
    let _load = Process::spawn(&mut command("bench-osd", &load));
    let worker = "AsyncMessenger::Worker-0";
    until("the load has started", || {
        daemon.admin("perf dump")[worker]["msgr_recv_messages"].as_u64() > Some(1000)
    });

    daemon.admin("perf reset all");
    let (began, dumps) = (Instant::now(), rounds(5));
    for _ in 0..dumps {
        let dump = daemon.admin("messenger dump public");
        assert_eq!(dump["messengers"][0]["connections"].as_array().unwrap().len(), 10_001);
    }
    let each = began.elapsed() / dumps as u32;
    let turns = daemon.admin("perf histogram dump")[worker]["msgr_turn_lat"].take();
    let counts: Vec<_> =
        turns["values"].as_array().unwrap().iter().filter_map(Value::as_u64).collect();
    let longest = turns["axes"][0]["ranges"][counts.iter().rposition(|it| *it > 0).unwrap()]["max"]
        .as_f64()
        .unwrap();
    let what = format!(
        "A dump of 10,000 connections takes {each:.0?}; the longest of {} turns meanwhile, in ms, is below",
        counts.iter().sum::<u64>()
    );
    at_most(&what, longest / 1e6, 1.0);
}

/// Measures what standalone peers cost one daemon. Heartbeats go both ways with each peer.
pub(crate) async fn peers() {
    println!(
        "A daemon with heartbeats to and from its peers, and a cluster session with each, over TCP"
    );
    raise_file_limit();
    let daemon = Daemon::start("");
    let network = Network::new(&Config::new()).unwrap();
    let mut osds = Vec::new();
    for count in [0, 9, 100, 999] {
        for id in osds.len() as u32 + 1..=count {
            let osd = start_without_store(network.osd(id), ()).await;
            daemon.admin(&format!("peer add {id} {}", osd.addrs().public));
            let peer = osd.add_peer(0, daemon.addr).unwrap();
            until("the peer is up", || peer.is_up());
            peer.connection().unwrap().ready().await.unwrap();
            osds.push(osd);
        }
        let peers = || daemon.admin("perf dump Peers::osd.0")["Peers::osd.0"]["up"].take();
        until("all peers are up", || peers() == count);
        let is_socket = |it: &procfs::process::FDInfo| {
            matches!(it.target, procfs::process::FDTarget::Socket(_))
        };
        let sockets = daemon.proc().fd().unwrap().flatten().filter(is_socket).count();
        let (kib, cpu) = (
            daemon.proc().status().unwrap().rssanon.unwrap(),
            daemon.cpu_share(Duration::from_secs(6)),
        );
        println!(
            "{count:4} peers: {kib:6} KiB of heap, {sockets:5} sockets, {:.2}% of a core",
            cpu * 100.0
        );
    }
}
