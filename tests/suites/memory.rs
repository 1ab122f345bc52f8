//! Bounds on the resident memory of `osd-netd` with its default options, whatever its clients do.

use std::io::{Read, Write};
use std::time::Duration;

use bytes::Bytes;
use osd_net::osd::{Operation, OsdOp};
use osd_net::{Message, Priority};
use osd_net_msgr::wire::frame::Preamble;
use osd_net_tests::daemon::{Daemon, fails};
use osd_net_tests::raw_peer::{MESSAGE_TAG, RawPeer};
use osd_net_tests::wait::until;

const MIB: u64 = 1 << 20;
const LARGEST_OBJECT: u64 = 128 * MIB;

fn resident_mib(daemon: &Daemon) -> u64 {
    daemon.proc().status().unwrap().vmrss.unwrap() >> 10
}

fn peak_mib(daemon: &Daemon) -> u64 {
    daemon.proc().status().unwrap().vmhwm.unwrap() >> 10
}

fn request(object: u64, op: Operation) -> Message {
    OsdOp::with_operations(1, object.to_string(), [op]).encode()
}

fn bytes(len: u64) -> Bytes {
    vec![1; len as usize].into()
}

/// Sends a request, and returns the length of its reply's data.
fn call(client: &mut RawPeer, message: Message) -> usize {
    client.send_all([message]);
    client.reply().data.len()
}

/// Writes `bytes`, but gives up once the daemon stops reading. Returns whether all were written.
fn write_until_blocked(client: &mut RawPeer, bytes: &[u8]) -> bool {
    client.stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    client.stream.write_all(bytes).is_ok()
}

#[test]
fn small_replies_that_are_left_unread_keep_no_large_buffer() {
    let daemon = Daemon::start("");
    let mut client = RawPeer::client(daemon.addr);
    // The large reply fills the socket, so that the small replies stay queued in the daemon.
    call(&mut client, request(0, Operation::write_full(bytes(16 * MIB))));
    client.send_all([request(0, Operation::read(0, 0))]);
    let block = bytes(250 << 10);
    for _ in 0..2000 {
        client.send_all([
            request(1, Operation::write_full(block.clone())),
            request(1, Operation::read(7, 1)),
        ]);
    }
    until("all requests are served", || daemon.count("msgr_recv_messages") == 4002);
    assert!(peak_mib(&daemon) < 100, "{} MiB", peak_mib(&daemon));
}

#[test]
fn small_operations_on_a_large_object_cost_what_they_touch() {
    let daemon = Daemon::start("");
    let mut client = RawPeer::client(daemon.addr);
    call(&mut client, request(0, Operation::write(LARGEST_OBJECT - 4096, bytes(4096))));
    let pair = |n: u64| [Operation::read(n << 12, 4096), Operation::write(n << 12, bytes(4096))];
    client.send_all((0..200).flat_map(pair).map(|op| request(0, op)));
    assert_eq!((0..400).map(|_| client.reply().data.len()).sum::<usize>(), 200 * 4096);
    assert!(peak_mib(&daemon) < 64, "{} MiB", peak_mib(&daemon));
}

#[test]
fn an_idle_connection_frees_the_memory_of_its_bursts() {
    const BURST: usize = 60_000;
    let daemon = Daemon::start("--store null");
    let mut client = RawPeer::client(daemon.addr);
    for priority in 0..12 {
        // The large reply holds up the small ones, so that they queue.
        let burst = std::iter::repeat_n(Operation::Stat, BURST).map(|op| request(0, op));
        let all = [request(0, Operation::read(0, 16 * MIB))].into_iter().chain(burst);
        client.send_all(all.map(|it| it.with_priority(Priority(priority * 16))));
        (0..=BURST).for_each(|_| _ = client.reply());
    }
    until("the daemon is under 64 MiB", || resident_mib(&daemon) < 64);
}

/// The slow readers need 13 s for their objects.
#[test]
fn a_fast_reader_is_served_while_slow_readers_hold_the_room_for_replies() {
    let daemon = Daemon::start("");
    let mut fast = RawPeer::client(daemon.addr);
    call(&mut fast, request(0, Operation::write_full(bytes(LARGEST_OBJECT))));
    call(&mut fast, request(0, Operation::read(0, MIB)));
    let mut slow: Vec<_> = (0..2).map(|_| RawPeer::client(daemon.addr)).collect();
    slow.iter_mut().for_each(|it| it.send_all([request(0, Operation::read(0, 0))]));
    until("both replies are queued", || daemon.count("msgr_send_messages") == 4);
    let mut waiting = RawPeer::client(daemon.addr);
    waiting.send_all([request(0, Operation::read(0, 0))]);
    until("a third waits for their memory", || daemon.count("msgr_memory_waits") > 0);
    std::thread::scope(|scope| {
        let reads = scope.spawn(|| {
            (0..20).map(|_| call(&mut fast, request(0, Operation::read(0, MIB)))).sum::<usize>()
        });
        let mut buffer = vec![0; MIB as usize];
        for _ in 0..100 {
            if reads.is_finished() {
                return assert_eq!(reads.join().unwrap(), 20 << 20);
            }
            slow.iter_mut().for_each(|it| it.stream.read_exact(&mut buffer).unwrap());
            std::thread::sleep(Duration::from_millis(100));
        }
        panic!("the fast reader waited for the slow ones");
    });
    assert_eq!(daemon.count("msgr_memory_drops"), 0);
}

