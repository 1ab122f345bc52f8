//! How bytes move, as the device's and the stack's counters tell it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use osd_net::{Connection, EntityType, Message, Payload, Transport};
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::numbered::{KIND, expect, message, random_bytes, send, stream};
use osd_net_tests::rig::Rig;
use osd_net_tests::spy::{Spy, Trick};
use osd_net_tests::wait::{soon, until};

use crate::{RXE0, RXE1, daemons, rig};

const MIB: usize = 1 << 20;

/// A preamble, a header with its checksum, and an epilogue.
const FRAMING: u64 = 32 + 41 + 4 + 13;

fn thread_names() -> Vec<String> {
    let tasks = procfs::process::Process::myself().unwrap().tasks().unwrap();
    tasks.filter_map(|task| Some(task.ok()?.stat().ok()?.comm)).collect()
}

fn count_named(prefix: &str) -> usize {
    thread_names().iter().filter(|name| name.starts_with(prefix)).count()
}

pub async fn payloads_from_the_pool_are_never_copied() {
    let rig = rig(RXE0);
    let (client, connection, _server) = rig.pair(rig.client(), rig.osd(0).echo()).await;
    let before = rig.device();
    for n in 0..8 {
        let (mut buffer, content) = (connection.buffer(MIB), random_bytes(n, MIB));
        assert!(buffer.is_registered());
        buffer.copy_from_slice(&content);
        connection.send(Message::new(KIND).with_data(buffer)).await.unwrap();
        assert_eq!(client.message().await.1.data, Payload::from(content));
    }
    let grown = |stat| rig.device().stat(stat) - before.stat(stat);
    // There and back, with the framing copied into a SEND and out of it each way.
    assert_eq!([Stat::BulkBytesCopied, Stat::SendBytesCopied].map(grown), [0, 8 * 4 * FRAMING]);
    assert_eq!([Stat::WindowBinds, Stat::Reads].map(grown), [16, 16]);

    stream(&connection, &client, 0..1, |_| MIB).await;
    assert_eq!(grown(Stat::BulkBytesCopied), MIB as u64, "other memory costs one copy");
}

pub async fn small_messages_share_doorbells_and_completions() {
    let (from, to) = (rig(RXE0), rig(RXE0));
    let (_client, connection, server) = from.pair(from.client(), to.osd(0)).await;
    stream(&connection, &server, 0..2000, |_| 1000).await;
    let [sends, doorbells, completions] =
        [Stat::Sends, Stat::Doorbells, Stat::SendCompletions].map(|it| from.device().stat(it));
    assert!(sends < 1000 && doorbells < sends && completions * 8 < sends, "{:?}", from.device());
}

pub async fn a_read_with_a_revoked_key_fails() {
    let spy = Spy::default();
    let (sender, reader) = (rig(RXE0), Rig::rdma(RXE0, spy.clone(), Settings::default()));
    let (_client, connection, server) = sender.pair(sender.client(), reader.osd(0)).await;
    send(&connection, 0..1, |_| MIB).await;
    let (accepted, _) = server.message().await;
    until("the window is revoked", || sender.device().bulk_bytes_in_use == 0);

    spy.play(Trick::ReadAgain);
    accepted.send(message(0, 10)).await.unwrap();
    let reason = soon("it fails", accepted.closed()).await.to_string();
    assert!(reason.contains("refused access to its memory"), "{reason}");
}

pub async fn a_flood_on_one_device_does_not_starve_another() {
    let public = rig(RXE0);
    let cluster = public.on(RXE1);
    let sink = public.osd(0).inline(|_: &Connection, _| ());
    let (_flooder, flood, _sink) =
        public.pair(public.client().set(|it| it.send_queue_bytes = 1 << 20), sink).await;
    let (client, quiet, _server) = cluster.pair(cluster.client(), cluster.osd(0).echo()).await;
    assert_eq!((public.devices().len(), count_named("rdma-polling")), (2, 1));

    let flooding = tokio::spawn(async move { send(&flood, 0..1_000_000, |_| 8000).await });
    let received = || public.device().stat(Stat::ReceiveCompletions);
    until("the flood is on", || received() > 200);
    let before = received();
    for n in 0..50 {
        stream(&quiet, &client, n..n + 1, |_| 100).await;
    }
    assert!(
        !flooding.is_finished() && received() > before,
        "the flood must have gone on throughout"
    );
    flooding.abort();
}

pub async fn a_worker_that_starts_the_poller_does_not_lend_it_its_name() {
    let (daemon, rig) = (Daemon::start(&daemons::flags(RXE0)), rig(RXE0));
    let client = rig.client().start();
    assert_eq!(count_named("rdma-"), 0, "the dispatcher starts on first use");
    assert_eq!(
        client.connect(EntityType::OSD, daemon.addr).await.unwrap().transport(),
        Transport::Rdma
    );
    assert!(
        thread_names().contains(&"rdma-polling".into()) && count_named("msgr-worker-") == 2,
        "{:?}",
        thread_names()
    );
    drop((client, rig));
    until("the kernel has reaped them", || count_named("rdma-") + count_named("msgr-worker-") == 0);
}

pub async fn running_children_does_not_disturb_transfers() {
    osd_net::before_fork().unwrap();
    let rig = rig(RXE0);
    let (client, connection, _server) = rig.pair(rig.client(), rig.osd(0).echo()).await;
    let len = |n| [3000, 200_000][n as usize % 2];
    for _ in 0..5 {
        send(&connection, 0..10, len).await;
        // Setting a user makes the standard library use a real `fork`.
        assert!(Command::new("true").uid(65534).status().unwrap().success());
        expect(&client, 0..10, len).await;
    }
}
