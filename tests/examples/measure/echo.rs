//! A closed loop of raw requests and replies between two rigs. No OSD code runs, so only the stack
//! is measured.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::{Connection, Message};
use osd_net_tests::rig::{Node, Rig};
use tokio::sync::Notify;

pub(crate) struct EchoLoop {
    state: Arc<State>,
    connection: Connection,
    _nodes: [Node; 2],
}

struct State {
    request: Message,
    unsent: AtomicI64,
    unanswered: AtomicI64,
    done: Notify,
}

/// Returns a message of the size of an MOSDOp that writes `len` bytes. With no data, it has the
/// size of the reply.
pub(crate) fn message(len: usize) -> Message {
    Message::new(42).with_front(Bytes::from_static(&[1; 200])).with_data(vec![2; len])
}

impl EchoLoop {
    pub(crate) async fn new(from: &Rig, to: &Rig, len: usize) -> Self {
        let (unsent, unanswered, done) = Default::default();
        let state = Arc::new(State { request: message(len), unsent, unanswered, done });
        let (ours, reply) = (state.clone(), message(0));
        let client = from.client().inline(move |connection: &Connection, _| {
            ours.send(connection);
            if ours.unanswered.fetch_sub(1, Ordering::Relaxed) == 1 {
                ours.done.notify_one();
            }
        });
        let server =
            to.osd(0).inline(move |connection: &Connection, _| _ = connection.reply(reply.clone()));
        let (client, connection, server) = from.pair(client, server).await;
        Self { state, connection, _nodes: [client, server] }
    }

    /// Exchanges `count` requests and replies with `depth` in flight, and returns how long that
    /// took.
    pub(crate) async fn run(&self, count: i64, depth: usize) -> Duration {
        let began = Instant::now();
        [&self.state.unsent, &self.state.unanswered]
            .iter()
            .for_each(|it| it.store(count, Ordering::Relaxed));
        (0..depth).for_each(|_| self.state.send(&self.connection));
        self.state.done.notified().await;
        began.elapsed()
    }
}

impl State {
    fn send(&self, connection: &Connection) {
        if self.unsent.fetch_sub(1, Ordering::Relaxed) > 0 {
            connection.try_send(self.request.clone()).unwrap();
        }
    }
}
