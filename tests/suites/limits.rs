//! The limits and deadlines that protect a daemon from hostile or unusual peers, and the cost of
//! many connections.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::{Counter, EntityType, Error, Event, SendError};
use osd_net_msgr::proto::Settings;
use osd_net_msgr::wire::banner::{Banner, REVISION_1};
use osd_net_msgr::wire::control::ControlFrame;
use osd_net_msgr::wire::frame::Preamble;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::numbered::message;
use osd_net_tests::raw_peer::{MESSAGE_TAG, RawPeer, expect_disconnect};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::{WAIT_TIMEOUT, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const LOOPBACK: &str = "127.0.0.1";
const AUTH_REQUEST_TAG: u8 = 2;
const KEEPALIVE_TAG: u8 = 18;

/// Returns a valid preamble that claims these segment lengths.
fn preamble(tag: u8, lengths: [u32; 4]) -> [u8; 32] {
    Preamble { tag, lengths, compressed: false }.to_bytes()
}

#[tokio::test]
async fn a_length_over_a_limit_is_refused_at_its_preamble() {
    let server = Rig::posix(LOOPBACK).osd(0).listen().await;
    let (in_handshake, client): (fn(_) -> _, fn(_) -> _) = (RawPeer::in_handshake, RawPeer::client);
    let cases = [
        (in_handshake, preamble(AUTH_REQUEST_TAG, [u32::MAX, 0, 0, 0])),
        (in_handshake, preamble(MESSAGE_TAG, [41, 0, 0, 1 << 20])),
        (client, preamble(KEEPALIVE_TAG, [(64 << 10) + 1, 0, 0, 0])),
        (client, preamble(MESSAGE_TAG, [41, 0, 1, 256 << 20])),
        (client, preamble(MESSAGE_TAG, [41, u32::MAX, u32::MAX, u32::MAX])),
    ];
    for ((connect, preamble), refusals) in cases.into_iter().zip(1..) {
        let mut peer = connect(server.addr());
        peer.write(&preamble);
        expect_disconnect(&mut peer.stream);
        until("the counter has risen", || server.count(Counter::OverLimit) == refusals);
    }
}

#[test]
fn a_refusal_is_logged_with_the_option_that_allows_more() {
    let daemon = Daemon::start("--ms-max-message-size 1M");
    RawPeer::client(daemon.addr).write(&preamble(MESSAGE_TAG, [41, 0, 0, (1 << 20) + 1]));
    until("the line is logged", || {
        daemon.log().contains("1048577 is over the limit of 1048576: raise ms_max_message_size")
    });
    daemon.bench("--ops 10 --size 1000K");
}

#[tokio::test]
async fn the_bytes_of_a_handshake_are_limited() {
    let server = Rig::posix(LOOPBACK).osd(0).listen().await;
    let mut peer = RawPeer::in_handshake(server.addr());
    for _ in 0..5 {
        peer.send(ControlFrame::AuthRequest {
            method: 99,
            modes: vec![1],
            payload: Bytes::from(vec![0; 60_000]),
        });
    }
    expect_disconnect(&mut peer.stream);
    until("the counter has risen", || server.count(Counter::OverLimit) == 1);
}

#[tokio::test]
async fn handshakes_over_the_limit_are_refused_and_sessions_do_not_count() {
    let limits =
        |it: &mut Settings| (it.max_handshakes, it.handshake_timeout) = (2, 10 * WAIT_TIMEOUT);
    let server = Rig::posix(LOOPBACK).osd(0).set(limits).listen().await;
    let waiting = [RawPeer::in_handshake(server.addr()), RawPeer::in_handshake(server.addr())];
    expect_disconnect(&mut TcpStream::connect(server.addr().socket()).unwrap());
    until("the counter has risen", || server.count(Counter::OverLimit) == 1);
    let _sessions = waiting.map(|peer| peer.open_session(server.addr()));
    until("both sessions have begun", || server.count(Counter::Sessions) == 2);
    RawPeer::client(server.addr());
}

#[tokio::test]
async fn a_stalled_handshake_is_evicted_for_a_new_one() {
    let timeout = Duration::from_secs(20);
    let limits = |it: &mut Settings| (it.max_handshakes, it.handshake_timeout) = (1, timeout);
    let rig = Rig::posix(LOOPBACK);
    let (server, client) = (rig.osd(0).set(limits).listen().await, rig.client().start());
    let mut stalled = RawPeer::in_handshake(server.addr());
    let mut attempts = tokio::time::interval(Duration::from_millis(100));
    while client.connect(EntityType::OSD, server.addr()).await.is_err() {
        attempts.tick().await;
    }
    expect_disconnect(&mut stalled.stream);
    assert_eq!(server.count(Counter::Timeouts), 0, "the newcomer had to wait for the timeout");
}

#[tokio::test]
async fn a_session_over_the_limit_is_refused_until_one_has_ended() {
    let rig = Rig::posix(LOOPBACK);
    let (_first, connection, server) =
        rig.pair(rig.client(), rig.osd(0).set(|it| it.max_sessions = 1)).await;
    let second = rig.client().start();
    assert!(second.connect(EntityType::OSD, server.addr()).await.is_err());
    until("the counter has risen", || server.count(Counter::OverLimit) == 1);
    connection.mark_down();
    until("the session has ended", || server.connections().is_empty());
    rig.connect(&second, &server).await;
}

#[tokio::test]
async fn a_peer_with_too_many_unread_replies_is_dropped() {
    let limits =
        |it: &mut Settings| (it.send_queue_bytes, it.max_message_bytes) = (64 << 10, 1 << 20);
    let server = Rig::posix(LOOPBACK).osd(0).set(limits).listen().await;
    let _never_reads = RawPeer::client(server.addr());
    let (connection, _) = server.event(|_| true).await;
    let refusal = (0..100).find_map(|n| connection.reply(message(n, 1_000_000)).err()).unwrap();
    assert!(matches!(refusal, SendError::Closed(_, Error::OverLimit { .. })), "{refusal}");
}

#[tokio::test]
async fn a_peer_that_stops_is_timed_out_in_the_handshake_in_a_frame_and_when_idle() {
    let (rig, short) = (Rig::posix(LOOPBACK), Duration::from_millis(500));
    let server = rig.osd(0).set(|it| it.handshake_timeout = short).listen().await;
    expect_disconnect(&mut TcpStream::connect(server.addr().socket()).unwrap());
    until("the counter has risen", || server.count(Counter::Timeouts) == 1);

    for (option, bytes_sent) in [("ms_frame_timeout", 100), ("ms_connection_idle_timeout", 0)] {
        let server = rig.osd(0).set(|it| {
            *if bytes_sent > 0 { &mut it.frame_timeout } else { &mut it.idle_timeout } = short
        });
        let server = server.listen().await;
        let mut peer = RawPeer::client(server.addr());
        let bytes = peer.message_bytes(1, &[0; 1000]);
        peer.write(&bytes[..bytes_sent]);
        let (_, event) = server.event(Event::is_final).await;
        assert!(
            matches!(event, Event::Closed(Error::TimedOut { option: named, .. }) if named == option),
            "{event:?}"
        );
    }
}

/// Any two of the claimed lengths would fill the throttle, if a claim were charged to it.
#[test]
fn peers_that_trickle_their_frames_block_no_other_peer() {
    let daemon = Daemon::start("--store null --ms-frame-timeout 10000");
    let mut tricklers: Vec<_> = (0..300).map(|_| RawPeer::client(daemon.addr)).collect();
    tricklers.iter_mut().for_each(|it| it.write(&preamble(MESSAGE_TAG, [41, 0, 0, 250 << 20])));
    let header = tricklers[0].message_bytes(1, b"data")[32..][..45].to_vec();
    tricklers.iter_mut().for_each(|it| it.write(&header));
    for workload in ["--size 4K --ops 10", "--size 128M --depth 1 --ops 2"] {
        tricklers.iter_mut().for_each(|it| it.write(&[0; 1000]));
        daemon.bench(workload);
    }
    assert_eq!([daemon.count("msgr_throttle_waits"), daemon.count("msgr_corrupt_frames")], [0, 0]);
}

#[tokio::test]
async fn a_repeated_or_aborted_message_is_skipped() {
    let server = Rig::posix(LOOPBACK).osd(0).listen().await;
    let mut peer = RawPeer::client(server.addr());
    let [first, mut aborted, third] = [1, 2, 3].map(|seq| peer.message_bytes(seq, b"data"));
    // The epilogue is the last 13 bytes. Its first is the late status, in which 1 means aborted.
    let status = aborted.len() - 13;
    aborted[status] = 0x01;
    peer.write(&[&first[..], &first, &aborted, &third].concat());
    assert_eq!([server.message().await.1.tid, server.message().await.1.tid], [1, 3]);
}

#[tokio::test]
async fn an_older_peer_is_served_with_msgr2_0_frames() {
    let server = Rig::posix(LOOPBACK).osd(0).echo().listen().await;
    let stream = TcpStream::connect(server.addr().socket()).unwrap();
    let mut peer =
        RawPeer::exchange_hellos(stream, EntityType::CLIENT, 0).open_session(server.addr());
    let bytes = peer.message_bytes(1, b"data");
    assert_eq!(bytes.len(), 32 + 41 + 4 + 17);
    peer.write(&bytes);
    assert_eq!(peer.frame().data.to_vec(), b"data");
    peer.send(ControlFrame::Keepalive2 { stamp: 77 });
    assert_eq!(peer.control(), ControlFrame::Keepalive2Ack { stamp: 77 });
}

#[test]
fn bytes_from_a_peer_are_escaped_in_the_log() {
    let daemon = Daemon::start("");
    let unknown_feature = Banner { supported: REVISION_1, required: 1 << 40 }.to_bytes();
    for opening in [&b"\x1b[2J\n\x07GET / HTTP/1.1"[..], &unknown_feature] {
        let mut stream = TcpStream::connect(daemon.addr.socket()).unwrap();
        stream.write_all(opening).unwrap();
        expect_disconnect(&mut stream);
    }
    until("both lines are logged", || daemon.log().lines().count() == 2);
    assert!(daemon.log().contains(r#"began with "\x1b[2J\n\x07GET ""#), "{}", daemon.log());
}

#[test]
fn memory_follows_the_bytes_that_arrived_and_not_the_lengths_claimed() {
    let daemon = Daemon::start("--osd-client-message-size-cap 0");
    // VmData also counts memory that is reserved but not yet touched.
    let reserved_kib = || daemon.proc().status().unwrap().vmdata.unwrap();
    let mut peers: Vec<_> = (0..100).map(|_| RawPeer::client(daemon.addr)).collect();
    let before = reserved_kib();
    for (peer, segment) in peers.iter_mut().zip((1..4).cycle()) {
        let mut lengths = [41, 0, 0, 0];
        lengths[segment] = 250 << 20;
        peer.write(&[&preamble(MESSAGE_TAG, lengths)[..], &[0; 1000]].concat());
    }
    daemon.bench("--ops 100 --connections 6");
    let grown = reserved_kib().saturating_sub(before);
    assert!(grown < 100 * 64, "claims of 25 GB reserved {grown} KiB");
}

#[test]
fn running_out_of_descriptors_affects_only_new_connections() {
    let daemon = Daemon::start_under("ulimit -n 60; exec", "");
    let mut early = RawPeer::client(daemon.addr);
    let excess: Vec<_> =
        (0..100).map(|_| TcpStream::connect(daemon.addr.socket()).unwrap()).collect();
    until("file descriptors run out", || daemon.log().contains("ulimit -n"));
    early.send(ControlFrame::Keepalive2 { stamp: 1 });
    assert_eq!(early.control(), ControlFrame::Keepalive2Ack { stamp: 1 });
    assert!(daemon.cpu_share(Duration::from_millis(500)) < 0.2, "the daemon spins on accept");
    drop(excess);
    daemon.bench("--ops 100");
    daemon.stop();
}

/// The test measures the daemon's CPU time instead of wall time, which a busy machine would
/// stretch.
#[test]
fn ten_thousand_idle_connections_take_under_16_kib_each_and_grow_linearly() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    assert!(maximum.is_none_or(|it| it > 11_000), "this needs a hard `ulimit -n` above 11,000");
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let daemon = Daemon::start("--store null");
    let usage = || {
        let cpu: u64 = daemon
            .proc()
            .tasks()
            .unwrap()
            .map(|it| it.unwrap().schedstat().unwrap().sum_exec_runtime)
            .sum();
        [daemon.proc().status().unwrap().vmrss.unwrap() as f64, cpu as f64 / 1e3]
    };
    daemon.bench("--ops 100 --connections 3");
    let (base, start, mut peers) = (usage(), Instant::now(), Vec::new());
    let [thousand, ten_thousand] = [1000, 10_000].map(|count| {
        peers.resize_with(count, || RawPeer::client(daemon.addr).stream);
        let each = [0, 1].map(|n| (usage()[n] - base[n]) / count as f64);
        println!(
            "{count} connections: {:.1} KiB and {:.0} µs of CPU each, after {:.1?}",
            each[0],
            each[1],
            start.elapsed()
        );
        each
    });
    assert!(ten_thousand[0] <= 16.0, "{ten_thousand:?}");
    assert!(
        (0..2).all(|n| ten_thousand[n] < 3.0 * thousand[n]),
        "{thousand:?}, then {ten_thousand:?}"
    );
    daemon.bench("--ops 1000");
    drop(peers);
    daemon.stop();
}
