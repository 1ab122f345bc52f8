//! Keeps a session supplied with the byte stream that it needs, and moves bytes between them.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::voice::Voice;
use crate::driver::BoxFuture;
use crate::driver::opening::{self, Dialled};
use crate::driver::pipe::{Detached, Pipe};
use crate::driver::tcp_info::Sending;
use crate::driver::upgrade::{Outcome, Upgrader};
use crate::engine::{Need, Session};
use crate::perf::Way;
use crate::wire::upgrade::Upgrade;
use crate::{Counter, Error, Transport};

pub(super) enum Stream {
    None,
    Dialling { attempt: u64, opening: BoxFuture<Result<Dialled, Error>> },
    Up { pipe: Pipe, dialled: bool, in_service: bool, upgrader: Option<Box<Upgrader>> },
}

impl Stream {
    fn up(pipe: Pipe, dialled: bool) -> Self {
        Self::Up { pipe, dialled, in_service: false, upgrader: None }
    }

    /// Takes the pipe of a link that the session has just accepted.
    pub fn adopt(&mut self, pipe: Detached, session: &mut Session, now: Instant) {
        match pipe.attach() {
            Ok(pipe) => *self = Self::up(pipe, false),
            Err(error) => self.fail(error.into(), session, now),
        }
    }

    /// The pipe, if messages may have gone into it.
    pub fn used_pipe(&mut self) -> Option<&mut Pipe> {
        if let Self::Up { pipe, in_service: true, .. } = self { Some(pipe) } else { None }
    }

    fn pipe(&mut self) -> Option<&mut Pipe> {
        if let Self::Up { pipe, .. } = self { Some(pipe) } else { None }
    }

    pub fn fits(&self, session: &Session) -> bool {
        match self {
            Self::None => session.need() == Need::Nothing,
            Self::Dialling { attempt, .. } => session.need() == Need::Dial(*attempt),
            Self::Up { .. } => session.need() == Need::Keep,
        }
    }

    /// Drops or dials, as the session needs.
    pub fn follow(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) {
        if !self.fits(session) {
            *self = Self::None;
            if let Need::Dial(attempt) = session.need() {
                let opening =
                    Box::pin(opening::dial(voice.hub.clone(), voice.mailbox().peer_addr.socket()));
                *self = Self::Dialling { attempt, opening };
            }
        }
        if let Self::Dialling { opening, .. } = self
            && let Poll::Ready(dialled) = opening.as_mut().poll(cx)
        {
            match dialled {
                Ok(Dialled { pipe, ends, sent }) => {
                    *self = Self::up(pipe, true);
                    session.dialled(ends);
                    session.link().into_iter().for_each(|link| link.output().advance(sent));
                }
                Err(error) => self.fail(error, session, now),
            }
        }
    }

    /// The memory that it keeps alive for bytes that the session has not been fed.
    pub fn footprint(&mut self) -> usize {
        self.pipe().map_or(0, |pipe| pipe.footprint())
    }

    /// Whether the peer has sent bytes that wait to be read.
    pub fn has_input(&mut self) -> bool {
        self.pipe().is_some_and(|pipe| pipe.has_input())
    }

    pub fn unshare(&mut self) {
        self.pipe().into_iter().for_each(Pipe::unshare);
    }

    pub fn sending(&mut self, timeout: Duration) -> Sending {
        self.pipe().map_or(Sending::Done, |pipe| pipe.sending(timeout))
    }

    /// Reads once, about `most` bytes at most. Says whether anything came of it.
    pub fn read(
        &mut self,
        cx: &mut Context<'_>,
        most: usize,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) -> bool {
        let wants_input = session.wants_input();
        let (Some(pipe), Some(link), true) = (self.pipe(), session.link(), wants_input) else {
            return false;
        };
        let Poll::Ready(read) = pipe.poll_read(cx, link.data_wanted(), most) else { return false };
        match read.and_then(|bytes| inject_failure(voice).map(|()| bytes)) {
            Ok(bytes) => {
                voice.count_bytes(Way::In, bytes.len());
                link.feed(bytes);
            }
            Err(error) => self.fail(error, session, now),
        }
        true
    }

