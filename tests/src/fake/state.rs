//! What the fake cards do with requests, and the rules that they hold the stack to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use osd_net_rdma::memory::{Region, Span};
use osd_net_rdma::verbs::{Completion, Event, Failure, Request, Route, Shape, Sizes, Work};

use super::Card;

pub const INLINE_LIMIT: usize = 220;

/// Ways to misbehave.
#[derive(Default)]
pub struct Switches {
    /// Making a queue pair fails.
    pub refuse_pairs: bool,
    /// Packets vanish, and the sender's retries never run out.
    pub black_hole: bool,
    /// Connecting a queue pair to this host blocks, as the search for its hardware address does.
    pub dead_host: Option<Ipv4Addr>,
    /// READs stay unanswered.
    pub hold_reads: bool,
    /// A failed queue pair flushes nothing and sends no event.
    pub mute_flushes: bool,
    /// A send completes only when there is nothing else to do.
    pub late_completions: bool,
}

pub struct State {
    rng: fastrand::Rng,
    pub switches: Switches,
    pub devices: BTreeMap<u32, Device>,
    pub pairs: BTreeMap<u32, Pair>,
    pub down: BTreeSet<&'static str>,
    pub removed: BTreeSet<&'static str>,
    pub connected_mtus: Vec<u16>,
    pub violations: Vec<String>,
    pub stopped: bool,
    last_number: u32,
}

pub struct Device {
    pub card: Card,
    pub region: Arc<Region>,
    pub sizes: Sizes,
    pub receives: VecDeque<(u64, Span)>,
    /// Each with the number of its send queue's slots that polling it frees.
    pub completions: VecDeque<(Completion, usize)>,
    pub events: VecDeque<Event>,
    pub armed: bool,
    /// For notices and for events.
    pub bells: Arc<[OwnedFd; 2]>,
}

pub struct Pair {
    pub device: u32,
    pub shape: Shape,
    pub route: Option<Route>,
    pub failed: bool,
    /// With the bytes of an inline SEND.
    pub queued: VecDeque<(Request, Option<Vec<u8>>)>,
    /// As on a card, a slot is free only once a completion at or after it has been polled.
    pub occupied: usize,
    pub unreported: usize,
    pub late: VecDeque<(Completion, usize)>,
    pub receives: VecDeque<(u64, Span)>,
    pub windows: Vec<Window>,
}

#[derive(Clone, Copy)]
pub struct Window {
    pub key: u32,
    pub over: Option<Span>,
}

/// A request that can't be carried out yet.
struct Blocked;

