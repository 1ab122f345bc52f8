//! Compares secure mode, reads and many connections with a baseline of writes in crc mode.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, keyring};

use crate::{at_least, medians, rounds};

pub(crate) fn run() {
    println!("One workload against another, over TCP with the null store");
    let file = keyring(&[["osd.0", AES_KEY, ""], ["client.admin", AES_KEY, "allow *"]]);
    let keys = format!("--keyring {}", file.path().display());
    let daemon = Daemon::start(&format!("--store null {keys}"));
    let rate = |flags: &str| {
        daemon.bench(&format!("{keys} --warmup 0.2 --seconds 1 {flags}"))["ops_per_sec"]
            .as_f64()
            .unwrap()
    };

    for load in ["--size 4K --depth 32", "--size 4M --depth 8"] {
        let kinds = ["", "--ms-client-mode secure", "--op read"];
        let [writes, secure, reads] =
            medians(rounds(5), || kinds.map(|kind| rate(&format!("{load} {kind}"))));
        at_least(
            &format!("{load}: secure {secure:.0} against crc {writes:.0}"),
            secure / writes,
            0.75,
        );
        at_least(
            &format!("{load}: reads {reads:.0} against writes {writes:.0}"),
            reads / writes,
            0.9,
        );
    }
    let [few, many] =
        medians(rounds(5), || [8, 1000].map(|count| rate(&format!("--connections {count}"))));
    at_least(
        &format!("--size 4K --depth 32: 1,000 connections {many:.0} against 8 {few:.0}"),
        many / few,
        0.7,
    );
}