    /// Writes the link's output. Says whether the session may have more as a result.
    pub fn write(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) -> bool {
        let (Some(pipe), Some(link)) = (self.pipe(), session.link()) else { return false };
        let before = link.output().len();
        let written = pipe.poll_write(cx, link.output());
        let progress = link.output().len() < before;
        voice.count_bytes(Way::Out, before - link.output().len());
        let outcome = match written {
            Poll::Ready(Err(error)) => Err(error),
            _ if progress => inject_failure(voice),
            _ => return false,
        };
        outcome.unwrap_or_else(|error| self.fail(error, session, now));
        true
    }

    /// The link has come into service, so it can move to the fabric if both sides have one.
    pub fn opened(&mut self, session: &mut Session, voice: &Voice) {
        let peer = (session.peer(), session.link().map(|link| link.ends()));
        let (Self::Up { dialled, in_service, upgrader, .. }, Some(link)) = (self, session.link())
        else {
            return voice.linked(peer, None);
        };
        voice.mailbox().link(*dialled, peer.0.as_ref().is_some_and(|peer| peer.lossy));
        *in_service = true;
        match voice.hub.fabric.clone() {
            None => voice.linked(peer, Some(Transport::Tcp)),
            Some(_) if link.ends().on_fabric => voice.linked(peer, Some(Transport::RdmaCeph)),
            Some(_) if !voice.hub.local.settings.moves_to_fabric => {
                voice.linked(peer, Some(Transport::Tcp))
            }
            Some(fabric) if link.can_upgrade() => {
                voice.linked(peer, (!*dialled).then_some(Transport::Tcp));
                let local = &voice.hub.local;
                let (ip, settings) = (local.fabric_ip(link.ends().local.ip()), &local.settings);
                *upgrader = Some(Box::new(Upgrader::new(fabric, ip, settings, *dialled)));
            }
            Some(_) => {
                voice.linked(peer, None);
                voice.upgraded(Err("the peer offers only TCP".into()));
            }
        }
    }

    /// Says whether an attempt ended.
    pub fn poll_upgrade(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) -> bool {
        if let (Self::Up { pipe, upgrader: Some(upgrader), .. }, Some(link)) =
            (&mut *self, session.link())
            && let Poll::Ready(outcome) = upgrader.poll(cx, link, pipe)
        {
            self.settle(outcome, session, voice, now);
            return true;
        }
        false
    }

    pub fn hear(&mut self, step: Upgrade, session: &mut Session, voice: &Voice, now: Instant) {
        if let (Self::Up { pipe, upgrader: Some(upgrader), .. }, Some(link)) =
            (&mut *self, session.link())
            && let Some(outcome) = upgrader.hear(step, link, pipe).transpose()
        {
            self.settle(outcome, session, voice, now);
        }
    }

    fn settle(
        &mut self,
        outcome: Result<Outcome, Error>,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) {
        let (Some(pipe), Some(link)) = (self.pipe(), session.link()) else { return };
        match outcome {
            Err(error) => self.fail(error, session, now),
            Ok(Err(reason)) if link.must_upgrade => {
                pipe.write_last_words(link.output());
                self.fail(Error::Rdma(format!("RDMA is required, but {reason}")), session, now);
            }
            Ok(outcome) => {
                link.must_upgrade = false;
                voice.upgraded(outcome);
            }
        }
    }

    pub fn fail(&mut self, error: Error, session: &mut Session, now: Instant) {
        *self = Self::None;
        session.link_failed(error, now);
    }
}

/// Fails one in `ms_inject_socket_failures` reads and writes.
fn inject_failure(voice: &Voice) -> Result<(), Error> {
    let one_in = voice.hub.local.settings.inject_socket_failures;
    if one_in == 0 || fastrand::u64(..one_in) != 0 {
        return Ok(());
    }
    voice.hub.counters.add(Counter::InjectedFailures);
    Err(std::io::Error::other("a failure injected by ms_inject_socket_failures").into())
}
