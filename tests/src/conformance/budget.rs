//! `ms_memory_budget`, and that no peer's slowness is paid for by another.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use osd_net::{
    Connection, Counter, EntityAddr, EntityType, Error, Handler, Inbox, Message, Policy, SendError,
};
use osd_net_msgr::Workers;
use osd_net_msgr::driver::BudgetView;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::numbered::{expect, message, send, stream};
use crate::rig::{Node, Plan, Rig};
use crate::wait::{soon, until};

const MIB: usize = 1 << 20;
const BUDGET: usize = 16 * MIB;

/// The largest message that [`BUDGET`] allows.
const LARGE: usize = BUDGET / 4 - 8;

/// Another process, with this budget.
fn with_budget(rig: &Rig, bytes: usize) -> (Rig, BudgetView) {
    let workers = Workers::start(2, &[]).unwrap().with_memory_budget(bytes);
    (rig.clone().with_workers(workers.clone()), workers.budget())
}

/// No deadline frees what a stalled peer holds, so a test that passes has waited for none.
fn without_deadlines(plan: Plan<'_>) -> Plan<'_> {
    plan.set(|it| (it.handshake_timeout, it.frame_timeout, it.idle_timeout) = (DAY, DAY, DAY))
}

const DAY: Duration = Duration::from_secs(86_400);

/// A client that reads one message, and the next only once that has left its inbox.
fn slow_reader(rig: &Rig) -> Plan<'_> {
    rig.client().policy(Policy::lossy_client().throttle(MIB, 1))
}

