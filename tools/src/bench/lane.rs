//! One connection's share of the load. Each reply starts the next operation, on the worker.
//!
//! A lane has one slot for each operation in flight, and each slot has an object of its own. So
//! what a read must return is always known.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::osd::{Errno, Op, OsdOpReply};
use osd_net::{Connection, Event, Handler, Message, Payload};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::tally::Tally;
use super::target::Object;
use super::{Operation, Workload};

/// Each write is a window into one random buffer, at one of so many offsets.
pub const VARIANTS: usize = 4096;

/// A transaction id has its slot in the low bits, and a serial number above them.
const SLOT_BITS: u32 = 16;

/// What a lane is to do next.
#[derive(Clone, Copy)]
pub enum Phase {
    /// Write each object once, so that it can be read.
    Fill,
    Measure(Schedule),
    /// Delete each object.
    Clean,
}

#[derive(Clone, Copy)]
pub struct Schedule {
    pub start: Instant,
    pub count: u64,
    pub until: Option<Instant>,
    /// The seconds from one operation to the next, at a fixed rate.
    pub interval: Option<f64>,
}

pub struct Lane {
    workload: Workload,
    state: Mutex<State>,
    /// Told when a phase is over, or when a fixed rate has been caught up with.
    done: Arc<Notify>,
}

struct State {
    phase: Phase,
    /// How many operations the phase has started, and whether that is all.
    started: u64,
    exhausted: bool,
    slots: Vec<Slot>,
    idle: Vec<usize>,
    content: Bytes,
    serial: u64,
    rng: fastrand::Rng,
    last_heard: Instant,
    /// Whether an operation is due and has no slot. The main task then sleeps without a deadline.
    behind: bool,
    failed: bool,
    tally: Tally,
}

struct Slot {
    object: Object,
    /// Which variant was written last.
    holds: Option<usize>,
    flight: Option<Flight>,
}

#[derive(Clone, Copy)]
struct Flight {
    tid: u64,
    step: Step,
    due: Instant,
}

#[derive(Clone, Copy)]
enum Step {
    Write,
    Read,
    /// The write before it took this long, and counts once it is seen to have worked.
    ReadBack(Duration),
    Delete,
}

impl Lane {
    /// An OSD takes an id that it has seen from a client for a repeat, so each lane has its own.
    pub fn new(workload: Workload, number: u32, objects: Vec<Object>, done: Arc<Notify>) -> Self {
        let slot = |object| Slot { object, holds: None, flight: None };
        let state = State {
            phase: Phase::Fill,
            started: 0,
            exhausted: true,
            slots: objects.into_iter().map(slot).collect(),
            idle: (0..workload.depth as usize).collect(),
            content: Bytes::new(),
            serial: u64::from(number) << 32,
            rng: fastrand::Rng::new(),
            last_heard: Instant::now(),
            behind: false,
            failed: false,
            tally: Tally::new(),
        };
        Self { workload, state: Mutex::new(state), done }
    }

    /// `content` has [`VARIANTS`] bytes more than one operation.
    pub fn begin(&self, phase: Phase, content: &Bytes, connection: &Connection) {
        let mut state = self.state.lock();
        (state.phase, state.started, state.exhausted) = (phase, 0, state.failed);
        state.content = content.clone();
        self.pump(&mut state, connection, Instant::now());
    }

