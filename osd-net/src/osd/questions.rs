//! Matches a peer's answers to the messages that await them, by the transaction id.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::process::network::Network;
use crate::{Connection, Error, Message};

/// The reason why a question has no answer. The peer may still have acted on it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AskError {
    /// The deadline has passed. The session goes on, and a late answer is dropped.
    #[error("the peer has not answered in time")]
    TimedOut,
    /// The session has ended.
    #[error("the session has ended: {0}")]
    Closed(Error),
    /// The message is larger than `ms_max_message_size`, and was not sent.
    #[error("the message is larger than ms_max_message_size")]
    TooLarge,
}

/// The future of a peer's answer, from [`OsdHandle::ask`](crate::OsdHandle::ask). Dropping it
/// discards the answer.
#[derive(Debug)]
#[must_use]
pub struct Answer(JoinHandle<Result<Message, AskError>>);

impl Future for Answer {
    type Output = Result<Message, AskError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|joined| joined.unwrap_or(Err(AskError::Closed(Error::Shutdown))))
    }
}

pub(crate) struct Questions {
    /// The open questions, by the id of the connection and the transaction id.
    open: DashMap<(u64, u64), oneshot::Sender<Message>>,
    /// The transaction ids from the first of these up to the second have been used for questions.
    first_tid: u64,
    next_tid: AtomicU64,
}

impl Questions {
    pub(super) fn new() -> Arc<Self> {
        // A random start keeps a peer's own questions from looking like answers to ours.
        let first_tid = fastrand::u64(1 << 62..1 << 63);
        Arc::new(Self { open: DashMap::new(), first_tid, next_tid: first_tid.into() })
    }

    pub(super) async fn ask(
        self: Arc<Self>,
        network: &Network,
        peer: &Connection,
        message: Message,
        timeout: Duration,
    ) -> Result<Answer, AskError> {
        let (tid, (sender, mut receiver)) =
            (self.next_tid.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let (questions, session, key) = (self.clone(), peer.clone(), (peer.id(), tid));
        self.open.insert(key, sender);
        // The wait runs on a worker, since the caller's runtime may have no timers.
        let mut answer = Answer(network.workers.spawn(async move {
            let outcome = tokio::select! {
                biased;
                answer = &mut receiver => answer.map_err(|_| AskError::TooLarge),
                error = session.closed() => Err(AskError::Closed(error)),
                () = tokio::time::sleep(timeout) => Err(AskError::TimedOut),
            };
            questions.open.remove(&key);
            outcome
        }));
        tokio::select! {
            biased;
            sent = peer.send(message.with_tid(tid)) => match sent {
                Err(crate::SendError::TooLarge(_)) => {
                    self.open.remove(&key);
                    Err(AskError::TooLarge)
                }
                // If the session has ended, the answer says why.
                _ => Ok(answer),
            },
            Err(error) = &mut answer => Err(error),
        }
    }

    /// Gives a message to the question that it answers, or hands it back if it is no answer. A late answer is
    /// dropped, since a handler could take it for a question and answer it in turn.
    pub(super) fn take_answer(&self, peer: &Connection, message: Message) -> Option<Message> {
        if !(self.first_tid..self.next_tid.load(Ordering::Relaxed)).contains(&message.tid) {
            return Some(message);
        }
        let _ = self.open.remove(&(peer.id(), message.tid))?.1.send(message);
        None
    }
}
