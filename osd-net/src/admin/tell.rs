//! Answers `ceph tell`, which sends admin commands through the public messenger.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::commands::{CommandTable, MAX_REQUEST_BYTES};
use crate::clients::{client_ip, parse_capabilities};
use crate::messages::{Command, Errno};
use crate::{Connection, Event, Handler, Message, SendError};

/// This many commands run at once. Later ones wait in the queue.
const MAX_RUNNING: usize = 128;

/// A command that waits for the admin thread, and the connection to answer on.
pub(crate) type Told = (Connection, Command);

/// Wraps the embedder's handler on the public messenger, and takes each `MCommand` from it.
pub(crate) struct TellResponder<H> {
    inner: H,
    /// This is `None` on a standalone OSD, whose embedder gets every message.
    queue: Option<mpsc::Sender<Told>>,
}

impl<H> TellResponder<H> {
    pub(crate) fn new(inner: H, queue: Option<mpsc::Sender<Told>>) -> Self {
        Self { inner, queue }
    }
}

impl<H: Handler> Handler for TellResponder<H> {
    #[inline]
    fn message(&self, connection: &Connection, message: Message) {
        match &self.queue {
            Some(queue) if message.kind == Command::KIND => enqueue(queue, connection, &message),
            _ => self.inner.message(connection, message),
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.inner.event(connection, event);
    }
}

fn enqueue(queue: &mpsc::Sender<Told>, connection: &Connection, message: &Message) {
    let is_small = message.front.len() as u64 <= MAX_REQUEST_BYTES;
    let Some(Ok(command)) = is_small.then(|| Command::decode(message)) else {
        return connection.mark_down();
    };
    // Only monitors assign global ids, and only their tickets count in a cluster.
    let is_allowed = connection.principal().is_none_or(|it| {
        it.global_id() != 0 && parse_capabilities(&it).allow_everything(client_ip(connection))
    });
    let (errno, why) = match queue.try_reserve() {
        _ if !is_allowed => (Errno::NOT_PERMITTED, "this needs a key with the osd caps `allow *`"),
        Ok(place) => return place.send((connection.clone(), command)),
        Err(_) => (Errno::BUSY, "too many commands are waiting"),
    };
    let _ = connection.reply(command.reply(Err((errno, why.into()))));
}

/// Runs on the admin thread until the queue closes.
pub(super) async fn answer_all(mut queue: mpsc::Receiver<Told>, commands: Arc<CommandTable>) {
    let mut running = JoinSet::new();
    while let Some((connection, command)) = queue.recv().await {
        while running.try_join_next().is_some() {}
        if running.len() >= MAX_RUNNING {
            running.join_next().await;
        }
        running.spawn(answer(connection, command, commands.clone()));
    }
}

async fn answer(connection: Connection, command: Command, commands: Arc<CommandTable>) {
    let outcome = commands.try_run(command.json.as_bytes()).await;
    let outcome =
        outcome.map(|output| format!("{output:#}\n")).map_err(|why| (Errno::INVALID, why));
    if let Err(error @ SendError::TooLarge(_)) = connection.reply(command.reply(outcome)) {
        let _ = connection.reply(command.reply(Err((Errno::TOO_LARGE, error.to_string()))));
    }
}
