//! That one client's work, or one peer's silence, holds up no other client and no heartbeat.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Request, Requests};
use osd_net::{Config, Connection, Message, Network};
use osd_net_msgr::Workers;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::numbered::message;
use osd_net_tests::raw_peer::RawPeer;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use parking_lot::Mutex;
use rustix::process::Signal;

const MIB: u64 = 1 << 20;

fn call(client: &mut RawPeer, op: OsdOp) -> OsdOpReply {
    client.send_all([op.encode()]);
    let frame = client.reply();
    let mut reply =
        Message::new(OsdOpReply::KIND).with_front(frame.head[1].clone()).with_data(frame.data);
    reply.version = 8;
    OsdOpReply::decode(reply).unwrap()
}

fn on_object(operations: impl IntoIterator<Item = Operation>) -> OsdOp {
    OsdOp::with_operations(1, "object", operations)
}

#[tokio::test]
async fn a_light_client_is_served_between_the_heavy_requests_of_others() {
    let rig = Rig::posix("127.0.0.1").with_workers(Workers::start(1, &[]).unwrap());
    let heavy_done = Arc::new(AtomicU64::new(0));
    let (light, light_served_after) =
        (Arc::new(Mutex::new(None::<RawPeer>)), Arc::new(Mutex::new(None)));
    let (sender, seen, done) = (light.clone(), light_served_after.clone(), heavy_done.clone());
    let server = rig.osd(0).inline(move |_: &Connection, it: Message| {
        if it.tid == 999 {
            return *seen.lock() = Some(done.load(Ordering::SeqCst));
        }
        // The light request arrives while the worker is in the middle of the heavy ones.
        if done.fetch_add(1, Ordering::SeqCst) == 100 {
            sender.lock().as_mut().unwrap().send_all([message(999, 0)]);
        }
        let began = Instant::now();
        while began.elapsed() < Duration::from_millis(3) {}
    });
    let server = server.listen().await;
    *light.lock() = Some(RawPeer::client(server.addr()));
    let mut heavy: Vec<_> = (0..10).map(|_| RawPeer::client(server.addr())).collect();
    heavy.iter_mut().for_each(|it| it.send_all((0..30).map(|n| message(n, 0))));
    until("all requests are served", || heavy_done.load(Ordering::SeqCst) == 300);
    let served_after = *light_served_after.lock();
    assert!(matches!(served_after, Some(101..=103)), "{served_after:?}");
}

