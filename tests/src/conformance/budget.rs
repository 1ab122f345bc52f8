//! Cases for `ms_memory_budget`. One peer's slowness must never cost another peer.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use osd_net::{
    Connection, Counter, EntityAddr, EntityType, Error, Handler, Inbox, Message, Policy, SendError,
};
use osd_net_msgr::Workers;
use osd_net_msgr::runtime::BudgetView;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::numbered::{expect, message, send, stream};
use crate::rig::{Node, NodeBuilder, Rig};
use crate::wait::{until, with_timeout};

const MIB: usize = 1 << 20;
const BUDGET: usize = 16 * MIB;

/// The largest message that [`BUDGET`] allows.
const LARGE: usize = BUDGET / 4 - 8;

/// Returns a rig with workers of its own and this memory budget, as another process would have.
fn with_budget(rig: &Rig, bytes: usize) -> (Rig, BudgetView) {
    let workers = Workers::start(2, &[]).unwrap().with_memory_budget(bytes);
    (rig.clone().with_workers(workers.clone()), workers.budget())
}

/// Turns off the timeouts, so that a test cannot pass by waiting for one to free a stalled peer's
/// memory.
fn without_deadlines(builder: NodeBuilder<'_>) -> NodeBuilder<'_> {
    builder.set(|it| (it.handshake_timeout, it.frame_timeout, it.idle_timeout) = (DAY, DAY, DAY))
}

const DAY: Duration = Duration::from_secs(86_400);

/// Builds a client that reads one message, and the next only once that has left its inbox.
fn slow_reader(rig: &Rig) -> NodeBuilder<'_> {
    rig.client().policy(Policy::lossy_client().throttle(MIB, 1))
}

/// The first 2 MiB of payloads may share the worker's permanent chunks, so only later ones are
/// checked.
pub(super) async fn a_small_payload_keeps_no_read_buffer_alive(rig: &Rig) {
    let own_worker = rig.clone().with_workers(Workers::start(1, &[]).unwrap());
    let (_client, connection, server) = rig.pair(rig.client(), own_worker.osd(0)).await;
    let mut kept = Vec::new();
    for len in [30 << 10; 80].into_iter().chain([1, 4096, (32 << 10) - 1]) {
        send(&connection, 0..1, |_| len).await;
        kept.push(server.message().await.1);
    }
    for Message { front, data, .. } in kept.drain(80..) {
        let len = data.len();
        assert!(data.into_bytes().is_unique() && front.is_unique(), "{len} bytes");
    }
}

pub(super) async fn stalled_readers_are_dropped_and_the_others_are_served(rig: &Rig) {
    let (limited, budget) = with_budget(rig, BUDGET);
    let peak = Arc::new(Mutex::new(0));
    let seen = peak.clone();
    let server = without_deadlines(limited.osd(0)).inline(move |to: &Connection, it: Message| {
        _ = to.reply(message(it.tid, MIB));
        let mut peak = seen.lock();
        *peak = budget.droppable().max(*peak);
    });
    let (healthy, connection, server) = rig.pair(rig.client(), server).await;
    let mut stopped = Vec::new();
    for _ in 0..8 {
        stopped.push(slow_reader(rig).start());
        let connection = rig.connect(stopped.last().unwrap(), &server).await;
        (0..60).for_each(|n| _ = connection.try_send(message(n, 0)));
    }
    until("a stalled reader is dropped", || server.count(Counter::MemoryDrops) > 0);
    tokio::join!(send(&connection, 0..10, |_| 0), expect(&healthy, 0..10, |_| MIB));
    let peak = *peak.lock();
    assert!((BUDGET / 4..=BUDGET).contains(&peak), "the server held {peak} bytes");
}

/// The replies come from outside a handler, as from an embedder's own threads. Back-pressure cannot
/// slow those down.
pub(super) async fn past_the_budget_the_peer_that_holds_the_most_is_dropped(rig: &Rig) {
    let (limited, _) = with_budget(rig, 48 * MIB);
    let server = limited.osd(0).listen().await;
    let accept = async |client: &Node| {
        rig.connect(client, &server).await;
        server.event(|_| true).await.0
    };
    let (small, large) = (slow_reader(rig).start(), slow_reader(rig).start());
    let (to_small, to_large) = (accept(&small).await, accept(&large).await);
    (0..16).for_each(|n| to_small.reply(message(n, MIB)).unwrap());
    let refusal = (0..200).find_map(|n| to_large.reply(message(n, MIB)).err()).unwrap();
    assert!(
        matches!(
            refusal,
            SendError::Closed(_, Error::OverLimit { option: "ms_memory_budget", .. })
        ),
        "{refusal}"
    );
    expect(&small, 0..16, |_| MIB).await;
    assert_eq!(server.count(Counter::MemoryDrops), 1);
}

