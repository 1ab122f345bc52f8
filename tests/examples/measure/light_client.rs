//! Measures the latency of a client that asks for little, beside others that ask for much.

use std::process::Stdio;

use osd_net_tests::daemon::{Daemon, command};
use osd_net_tests::lab::Process;
use osd_net_tests::wait::until;

use crate::{at_most, medians, rounds};

const NEIGHBOURS: [(&str, &str); 3] = [
    ("alone", ""),
    ("beside bulk transfers", "--size 4M --connections 6 --depth 8"),
    ("beside 400 busy connections", "--size 4K --connections 400 --depth 32"),
];

pub(crate) fn run() {
    println!(
        "The p99 in milliseconds of 200 writes of 4 KiB a second, over TCP with the null store"
    );
    let p99s = medians(rounds(5), || NEIGHBOURS.map(|(_, load)| p99_beside(load)));
    NEIGHBOURS.iter().zip(p99s).for_each(|((name, _), p99)| at_most(name, p99, 10.0));
}

fn p99_beside(load: &str) -> f64 {
    let daemon = Daemon::start("--store null");
    let _neighbours = (!load.is_empty()).then(|| {
        let flags = format!("--addr {} --seconds 60 {load}", daemon.addr);
        let process = Process::spawn(
            command("bench-osd", &flags).stdout(Stdio::null()).stderr(Stdio::null()),
        );
        until("the load has begun", || daemon.count("msgr_recv_bytes") > 1 << 30);
        process
    });
    daemon.bench("--rate 200 --seconds 3")["latency_us"]["p99"].as_f64().unwrap() / 1000.0
}
