//! A link in service: messages, acks and keepalives, and the deadlines that watch them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::ledger::Ledger;
use super::link::check_control_size;
use super::{Action, Link, Permit, Settings};
use crate::wire::control::Control;
use crate::wire::frame::{Frame, Preamble};
use crate::wire::{Body, message};
use crate::{Error, Message};

/// Messages are framed no further ahead of the transport, so that an urgent one can overtake.
/// A quarter of this costs a fifth of the rate at 64 KiB.
const WRITE_AHEAD: usize = 1 << 20;

/// A frame gets a second more for each so many bytes of it that arrive.
const SLOWEST_BYTES_PER_SECOND: u64 = 64 << 10;

/// How long acks may be stuck behind messages that wait for the throttle.
const ACK_PATIENCE: Duration = Duration::from_secs(1);

const FRAME_TIMEOUT: Error =
    Error::TimedOut { during: "in the middle of a frame", option: "ms_frame_timeout" };
const IDLE_TIMEOUT: Error =
    Error::TimedOut { during: "waiting for a sign of life", option: "ms_connection_idle_timeout" };
const ACK_TIMEOUT: Error = Error::TimedOut {
    during: "with acks stuck behind throttled messages",
    option: "ms_send_queue_bytes",
};

pub(super) struct Traffic {
    lossy: bool,
    gate: Gate,
    /// Messages read past the gate to reach the acks behind them. They are not received yet.
    read_ahead: VecDeque<(u64, Message)>,
    read_ahead_bytes: usize,
    /// Since when reading has waited for the gate.
    blocked_since: Option<Instant>,
    /// When the unfinished frame began, and the link's byte count then.
    frame_began: Option<(Instant, u64)>,
    /// The last sign of life, and the link's byte count then.
    heard: (Instant, u64),
    keepalive_due: Instant,
    /// Only the latest is answered, so a peer that never reads can't queue answers up.
    keepalive_to_answer: Option<u64>,
    /// Whether the peer has sent a frame on this link.
    pub answered: bool,
}

/// Each message needs the driver's leave before its body is read.
enum Gate {
    Shut,
    Asked,
    Open(Permit),
}

impl Traffic {
    pub fn new(lossy: bool, link: &Link, settings: &Settings, now: Instant) -> Self {
        Self {
            lossy,
            gate: Gate::Shut,
            read_ahead: VecDeque::new(),
            read_ahead_bytes: 0,
            blocked_since: None,
            frame_began: None,
            heard: (now, link.fed),
            keepalive_due: now + keepalive_interval(settings),
            keepalive_to_answer: None,
            answered: false,
        }
    }

    pub fn awaits_admission(&self) -> bool {
        matches!(self.gate, Gate::Asked)
    }

    pub fn admit(&mut self, permit: Permit) {
        if self.awaits_admission() {
            self.gate = Gate::Open(permit);
        }
    }

    pub fn wants_input(&self) -> bool {
        self.blocked_since.is_none()
    }

    /// The next thing that the bytes so far call for.
    pub fn read(
        &mut self,
        link: &mut Link,
        ledger: &mut Ledger,
        settings: &Settings,
        now: Instant,
    ) -> Result<Option<Action>, Error> {
        if link.fed != self.heard.1 {
            self.heard = (now, link.fed);
        }
        loop {
            if let Some(action) = self.release_read_ahead(ledger) {
                return Ok(Some(action));
            }
            let Some(preamble) = link.reader.preamble()? else { break };
            if preamble.tag == message::TAG {
                if link.must_upgrade {
                    return Err(Error::protocol(
                        "a message came over TCP, though RDMA is required",
                    ));
                }
                let size = message_size(&preamble, settings)?;
                // A compressed message's size is known only after it is read, so the gate comes then.
                if matches!(self.gate, Gate::Shut) && !preamble.compressed {
                    self.gate = Gate::Asked;
                    return Ok(Some(Action::Announce(size)));
                }
                if self.awaits_admission() && !self.may_read_ahead(size, ledger, settings) {
                    self.blocked_since.get_or_insert(now);
                    self.frame_began = None;
                    return Ok(None);
                }
            } else {
                check_control_size(&preamble, settings)?;
            }
            let Some(body) = link.reader.body()? else { break };
            (self.frame_began, self.blocked_since, self.answered) = (None, None, true);
            match body {
                Body::Complete(frame) => {
                    if let Some(action) = self.take_frame(frame, link, ledger)? {
                        return Ok(Some(action));
                    }
                }
                Body::Aborted if self.read_ahead.is_empty() => self.gate = Gate::Shut,
                Body::Aborted => {}
            }
        }
        self.blocked_since = None;
        if link.reader.is_mid_frame() {
            self.frame_began.get_or_insert((now, link.fed));
        }
        Ok(None)
    }