/// If the daemon dropped only one writer a second, this test would time out.
#[test]
fn writers_that_stop_while_they_wait_for_memory_are_all_dropped_at_once() {
    let daemon = Daemon::start("--ms-frame-timeout 86400");
    let mut peers: Vec<_> = (0..600).map(|_| RawPeer::client(daemon.addr)).collect();
    let mut start = peers[0].message_bytes(1, &[0; 100 << 10]);
    let lengths = [41, 0, 0, (256 << 20) - 1];
    start[..32]
        .copy_from_slice(&Preamble { tag: MESSAGE_TAG, lengths, compressed: false }.to_bytes());
    peers.iter_mut().for_each(|it| it.write(&start[..20 << 10]));
    until("the writers are dropped", || daemon.count("msgr_memory_drops") >= 590);
}

/// Sends these requests, and reads their replies.
fn call_all(client: &mut RawPeer, requests: impl Iterator<Item = Message>) {
    let mut requests = requests.peekable();
    while requests.peek().is_some() {
        let batch: Vec<_> = requests.by_ref().take(200).collect();
        let count = batch.len();
        client.send_all(batch);
        (0..count).for_each(|_| _ = client.reply());
    }
}

/// Each client is on another worker, and so fills another of the allocator's heaps. The objects that stay pin most of
/// the pages that their neighbours had.
#[test]
fn the_memory_of_removed_objects_returns() {
    let daemon = Daemon::start("");
    let mut clients: Vec<_> = (0..3).map(|_| RawPeer::client(daemon.addr)).collect();
    for ((client, len), turn) in clients.iter_mut().zip([100, 1000, 200 << 10]).zip(0..) {
        let (objects, data) = ((turn << 32)..(turn << 32) + 300 * MIB / (len + 512), bytes(len));
        call_all(client, objects.clone().map(|n| request(n, Operation::write_full(data.clone()))));
        call_all(client, objects.filter(|n| n % 16 > 0).map(|n| request(n, Operation::Delete)));
    }
    until("the daemon is near the 56 MiB that it stores", || resident_mib(&daemon) < 256);
    assert_eq!(call(&mut clients[0], request(1 << 32, Operation::read(0, 0))), 1000);
}

#[test]
fn a_daemon_stays_under_the_memory_bound_in_the_manual() {
    let manual = include_str!("../../docs/guarantees.md");
    let figure = manual.split_once("takes at most **").unwrap().1.split_once(" MiB**").unwrap().0;
    let max_mib: u64 = figure.replace(',', "").parse().unwrap();

    let daemon = Daemon::start("--ms-async-op-threads 3");
    let (mut owner, object) = (RawPeer::client(daemon.addr), bytes(LARGEST_OBJECT - 4096));
    call(&mut owner, request(0, Operation::write_full(object)));
    call_all(&mut owner, (1..1_600_000).map(|n| request(n, Operation::write_full(bytes(80)))));
    assert!(resident_mib(&daemon) > 600, "the store is not full");

    // The store copies a read of part of a block, so each of these replies takes 125 MiB of its
    // own.
    let part = |n: u64| Operation::read((n << 18) + 1, 250 << 10);
    let read = OsdOp::with_operations(1, "0", (0..512).map(part)).encode();
    let mut unfinished = RawPeer::client(daemon.addr);
    let mut unfinished =
        unfinished.encode_next(&request(9, Operation::write_full(bytes(255 * MIB))));
    unfinished.pop();
    let claim = Preamble { tag: 2, lengths: [64 << 10, 0, 0, 0], compressed: false }.to_bytes();
    let handshake = [&claim[..], &[0; 60 << 10]].concat();

    // Without a budget, these peers would hold 100 GiB in replies, 40 GiB in frames and 180 MiB in
    // handshakes.
    let (addr, mut peers) = (daemon.addr, Vec::new());
    std::thread::scope(|scope| {
        let write = || {
            let mut writer = RawPeer::client(addr);
            write_until_blocked(&mut writer, &unfinished);
            writer
        };
        let writers: Vec<_> = (0..160).map(|_| scope.spawn(write)).collect();
        for _ in 0..400 {
            peers.push(RawPeer::client(addr));
            peers.last_mut().unwrap().send_all([read.clone(), read.clone()]);
        }
        for _ in 0..3000 {
            peers.push(RawPeer::in_handshake(addr));
            peers.last_mut().unwrap().write(&handshake);
        }
        peers.extend(writers.into_iter().map(|it| it.join().unwrap()));
    });
    until("several rounds of them have been dropped", || daemon.count("msgr_memory_drops") > 12);
    assert_eq!(call(&mut owner, request(0, Operation::read(0, 4096))), 4096);
    println!("the daemon's peak was {} MiB", peak_mib(&daemon));
    assert!(peak_mib(&daemon) < max_mib, "{} MiB", peak_mib(&daemon));

    drop(peers);
    until("the budget is free again", || {
        let memory = &daemon.admin("perf dump")["AsyncMessenger::Memory"];
        assert_eq!(memory["budget_bytes"], 1 << 30);
        memory["droppable_bytes"] == 0 && memory["queued_bytes"] == 0
    });
}

#[test]
fn a_budget_that_cannot_hold_the_largest_message_is_refused() {
    fails("osd-netd", "--ms-memory-budget 64M", 1, "or lower ms_max_message_size");
    let daemon = Daemon::start("--ms-memory-budget 64M --ms-max-message-size 16M");
    daemon.bench("--size 15M --depth 4 --connections 4 --ops 48");
}