/// The first 2 MiB may lie in the worker's permanent chunks.
pub async fn a_small_payload_keeps_no_read_buffer_alive(rig: &Rig) {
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

pub async fn readers_that_stop_are_dropped_and_the_others_are_served(rig: &Rig) {
    let (tight, budget) = with_budget(rig, BUDGET);
    let most = Arc::new(Mutex::new(0));
    let seen = most.clone();
    let server = without_deadlines(tight.osd(0)).inline(move |to: &Connection, it: Message| {
        _ = to.reply(message(it.tid, MIB));
        let mut most = seen.lock();
        *most = budget.droppable().max(*most);
    });
    let (healthy, connection, server) = rig.pair(rig.client(), server).await;
    let mut stopped = Vec::new();
    for _ in 0..8 {
        stopped.push(slow_reader(rig).start());
        let connection = rig.connect(stopped.last().unwrap(), &server).await;
        (0..60).for_each(|n| _ = connection.try_send(message(n, 0)));
    }
    until("one is dropped", || server.count(Counter::MemoryDrops) > 0);
    tokio::join!(send(&connection, 0..10, |_| 0), expect(&healthy, 0..10, |_| MIB));
    let most = *most.lock();
    assert!((BUDGET / 4..=BUDGET).contains(&most), "it held {most} bytes");
}

/// An embedder's own threads can reply at any time, so no back-pressure holds these.
pub async fn past_the_budget_the_peer_that_holds_the_most_is_dropped(rig: &Rig) {
    let (tight, _) = with_budget(rig, 48 * MIB);
    let server = tight.osd(0).listen().await;
    let accept = async |client: &Node| {
        rig.connect(client, &server).await;
        server.event(|_| true).await.0
    };
    let (modest, greedy) = (slow_reader(rig).start(), slow_reader(rig).start());
    let (to_modest, to_greedy) = (accept(&modest).await, accept(&greedy).await);
    (0..16).for_each(|n| to_modest.reply(message(n, MIB)).unwrap());
    let refusal = (0..200).find_map(|n| to_greedy.reply(message(n, MIB)).err()).unwrap();
    assert!(
        matches!(
            refusal,
            SendError::Closed(_, Error::OverLimit { option: "ms_memory_budget", .. })
        ),
        "{refusal}"
    );
    expect(&modest, 0..16, |_| MIB).await;
    assert_eq!(server.count(Counter::MemoryDrops), 1);
}

/// The type of the messages that [`Writers`] send.
const FLOOD: u16 = 0x7002;

/// A server that checks the numbers of each writer's messages, and queues all other messages.
async fn server_for_writers(plan: Plan<'_>, received: Arc<Mutex<Vec<u64>>>) -> Node {
    let (queue, inbox) = Inbox::new();
    let plan = without_deadlines(plan).inline(move |from: &Connection, it: Message| {
        if it.kind != FLOOD {
            return queue.message(from, it);
        }
        let next = &mut received.lock()[usize::from(it.version)];
        assert_eq!((it.tid, it.data), (*next, message(*next, LARGE).data));
        *next += 1;
    });
    let mut server = plan.listen().await;
    server.inbox = inbox;
    server
}

/// Clients in one process, which send large messages until they are told to finish.
struct Writers {
    workers: Workers,
    _clients: Vec<Node>,
    finish: tokio::sync::watch::Sender<bool>,
    /// Each gives how many messages it sent.
    tasks: Vec<JoinHandle<u64>>,
}

impl Writers {
    const COUNT: usize = 4;

    async fn start(rig: &Rig, policy: Policy, server: &Node) -> Self {
        let workers = Workers::start(1, &[]).unwrap();
        let rig = rig.clone().with_workers(workers.clone());
        // All connect before any floods, or an emulated guest would miss the move to RDMA's deadline.
        let (mut clients, mut connections) = (Vec::new(), Vec::new());
        for _ in 0..Self::COUNT {
            let plan = rig.client().policy(policy).set(|it| it.send_queue_bytes = 8 << 20);
            clients.push(without_deadlines(plan).start());
            connections.push(rig.connect(clients.last().unwrap(), server).await);
        }
        let finish = tokio::sync::watch::Sender::new(false);
        let flood = |(version, connection): (u16, Connection)| {
            let (finished, mut sent) = (finish.subscribe(), 0);
            tokio::spawn(async move {
                while !*finished.borrow() && sent < 10_000 {
                    let mut next = message(sent, LARGE);
                    (next.kind, next.version) = (FLOOD, version);
                    let Ok(()) = connection.send(next).await else { break };
                    sent += 1;
                }
                sent
            })
        };
        let tasks = (0..).zip(connections).map(flood).collect();
        Self { workers, _clients: clients, finish, tasks }
    }

    /// Stops their worker as SIGSTOP would, until the result is dropped.
    async fn freeze(&self) -> mpsc::Sender<()> {
        let ((thaw, thawed), (tell, frozen)) = (mpsc::channel(), tokio::sync::oneshot::channel());
        self.workers.spawn(async move {
            tell.send(()).unwrap();
            _ = thawed.recv();
        });
        soon("they freeze", frozen).await.unwrap();
        thaw
    }

    async fn finish(&mut self) -> Vec<u64> {
        self.finish.send_replace(true);
        let mut counts = Vec::new();
        for task in self.tasks.drain(..) {
            counts.push(soon("a writer ends", task).await.unwrap());
        }
        counts
    }
}

/// Freezes the writers in mid-stream, and has another client served meanwhile. A freeze may catch
/// none of them deep in a frame, so it is repeated until one has cost a link.
async fn stall_until_one_pays(rig: &Rig, server: &Node, policy: Policy) -> Writers {
    let other = without_deadlines(rig.client().policy(policy)).start();
    let connection = rig.connect(&other, server).await;
    let writers = Writers::start(rig, policy, server).await;
    for _ in 0..50 {
        let waits = server.count(Counter::MemoryWaits);
        until("they compete for memory", || {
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

pub async fn writers_that_stop_hold_up_no_small_or_large_write(rig: &Rig) {
    let (tight, _) = with_budget(rig, BUDGET);
    let plan = tight.osd(0).policy(Policy::stateless_server().throttle(LARGE, 1));
    let server = server_for_writers(plan, Arc::new(vec![0; Writers::COUNT].into())).await;
    stall_until_one_pays(rig, &server, Policy::lossy_client()).await.finish().await;
}

pub async fn lossless_writers_that_stop_lose_their_links_and_no_message(rig: &Rig) {
    let (tight, _) = with_budget(rig, BUDGET);
    let received = Arc::new(Mutex::new(vec![0; Writers::COUNT]));
    let plan = tight.osd(0).policy(Policy::stateful_server());
    let server = server_for_writers(plan, received.clone()).await;
    let mut writers = stall_until_one_pays(rig, &server, Policy::lossless_client()).await;
    let sent = writers.finish().await;
    until("all arrive", || *received.lock() == sent);
    assert_eq!(server.count(Counter::Resets), 0);
}

pub async fn large_writers_take_turns_and_none_is_dropped(rig: &Rig) {
    let (tight, _) = with_budget(rig, BUDGET);
    let received = Arc::new(Mutex::new(vec![0; Writers::COUNT]));
    let server = server_for_writers(tight.osd(0), received.clone()).await;
    let mut writers = Writers::start(rig, Policy::lossy_client(), &server).await;
    until("each is served while all compete", || {
        server.count(Counter::MemoryDrops) > 0
            || server.count(Counter::MemoryWaits) > 0 && received.lock().iter().all(|it| *it >= 2)
    });
    assert_eq!(server.count(Counter::MemoryDrops), 0);
    let sent = writers.finish().await;
    until("all arrive", || *received.lock() == sent);
}

pub async fn queues_for_absent_peers_share_half_the_budget(rig: &Rig) {
    const LEN: usize = 100_000;
    let (tight, budget) = with_budget(rig, BUDGET);
    let peer = |rig: &Rig, id| rig.osd(id).policy(Policy::lossless_peer()).start();
    let (osd, present) =
        (peer(&tight, 0), rig.osd(1).policy(Policy::lossless_peer()).listen().await);
    let absent = rig.osd(2).listen().await;
    let socket = absent.addr().socket();
    absent.crash().await;

    let queues = (1..=20).map(|nonce| {
        let connection = osd.connection(EntityType::OSD, EntityAddr::new(socket, nonce));
        let taken = (0..).take_while(|n| connection.try_send(message(*n, LEN)).is_ok()).count();
        (connection, taken)
    });
    let (connections, taken): (Vec<_>, Vec<_>) = queues.unzip();
    // Each takes at least one message.
    let total = taken.iter().sum::<usize>() * LEN;
    assert!(
        (BUDGET / 4..BUDGET / 2 + 20 * LEN).contains(&total) && !taken.contains(&0),
        "{taken:?}"
    );
    stream(&rig.connect(&osd, &present).await, &present, 0..20, |_| LEN).await;

    connections.iter().for_each(Connection::mark_down);
    until("the memory is back", || budget.queued() == 0);
}
