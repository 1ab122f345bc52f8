//! The load generator of one connection.
//!
//! It has one slot for each operation in flight, and each slot has an object of its own. So the
//! generator always knows what a read must return.
//!
//! The main task calls `begin` for each [`Phase`], and then `tick` until `is_done`. The generator
//! is also the connection's handler, so each reply starts the next operation on the messenger's
//! worker, without waking the main task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::osd::{self, Errno, OsdOpReply};
use osd_net::{Connection, Event, Handler, Message, Payload};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::stats::Stats;
use super::target::Object;
use super::workload::{Operation, Workload};

/// Each write of fresh data is a slice of one random buffer, which starts at one of this many offsets.
pub(super) const CONTENT_OFFSETS: usize = 4096;

/// A transaction id has the slot's index in this many low bits, and a serial number above them.
const SLOT_BITS: u32 = 16;

/// The phases of a run, in their order.
#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// Write each object once, so that it can be read.
    Fill,
    /// Run the workload. A warm-up is a phase of this kind too.
    Measure(Schedule),
    /// Delete each object.
    Cleanup,
}

/// When one generator issues its operations. It stops after `count` of them, or at `until`.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub(super) start: Instant,
    pub(super) count: u64,
    pub(super) until: Option<Instant>,
    /// The seconds between two operations, if the rate is fixed.
    pub(super) interval: Option<f64>,
}

pub(super) struct LoadGenerator {
    workload: Workload,
    state: Mutex<State>,
    /// Notified when a phase ends, or when the generator has caught up with a fixed rate.
    wake_main: Arc<Notify>,
}

struct State {
    phase: Phase,
    /// How many operations this phase has issued.
    issued: u64,
    /// Whether this phase will issue no more operations.
    all_issued: bool,
    slots: Vec<Slot>,
    idle_slots: Vec<usize>,
    content: Bytes,
    /// Without fresh data every write sends this, as Ceph's benchmark sends one buffer.
    repeated_data: Payload,
    serial: u64,
    rng: fastrand::Rng,
    /// When the last reply came, or the generator left idleness. `--timeout` counts from here.
    last_activity: Instant,
    /// Whether an operation is due and no slot is idle. The main task then has no due time to sleep
    /// until, so it must be woken when the generator catches up.
    is_behind: bool,
    failed: bool,
    stats: Stats,
}

struct Slot {
    object: Object,
    /// The offset in `content` of the last write, or `None` if the object was never written.
    content_offset: Option<usize>,
    op_in_flight: Option<InFlightOp>,
}

#[derive(Clone, Copy)]
struct InFlightOp {
    tid: u64,
    step: Step,
    due: Instant,
}

#[derive(Clone, Copy)]
enum Step {
    Write,
    Read,
    /// The read that verifies a write. It carries that write's latency, which is recorded only if
    /// the data matches.
    ReadBack(Duration),
    Delete,
}

impl LoadGenerator {
    /// Creates a generator with one slot for each object.
    ///
    /// An OSD treats a transaction id that it has seen from a client as a resend. So
    /// `generator_index` gives each generator its own range of ids.
    pub(super) fn new(
        workload: Workload,
        generator_index: u32,
        objects: Vec<Object>,
        wake_main: Arc<Notify>,
    ) -> Self {
        let slot = |object| Slot { object, content_offset: None, op_in_flight: None };
        let state = State {
            phase: Phase::Fill,
            issued: 0,
            all_issued: true,
            slots: objects.into_iter().map(slot).collect(),
            idle_slots: (0..workload.depth as usize).collect(),
            content: Bytes::new(),
            repeated_data: Payload::new(),
            serial: u64::from(generator_index) << 32,
            rng: fastrand::Rng::new(),
            last_activity: Instant::now(),
            is_behind: false,
            failed: false,
            stats: Stats::new(),
        };
        Self { workload, state: Mutex::new(state), wake_main }
    }

    /// Starts a phase. `content` must be [`CONTENT_OFFSETS`] bytes longer than one operation.
    pub(super) fn begin(&self, phase: Phase, content: &Bytes, connection: &Connection) {
        let mut state = self.state.lock();
        (state.phase, state.issued, state.all_issued) = (phase, 0, state.failed);
        state.content = content.clone();
        state.repeated_data = content.slice(..self.workload.size).into();
        self.issue_due_ops(&mut state, connection, Instant::now());
    }