    /// Starts what has become due, and gives up on a silent peer. Gives when more will be due.
    pub fn tick(&self, connection: &Connection) -> Option<Instant> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.in_flight() > 0 && now - state.last_heard > self.workload.timeout {
            let timeout = self.workload.timeout;
            self.give_up(
                &mut state,
                format!("no reply for {timeout:?}: check the daemon, or raise --timeout"),
            );
            connection.mark_down();
        }
        self.pump(&mut state, connection, now)
    }

    /// Starts nothing more in this phase.
    pub fn wind_down(&self) {
        self.state.lock().exhausted = true;
    }

    pub fn is_done(&self) -> bool {
        self.state.lock().is_done()
    }

    pub fn succeeded(&self) -> u64 {
        self.state.lock().tally.latencies.len()
    }

    /// Forgets the latencies so far. Errors still count.
    pub fn end_warmup(&self) {
        let tally = &mut self.state.lock().tally;
        tally.latencies.clear();
        (tally.last_success, tally.not_started) = (None, 0);
    }

    pub fn tally(&self) -> Tally {
        self.state.lock().tally.clone()
    }

    fn pump(&self, state: &mut State, connection: &Connection, now: Instant) -> Option<Instant> {
        while !state.exhausted {
            let (slot, step, due) = match state.phase {
                Phase::Measure(schedule) => {
                    let offset = schedule
                        .interval
                        .map(|it| Duration::from_secs_f64(it * state.started as f64));
                    let due = offset.map_or(now, |offset| schedule.start + offset);
                    if state.started == schedule.count
                        || schedule.until.is_some_and(|end| due >= end)
                    {
                        break;
                    } else if let Some(end) =
                        schedule.until.filter(|end| now >= *end + (*end - schedule.start))
                    {
                        // What was due has had as long again as the run.
                        state.tally.not_started = ((end - due).as_secs_f64()
                            / schedule.interval.unwrap_or(f64::MAX))
                        .ceil() as u64;
                        break;
                    } else if due > now {
                        if std::mem::take(&mut state.behind) {
                            self.done.notify_one();
                        }
                        return Some(due);
                    }
                    state.behind |= state.idle.is_empty();
                    let reads = self.workload.op == Operation::Read
                        || self.workload.op == Operation::Mixed && state.rng.bool();
                    (state.idle.pop()?, if reads { Step::Read } else { Step::Write }, due)
                }
                // These begin with every slot idle, and use each once.
                _ if state.started == state.slots.len() as u64 => break,
                Phase::Fill => (state.idle.pop()?, Step::Write, now),
                Phase::Clean => (state.idle.pop()?, Step::Delete, now),
            };
            state.started += 1;
            if state.in_flight() == 1 {
                state.last_heard = now;
            }
            self.send(state, connection, slot, step, due);
        }
        state.exhausted = true;
        if state.is_done() {
            self.done.notify_one();
        }
        None
    }

    fn send(
        &self,
        state: &mut State,
        connection: &Connection,
        at: usize,
        step: Step,
        due: Instant,
    ) {
        let (slot, size) = (&mut state.slots[at], self.workload.size);
        let op = match step {
            Step::Write => {
                // Never the variant that is there, so that a lost write shows.
                let variant = (slot.holds.unwrap_or(0) + state.rng.usize(1..VARIANTS)) % VARIANTS;
                slot.holds = Some(variant);
                Op::write(0, state.content.slice(variant..variant + size))
            }
            Step::Read | Step::ReadBack(_) => Op::read(0, size as u64),
            Step::Delete if slot.holds.is_none() => return state.idle.insert(0, at),
            Step::Delete => Op::Delete,
        };
        state.serial += 1;
        let tid = state.serial << SLOT_BITS | at as u64;
        slot.flight = Some(Flight { tid, step, due });
        let request = slot.object.request(op).with_tid(tid);
        if let Err(error) = connection.try_send(request.encode()) {
            self.give_up(state, error);
        }
    }

    fn take_reply(
        &self,
        state: &mut State,
        connection: &Connection,
        reply: OsdOpReply,
        now: Instant,
    ) {
        let at = (reply.tid() & ((1 << SLOT_BITS) - 1)) as usize;
        let awaited = |slot: &mut Slot| slot.flight.take_if(|flight| flight.tid == reply.tid());
        let Some(Flight { step, due, .. }) = state.slots.get_mut(at).and_then(awaited) else {
            return state.tally.fail(1, "a reply answers no request in flight");
        };
        state.last_heard = now;
        match (step, self.check(state, at, step, reply)) {
            (_, Err(why)) => state.tally.fail(1, why),
            _ if !matches!(state.phase, Phase::Measure(_)) => {}
            (Step::Write, Ok(())) if self.workload.verify => {
                return self.send(state, connection, at, Step::ReadBack(now - due), due);
            }
            (Step::ReadBack(latency), Ok(())) => state.tally.succeed(latency, now),
            (_, Ok(())) => state.tally.succeed(now - due, now),
        }
        state.idle.push(at);
    }

    fn check(&self, state: &State, at: usize, step: Step, reply: OsdOpReply) -> Result<(), String> {
        let (slot, size) = (&state.slots[at], self.workload.size);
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
            || Payload::from(state.content.slice(slot.holds.unwrap_or(0)..).slice(..size));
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

    /// Every operation in flight counts as an error, and so does a loss with none.
    fn give_up(&self, state: &mut State, why: impl ToString) {
        if !std::mem::replace(&mut state.failed, true) {
            state.tally.fail(state.in_flight().max(1) as u64, why);
            state.exhausted = true;
            self.done.notify_one();
        }
    }
}

impl State {
    fn in_flight(&self) -> usize {
        self.slots.len() - self.idle.len()
    }

    fn is_done(&self) -> bool {
        self.failed || self.exhausted && self.in_flight() == 0
    }
}

impl Handler for Lane {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOpReply::KIND {
            return;
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        match OsdOpReply::decode(message) {
            _ if state.failed => {}
            Ok(reply) => self.take_reply(&mut state, connection, reply, now),
            Err(error) => self.give_up(&mut state, format!("a reply cannot be read: {error}")),
        }
        self.pump(&mut state, connection, now);
    }

    fn event(&self, connection: &Connection, event: Event) {
        let addr = connection.peer_addr();
        match event {
            Event::Closed(reason) => {
                self.give_up(&mut self.state.lock(), format!("{addr}: {reason}"))
            }
            Event::Reset => self.give_up(&mut self.state.lock(), format!("{addr} restarted")),
            _ => {}
        }
    }
}