/// Passes messages to an inbox, and announces a reply of 1 MiB for each.
struct Announcing<H>(H);

impl<H: Handler> Handler for Announcing<H> {
    fn message(&self, connection: &Connection, message: Message) {
        self.0.message(connection, message);
    }

    fn reply_size(&self, _: &Message) -> Option<usize> {
        Some(MIB)
    }
}

/// The replies come from outside a handler, and would take the budget six times over.
pub(super) async fn announced_replies_wait_for_room_and_no_client_is_dropped(rig: &Rig) {
    let ((limited, budget), (queue, inbox)) = (with_budget(rig, BUDGET), Inbox::new());
    let mut server = limited.osd(0).inline(Announcing(queue)).listen().await;
    server.inbox = inbox;
    let clients: Vec<_> = (0..10).map(|_| rig.client().start()).collect();
    for client in &clients {
        send(&rig.connect(client, &server).await, 0..10, |_| 0).await;
    }
    until("each client waits", || server.count(Counter::MemoryWaits) >= 10);
    for _ in 0..100 {
        let (connection, request) = server.message().await;
        connection.reply(message(request.tid, MIB)).unwrap();
        // Besides the pool for replies, there are this reply and each waiting request's read buffer.
        assert!(budget.droppable() <= BUDGET * 5 / 8, "{}", budget.droppable());
    }
    for client in &clients {
        expect(client, 0..10, |_| MIB).await;
    }
    assert_eq!(server.count(Counter::MemoryDrops), 0);
}

/// The type of the messages that [`Writers`] send.
const WRITER_KIND: u16 = 0x7002;

/// Starts a server that checks and counts each writer's messages. A message's `version` is the
/// index of its writer. All other messages go to the inbox.
async fn server_for_writers(builder: NodeBuilder<'_>, received: Arc<Mutex<Vec<u64>>>) -> Node {
    let (queue, inbox) = Inbox::new();
    let builder = without_deadlines(builder).inline(move |from: &Connection, it: Message| {
        if it.kind != WRITER_KIND {
            return queue.message(from, it);
        }
        let next = &mut received.lock()[usize::from(it.version)];
        assert_eq!((it.tid, it.data), (*next, message(*next, LARGE).data));
        *next += 1;
    });
    let mut server = builder.listen().await;
    server.inbox = inbox;
    server
}

/// Clients in one process, which send large messages until they are told to finish.
struct Writers {
    workers: Workers,
    _clients: Vec<Node>,
    finish: tokio::sync::watch::Sender<bool>,
    /// Each task returns how many messages it sent.
    tasks: Vec<JoinHandle<u64>>,
}

impl Writers {
    const COUNT: usize = 4;

    async fn start(rig: &Rig, policy: Policy, server: &Node) -> Self {
        let workers = Workers::start(1, &[]).unwrap();
        let rig = rig.clone().with_workers(workers.clone());
        // All connect before any starts to send. Otherwise, in the emulated guest, the upgrade to
        // RDMA would miss its deadline.
        let (mut clients, mut connections) = (Vec::new(), Vec::new());
        for _ in 0..Self::COUNT {
            let builder = rig.client().policy(policy).set(|it| it.send_queue_bytes = 8 << 20);
            clients.push(without_deadlines(builder).start());
            connections.push(rig.connect(clients.last().unwrap(), server).await);
        }
        let finish = tokio::sync::watch::Sender::new(false);
        let flood = |(version, connection): (u16, Connection)| {
            let (finished, mut sent) = (finish.subscribe(), 0);
            tokio::spawn(async move {
                while !*finished.borrow() && sent < 10_000 {
                    let mut next = message(sent, LARGE);
                    (next.kind, next.version) = (WRITER_KIND, version);
                    let Ok(()) = connection.send(next).await else { break };
                    sent += 1;
                }
                sent
            })
        };
        let tasks = (0..).zip(connections).map(flood).collect();
        Self { workers, _clients: clients, finish, tasks }
    }

    /// Blocks the writers' worker, as SIGSTOP would, until the result is dropped.
    async fn freeze(&self) -> mpsc::Sender<()> {
        let ((resume, resumed), (frozen_tx, frozen)) =
            (mpsc::channel(), tokio::sync::oneshot::channel());
        self.workers.spawn(async move {
            frozen_tx.send(()).unwrap();
            _ = resumed.recv();
        });
        with_timeout("the writers freeze", frozen).await.unwrap();
        resume
    }

