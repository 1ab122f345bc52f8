//! The state `READY`, in which a link carries messages, acks and keepalives.
//!
//! [`Ready::parse_input`] turns the link's input into actions, and [`Ready::frame_output`] frames queued messages
//! into its output. [`Ready::timeout`] says when the link has been silent or stuck for too long.

use std::time::{Duration, Instant};

use super::in_queue::InQueue;
use super::link::check_control_size;
use super::out_queue::OutQueue;
use super::upgrade::{Upgrade, UpgradeDelay};
use super::{Action, Link, Settings};
use crate::wire::control::ControlFrame;
use crate::wire::frame::{Frame, MESSAGE_TAG, Preamble};
use crate::wire::{Body, message};
use crate::{Error, Policy};

/// Messages are framed no further ahead of the transport than this, so that an urgent one can still
/// overtake the rest. With a quarter of this, the rate at 64 KiB falls by a fifth.
const WRITE_AHEAD: usize = 1 << 20;

/// A peer must move this many bytes to count as having moved, since keepalives and a trickle do not.
/// `ms_frame_timeout` begins again each time that it has.
pub(crate) const MIN_PROGRESS: usize = 4 << 10;

/// The longest time that the peer's acks may be stuck behind messages which wait for the throttle.
const MAX_ACK_DELAY: Duration = Duration::from_secs(1);

const FRAME_TIMEOUT: Error =
    Error::TimedOut { during: "in the middle of a frame", option: "ms_frame_timeout" };
const IDLE_TIMEOUT: Error =
    Error::TimedOut { during: "waiting for a sign of life", option: "ms_connection_idle_timeout" };
const ACK_TIMEOUT: Error = Error::TimedOut {
    during: "with acks stuck behind throttled messages",
    option: "ms_send_queue_bytes",
};

/// The bytes that a session has read and not yet dispatched.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecvUsage {
    /// The memory that those bytes keep alive.
    pub held: usize,
    /// About how many more bytes the unfinished frame needs.
    pub missing: usize,
    /// The number of frames that the link has brought, which identifies the unfinished one.
    pub frames: u64,
}

/// The ways in which the memory budget holds a session back.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backpressure {
    /// This is set while the caller does not read for lack of memory. It is the time since which no
    /// waiting connection has been given any.
    pub no_progress_since: Option<Instant>,
    /// Whether `send` or dispatch waits for the peer to read what is queued. The budget can cause
    /// that with less than `ms_send_queue_bytes`.
    pub is_blocked_on_peer: bool,
}

/// A time, and the number of bytes that the link had been fed by then.
#[derive(Clone, Copy)]
struct Mark {
    at: Instant,
    bytes_fed: u64,
}

pub(super) struct Ready {
    lossy: bool,
    /// The type of message whose data is discarded if it is too large, if this peer has one.
    oversized_kind: Option<u16>,
    pub in_queue: InQueue,
    /// This is present if both banners offer the upgrade to RDMA.
    pub upgrade: Option<Box<Upgrade>>,
    backpressure: Backpressure,
    pub frames_read: u64,
    /// The time since which reading has waited for the throttle.
    throttled_since: Option<Instant>,
    /// The unfinished frame's latest progress, as long as the peer is to blame for any delay.
    frame_progress: Option<Mark>,
    /// The latest sign that the peer is alive.
    last_active: Mark,
    pub keepalive_due: Instant,
    /// Only the latest keepalive is answered, so a peer that never reads cannot pile answers up.
    keepalive_to_ack: Option<u64>,
}

impl Ready {
    pub(super) fn new(
        lossy: bool,
        policy: &Policy,
        link: &mut Link,
        settings: &Settings,
        delay: &UpgradeDelay,
        now: Instant,
    ) -> Self {
        link.set_placement(&settings.placement);
        Self {
            lossy,
            oversized_kind: policy.oversized_kind.filter(|_| link.principal.is_some()),
            in_queue: InQueue::default(),
            upgrade: link
                .can_upgrade()
                .then(|| Box::new(Upgrade::new(link, settings, delay.get(), now))),
            backpressure: Backpressure::default(),
            frames_read: 0,
            throttled_since: None,
            frame_progress: None,
            last_active: Mark { at: now, bytes_fed: link.bytes_fed() },
            keepalive_due: now + keepalive_interval(settings),
            keepalive_to_ack: None,
        }
    }

    pub(super) fn wants_input(&self) -> bool {
        self.throttled_since.is_none()
    }

