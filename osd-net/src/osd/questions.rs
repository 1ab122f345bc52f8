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
    /// The deadline has passed. The session goes on, and a late answer reaches its handler.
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
    next_tid: AtomicU64,
}

impl Questions {
    pub(super) fn new() -> Arc<Self> {
        // A random start keeps a peer's own questions from looking like answers to ours.
        Arc::new(Self { open: DashMap::new(), next_tid: fastrand::u64(1 << 62..1 << 63).into() })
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

    /// Gives a message to the question that it answers, or hands it back.
    pub(super) fn take_answer(&self, peer: &Connection, message: Message) -> Option<Message> {
        let Some((_, waiter)) = self.open.remove(&(peer.id(), message.tid)) else {
            return Some(message);
        };
        let _ = waiter.send(message);
        None
    }
}
