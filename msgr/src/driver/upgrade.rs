//! Moves a link from its socket to a fabric, while messages flow.
//!
//! ```text
//! dialer                         acceptor
//!   | -- Offer, over TCP ---------> |
//!   | <------------------- Answer - |
//!   | == probe, over the fabric ==> |
//!   | <==================== probe = |
//!   | -- Switch ------------------> |
//!   | <------------------- Switch - |
//! ```
//! Until the dialer's `Switch` either side may `Decline`, and the link stays as it was.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Sleep;

use super::pipe::Pipe;
use super::{BoxFuture, Channel, Fabric, Pool};
use crate::Error;
use crate::engine::{Link, Settings};
use crate::wire::Outgoing;
use crate::wire::control::Control;
use crate::wire::upgrade::{Upgrade, Verb};

/// Two packets of the largest MTU, so that a path which drops those fails the probe.
const PROBE_LEN: usize = 8 << 10;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

/// How an attempt ended: on the fabric, whose pool it gives, or on TCP for a reason.
pub(super) type Outcome = Result<Option<Arc<dyn Pool>>, String>;

pub(super) struct Upgrader {
    fabric: Arc<dyn Fabric>,
    local: IpAddr,
    timeout: Duration,
    /// The side that dialled makes the attempts.
    leads: bool,
    attempt: u32,
    retry_after: Duration,
    stage: Stage,
    /// The deadline for the peer's next step. It is a long one, since a peer that is throttled
    /// does not read ours.
    patience: Duration,
    waiting: Option<Pin<Box<Sleep>>>,
    began: Instant,
    steps_heard: u64,
}

enum Stage {
    Idle,
    Trying(Trial),
    /// The acceptor has a working channel, and awaits the dialer's switch.
    Proven(Box<dyn Channel>),
    /// The dialer has switched, and awaits the acceptor's.
    Switching,
    Done,
}

/// The slow part of an attempt. It says one thing over TCP, and the dialer's hears one.
struct Trial {
    work: BoxFuture<Result<Box<dyn Channel>, Error>>,
    said: Option<oneshot::Receiver<Verb>>,
    answer: Option<oneshot::Sender<Bytes>>,
}

