//! Cases for the way from the wire to a disk: where payloads lie, and on which worker they are handled.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use osd_net::{Connection, EntityName, Event, Handler, Message, Mode, Payload, Policy, Worker};
use osd_net_msgr::auth::AuthConfig;
use osd_net_msgr::wire::crc32c;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::keys;
use crate::numbered::{expect, message, send};
use crate::rig::Rig;
use crate::wait::{until, with_timeout};

const BLOCK: usize = Payload::BLOCK_LEN;

pub(super) async fn long_payloads_arrive_aligned_with_their_block_checksums(rig: &Rig) {
    let server = rig.osd(0).set(|it| it.placement.block_checksums = true);
    let (_client, connection, server) = rig.pair(rig.client(), server).await;
    let sizes = [32 << 10, 100, 40_000, 64 << 10, 9000, (1 << 20) + 5, 3 << 20];
    let cases = [0, 512, 0xffff].into_iter().flat_map(|offset| sizes.map(|len| (len, offset)));
    for (n, (len, offset)) in (0..).zip(cases) {
        let mut sent = message(n, len);
        sent.data_offset = offset;
        connection.send(sent.clone()).await.unwrap();
        let (received, offset) = (server.message().await.1, u64::from(offset));
        assert_eq!(received, sent);
        assert!(len < 32 << 10 || received.data.is_aligned(offset), "{len} at {offset}");
        let bytes = sent.data.to_vec();
        let (first, rest) = bytes.split_at(len.min(BLOCK - offset as usize % BLOCK));
        let sums = std::iter::once(first).chain(rest.chunks(BLOCK)).map(|it| crc32c(!0, it));
        assert_eq!(received.data.block_checksums(offset), Vec::from_iter(sums));
    }
}

/// Memory of the embedder's, which is listed for as long as it is lent.
struct Lent(Vec<u8>, Arc<Mutex<Vec<std::ops::Range<usize>>>>);

impl Lent {
    fn addresses(&self) -> std::ops::Range<usize> {
        self.0.as_ptr().addr()..self.0.as_ptr().addr() + self.0.len()
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.lock().retain(|other| *other != self.addresses());
    }
}

pub(super) async fn only_an_authenticated_peer_gets_lent_memory_and_all_of_it_returns(rig: &Rig) {
    for mode in [None, Some(Mode::Crc), Some(Mode::Secure)] {
        let auth = |name| {
            mode.map_or_else(AuthConfig::default, |mode| {
                let (client_modes, service_modes) = (vec![mode], vec![mode]);
                AuthConfig { client_modes, service_modes, ..keys::secure(name) }
            })
        };
        let lent = Arc::new(Mutex::new(Vec::new()));
        let list = lent.clone();
        let server = rig.osd(0).set(|it| {
            it.auth = auth(EntityName::osd(0));
            it.placement.lend_with(move |_| {
                let buffer = Lent(vec![0; 100_000], list.clone());
                list.lock().push(buffer.addresses());
                Some(buffer)
            });
        });
        let client = rig.client().set(|it| it.auth = auth(EntityName::client(7)));
        let (client, connection, server) = rig.pair(client, server).await;
        for (n, len) in (0..).zip([40_000, 1 << 20]) {
            connection.send(message(n, len)).await.unwrap();
            let (back, received) = server.message().await;
            let is_lent = |at: usize| lent.lock().iter().any(|range| range.contains(&at));
            assert!(received.data.chunks().all(|it| is_lent(it.as_ptr().addr()) == mode.is_some()));
            assert!(received.data.is_aligned(0));
            back.reply(received).unwrap();
            expect(&client, n..n + 1, |_| len).await;
        }
        until("all lent memory has returned", || lent.lock().is_empty());
    }
}

pub(super) async fn the_throttle_counts_a_lent_buffer_that_is_far_too_long(rig: &Rig) {
    let rig = rig.clone().with_auth(keys::secure);
    let server = rig.osd(0).policy(Policy::stateless_server().throttle(8 << 20, 1000));
    let server = server.set(|it| it.placement.lend_with(|_| Some(vec![0; 1 << 20])));
    let (_client, connection, server) = rig.pair(rig.client(), server).await;
    send(&connection, 0..20, |_| 40_000).await;
    until("the client waits", || server.count(osd_net::Counter::ThrottleWaits) > 0);
    expect(&server, 0..20, |_| 40_000).await;
}

/// Moves its connection to the next worker after every third message, and reports on which thread each has come.
struct Wanderer {
    workers: Vec<Worker>,
    seen: mpsc::UnboundedSender<(u64, std::thread::ThreadId)>,
}

impl Handler for Wanderer {
    fn message(&self, connection: &Connection, message: Message) {
        let _ = self.seen.send((message.tid, std::thread::current().id()));
        let next = (1 + (message.tid + 1) / 3) as usize % self.workers.len();
        connection.set_worker(Some(&self.workers[next]));
        connection.reply(message).unwrap();
    }

    fn event(&self, connection: &Connection, event: Event) {
        if matches!(event, Event::Accepted) {
            connection.set_worker(Some(&self.workers[1]));
        }
    }
}

pub(super) async fn a_connection_moves_between_workers_and_loses_nothing(rig: &Rig) {
    let (workers, (seen, mut reports)) = (rig.workers().to_vec(), mpsc::unbounded_channel());
    let mut threads = Vec::new();
    for worker in &workers {
        threads.push(worker.spawn(async { std::thread::current().id() }).await.unwrap());
    }
    let server = rig.osd(0).inline(Wanderer { workers, seen });
    let (client, connection, _server) = rig.pair(rig.client(), server).await;
    let len = |n| [0, 5000, 100_000, 300_000][n as usize % 4];
    let send_and_move = async {
        for n in 0..60 {
            connection.set_worker(Some(&rig.workers()[n as usize % 2]));
            send(&connection, n..n + 1, len).await;
        }
    };
    tokio::join!(send_and_move, expect(&client, 0..60, len));
    for n in 0..60 {
        assert_eq!(reports.recv().await, Some((n, threads[(1 + n as usize / 3) % 2])));
    }
}

pub(super) async fn a_handler_runs_a_future_that_stays_on_its_worker(rig: &Rig) {
    let server = rig.osd(0).inline(|connection: &Connection, message: Message| {
        let (connection, thread) = (connection.clone(), Rc::new(Cell::new(None)));
        thread.set(Some(std::thread::current().id()));
        osd_net::spawn_local(async move {
            let on_worker = connection.worker().spawn(async { std::thread::current().id() });
            if on_worker.await.ok() == thread.get() {
                connection.reply(message).unwrap();
            }
        });
    });
    let (client, connection, _server) = rig.pair(rig.client(), server).await;
    send(&connection, 0..1, |_| 10).await;
    with_timeout("the future replies", expect(&client, 0..1, |_| 10)).await;
}