    fn take_frame(
        &mut self,
        frame: Frame,
        link: &Link,
        ledger: &mut Ledger,
    ) -> Result<Option<Action>, Error> {
        if frame.tag == message::TAG {
            let (message, numbers) = message::read(frame)?;
            ledger.acknowledge(numbers.ack);
            if let Gate::Open(_) = self.gate {
                return Ok(self.deliver(numbers.seq, message, ledger));
            }
            self.read_ahead_bytes += message.cost();
            self.read_ahead.push_back((numbers.seq, message));
            return Ok(None);
        }
        match Control::decode(frame.tag, &frame.head[0])? {
            Control::Ack { received } => ledger.acknowledge(received),
            Control::Keepalive { stamp } => self.keepalive_to_answer = Some(stamp),
            Control::KeepaliveAck { .. } => {}
            Control::Upgrade { step } if link.can_upgrade() => {
                return Ok(Some(Action::Upgrade(step)));
            }
            other => return Err(other.unexpected()),
        }
        Ok(None)
    }

    fn deliver(&mut self, seq: u64, mut message: Message, ledger: &mut Ledger) -> Option<Action> {
        if let Gate::Open(permit) = std::mem::replace(&mut self.gate, Gate::Shut) {
            message.permit = permit;
        }
        ledger.receive(seq).then(|| Action::Deliver(message))
    }

    /// While messages have been read ahead, the gate stands before the first of them.
    fn release_read_ahead(&mut self, ledger: &mut Ledger) -> Option<Action> {
        loop {
            let (_, next) = self.read_ahead.front()?;
            match self.gate {
                Gate::Asked => return None,
                Gate::Shut => {
                    self.gate = Gate::Asked;
                    return Some(Action::Announce(next.size()));
                }
                Gate::Open(_) => {
                    let (seq, message) = self.read_ahead.pop_front()?;
                    self.read_ahead_bytes -= message.cost();
                    if let Some(action) = self.deliver(seq, message, ledger) {
                        return Some(action);
                    }
                }
            }
        }
    }

    /// The gate may be waiting for room that only an ack can make, and acks travel behind the
    /// peer's messages. So a session with a full replay buffer reads on, within the same budget.
    fn may_read_ahead(&self, size: usize, ledger: &Ledger, settings: &Settings) -> bool {
        needs_acks(ledger, settings)
            && (self.read_ahead_bytes + size) as u64 <= settings.send_queue_bytes
    }

    /// Tops up the link's output.
    pub fn write(
        &mut self,
        link: &mut Link,
        ledger: &mut Ledger,
        settings: &Settings,
        now: Instant,
    ) {
        let writer = &mut link.writer;
        if writer.out.is_empty() && self.blocked_since.is_some() {
            // We aren't reading, so the only sign of life is that the peer takes our bytes.
            self.heard.0 = now;
        }
        let keepalive_due = now >= self.keepalive_due;
        if keepalive_due {
            self.keepalive_due = now + keepalive_interval(settings);
        }
        // Sealed frames lie in the worker's chunks. Added one by one, each could hold a whole chunk.
        if writer.out.len() >= if writer.cipher.is_some() { 1 } else { WRITE_AHEAD } {
            return;
        }
        writer.go_on();
        if writer.is_mid_frame() {
            return;
        }
        if keepalive_due {
            writer.control(&Control::Keepalive { stamp: 0 });
        }
        if let Some(stamp) = self.keepalive_to_answer.take() {
            writer.control(&Control::KeepaliveAck { stamp });
        }
        while !link.must_upgrade
            && !writer.is_mid_frame()
            && writer.out.len() < WRITE_AHEAD
            && ledger.write_next(writer, self.lossy)
        {}
        if !self.lossy && !writer.is_mid_frame() {
            ledger.write_ack(writer);
        }
    }

    pub fn keepalive_due(&self) -> Instant {
        self.keepalive_due
    }

    /// When the link is to be given up if nothing changes, and why.
    pub fn expiry(
        &self,
        link: &Link,
        ledger: &Ledger,
        settings: &Settings,
    ) -> (Instant, &'static Error) {
        let idle = (self.heard.0 + settings.idle_timeout, const { &IDLE_TIMEOUT });
        let stuck = match (self.frame_began, self.blocked_since) {
            (Some((began, fed)), _) => {
                let earned = Duration::from_secs((link.fed - fed) / SLOWEST_BYTES_PER_SECOND);
                (began + settings.frame_timeout + earned, const { &FRAME_TIMEOUT })
            }
            // Reading ahead was not enough. A new link's handshake carries the ack.
            (_, Some(since)) if needs_acks(ledger, settings) && link.writer.out.is_empty() => {
                (since + ACK_PATIENCE, const { &ACK_TIMEOUT })
            }
            _ => idle,
        };
        if stuck.0 < idle.0 { stuck } else { idle }
    }
}

fn needs_acks(ledger: &Ledger, settings: &Settings) -> bool {
    ledger.unacked_bytes() as u64 >= settings.send_queue_bytes
}

fn keepalive_interval(settings: &Settings) -> Duration {
    settings.keepalive_interval.min(settings.idle_timeout / 3)
}

fn message_size(preamble: &Preamble, settings: &Settings) -> Result<usize, Error> {
    let header = u64::from(preamble.lengths[0]);
    let shortest = if preamble.compressed { 1 } else { message::HEADER_LEN as u64 };
    if !(shortest..=settings.max_control_bytes).contains(&header) {
        return Err(Error::protocol(format!("a message's header has {header} bytes")));
    }
    let size = preamble.total_len() - header;
    Error::check_limit(
        "a message's size",
        size,
        settings.max_message_bytes,
        "ms_max_message_size",
    )?;
    Ok(size as usize)
}