impl Upgrader {
    pub fn new(fabric: Arc<dyn Fabric>, local: IpAddr, settings: &Settings, leads: bool) -> Self {
        let mut upgrader = Self {
            fabric,
            local,
            timeout: settings.upgrade_timeout,
            leads,
            attempt: 0,
            retry_after: FIRST_RETRY,
            stage: Stage::Idle,
            patience: settings.idle_timeout,
            waiting: None,
            began: Instant::now(),
            steps_heard: 0,
        };
        if leads {
            upgrader.lead(None);
        }
        upgrader
    }

    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut Link,
        pipe: &mut Pipe,
    ) -> Poll<Result<Outcome, Error>> {
        let trial = match &mut self.stage {
            Stage::Trying(trial) => trial,
            Stage::Done => return Poll::Pending,
            Stage::Idle if !link.must_upgrade => return Poll::Pending,
            _ => return self.poll_patience(cx).map(Err),
        };
        let result = trial.work.as_mut().poll(cx);
        if let Some(said) = &mut trial.said
            && let Poll::Ready(verb) = Pin::new(said).poll(cx)
        {
            trial.said = None;
            verb.into_iter().for_each(|verb| self.say(verb, link));
        }
        match ready!(result) {
            Ok(channel) if self.leads => self.switch(channel, link, pipe),
            Ok(channel) => self.stage = Stage::Proven(channel),
            Err(error) => {
                self.say(Verb::Decline(error.to_string()), link);
                return Poll::Ready(Ok(self.give_up(error.to_string())));
            }
        }
        self.poll_patience(cx).map(Err)
    }

    fn poll_patience(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let waiting =
            self.waiting.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.patience)));
        let (during, option) =
            ("waiting for the peer to move to RDMA", "ms_connection_idle_timeout");
        waiting.as_mut().poll(cx).map(|()| Error::TimedOut { during, option })
    }

    /// Takes a step of the peer's. [`poll`](Self::poll) must follow.
    pub fn hear(
        &mut self,
        step: Upgrade,
        link: &mut Link,
        pipe: &mut Pipe,
    ) -> Result<Option<Outcome>, Error> {
        // Each step may cost us a queue pair and an answer. Retries slow to one a minute.
        (self.steps_heard, self.waiting) = (self.steps_heard + 1, None);
        if self.steps_heard > 32 + self.began.elapsed().as_secs() / 10 {
            return Err(Error::protocol("the peer tries to move to RDMA far too often"));
        }
        let moved = matches!(self.stage, Stage::Switching | Stage::Done);
        match step.verb {
            Verb::Offer(peer) if !self.leads && !moved => self.follow(step.attempt, peer),
            Verb::Unknown if !self.leads && !moved => {
                (self.attempt, self.stage) = (step.attempt, Stage::Idle);
                let reason = "it knows only version 1 of the RDMA extension";
                self.say(Verb::Decline(reason.into()), link);
            }
            // The end of an attempt that this side has given up.
            Verb::Answer(_) | Verb::Decline(_) if step.attempt != self.attempt => {}
            Verb::Answer(peer) if self.leads => {
                if let Stage::Trying(trial) = &mut self.stage
                    && let Some(answer) = trial.answer.take()
                {
                    let _ = answer.send(peer);
                }
            }
            Verb::Decline(_) if matches!(self.stage, Stage::Idle) => {}
            Verb::Decline(reason) if !moved => {
                return Ok(Some(self.give_up(format!("the peer declined: {reason}"))));
            }
            Verb::Switch if step.attempt == self.attempt => {
                match std::mem::replace(&mut self.stage, Stage::Done) {
                    Stage::Switching => {}
                    Stage::Proven(channel) => self.switch(channel, link, pipe),
                    _ => return Err(Error::protocol("a switch to RDMA came before its probe")),
                }
                self.stage = Stage::Done;
                pipe.move_reads();
                return Ok(Some(Ok(pipe.pool())));
            }
            _ => return Err(Error::protocol("a step of the switch to RDMA came out of turn")),
        }
        Ok(None)
    }

    fn say(&self, verb: Verb, link: &mut Link) {
        link.send(Control::Upgrade { step: Upgrade { attempt: self.attempt, verb } });
    }

    fn switch(&mut self, channel: Box<dyn Channel>, link: &mut Link, pipe: &mut Pipe) {
        self.say(Verb::Switch, link);
        pipe.move_writes(channel, link.output());
        self.stage = Stage::Switching;
    }

    /// The path may come back, so the dialer goes on trying, ever more slowly.
    fn give_up(&mut self, reason: String) -> Outcome {
        self.stage = Stage::Idle;
        if self.leads {
            self.lead(Some(self.retry_after));
            self.retry_after = (self.retry_after * 2).min(SLOWEST_RETRY);
        }
        Err(reason)
    }

    fn lead(&mut self, delay: Option<Duration>) {
        self.attempt = self.attempt.wrapping_add(1);
        let (fabric, local, timeout) = (self.fabric.clone(), self.local, self.timeout);
        let (say, said) = oneshot::channel();
        let (answer, answered) = oneshot::channel();
        let work = Box::pin(async move {
            if let Some(delay) = delay {
                tokio::time::sleep(delay).await;
            }
            // The first use of a device opens it, and pins its memory.
            let endpoint = within(timeout * 10, fabric.open(local)).await?;
            let _ = say.send(Verb::Offer(endpoint.describe()));
            within(timeout, async {
                let peer = answered.await.map_err(|_| Error::Shutdown)?;
                let mut channel = endpoint.connect(peer).await?;
                write_probe(&mut *channel).await?;
                read_probe(&mut *channel).await?;
                Ok(channel)
            })
            .await
        });
        self.stage = Stage::Trying(Trial { work, said: Some(said), answer: Some(answer) });
    }

    fn follow(&mut self, attempt: u32, peer: Bytes) {
        self.attempt = attempt;
        let (fabric, local) = (self.fabric.clone(), self.local);
        let (say, said) = oneshot::channel();
        // Twice as long, so that the dialer is the one to give up.
        let work = Box::pin(within(self.timeout * 2, async move {
            let endpoint = fabric.open(local).await?;
            let ours = endpoint.describe();
            let mut channel = endpoint.connect(peer).await?;
            let _ = say.send(Verb::Answer(ours));
            read_probe(&mut *channel).await?;
            write_probe(&mut *channel).await?;
            Ok(channel)
        }));
        self.stage = Stage::Trying(Trial { work, said: Some(said), answer: None });
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = Error::TimedOut {
        during: "probing the RDMA path, though TCP works",
        option: "ms_async_rdma_connect_timeout",
    };
    tokio::time::timeout(limit, work).await.unwrap_or(Err(late))
}

async fn write_probe(channel: &mut dyn Channel) -> Result<(), Error> {
    let mut probe = Outgoing::default();
    probe.share(&Bytes::from_static(&[0; PROBE_LEN]));
    poll_fn(|cx| channel.poll_write(cx, &mut probe)).await
}

async fn read_probe(channel: &mut dyn Channel) -> Result<(), Error> {
    let mut missing = PROBE_LEN;
    while missing > 0 {
        let bytes = poll_fn(|cx| channel.poll_read(cx, 0, usize::MAX)).await?;
        let too_long = || Error::protocol("the RDMA probe is too long");
        missing = missing.checked_sub(bytes.len()).ok_or_else(too_long)?;
    }
    Ok(())
}