    #[inline]
    pub(super) fn is_at_rest(&self, out_queue: &OutQueue) -> bool {
        self.wants_input()
            && (self.lossy || !out_queue.owes_ack())
            && self.in_queue.is_empty()
            && self.keepalive_to_ack.is_none()
            && !self.upgrade.as_ref().is_some_and(|it| it.has_actions())
    }

    pub(super) fn set_backpressure(&mut self, backpressure: Backpressure) {
        self.backpressure = backpressure;
        self.frame_progress =
            self.frame_progress.filter(|_| backpressure.no_progress_since.is_none());
    }

    /// Parses the link's input until there is an action, or no more can be parsed.
    pub(super) fn parse_input(
        &mut self,
        link: &mut Link,
        out_queue: &mut OutQueue,
        settings: &Settings,
        now: Instant,
    ) -> Result<Option<Action>, Error> {
        if link.bytes_fed() != self.last_active.bytes_fed {
            self.last_active = Mark { at: now, bytes_fed: link.bytes_fed() };
        }
        loop {
            if let Some(action) = self.upgrade.as_mut().and_then(|it| it.poll_action()) {
                return Ok(Some(action));
            }
            if let Some(action) = self.in_queue.poll_action(out_queue) {
                return Ok(Some(action));
            }
            let is_throttled = !self.in_queue.is_empty();
            if is_throttled && !self.needs_acks(out_queue, settings) {
                self.pause_reading(now);
                return Ok(None);
            }
            let Some(preamble) = link.reader.preamble()? else { break };
            let discards_data =
                self.oversized_kind.is_some() && has_excess_data(&preamble, settings);
            if preamble.tag == MESSAGE_TAG {
                let mut kept = preamble;
                if discards_data {
                    link.reader.discard_data();
                    kept.lengths[3] = 0;
                }
                let size = check_message(&kept, link, settings)?;
                let read_ahead = self.in_queue.read_ahead_cost() as u64 + size;
                if is_throttled && read_ahead > settings.send_queue_bytes {
                    self.pause_reading(now);
                    return Ok(None);
                }
            } else {
                check_control_size(&preamble, settings)?;
            }
            let Some(body) = link.reader.body()? else { break };
            (self.frame_progress, self.throttled_since) = (None, None);
            self.frames_read += 1;
            match body {
                Body::Complete(frame) if frame.tag == MESSAGE_TAG => {
                    let (mut message, numbers) = message::read(frame)?;
                    if discards_data {
                        // The type is known only now, and any other has to keep the limit.
                        if Some(message.kind) != self.oversized_kind {
                            check_message(&preamble, link, settings)?;
                        }
                        message.discarded_len = preamble.lengths[3];
                    }
                    out_queue.handle_ack(numbers.ack_seq);
                    self.in_queue.push(numbers.seq, message);
                }
                Body::Complete(frame) => self.handle_control_frame(&frame, link, out_queue, now)?,
                Body::Aborted => {}
            }
        }
        self.throttled_since = None;
        if link.reader.is_mid_frame() && self.backpressure.no_progress_since.is_none() {
            self.frame_progress
                .take_if(|mark| link.bytes_fed() - mark.bytes_fed >= MIN_PROGRESS as u64);
            self.frame_progress.get_or_insert(Mark { at: now, bytes_fed: link.bytes_fed() });
        }
        Ok(None)
    }

    /// Stops reading until the throttle admits a message. The peer's frame is not timed meanwhile.
    fn pause_reading(&mut self, now: Instant) {
        self.throttled_since.get_or_insert(now);
        self.frame_progress = None;
    }

    /// Returns the time since which this side has not been reading, for the throttle or for memory.
    fn paused_since(&self) -> Option<Instant> {
        self.throttled_since.or(self.backpressure.no_progress_since)
    }

    /// Returns whether the send queue is full of messages that only the peer's acks can release.
    ///
    /// The embedder may hold the throttle while it waits for room in that queue, and the acks come
    /// behind the throttled messages. To avoid that deadlock, the session then reads ahead.
    fn needs_acks(&self, out_queue: &OutQueue, settings: &Settings) -> bool {
        let full_at =
            if self.backpressure.is_blocked_on_peer { 1 } else { settings.send_queue_bytes };
        out_queue.unacked_bytes() as u64 >= full_at
    }

    fn handle_control_frame(
        &mut self,
        frame: &Frame,
        link: &mut Link,
        out_queue: &mut OutQueue,
        now: Instant,
    ) -> Result<(), Error> {
        match (ControlFrame::decode(frame.tag, &frame.head[0])?, &mut self.upgrade) {
            (ControlFrame::Ack { seq }, _) => out_queue.handle_ack(seq),
            (ControlFrame::Keepalive2 { stamp }, _) => self.keepalive_to_ack = Some(stamp),
            (ControlFrame::Keepalive2Ack { .. }, _) => {}
            (ControlFrame::Upgrade { frame }, Some(upgrade)) => {
                upgrade.handle_frame(frame, link, now)?;
            }
            (other, _) => return Err(other.unexpected()),
        }
        Ok(())
    }

