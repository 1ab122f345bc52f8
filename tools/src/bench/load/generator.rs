//! [`Generator`], which keeps one link's operations in flight for one phase.
//!
//! Each reply starts the next operation on the messenger's worker, without waking the main task. That task only
//! starts the operations of a fixed rate, and decides when to give up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::client::Wait;
use osd_net::osd::{Errno, Operation, OsdOpReply};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::blocks::{Block, Blocks};
use super::link::{Link, Outcome, Ticket};
use super::schedule::{Next, Schedule};
use crate::bench::pool::Placements;
use crate::bench::stats::{Ending, Kind, Placement, Sample, Stats};

/// A generator hands in this many samples at once, so that workers seldom meet at the lock of the statistics.
const SAMPLE_BATCH: usize = 64;

/// `CEPH_OSD_OP_FLAG_FAILOK` lets an operation fail without failing its request.
const MAY_FAIL: u32 = 2;

/// What a generator works with. It outlasts the phases of a run.
pub(in crate::bench) struct Source {
    /// The index of the target whose figures it adds to.
    pub(in crate::bench) target: usize,
    pub(in crate::bench) link: Link,
    pub(in crate::bench) blocks: Mutex<Blocks>,
    /// A cluster has these.
    pub(in crate::bench) placements: Option<Arc<Placements>>,
    /// Whether a write must replace its whole object, as in an erasure-coded pool without overwrites.
    pub(in crate::bench) writes_whole_objects: bool,
}

impl Source {
    pub(in crate::bench) fn with_blocks(&self, blocks: Blocks) -> Self {
        Self {
            link: self.link.clone(),
            blocks: blocks.into(),
            placements: self.placements.clone(),
            ..*self
        }
    }
}

/// What the operations of a phase do.
#[derive(Clone, Copy)]
pub(in crate::bench) enum Access {
    /// They read or write. With `verifies`, each write is read back.
    Mix { read_percent: u8, verifies: bool },
    /// They carry data to the primary and back, and involve no replica.
    Echo,
}

/// What all generators of a phase share.
pub(super) struct Common {
    pub(super) access: Access,
    pub(super) depth: usize,
    pub(super) start: Instant,
    pub(super) stats: Mutex<Stats>,
    /// This is notified when a generator ends, or has caught up with a fixed rate.
    pub(super) wake_main: Notify,
}

pub(super) struct Generator {
    source: Arc<Source>,
    phase: Arc<Common>,
    state: Mutex<State>,
}

struct State {
    schedule: Schedule,
    slots: Vec<Option<InFlight>>,
    idle_slots: Vec<usize>,
    /// Whether an operation is due and no slot is idle. The main task then has no due time to sleep
    /// until, so it must be woken when the generator catches up.
    is_behind: bool,
    replies: u64,
    samples: Vec<Sample>,
    has_ended: bool,
}

struct InFlight {
    ticket: Ticket,
    operation: Planned,
}

struct Planned {
    step: Step,
    block: Block,
    due: Instant,
    sent: Instant,
    placement: Option<Arc<Placement>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Write,
    Read,
    /// The read that verifies the write which was answered at this time. That counts only if the data matches.
    ReadBack(Instant),
    Echo,
}

impl Generator {
    pub(super) fn new(source: Arc<Source>, schedule: Schedule, phase: Arc<Common>) -> Arc<Self> {
        let state = State {
            schedule,
            slots: (0..phase.depth).map(|_| None).collect(),
            idle_slots: (0..phase.depth).collect(),
            is_behind: false,
            replies: 0,
            samples: Vec::new(),
            has_ended: false,
        };
        Arc::new(Self { source, phase, state: state.into() })
    }

    /// Starts the operations that are due. Returns when the next is, if the generator waits only for that.
    pub(super) fn start_due_operations(self: &Arc<Self>) -> Option<Instant> {
        self.fill_slots(&mut self.state.lock(), &mut self.source.blocks.lock(), Instant::now())
    }

    pub(super) fn has_ended(&self) -> bool {
        self.state.lock().has_ended
    }