    async fn finish(&mut self) -> Vec<u64> {
        self.finish.send_replace(true);
        let mut counts = Vec::new();
        for task in self.tasks.drain(..) {
            counts.push(with_timeout("a writer ends", task).await.unwrap());
        }
        counts
    }
}

/// Freezes the writers in mid-stream, and checks that another client is served meanwhile. A freeze
/// may catch no writer far into a frame, so it is repeated until the server has dropped a link.
async fn stall_until_one_is_dropped(rig: &Rig, server: &Node, policy: Policy) -> Writers {
    let other = without_deadlines(rig.client().policy(policy)).start();
    let connection = rig.connect(&other, server).await;
    let writers = Writers::start(rig, policy, server).await;
    for _ in 0..50 {
        let waits = server.count(Counter::MemoryWaits);
        until("the writers compete for memory", || {
            server.count(Counter::MemoryWaits) > waits + 1 || server.count(Counter::MemoryDrops) > 0
        });
        let _frozen = writers.freeze().await;
        stream(&connection, server, 0..10, |_| 4096).await;
        stream(&connection, server, 0..2, |_| LARGE).await;
        if server.count(Counter::MemoryDrops) > 0 {
            assert_eq!(server.count(Counter::HandlerPanics), 0);
            return writers;
        }
    }
    panic!("no stalled writer was dropped");
}

pub(super) async fn stalled_writers_block_no_small_or_large_write(rig: &Rig) {
    let (limited, _) = with_budget(rig, BUDGET);
    let builder = limited.osd(0).policy(Policy::stateless_server().throttle(LARGE, 1));
    let server = server_for_writers(builder, Arc::new(vec![0; Writers::COUNT].into())).await;
    stall_until_one_is_dropped(rig, &server, Policy::lossy_client()).await.finish().await;
}

pub(super) async fn stalled_lossless_writers_lose_their_links_but_no_message(rig: &Rig) {
    let (limited, _) = with_budget(rig, BUDGET);
    let received = Arc::new(Mutex::new(vec![0; Writers::COUNT]));
    let builder = limited.osd(0).policy(Policy::stateful_server());
    let server = server_for_writers(builder, received.clone()).await;
    let mut writers = stall_until_one_is_dropped(rig, &server, Policy::lossless_client()).await;
    let sent = writers.finish().await;
    until("all messages arrive", || *received.lock() == sent);
    assert_eq!(server.count(Counter::Resets), 0);
}

pub(super) async fn large_writers_take_turns_and_none_is_dropped(rig: &Rig) {
    let (limited, _) = with_budget(rig, BUDGET);
    let received = Arc::new(Mutex::new(vec![0; Writers::COUNT]));
    let server = server_for_writers(limited.osd(0), received.clone()).await;
    let mut writers = Writers::start(rig, Policy::lossy_client(), &server).await;
    until("each writer is served while all compete", || {
        server.count(Counter::MemoryDrops) > 0
            || server.count(Counter::MemoryWaits) > 0 && received.lock().iter().all(|it| *it >= 2)
    });
    assert_eq!(server.count(Counter::MemoryDrops), 0);
    let sent = writers.finish().await;
    until("all messages arrive", || *received.lock() == sent);
}

pub(super) async fn queues_for_absent_peers_share_a_quarter_of_the_budget(rig: &Rig) {
    const LEN: usize = 100_000;
    let (limited, budget) = with_budget(rig, BUDGET);
    let peer = |rig: &Rig, id| rig.osd(id).policy(Policy::lossless_peer()).start();
    let (osd, present) =
        (peer(&limited, 0), rig.osd(1).policy(Policy::lossless_peer()).listen().await);
    let absent = rig.osd(2).listen().await;
    let socket = absent.addr().socket();
    absent.crash().await;

    let queues = (1..=20).map(|nonce| {
        let connection = osd.connection(EntityType::OSD, EntityAddr::new(socket, nonce));
        let taken = (0..).take_while(|n| connection.try_send(message(*n, LEN)).is_ok()).count();
        (connection, taken)
    });
    let (connections, taken): (Vec<_>, Vec<_>) = queues.unzip();
    // Each queue accepts at least one message, even when the send queues' quota is full.
    let total = taken.iter().sum::<usize>() * LEN;
    assert!(
        (BUDGET / 8..BUDGET / 4 + 20 * LEN).contains(&total) && !taken.contains(&0),
        "{taken:?}"
    );
    stream(&rig.connect(&osd, &present).await, &present, 0..20, |_| LEN).await;

    connections.iter().for_each(Connection::mark_down);
    until("the memory is back", || budget.queued() == 0);
}