    /// Issues the operations that are due, and aborts if the peer has been silent for too long.
    /// Returns when the next operation is due, if the rate is fixed.
    pub(super) fn tick(&self, connection: &Connection) -> Option<Instant> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.in_flight() > 0 && now - state.last_activity > self.workload.timeout {
            let timeout = self.workload.timeout;
            self.abort(
                &mut state,
                format!("no reply for {timeout:?}: check the daemon, or raise --timeout"),
            );
            connection.mark_down();
        }
        self.issue_due_ops(&mut state, connection, now)
    }

    /// Issues no more operations in this phase. Those in flight still finish.
    pub(super) fn stop_issuing(&self) {
        self.state.lock().all_issued = true;
    }

    pub(super) fn is_done(&self) -> bool {
        self.state.lock().is_done()
    }

    pub(super) fn succeeded(&self) -> u64 {
        self.state.lock().stats.latencies.len()
    }

    /// Discards the latencies of the warm-up. Its errors still count.
    pub(super) fn end_warmup(&self) {
        let stats = &mut self.state.lock().stats;
        stats.latencies.clear();
        (stats.last_success, stats.not_started) = (None, 0);
    }

    pub(super) fn stats(&self) -> Stats {
        self.state.lock().stats.clone()
    }

    /// Fills idle slots with the operations that are due. Returns when the next one is due, if that
    /// is all that it waits for.
    fn issue_due_ops(
        &self,
        state: &mut State,
        connection: &Connection,
        now: Instant,
    ) -> Option<Instant> {
        while !state.all_issued {
            let (slot, step, due) = match state.phase {
                Phase::Measure(schedule) => {
                    let delay = schedule
                        .interval
                        .map(|it| Duration::from_secs_f64(it * state.issued as f64));
                    let due = delay.map_or(now, |delay| schedule.start + delay);
                    if state.issued == schedule.count
                        || schedule.until.is_some_and(|end| due >= end)
                    {
                        break;
                    } else if let Some(end) =
                        schedule.until.filter(|end| now >= *end + (*end - schedule.start))
                    {
                        // The backlog has had as long again as the run itself, so give up on the
                        // rest.
                        state.stats.not_started = ((end - due).as_secs_f64()
                            / schedule.interval.unwrap_or(f64::MAX))
                        .ceil() as u64;
                        break;
                    } else if due > now {
                        if std::mem::take(&mut state.is_behind) {
                            self.wake_main.notify_one();
                        }
                        return Some(due);
                    }
                    state.is_behind |= state.idle_slots.is_empty();
                    let reads = self.workload.op == Operation::Read
                        || self.workload.op == Operation::Mixed && state.rng.bool();
                    (state.idle_slots.pop()?, if reads { Step::Read } else { Step::Write }, due)
                }
                // The fill and the cleanup begin with every slot idle, and use each slot once.
                _ if state.issued == state.slots.len() as u64 => break,
                Phase::Fill => (state.idle_slots.pop()?, Step::Write, now),
                Phase::Cleanup => (state.idle_slots.pop()?, Step::Delete, now),
            };
            state.issued += 1;
            if state.in_flight() == 1 {
                state.last_activity = now;
            }
            self.send(state, connection, slot, step, due);
        }
        state.all_issued = true;
        if state.is_done() {
            self.wake_main.notify_one();
        }
        None
    }

    fn send(
        &self,
        state: &mut State,
        connection: &Connection,
        index: usize,
        step: Step,
        due: Instant,
    ) {
        let (slot, size) = (&mut state.slots[index], self.workload.size);
        let op = match step {
            Step::Write if !self.workload.has_fresh_data() => {
                slot.content_offset = Some(0);
                osd::Operation::write(0, state.repeated_data.clone())
            }
            Step::Write => {
                // The content differs from the object's last, so that a lost write is noticed.
                let offset = (slot.content_offset.unwrap_or(0)
                    + state.rng.usize(1..CONTENT_OFFSETS))
                    % CONTENT_OFFSETS;
                slot.content_offset = Some(offset);
                osd::Operation::write(0, state.content.slice(offset..offset + size))
            }
            Step::Read | Step::ReadBack(_) => osd::Operation::read(0, size as u64),
            Step::Delete if slot.content_offset.is_none() => {
                return state.idle_slots.insert(0, index);
            }
            Step::Delete => osd::Operation::Delete,
        };
        state.serial += 1;
        let tid = state.serial << SLOT_BITS | index as u64;
        slot.op_in_flight = Some(InFlightOp { tid, step, due });
        let request = slot.object.request(op).with_tid(tid);
        if let Err(error) = connection.try_send(request.encode()) {
            self.abort(state, error);
        }
    }

    fn handle_reply(
        &self,
        state: &mut State,
        connection: &Connection,
        reply: OsdOpReply,
        now: Instant,
    ) {
        let index = (reply.tid() & ((1 << SLOT_BITS) - 1)) as usize;
        let awaited = |slot: &mut Slot| {
            slot.op_in_flight.take_if(|op_in_flight| op_in_flight.tid == reply.tid())
        };
        let Some(InFlightOp { step, due, .. }) = state.slots.get_mut(index).and_then(awaited)
        else {
            return state.stats.record_errors(1, "a reply answers no request in flight");
        };
        state.last_activity = now;
        match (step, self.check_reply(state, index, step, reply)) {
            (_, Err(why)) => state.stats.record_errors(1, why),
            _ if !matches!(state.phase, Phase::Measure(_)) => {}
            (Step::Write, Ok(())) if self.workload.verify => {
                return self.send(state, connection, index, Step::ReadBack(now - due), due);
            }
            (Step::ReadBack(latency), Ok(())) => state.stats.record_success(latency, now),
            (_, Ok(())) => state.stats.record_success(now - due, now),
        }
        state.idle_slots.push(index);
    }

    fn check_reply(
        &self,
        state: &State,
        index: usize,
        step: Step,
        reply: OsdOpReply,
    ) -> Result<(), String> {
        let (slot, size) = (&state.slots[index], self.workload.size);
        let data = match (step, reply.into_data()) {
            (Step::Delete, Err(Errno::NO_ENTRY)) | (Step::Write | Step::Delete, Ok(_)) => {
                return Ok(());
            }
            (_, Err(Errno::NO_SPACE)) => {
                return Err("the store is full: raise the daemon's --store-size".into());
            }
            (_, Err(Errno::NOT_PERMITTED)) => {
                return Err("the OSD does not permit it: check this key's capabilities".into());
            }
            (_, Err(Errno::HOST_DOWN)) => {
                return Err("a replica is down: see the daemon's `peers`".into());
            }
            (_, Err(errno)) => return Err(format!("the OSD answered: {errno}")),
            (_, Ok(data)) => data,
        };
        let written =
            || Payload::from(state.content.slice(slot.content_offset.unwrap_or(0)..).slice(..size));
        if data.len() != size {
            Err(format!(
                "a read gave {} of {size} bytes: does this server keep what is written?",
                data.len()
            ))
        } else if self.workload.verify && data != written() {
            Err("a read differs from what was written: does this server keep it?".into())
        } else {
            Ok(())
        }
    }

    /// Ends the load for good. Each operation in flight counts as an error, and there is at least
    /// one error even if none is in flight.
    fn abort(&self, state: &mut State, why: impl ToString) {
        if !std::mem::replace(&mut state.failed, true) {
            state.stats.record_errors(state.in_flight().max(1) as u64, why);
            state.all_issued = true;
            self.wake_main.notify_one();
        }
    }
}

impl State {
    fn in_flight(&self) -> usize {
        self.slots.len() - self.idle_slots.len()
    }

    fn is_done(&self) -> bool {
        self.failed || self.all_issued && self.in_flight() == 0
    }
}

impl Handler for LoadGenerator {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOpReply::KIND {
            return;
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        match OsdOpReply::decode(message) {
            _ if state.failed => {}
            Ok(reply) => self.handle_reply(&mut state, connection, reply, now),
            Err(error) => self.abort(&mut state, format!("a reply cannot be read: {error}")),
        }
        self.issue_due_ops(&mut state, connection, now);
    }

    fn event(&self, connection: &Connection, event: Event) {
        let addr = connection.peer_addr();
        match event {
            Event::Closed(reason) => {
                self.abort(&mut self.state.lock(), format!("{addr}: {reason}"))
            }
            Event::Reset => self.abort(&mut self.state.lock(), format!("{addr} restarted")),
            _ => {}
        }
    }
}