    /// Hands in the samples so far. Returns the number of replies, if any operation awaits one.
    pub(super) fn progress(&self) -> Option<u64> {
        let state = &mut *self.state.lock();
        self.hand_in(state);
        (state.idle_slots.len() < state.slots.len() && !state.has_ended).then_some(state.replies)
    }

    /// Returns what the oldest operation is waiting for.
    pub(super) fn waits_for(&self) -> Option<Wait> {
        let oldest =
            self.state.lock().slots.iter().flatten().min_by_key(|it| it.operation.sent)?.ticket;
        self.source.link.waits_for(oldest)
    }

    /// Starts no more operations. Those in flight may still finish.
    pub(super) fn stop(&self) {
        self.state.lock().schedule.stop();
    }

    /// Ends the phase at once. With a reason, that is an error.
    pub(super) fn give_up(&self, why: Option<String>) {
        self.abandon(&mut self.state.lock(), &self.source.blocks.lock(), why);
    }

    fn fill_slots(
        self: &Arc<Self>,
        state: &mut State,
        blocks: &mut Blocks,
        now: Instant,
    ) -> Option<Instant> {
        while !state.has_ended {
            let due = match state.schedule.next(now) {
                Next::Due(due) => due,
                Next::Later(due) => {
                    if std::mem::take(&mut state.is_behind) {
                        self.phase.wake_main.notify_one();
                    }
                    return Some(due);
                }
                Next::End if state.idle_slots.len() < state.slots.len() => return None,
                Next::End => {
                    self.end(state, now);
                    return None;
                }
            };
            state.is_behind |= state.idle_slots.is_empty();
            let (slot, block) = (state.idle_slots.pop()?, blocks.choose());
            let step = match self.phase.access {
                Access::Mix { read_percent, .. } if fastrand::u8(..100) < read_percent => {
                    Step::Read
                }
                Access::Mix { .. } => Step::Write,
                Access::Echo => Step::Echo,
            };
            let placement =
                self.source.placements.as_ref().and_then(|it| it.of(blocks.locate(block).0));
            state.schedule.advance();
            state.slots[slot] =
                Some(self.send(blocks, slot, Planned { step, block, due, sent: now, placement }));
        }
        None
    }

    fn send(self: &Arc<Self>, blocks: &mut Blocks, slot: usize, operation: Planned) -> InFlight {
        let (link, generator) = (&self.source.link, self.clone());
        let data = matches!(operation.step, Step::Write | Step::Echo)
            .then(|| blocks.next_data(operation.block));
        let (object, offset, len) = blocks.locate(operation.block);
        let read = Operation::read(offset, len as u64);
        let request = match data {
            None => link.request(object, [read]),
            // A comparison is the only read that brings data along.
            Some(data) if operation.step == Step::Echo => {
                let comparison = Operation::CompareExtent { offset, data, truncation: None };
                link.request(object, [read, comparison]).with_operation_flags(1, MAY_FAIL)
            }
            Some(data) if self.source.writes_whole_objects => {
                link.request(object, [Operation::write_full(data)])
            }
            Some(data) => link.request(object, [Operation::write(offset, data)]),
        };
        let ticket =
            link.submit(object, request, move |outcome| generator.handle_outcome(slot, outcome));
        InFlight { ticket, operation }
    }

