//! One rail: a QP on another card that carries only binds, invalidations and RDMA READs.
//!
//! ```text
//! connecting side                                    accepting side
//! Pending (creates its QP)                           Down
//! Offered      | -- offer, on the link's QP ------> | Pending (creates and connects its QP)
//! Pending      | <------------------------ answer - | Probing
//! Probing      | == probe, on the rail ===========> | Up
//! Up           | <========================= probe = |
//! ```
//! After a failure or a timeout in any state, a side says so and is `Down`. The connecting side then
//! tries again, ever more slowly.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net_msgr::Error;
use osd_net_msgr::proto::Side;

use super::message::Step;
use crate::device::{PortQuery, QpEvents, Stat};
use crate::memory::{Buffer, MemoryRegion};
use crate::transport::port_finder::{LocalPort, PortFinder};
use crate::transport::qp_handle::{QpHandle, QpParams};
use crate::transport::rc::description::{describe, negotiate};
use crate::transport::rc::limits::MAX_REMOTE_BUFS;
use crate::transport::rc::remote_buf::RailKey;
use crate::transport::stall_check::StallCheck;
use crate::transport::timer::Timer;
use crate::verbs::Completion;

const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// This leaves time to open the card, on both sides.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

/// A probe is two packets of the largest MTU.
const PROBE_LEN: usize = 8 << 10;

type PendingQp = Pin<Box<dyn Future<Output = Result<QpHandle, Error>> + Send>>;

#[derive(Default)]
enum State {
    #[default]
    Down,
    Creating(PendingQp),
    Offered(QpHandle),
    Connecting(PendingQp),
    Probing(QpHandle),
    Up(QpHandle),
}

/// What all rails of a link have in common.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) side: Side,
    pub(super) finder: PortFinder,
    /// The region in which the link's pieces lie, unless it sends none.
    pub(super) region: Option<Arc<MemoryRegion>>,
}

pub(super) struct Rail {
    addr: IpAddr,
    link: Link,
    state: State,
    pub(super) attempt: u32,
    /// The message that waits to be sent. A later one makes it pointless, and replaces it.
    pub(super) outgoing: Option<Step>,
    /// Why the rail last went down, until it is up again.
    pub(super) reason: Option<String>,
    /// This ends the backoff of a rail that is down, and the set-up of any other.
    timer: Timer,
    backoff: Duration,
    attempt_began: Option<Instant>,
    stall_check: StallCheck,
    /// The number of each piece to which a window is bound, oldest first.
    bound: VecDeque<u64>,
    /// The latest bind has finished once this many WRs have.
    bind_finished_at: u64,
    events: QpEvents,
}

impl Rail {
    pub(super) fn new(addr: IpAddr, link: Link) -> Self {
        let mut rail = Self {
            addr,
            // A rail can be replaced cheaply, so it is given up sooner than a link.
            stall_check: StallCheck::new(link.finder.settings.stall_timeout / 2),
            link,
            state: State::Down,
            attempt: 0,
            outgoing: None,
            reason: None,
            timer: Timer::default(),
            backoff: INITIAL_BACKOFF,
            attempt_began: None,
            bound: VecDeque::new(),
            bind_finished_at: 0,
            events: QpEvents::default(),
        };
        if rail.link.side == Side::Connecting {
            rail.offer();
        }
        rail
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }

    /// Returns the QP, if the rail is up.
    pub(super) fn qp(&mut self) -> Option<&mut QpHandle> {
        if let State::Up(handle) = &mut self.state { Some(handle) } else { None }
    }

    fn offer(&mut self) {
        (self.attempt, self.attempt_began) =
            (self.attempt.wrapping_add(1).max(1), Some(Instant::now()));
        self.state = State::Creating(Box::pin(create_qp(self.addr, self.link.clone())));
    }

