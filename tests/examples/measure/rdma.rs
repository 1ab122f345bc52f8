//! RDMA measurements on Soft-RoCE: the work for each message, which is counted and so also holds
//! for real cards, and the round trip of a heartbeat over UD and over RC.

use std::time::{Duration, Instant};

use osd_net::{Config, Connection, Message, Network};
use osd_net_rdma::verbs::Libibverbs;
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::daemon::admin_request;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;

use crate::echo::EchoLoop;
use crate::{allocations, at_most, quantile, rounds};

const RXE0: &str = "192.0.2.1";

fn rigs() -> [Rig; 2] {
    [(); 2].map(|()| Rig::rdma(RXE0, Libibverbs, Settings::default()))
}

fn context_switches() -> u64 {
    let tasks = procfs::process::Process::myself().unwrap().tasks().unwrap();
    tasks.flatten().filter_map(|task| task.status().ok()?.voluntary_ctxt_switches).sum()
}

/// Counts the doorbells, send completions, wake-ups and allocations that each message costs.
pub(crate) async fn per_message() {
    println!("For each message of 4 KiB over RDMA, at depth 32, requests and replies together");
    let (rigs, count) = (rigs(), 5000 * rounds(3) as i64);
    let echo = EchoLoop::new(&rigs[0], &rigs[1], 4096).await;
    echo.run(5000, 32).await;
    let counts = || {
        let [doorbells, completions] = [Stat::Doorbells, Stat::SendCompletions]
            .map(|stat| rigs.iter().map(|rig| rig.device().stat(stat)).sum());
        [doorbells, completions, context_switches()]
    };
    let (before, allocated) = (counts(), allocations::so_far());
    echo.run(count, 32).await;
    let (allocated, after) = (allocations::so_far() - allocated, counts());
    for (n, what) in ["Doorbells", "Send completions", "Thread wake-ups"].into_iter().enumerate() {
        at_most(what, (after[n] - before[n]) as f64 / (2 * count) as f64, 0.125);
    }
    at_most(
        &format!("Heap allocations, {allocated} for {} messages", 2 * count),
        allocated as f64 / (2 * count) as f64,
        0.001,
    );
}

/// Compares the median round trip over UD with that over RC. Each carries 2,000 bytes in each
/// direction every 20 ms, so that the threads sleep in between.
pub(crate) async fn heartbeats() {
    const INTERVAL: Duration = Duration::from_millis(20);
    let count = 100 * rounds(3);
    let options = [
        ("ms_cluster_type", "async+rdma"),
        ("cluster_addr", RXE0),
        ("auth_service_required", "none"),
        ("osd_heartbeat_interval", "0.02"),
    ];
    let config = options
        .iter()
        .try_fold(Config::new(), |config, (name, value)| config.with(name, value))
        .unwrap();
    let socket = std::env::temp_dir().join(format!("measure.{}.asok", std::process::id()));
    let mut osds = Vec::new();
    for config in [config.clone().with("admin_socket", socket.to_str().unwrap()).unwrap(), config] {
        let builder = Network::new(&config).unwrap().osd(osds.len() as u32);
        osds.push(start_without_store(builder, ()).await);
    }
    osds[0].add_peer(1, osds[1].addrs().public).unwrap();
    let cluster_heartbeat =
        || admin_request(&socket, b"{\"prefix\": \"peers\"}\0")["peers"][0]["cluster"].take();
    until("the heartbeats use UD", || cluster_heartbeat()["heartbeat"] == "rdma-ud");
    let sample = |_| {
        std::thread::sleep(INTERVAL * 3);
        cluster_heartbeat()["round_trip_ms"].as_f64().unwrap()
    };
    let ud_ms = quantile((0..count / 3).map(sample).collect(), 0.5);
    drop(osds);

    let rigs = rigs();
    let (report_reply, reply_times) = std::sync::mpsc::channel();
    let client =
        rigs[0].client().inline(move |_: &Connection, _| _ = report_reply.send(Instant::now()));
    let (_client, connection, _server) = rigs[0].pair(client, rigs[1].osd(0).echo()).await;
    let sample = |_| {
        std::thread::sleep(INTERVAL);
        let began = Instant::now();
        connection.try_send(Message::new(70).with_front(vec![0; 2000])).unwrap();
        (reply_times.recv().unwrap() - began).as_secs_f64() * 1e3
    };
    let rc_ms = quantile((0..count).map(sample).collect(), 0.5);
    println!(
        "A heartbeat's round trip: {ud_ms:.2} ms on datagrams, {rc_ms:.2} ms on a reliable connection"
    );
}