    fn handle_outcome(self: &Arc<Self>, slot: usize, outcome: Outcome) {
        let (state, blocks) = (&mut *self.state.lock(), &mut *self.source.blocks.lock());
        let (link, now) = (&self.source.link, Instant::now());
        // The operation is gone if it was given up while its reply waited for the lock.
        let Some(InFlight { operation: Planned { step, block, .. }, .. }) = state.slots[slot]
        else {
            return;
        };
        if step == Step::Write {
            blocks.locate(block).0.note_write(&outcome);
        }
        let checked = match outcome.map(|reply| (reply.result(), reply)) {
            Err(why) => return self.abandon(state, blocks, Some(why)),
            Ok((Err(errno), _)) if link.is_final(errno) => {
                return self.abandon(state, blocks, Some(link.explain(errno)));
            }
            Ok((_, reply)) => self.check(blocks, step, block, reply),
        };
        let Some(InFlight { operation, .. }) = state.slots[slot].take() else { return };
        state.replies += 1;
        if checked.is_ok()
            && step == Step::Write
            && matches!(self.phase.access, Access::Mix { verifies: true, .. })
        {
            state.slots[slot] =
                Some(self.send(blocks, slot, Planned { step: Step::ReadBack(now), ..operation }));
            return;
        }
        let ending =
            checked.map_or_else(|why| self.note_error(why, Ending::Failed), |()| Ending::Succeeded);
        self.record(state, blocks, operation, ending, now);
        blocks.release(block);
        state.idle_slots.push(slot);
        self.fill_slots(state, blocks, now);
    }

    fn check(
        &self,
        blocks: &Blocks,
        step: Step,
        block: Block,
        reply: OsdOpReply,
    ) -> Result<(), String> {
        let len = blocks.locate(block).2;
        match (step, reply.into_data()) {
            (Step::Echo, Err(errno)) if errno.0 >= Errno::mismatch_at(0).0 => Ok(()),
            (_, Err(errno)) => Err(self.source.link.explain(errno)),
            (Step::Write | Step::Echo, Ok(_)) => Ok(()),
            (_, Ok(data)) if data.len() != len => Err(format!(
                "a read gave {} of {len} bytes: does this server keep what is written?",
                data.len()
            )),
            (_, Ok(data)) if blocks.differs(block, &data) => {
                Err("a read differs from what was written: does this server keep it?".into())
            }
            (_, Ok(_)) => Ok(()),
        }
    }

    fn note_error(&self, why: String, ending: Ending) -> Ending {
        self.phase.stats.lock().targets[self.source.target].first_error.get_or_insert(why);
        ending
    }

    fn record(
        &self,
        state: &mut State,
        blocks: &Blocks,
        operation: Planned,
        ending: Ending,
        now: Instant,
    ) {
        let Planned { step, block, due, sent, placement } = operation;
        let answered = match step {
            Step::ReadBack(written) if ending == Ending::Succeeded => written,
            _ => now,
        };
        state.samples.push(Sample {
            kind: if matches!(step, Step::Read | Step::Echo) { Kind::Read } else { Kind::Write },
            bytes: blocks.locate(block).2,
            ending,
            at: now - self.phase.start,
            latency: answered - due,
            service_time: answered - sent,
            placement,
        });
        if state.samples.len() >= SAMPLE_BATCH {
            self.hand_in(state);
        }
    }

    fn hand_in(&self, state: &mut State) {
        let stats = &mut *self.phase.stats.lock();
        state.samples.drain(..).for_each(|sample| stats.record(self.source.target, &sample));
    }

    /// Cancels the operations in flight, and counts the time that they have waited.
    fn abandon(&self, state: &mut State, blocks: &Blocks, why: Option<String>) {
        if state.has_ended {
            return;
        }
        let (ending, now) = (
            why.map_or(Ending::Interrupted, |why| self.note_error(why, Ending::Unanswered)),
            Instant::now(),
        );
        for InFlight { ticket, operation } in
            Vec::from_iter(state.slots.iter_mut().filter_map(Option::take))
        {
            if self.source.link.cancel(ticket) && operation.step == Step::Write {
                blocks.locate(operation.block).0.set_may_exist(true);
            }
            self.record(state, blocks, operation, ending, now);
        }
        state.schedule.stop();
        self.end(state, now);
    }

    /// At a low rate the last operation ends well before the run does, and the whole of that counts.
    fn end(&self, state: &mut State, now: Instant) {
        state.has_ended = true;
        self.hand_in(state);
        let length: Duration =
            state.schedule.until().map_or(now, |until| until.max(now)) - self.phase.start;
        let target = &mut self.phase.stats.lock().targets[self.source.target];
        target.seconds = target.seconds.max(length.as_secs_f64());
        target.not_started += state.schedule.not_started;
        self.phase.wake_main.notify_one();
    }
}