#[tokio::test]
async fn heartbeats_go_on_while_the_store_works_and_stop_when_it_hangs() {
    for (timeout, is_hang) in [("86400", false), ("0.5", true)] {
        let mut config = Config::new();
        config.set("ms_async_op_threads", "1").unwrap();
        config.set("osd_op_thread_timeout", timeout).unwrap();
        let builder = Network::new(&config).unwrap().osd(0);
        let ((entered, has_entered), (_release, released)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let released = Mutex::new(released);
        let clients = Requests::new(&builder.handle(), move |request: Request| {
            entered.send(()).unwrap();
            let _ = released.lock().recv();
            request.fail(Errno::IO);
        });
        let osd = builder.start(clients, ()).await.unwrap();
        let (addr, release) = (osd.addrs().public, _release);
        let peer = Daemon::start(&format!(
            "-i 1 --peer 0={addr} --osd-heartbeat-interval 0.05 --osd-heartbeat-grace 3"
        ));
        until("the OSD is up", || peer.peer(0)["state"] == "up");
        let mut client = RawPeer::client(addr);
        client.send_all([on_object([Operation::Stat]).encode()]);
        has_entered.recv().unwrap();
        let replies = || {
            peer.admin("perf dump")["AsyncMessenger::Type-osd_ping"]["recv_messages"]
                .as_u64()
                .unwrap()
        };
        let before = replies();
        until("the peer has heard enough", || {
            peer.peer(0)["state"] == "down" || !is_hang && replies() > before + 200
        });
        assert_eq!(peer.peer(0)["state"] == "down", is_hang);
        drop(release);
        until("the OSD is up again", || peer.peer(0)["state"] == "up");
    }
}

#[test]
fn a_frozen_replica_holds_up_no_read() {
    let replica = Daemon::start("-i 1");
    let primary = Daemon::start(&format!(
        "-i 0 --peer 1={} --replicas 1 --osd-heartbeat-grace 86400",
        replica.addr
    ));
    until("the replica is up", || primary.peer(1)["state"] == "up");
    let (mut reader, mut writer) = (RawPeer::client(primary.addr), RawPeer::client(primary.addr));
    call(&mut reader, on_object([Operation::write_full("x")])).result().unwrap();
    replica.process.signal(Signal::STOP);
    // These are more than the replica's send queue takes.
    let data = Bytes::from(vec![1; 4 << 20]);
    (0..30).for_each(|_| {
        writer.send_all([
            OsdOp::with_operations(1, "other", [Operation::write_full(data.clone())]).encode()
        ])
    });
    let requests =
        || primary.admin("perf dump")["AsyncMessenger::Type-osd_op"]["recv_messages"].clone();
    until("the writes have arrived", || requests() == 31);
    assert_eq!(
        call(&mut reader, on_object([Operation::read(0, 0)])).into_data().unwrap().to_vec(),
        b"x"
    );
    // A write that had timed out would have its answer by now.
    writer.stream.set_nonblocking(true).unwrap();
    assert!(writer.stream.peek(&mut [0]).is_err(), "the read has waited for the writes");
    replica.process.signal(Signal::CONT);
}

#[test]
fn a_request_with_too_many_keys_is_refused_before_they_are_decoded() {
    let daemon = Daemon::start("");
    let mut client = RawPeer::client(daemon.addr);
    let removal = |count: u32| {
        let data = [&count.to_le_bytes()[..], &vec![0; 4 * count as usize]].concat().into();
        Operation::Other { code: 0x2218, arguments: [0; 28], data }
    };
    let mut outcome = |counts: &[u32]| {
        let removals = counts.iter().map(|count| removal(*count));
        call(&mut client, on_object([Operation::write_full("x")].into_iter().chain(removals)))
            .result()
    };
    assert_eq!(outcome(&[1 << 20]), Ok(()));
    assert_eq!(outcome(&[1 << 20, 1]), Err(Errno::MESSAGE_TOO_LONG));
    assert_eq!(outcome(&[20_000_000]), Err(Errno::MESSAGE_TOO_LONG));
    assert!(daemon.proc().status().unwrap().vmhwm.unwrap() >> 10 < 300);
}

/// Each of these requests would move terabytes if its operations went on after the first had failed.
#[test]
fn operations_that_may_fail_count_towards_the_limit_on_a_requests_work() {
    let daemon = Daemon::start("");
    let mut client = RawPeer::client(daemon.addr);
    let fill = Operation::WriteSame { offset: 0, len: 128 * MIB, pattern: "abcd".into() };
    let number = Operation::SetXattr { name: "n".into(), value: vec![b'0'; 64 << 20].into() };
    call(&mut client, on_object([fill.clone(), number])).result().unwrap();
    let comparison = osd_net::osd::Comparison::Less;
    let compare = Operation::CompareXattr {
        name: "n".into(),
        comparison,
        value: vec![1; 8].into(),
        as_number: true,
    };
    let read = |n: u64| Operation::read(n % 512 * (256 << 10) + 1, 250 << 10);
    let truncate = |n: u64| Operation::Truncate { size: 128 * MIB - n, truncation: None };
    let kinds: [&dyn Fn(u64) -> Operation; 4] =
        [&|_| fill.clone(), &|_| compare.clone(), &read, &truncate];
    for kind in kinds {
        let may_fail = |op: OsdOp, index| op.with_operation_flags(index, 2);
        let request =
            (0..60_000).fold(on_object((0..60_000).map(kind).chain([Operation::Stat])), may_fail);
        assert_eq!(call(&mut client, request).result(), Err(Errno::TOO_LARGE));
    }
}