    /// Frames keepalives, messages and an ack into the link's output, up to [`WRITE_AHEAD`].
    pub(super) fn frame_output(
        &mut self,
        link: &mut Link,
        out_queue: &mut OutQueue,
        settings: &Settings,
        now: Instant,
    ) {
        let writer = &mut link.writer;
        out_queue.release_written(writer);
        if writer.out.is_empty() && self.paused_since().is_some() {
            // We are not reading, so the only sign of life is that the peer takes our bytes.
            self.last_active.at = now;
        }
        let is_keepalive_due = now >= self.keepalive_due;
        if is_keepalive_due {
            self.keepalive_due = now + keepalive_interval(settings);
        }
        // Encrypted frames lie in the worker's chunks. If they were added one by one to an output
        // that drains slowly, each could keep a whole chunk alive.
        let refill_below = if writer.cipher.is_some() { 1 } else { WRITE_AHEAD };
        if writer.out.len() >= refill_below {
            return;
        }
        writer.continue_frame();
        if writer.is_mid_frame() {
            return;
        }
        if is_keepalive_due {
            writer.control(&ControlFrame::Keepalive2 { stamp: 0 });
        }
        if let Some(stamp) = self.keepalive_to_ack.take() {
            writer.control(&ControlFrame::Keepalive2Ack { stamp });
        }
        while !link.must_upgrade
            && !writer.is_mid_frame()
            && writer.out.len() < WRITE_AHEAD
            && out_queue.write_message(writer, self.lossy)
        {}
        if !self.lossy && !writer.is_mid_frame() {
            out_queue.write_ack(writer);
        }
    }

    /// Returns when a keepalive, or a timer of the upgrade, is due.
    pub(super) fn next_timer(&self) -> Instant {
        let upgrade = self.upgrade.as_ref().and_then(|it| it.deadline());
        upgrade.map_or(self.keepalive_due, |at| at.min(self.keepalive_due))
    }

    /// Returns when the link fails if nothing changes, and with which error.
    pub(super) fn timeout(
        &self,
        link: &Link,
        out_queue: &OutQueue,
        settings: &Settings,
    ) -> (Instant, &'static Error) {
        let idle = (self.last_active.at + settings.idle_timeout, const { &IDLE_TIMEOUT });
        let stuck = match (self.frame_progress, self.paused_since()) {
            (Some(mark), _) => (mark.at + settings.frame_timeout, const { &FRAME_TIMEOUT }),
            // The ack that we need is still behind throttled messages. A fault gets round them, because
            // the reconnect's handshake carries the peer's `in_seq`.
            (_, Some(since))
                if self.needs_acks(out_queue, settings) && link.writer.out.is_empty() =>
            {
                (since + MAX_ACK_DELAY, const { &ACK_TIMEOUT })
            }
            _ => idle,
        };
        if stuck.0 < idle.0 { stuck } else { idle }
    }
}

/// At least three keepalives fit into the idle timeout, so that a healthy link never reaches it.
fn keepalive_interval(settings: &Settings) -> Duration {
    settings.keepalive_interval.min(settings.idle_timeout / 3)
}

/// Returns whether a message is over the limit, and would not be without its data. The size of a
/// compressed one is not known yet.
fn has_excess_data(preamble: &Preamble, settings: &Settings) -> bool {
    let [_, front, middle, data] = preamble.lengths.map(u64::from);
    let room = settings.max_message_bytes.checked_sub(front + middle);
    !preamble.compressed && room.is_some_and(|room| data > room)
}

/// Checks a `MESSAGE` frame's preamble before any of its body is read. Returns the message's size.
fn check_message(preamble: &Preamble, link: &Link, settings: &Settings) -> Result<u64, Error> {
    if link.must_upgrade {
        return Err(Error::protocol("a message came over TCP, though RDMA is required"));
    }
    let header_len = u64::from(preamble.lengths[0]);
    let min_header_len = if preamble.compressed { 1 } else { message::HEADER_LEN as u64 };
    if !(min_header_len..=settings.max_control_bytes).contains(&header_len) {
        return Err(Error::protocol(format!("a message's header has {header_len} bytes")));
    }
    let (size, limit) = (preamble.total_len() - header_len, settings.max_message_bytes);
    Error::check_limit("a message's size", size, limit, "ms_max_message_size")?;
    Ok(size)
}
