//! What the kernel holds for a socket, and how it marks its packets.

use std::io::Write;
use std::time::Duration;

use osd_net::osd::{Operation, OsdOp};
use osd_net::{Connection, Event, Message};
use osd_net_msgr::Workers;
use osd_net_msgr::messenger::tcp_info;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::shell;
use osd_net_tests::numbered::message;
use osd_net_tests::raw_peer::RawPeer;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;

const MIB: usize = 1 << 20;

/// Returns the lines of `ss` for the connected sockets of a daemon.
fn sockets_of(daemon: &Daemon, filter: &str) -> Vec<String> {
    let all = shell(&format!(
        "ss --tcp --numeric --no-header --processes --tos state established {filter}"
    ));
    let owner = format!("pid={},", daemon.process.0.id());
    all.lines().filter(|line| line.contains(&owner)).map(String::from).collect()
}

#[test]
fn clients_that_do_not_read_hold_little_of_the_kernels_memory() {
    let daemon = Daemon::start("--store null");
    let mut clients: Vec<_> = (0..30).map(|_| RawPeer::client(daemon.addr)).collect();
    let read = OsdOp::with_operations(1, "a", [Operation::read(0, 8 << 20)]).encode();
    clients.iter_mut().for_each(|it| it.send_all([read.clone()]));
    let queued = || {
        let send_queue =
            |line: &String| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap();
        Vec::from_iter(sockets_of(&daemon, "").iter().map(send_queue))
    };
    until("each socket is full", || {
        queued().iter().filter(|bytes| **bytes > 128 << 10).count() == 30
    });
    assert!(queued().iter().all(|bytes| *bytes < MIB), "{:?}", queued());
}

#[tokio::test]
async fn writers_that_were_fast_and_now_wait_hold_little_of_the_kernels_memory() {
    let rig = Rig::posix("127.0.0.1")
        .with_workers(Workers::start(1, &[]).unwrap().with_memory_budget(16 * MIB));
    let server = rig.osd(0).inline(|from: &Connection, it: Message| {
        if it.tid == 15 {
            from.pause();
        }
    });
    let server = server.listen().await;
    let addr = server.addr();
    let write = move || {
        let mut writer = RawPeer::client(addr);
        (0..16).for_each(|n| writer.send_all([message(n, MIB)]));
        writer.stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let more = Vec::from_iter((16..64).flat_map(|n| writer.encode_next(&message(n, MIB))));
        assert!(writer.stream.write_all(&more).is_err(), "the writer is pushed back");
        writer
    };
    let writers = Vec::from_iter((0..24).map(|_| std::thread::spawn(write)));
    let _writers = Vec::from_iter(writers.into_iter().map(|it| it.join().unwrap()));
    let unread =
        |it: &Connection| tcp_info(it).unwrap().fields().last().unwrap().1.unwrap() as usize;
    let mut unread = Vec::from_iter(server.connections().iter().map(unread));
    // The first to begin may have had the whole 2 MiB, the second a half, and so on.
    unread.sort_unstable();
    assert!(unread.len() == 24 && unread[12] < 3 * MIB / 2, "{unread:?}");
}

/// The client's FIN is behind the bytes that the server does not read.
#[tokio::test]
async fn a_client_that_has_gone_is_noticed_behind_its_unread_bytes() {
    let server = Rig::posix("127.0.0.1").osd(0).listen().await;
    let mut client = RawPeer::client(server.addr());
    server.event(|_| true).await.0.pause();
    client.stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    let bytes = client.encode_next(&message(0, 4 * MIB));
    while client.stream.write_all(&bytes).is_ok() {}
    drop(client);
    server.event(Event::is_final).await;
}

#[test]
fn sockets_carry_their_marks_and_heartbeats_those_of_ceph() {
    let first = Daemon::start(
        "-i 0 --ms-tcp-dscp 10 --ms-tcp-priority 3 --osd-heartbeat-use-min-delay-socket true",
    );
    let second = Daemon::start(&format!("-i 1 --peer 0={} --ms-tcp-dscp 8", first.addr));
    let _client = RawPeer::client(first.addr);
    until("the peer is up", || second.peer(0)["state"] == "up");
    let marks = |daemon, filter: &str| {
        let mark = |line: &String| {
            line.split_whitespace()
                .filter(|it| it.starts_with("tos:") || it.starts_with("class_id:"))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let mut marks = Vec::from_iter(sockets_of(daemon, filter).iter().map(mark));
        marks.dedup();
        marks
    };
    let port = first.addr.socket().port();
    assert_eq!(marks(&first, &format!("sport = {port}")), ["tos:0x28 class_id:0x3"]);
    assert!(marks(&first, &format!("sport != {port}")).contains(&"tos:0xc0 class_id:0x6".into()));
    assert!(matches!(&marks(&second, "")[..], [only] if only.starts_with("tos:0x20")));
}
