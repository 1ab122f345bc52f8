//! A link in service: messages, acks and keepalives, and the deadlines that watch them.

use std::time::{Duration, Instant};

use super::gate::Gate;
use super::ledger::Ledger;
use super::link::check_control_size;
use super::{Action, Link, Pressure, Settings};
use crate::Error;
use crate::wire::control::Control;
use crate::wire::frame::{Frame, Preamble};
use crate::wire::{Body, message};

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
    pub gate: Gate,
    pressure: Pressure,
    /// How many frames have been read to their end.
    pub frames: u64,
    /// Since when reading has waited for the gate.
    blocked_since: Option<Instant>,
    /// When the unfinished frame began, and the link's byte count then.
    frame_began: Option<(Instant, u64)>,
    /// The last sign of life, and the link's byte count then.
    heard: (Instant, u64),
    keepalive_due: Instant,
    /// Only the latest is answered, so a peer that never reads can't queue answers up.
    keepalive_to_answer: Option<u64>,
}

impl Traffic {
    pub fn new(lossy: bool, link: &Link, settings: &Settings, now: Instant) -> Self {
        Self {
            lossy,
            gate: Gate::default(),
            pressure: Pressure::default(),
            frames: 0,
            blocked_since: None,
            frame_began: None,
            heard: (now, link.fed),
            keepalive_due: now + keepalive_interval(settings),
            keepalive_to_answer: None,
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
            if let Some(action) = self.gate.poll(ledger) {
                return Ok(Some(action));
            }
            let must_wait = !self.gate.is_empty() && !self.needs_acks(ledger, settings);
            if must_wait {
                return Ok(self.block(now));
            }
            let Some(preamble) = link.reader.preamble()? else { break };
            if preamble.tag == message::TAG {
                if link.must_upgrade {
                    return Err(Error::protocol(
                        "a message came over TCP, though RDMA is required",
                    ));
                }
                let size = message_size(&preamble, settings)?;
                let read_ahead = (self.gate.read_ahead() + size) as u64;
                if !self.gate.is_empty() && read_ahead > settings.send_queue_bytes {
                    return Ok(self.block(now));
                }
            } else {
                check_control_size(&preamble, settings)?;
            }
            let Some(body) = link.reader.body()? else { break };
            (self.frame_began, self.blocked_since) = (None, None);
            self.frames += 1;
            if let Body::Complete(frame) = body
                && let Some(action) = self.take_frame(frame, link, ledger)?
            {
                return Ok(Some(action));
            }
        }
        self.blocked_since = None;
        if link.reader.is_mid_frame() && self.pressure.paused_since.is_none() {
            self.frame_began.get_or_insert((now, link.fed));
        }
        Ok(None)
    }

    /// Stops reading until the gate opens. The peer is not timed meanwhile.
    fn block(&mut self, now: Instant) -> Option<Action> {
        self.blocked_since.get_or_insert(now);
        self.frame_began = None;
        None
    }

    pub fn set_pressure(&mut self, pressure: Pressure) {
        self.pressure = pressure;
        self.frame_began = self.frame_began.filter(|_| pressure.paused_since.is_none());
    }

    /// Since when it is this side that keeps the peer's bytes waiting.
    fn held_up_since(&self) -> Option<Instant> {
        self.blocked_since.or(self.pressure.paused_since)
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
            self.gate.push(numbers.seq, message);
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

    /// The gate may be waiting for room that only an ack can make, and acks travel behind the
    /// peer's messages. So a session with a full replay buffer reads on, within the same budget.
    fn needs_acks(&self, ledger: &Ledger, settings: &Settings) -> bool {
        let full = if self.pressure.queue_is_full { 1 } else { settings.send_queue_bytes };
        ledger.unacked_bytes() as u64 >= full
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
        if !writer.is_mid_frame() {
            ledger.release_written(writer.out.len());
        }
        if writer.out.is_empty() && self.held_up_since().is_some() {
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
        let stuck = match (self.frame_began, self.held_up_since()) {
            (Some((began, fed)), _) => {
                let earned = Duration::from_secs((link.fed - fed) / SLOWEST_BYTES_PER_SECOND);
                (began + settings.frame_timeout + earned, const { &FRAME_TIMEOUT })
            }
            // Reading ahead was not enough. A new link's handshake carries the ack.
            (_, Some(since)) if self.needs_acks(ledger, settings) && link.writer.out.is_empty() => {
                (since + ACK_PATIENCE, const { &ACK_TIMEOUT })
            }
            _ => idle,
        };
        if stuck.0 < idle.0 { stuck } else { idle }
    }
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
