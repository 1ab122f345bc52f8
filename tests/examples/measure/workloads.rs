//! Compares secure mode, reads and many connections with a baseline of writes in crc mode.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, keyring};

use crate::{at_least, paired, rounds};

pub(crate) fn run() {
    println!("One workload against another, over TCP with the null store and fresh data");
    let file = keyring(&[["osd.0", AES_KEY, ""], ["client.admin", AES_KEY, "allow *"]]);
    let keys = format!("--keyring {}", file.path().display());
    let daemon = Daemon::start(&format!("--store null {keys}"));
    let rate = |flags: &str| {
        daemon.bench(&format!("{keys} --fresh-data --warmup 0.2 --seconds 0.5 {flags}"))["ops_per_sec"]
            .as_f64()
            .unwrap()
    };

    for load in ["--size 4K --depth 32", "--size 4M --depth 8"] {
        let (writes, with) = (|| rate(load), |more| rate(&format!("{load} {more}")));
        let secure = paired(rounds(9), || with("--ms-client-mode secure"), writes);
        at_least(&format!("{load}: secure mode against crc"), secure, 0.75);
        let reads = paired(rounds(9), || with("--op read"), writes);
        at_least(&format!("{load}: reads against writes"), reads, 0.9);
    }
    let many = paired(rounds(5), || rate("--connections 1000"), || rate("--connections 8"));
    at_least("--size 4K --depth 32: 1,000 connections against 8", many, 0.7);
}
