//! Runs the admin commands that `ceph tell` sends through a messenger.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::commands::{CommandTable, reason_for_no_effect};
use crate::rados::{Command, Errno};
use crate::{Connection, SendError};

/// This many commands run at once, and as many more may wait.
const MAX_RUNNING: usize = 128;

/// A command that waits for the admin thread, and the connection to answer on.
type Told = (Connection, Command);

/// Passes commands from a worker to the admin thread.
#[derive(Clone)]
pub(crate) struct TellQueue(mpsc::Sender<Told>);

impl TellQueue {
    /// Returns the queue, and the task that runs its commands.
    pub(super) fn new(commands: Arc<CommandTable>) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = mpsc::channel(MAX_RUNNING);
        (Self(sender), answer_all(receiver, commands))
    }

    /// Has a command run and answered. The caller must have checked that its client may send it.
    pub(crate) fn push(&self, connection: &Connection, command: Command) {
        match self.0.try_reserve() {
            Ok(place) => place.send((connection.clone(), command)),
            Err(_) => {
                _ = connection.reply(command.refusal(Errno::BUSY, "too many commands are waiting"))
            }
        }
    }
}

/// Runs on the admin thread until the queue closes.
async fn answer_all(mut queue: mpsc::Receiver<Told>, commands: Arc<CommandTable>) {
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
    let reply = match commands.try_run(command.json.as_bytes(), command.input.clone()).await {
        Ok(output) => command
            .reply(reason_for_no_effect(&output).unwrap_or_default(), format!("{output:#}\n")),
        Err(why) => command.refusal(Errno::INVALID, &why),
    };
    if let Err(error @ SendError::TooLarge(_)) = connection.reply(reply) {
        let _ = connection.reply(command.refusal(Errno::TOO_LARGE, &error.to_string()));
    }
}