impl State {
    pub fn new(seed: u64) -> Self {
        let (switches, devices, pairs, down, removed, connected_mtus, violations) =
            Default::default();
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            rng,
            switches,
            devices,
            pairs,
            down,
            removed,
            connected_mtus,
            violations,
            stopped: false,
            last_number: 0,
        }
    }

    pub fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    /// Records a violation unless the rule holds, and says whether it does.
    pub fn rule(&mut self, holds: bool, broken: &str) -> bool {
        if !holds {
            self.violations.push(broken.to_owned());
        }
        holds
    }

    pub fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).unwrap()
    }

    pub fn device(&mut self, number: u32) -> &mut Device {
        self.devices.get_mut(&number).unwrap()
    }

    /// Does one thing, and says whether there was any to do.
    pub fn step(&mut self) -> bool {
        let busy = |(_, pair): &(_, &Pair)| !pair.queued.is_empty() || !pair.late.is_empty();
        let mut numbers: Vec<u32> =
            self.pairs.iter().filter(busy).map(|(number, _)| *number).collect();
        self.rng.shuffle(&mut numbers);
        let report_first = !self.switches.late_completions && self.rng.bool();
        report_first && numbers.iter().any(|number| self.report(*number))
            || numbers.iter().any(|number| self.work(*number))
            || numbers.iter().any(|number| self.report(*number))
    }

    fn report(&mut self, number: u32) -> bool {
        let pair = self.pair(number);
        let (device, next) = (pair.device, pair.late.pop_front());
        next.map(|(completion, frees)| self.complete(device, completion, frees)).is_some()
    }

    fn work(&mut self, number: u32) -> bool {
        let Some((request, inline)) = self.pair(number).queued.front().cloned() else {
            return false;
        };
        let outcome = match (self.pairs[&number].failed, self.switches.mute_flushes) {
            (true, true) => Err(Blocked),
            (true, false) => Ok(Some(Failure::Flushed)),
            (false, _) => self.carry_out(number, request.work, inline),
        };
        let Ok(failure) = outcome else { return false };
        let pair = self.pair(number);
        pair.queued.pop_front();
        pair.unreported += 1;
        if request.signalled || failure.is_some() {
            let completion =
                Completion { id: request.id, pair: number, failure, len: 0, immediate: None };
            pair.late.push_back((completion, std::mem::take(&mut pair.unreported)));
        }
        if failure.is_some() {
            self.fail(number);
        }
        true
    }

    fn carry_out(
        &mut self,
        number: u32,
        work: Work,
        inline: Option<Vec<u8>>,
    ) -> Result<Option<Failure>, Blocked> {
        match work {
            Work::SendTo { .. } => unreachable!("it is refused when it is posted"),
            Work::Bind { window, key, span } => {
                let old = self.pair(number).windows[window];
                self.rule(old.over.is_none(), "a window was bound while it was valid");
                self.rule(key >> 8 == old.key >> 8 && key != old.key, "a bind has a bad key");
                self.pair(number).windows[window] = Window { key, over: Some(span) };
            }
            Work::Invalidate { key } => {
                let window = self.pair(number).windows.iter_mut().find(|window| window.key == key);
                let was_valid = window.and_then(|window| window.over.take()).is_some();
                self.rule(was_valid, "an invalid key was invalidated");
            }
            Work::Send { span, immediate, .. } => {
                let Some(peer) = self.reach(number)? else { return Ok(Some(Failure::Unreachable)) };
                return self.send(
                    number,
                    peer,
                    inline.as_deref().map_or(span, Span::of),
                    immediate,
                );
            }
            Work::Read { .. } if self.switches.hold_reads => return Err(Blocked),
            Work::Read { into, from, key } => {
                let Some(peer) = self.reach(number)? else { return Ok(Some(Failure::Unreachable)) };
                let covers = |over: Span| {
                    over.addr <= from
                        && from + u64::from(into.len) <= over.addr + u64::from(over.len)
                };
                if !self
                    .pair(peer)
                    .windows
                    .iter()
                    .any(|it| it.key == key && it.over.is_some_and(covers))
                {
                    return Ok(Some(Failure::AccessDenied));
                }
                copy(Span { addr: from, len: into.len }, into);
            }
        }
        Ok(None)
    }

    /// The peer, or `None` once the retries have run out.
    fn reach(&mut self, number: u32) -> Result<Option<u32>, Blocked> {
        if self.switches.black_hole {
            return Err(Blocked);
        }
        let ours = self.pairs[&number].route.unwrap();
        let Some(peer) = self.pairs.get(&ours.peer.number).filter(|peer| !peer.failed) else {
            return Ok(None);
        };
        let theirs = peer.route.ok_or(Blocked)?;
        let names =
            [peer.device, self.pairs[&number].device].map(|device| self.devices[&device].card.name);
        if theirs.peer.number != number || names.iter().any(|name| self.down.contains(name)) {
            return Ok(None);
        }
        self.rule(ours.mtu == theirs.mtu, "the two ends have different MTUs");
        self.rule(ours.first_psn == theirs.peer.first_psn, "the two ends have different PSNs");
        self.rule(ours.reads <= theirs.reads, "the peer allows fewer READs at once");
        Ok(Some(ours.peer.number))
    }

    fn send(
        &mut self,
        number: u32,
        peer: u32,
        from: Span,
        immediate: Option<u32>,
    ) -> Result<Option<Failure>, Blocked> {
        let device = self.pair(peer).device;
        let queue = match self.pair(peer).shape.own_receives {
            0 => &mut self.device(device).receives,
            _ => &mut self.pair(peer).receives,
        };
        let Some((id, into)) = queue.pop_front() else {
            if self.pair(number).route.unwrap().waits_for_buffers {
                return Err(Blocked);
            }
            self.rule(false, "a SEND found no receive buffer");
            return Ok(Some(Failure::NoBuffer));
        };
        let fits = self.rule(from.len <= into.len, "a SEND is longer than its receive buffer");
        if fits {
            copy(from, into);
        }
        let failure = (!fits).then_some(Failure::TooLong);
        self.complete(device, Completion { id, pair: peer, failure, len: from.len, immediate }, 0);
        Ok(failure)
    }

    fn complete(&mut self, device: u32, completion: Completion, frees: usize) {
        let device = self.device(device);
        device.completions.push_back((completion, frees));
        if std::mem::take(&mut device.armed) {
            ring(&device.bells[0]);
        }
        let fits = device.completions.len() <= device.sizes.completions as usize;
        self.rule(fits, "a completion queue overran");
    }

    pub fn fail(&mut self, number: u32) {
        let pair = self.pair(number);
        let (device, was_failed) = (pair.device, std::mem::replace(&mut pair.failed, true));
        if was_failed || self.switches.mute_flushes {
            return;
        }
        for (id, _) in std::mem::take(&mut self.pair(number).receives) {
            let failure = Some(Failure::Flushed);
            self.complete(
                device,
                Completion { id, pair: number, failure, len: 0, immediate: None },
                0,
            );
        }
        self.device(device).raise(Event::LastReceive(number));
    }

    pub fn set_port(&mut self, name: &'static str, up: bool) {
        if up {
            self.down.remove(name);
        } else {
            self.down.insert(name);
        }
        self.raise_on(name, Event::PortChanged);
    }

    pub fn remove(&mut self, name: &'static str) {
        self.removed.insert(name);
        self.down.insert(name);
        self.raise_on(name, Event::Fatal);
    }

    fn raise_on(&mut self, name: &str, event: Event) {
        self.devices.values_mut().filter(|it| it.card.name == name).for_each(|it| it.raise(event));
    }

    pub fn bound_windows(&self) -> usize {
        self.pairs.values().flat_map(|pair| &pair.windows).filter(|it| it.over.is_some()).count()
    }

    pub fn pending_reads(&self) -> usize {
        let queued = self.pairs.values().flat_map(|pair| &pair.queued);
        queued.filter(|(request, _)| matches!(request.work, Work::Read { .. })).count()
    }
}

impl Device {
    fn raise(&mut self, event: Event) {
        self.events.push_back(event);
        ring(&self.bells[1]);
    }
}

fn ring(bell: &OwnedFd) {
    rustix::io::write(bell, &1u64.to_ne_bytes()).unwrap();
}

pub fn bytes_of(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len as usize];
    copy(span, Span { addr: bytes.as_mut_ptr().expose_provenance() as u64, len: span.len });
    bytes
}

fn copy(from: Span, to: Span) {
    let pointer = |span: Span| std::ptr::with_exposed_provenance_mut::<u8>(span.addr as usize);
    if from.len > 0 {
        // SAFETY: each span was checked against a live region when it was posted, or is our own.
        unsafe { std::ptr::copy(pointer(from), pointer(to), from.len as usize) };
    }
}