    /// Takes a message from the peer. An error takes the rail down.
    pub(super) fn on_message(&mut self, attempt: u32, step: Step) -> Result<(), Error> {
        match (step, self.link.side) {
            (Step::Offer(peer), Side::Accepting) if attempt != 0 => {
                // Each offer costs a QP, and a well-behaved peer waits for a second between two.
                let previous = self.attempt_began.replace(Instant::now());
                self.attempt = attempt;
                if previous.is_some_and(|at| at.elapsed() < INITIAL_BACKOFF / 10)
                    || !matches!(self.state, State::Down)
                {
                    return Err(Error::rdma("the peer has offered the rail too soon"));
                }
                let created = create_qp(self.addr, self.link.clone());
                self.state =
                    State::Connecting(Box::pin(async move { connect(created.await?, peer).await }));
            }
            (Step::Answer(peer), Side::Connecting) if attempt == self.attempt => {
                self.state = match std::mem::take(&mut self.state) {
                    State::Offered(handle) => State::Connecting(Box::pin(connect(handle, peer))),
                    other => other,
                }
            }
            (Step::Down(why), _)
                if attempt == self.attempt && !matches!(self.state, State::Down) =>
            {
                return Err(Error::rdma(format!("the peer says: {why}")));
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives the QP up, and tells the peer.
    pub(super) fn take_down(&mut self, error: &Error) {
        if let State::Up(handle) = std::mem::take(&mut self.state) {
            handle.device.stats.add(Stat::RailFailures, 1);
            osd_net_msgr::log_limited!(WARN, "the rail on {} is down: {error}", self.addr);
            // A rail that fails as soon as it is used keeps its backoff.
            if self.attempt_began.is_some_and(|at| at.elapsed() > MAX_BACKOFF) {
                self.backoff = INITIAL_BACKOFF;
            }
        }
        self.reason = Some(error.to_string());
        self.outgoing = Some(Step::Down(error.to_string()));
        self.stall_check = StallCheck::new(self.link.finder.settings.stall_timeout / 2);
        (self.bound, self.bind_finished_at, self.events) = Default::default();
        self.timer.stop();
    }

    /// Advances the set-up, and passes the target of each READ that has completed to `on_read`. An
    /// error takes the rail down.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut on_read: impl FnMut(Buffer),
    ) -> Result<(), Error> {
        self.poll_timer(cx)?;
        self.poll_setup(cx)?;
        let (State::Probing(handle) | State::Up(handle)) = &mut self.state else { return Ok(()) };
        let mut has_probe = false;
        handle.event_queue.take(&mut self.events, cx.waker());
        for completion in self.events.completions.drain(..) {
            match completion {
                Completion::Success(wr) if wr.is_recv() => {
                    has_probe = handle.qp.complete_recv(&wr).is_some()
                }
                Completion::Success(wr) => handle.qp.complete_sends(&wr).for_each(&mut on_read),
                Completion::Error { error, .. } => return Err(handle.completion_error(error)),
                Completion::SrqRecv(_) => {}
            }
        }
        if let Some(reason) = self.events.error.take() {
            return Err(handle.error(reason));
        }
        self.stall_check.run(cx, handle, false)?;
        if has_probe && let State::Probing(mut handle) = std::mem::take(&mut self.state) {
            if self.link.side == Side::Accepting {
                push_probe(&mut handle)?;
            }
            self.timer.stop();
            (self.state, self.reason) = (State::Up(handle), None);
        }
        Ok(())
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if self.timer.has_expired(cx) {
            if !matches!(self.state, State::Down) {
                return Err(Error::rdma("the rail's set-up has timed out: check its path"));
            }
            self.offer();
        }
        match self.state {
            _ if self.timer.is_running() => {}
            State::Down if self.link.side == Side::Connecting => {
                self.timer.start(cx, self.backoff);
                self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
            }
            State::Down | State::Up(_) => {}
            _ => self.timer.start(cx, SETUP_TIMEOUT),
        }
        Ok(())
    }

    fn poll_setup(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        let (State::Creating(pending) | State::Connecting(pending)) = &mut self.state else {
            return Ok(());
        };
        let Poll::Ready(mut handle) = pending.as_mut().poll(cx)? else { return Ok(()) };
        if let State::Creating(_) = self.state {
            (self.outgoing, self.state) =
                (Some(Step::Offer(describe(&handle))), State::Offered(handle));
            return Ok(());
        }
        match self.link.side {
            Side::Connecting => push_probe(&mut handle)?,
            Side::Accepting => self.outgoing = Some(Step::Answer(describe(&handle))),
        }
        self.state = State::Probing(handle);
        Ok(())
    }

    /// Pushes a bind of the piece with this number, if the rail can take it.
    pub(super) fn push_bind(&mut self, number: u64, piece: &Bytes) -> Option<RailKey> {
        let State::Up(handle) = &mut self.state else { return None };
        if handle.qp.send_queue_space() == 0 {
            return None;
        }
        let rkey = handle.qp.push_bind_mw(piece.clone())?.rkey;
        handle.qp.signal_last();
        handle.device.stats.add(Stat::WindowBinds, 1);
        self.bind_finished_at = handle.qp.next_seq();
        self.bound.push_back(number);
        Some(RailKey { attempt: self.attempt, rkey })
    }

    /// A key may travel on another QP only after its bind has completed.
    pub(super) fn is_binding(&self) -> bool {
        matches!(&self.state, State::Up(handle) if handle.qp.finished_wrs() < self.bind_finished_at)
    }

    /// Pushes invalidations for the pieces whose numbers are below `read`.
    pub(super) fn push_invalidations(&mut self, read: u64) {
        let State::Up(handle) = &mut self.state else { return };
        let count =
            self.bound.partition_point(|number| *number < read).min(handle.qp.send_queue_space());
        handle.qp.push_local_invalidates(count);
        handle.device.stats.add(Stat::WindowInvalidations, count);
        self.bound.drain(..count);
    }

    /// Posts what has been pushed. An error takes the rail down.
    pub(super) fn post_send(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        let (State::Probing(handle) | State::Up(handle)) = &mut self.state else { return Ok(()) };
        handle.post_send()?;
        self.stall_check.schedule(cx, handle, false);
        Ok(())
    }
}

/// Creates a QP that can bind windows to the link's region, and has a buffer for the peer's probe.
async fn create_qp(addr: IpAddr, Link { finder, region, .. }: Link) -> Result<QpHandle, Error> {
    let create = move |port: LocalPort| {
        let region = region.filter(|_| port.device.caps.memory_windows);
        let mw_count = if region.is_some() { MAX_REMOTE_BUFS } else { 0 };
        let mut handle =
            QpHandle::create(port, QpParams { max_recv_wr: 1, mw_count, ..QpParams::default() })?;
        if let Some(Err(error)) = region.map(|region| handle.qp.bind_windows_to(&region)) {
            return Err(handle.error(format!(
                "cannot pin the link's memory again ({error}): raise `ulimit -l`"
            )));
        }
        let buffer = probe_buffer(&handle)?;
        handle.post_recv(buffer).map(|()| handle)
    };
    finder.with_port(PortQuery::Rail(addr), create).await
}

async fn connect(handle: QpHandle, peer: Bytes) -> Result<QpHandle, Error> {
    let (mut attr, limits) = negotiate(&handle, &peer)?;
    if limits.max_read_len == 0 {
        return Err(handle.error("one of the two cards allows no RDMA READs"));
    }
    // The link waits for a dead rail's READs, so the card gets a quarter of the usual time.
    attr.retries.timeout = attr.retries.timeout.saturating_sub(2).max(1);
    handle.connect(attr).await
}

fn probe_buffer(handle: &QpHandle) -> Result<Buffer, Error> {
    let buffer = handle.device.pools.bulk.alloc_reserved(PROBE_LEN);
    buffer.ok_or_else(|| {
        handle.error("there is no buffer for a probe: raise ms_async_rdma_pinned_bytes")
    })
}

fn push_probe(handle: &mut QpHandle) -> Result<(), Error> {
    let mut probe = probe_buffer(handle)?;
    // The buffer still holds the payload of some other peer.
    probe.fill(0);
    handle.qp.push_send(Some(probe), None);
    handle.qp.signal_last();
    Ok(())
}
