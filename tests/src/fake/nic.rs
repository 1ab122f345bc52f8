//! The verbs traits on the fake fabric.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use osd_net_rdma::memory::{Region, Span};
use osd_net_rdma::verbs::{
    Abilities, Completion, Event, Gid, Nic, Port, PortKind, QueuePair, Request, Route, Shape,
    Sizes, Verbs, Work,
};
use rustix::event::{EventfdFlags, eventfd};

use super::state::{Device, INLINE_LIMIT, Pair, State, Window, bytes_of};
use super::{Card, Shared};

pub struct Host {
    pub(super) shared: Arc<Shared>,
    pub(super) cards: Vec<Card>,
}

impl Verbs for Host {
    fn ports(&self) -> io::Result<Vec<Port>> {
        let state = self.shared.state.lock();
        let port = |card: &Card| Port {
            device: card.name.into(),
            number: 1,
            kind: PortKind::Roce,
            active: !state.down.contains(card.name),
            mtu: card.mtu,
            lid: 0,
            gids: vec![Gid { index: 0, value: card.ip.to_ipv6_mapped(), roce_v2: true }],
        };
        Ok(self.cards.iter().filter(|card| !state.removed.contains(card.name)).map(port).collect())
    }

    fn open(&self, name: &str, region: Arc<Region>, sizes: Sizes) -> io::Result<Arc<dyn Nic>> {
        let card = *self.cards.iter().find(|card| card.name == name).ok_or(ErrorKind::NotFound)?;
        if region.size() > card.pinnable {
            return Err(ErrorKind::OutOfMemory.into());
        }
        let bell = || eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC);
        let (bells, (receives, completions, events)) =
            (Arc::new([bell()?, bell()?]), Default::default());
        let mut state = self.shared.state.lock();
        let number = state.next_number();
        let device = Device {
            card,
            region,
            sizes,
            receives,
            completions,
            events,
            armed: false,
            bells: bells.clone(),
        };
        state.devices.insert(number, device);
        Ok(Arc::new(FakeNic { shared: self.shared.clone(), number, card, bells }))
    }
}

struct FakeNic {
    shared: Arc<Shared>,
    number: u32,
    card: Card,
    bells: Arc<[OwnedFd; 2]>,
}

impl FakeNic {
    fn check(&self, state: &mut State, holds: bool, broken: &str) -> io::Result<()> {
        if state.rule(holds, broken) { Ok(()) } else { Err(ErrorKind::InvalidInput.into()) }
    }

    fn check_registered(&self, state: &mut State, span: Span) -> io::Result<()> {
        let registered = span.len == 0 || state.device(self.number).region.contains(span);
        self.check(state, registered, "a request names memory that is not registered")
    }
}

// SAFETY: `State` touches a span only between its post and its completion, in order.
unsafe impl Nic for FakeNic {
    fn abilities(&self) -> Abilities {
        Abilities { windows: self.card.windows, reads: 4 }
    }

    fn queue_pair(self: Arc<Self>, shape: Shape) -> io::Result<Box<dyn QueuePair>> {
        let mut state = self.shared.state.lock();
        if state.switches.refuse_pairs {
            return Err(ErrorKind::OutOfMemory.into());
        }
        self.check(
            &mut state,
            self.card.windows || shape.windows == 0,
            "this card has no windows",
        )?;
        let windows = (0..shape.windows)
            .map(|_| Window { key: state.next_number() << 8, over: None })
            .collect();
        let (number, (queued, late, receives)) = (state.next_number(), Default::default());
        let device = self.number;
        let pair = Pair {
            device,
            shape,
            route: None,
            failed: false,
            queued,
            occupied: 0,
            unreported: 0,
            late,
            receives,
            windows,
        };
        state.pairs.insert(number, pair);
        drop(state);
        Ok(Box::new(FakePair { nic: self, number }))
    }

    unsafe fn post_receive(&self, id: u64, span: Span) -> io::Result<()> {
        self.shared.change(|state| {
            self.check_registered(state, span)?;
            let device = state.device(self.number);
            device.receives.push_back((id, span));
            let fits = device.receives.len() <= device.sizes.receives as usize;
            self.check(state, fits, "the shared receive queue overflowed")
        })
    }

    fn poll(&self, out: &mut Vec<Completion>, most: usize) -> io::Result<()> {
        let mut state = self.shared.state.lock();
        for _ in 0..most {
            let Some((completion, frees)) = state.device(self.number).completions.pop_front()
            else {
                break;
            };
            state.pair(completion.pair).occupied -= frees;
            out.push(completion);
        }
        Ok(())
    }

    fn arm(&self) -> io::Result<()> {
        self.shared.state.lock().device(self.number).armed = true;
        Ok(())
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.bells.each_ref().map(AsFd::as_fd)
    }

    fn take_notice(&self) {
        let _ = rustix::io::read(&self.bells[0], &mut [0; 8]);
    }

    fn take_event(&self) -> Option<Event> {
        let mut state = self.shared.state.lock();
        let _ = rustix::io::read(&self.bells[1], &mut [0; 8]);
        state.device(self.number).events.pop_front()
    }

    fn is_present(&self) -> bool {
        !self.shared.state.lock().removed.contains(self.card.name)
    }
}

impl Drop for FakeNic {
    fn drop(&mut self) {
        self.shared.state.lock().devices.remove(&self.number);
    }
}

struct FakePair {
    nic: Arc<FakeNic>,
    number: u32,
}

impl FakePair {
    fn queue(&self, state: &mut State, request: Request) -> io::Result<()> {
        let pair = state.pair(self.number);
        let (ready, has_room) =
            (pair.route.is_some() || pair.failed, pair.occupied < pair.shape.sends as usize);
        self.nic.check(state, ready, "a request was posted before the pair was connected")?;
        self.nic.check(state, has_room, "a send queue overflowed")?;
        let mut inlined = None;
        match request.work {
            Work::Send { span, inline: true, .. } => {
                self.nic.check(
                    state,
                    span.len as usize <= INLINE_LIMIT,
                    "an inline SEND is too long",
                )?;
                inlined = Some(bytes_of(span));
            }
            Work::Send { span, .. } | Work::Read { into: span, .. } | Work::Bind { span, .. } => {
                self.nic.check_registered(state, span)?;
            }
            Work::Invalidate { .. } => {}
            Work::SendTo { .. } => panic!("a datagram on a reliable pair"),
        }
        let pair = state.pair(self.number);
        pair.occupied += 1;
        pair.queued.push_back((request, inlined));
        Ok(())
    }
}

// SAFETY: as for `FakeNic`, and the drop removes the pair with its requests and windows.
unsafe impl QueuePair for FakePair {
    fn number(&self) -> u32 {
        self.number
    }

    fn inline_limit(&self) -> usize {
        INLINE_LIMIT
    }

    fn window_keys(&self) -> Vec<u32> {
        self.nic.shared.state.lock().pair(self.number).windows.iter().map(|it| it.key).collect()
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        let is_dead =
            || self.nic.shared.state.lock().switches.dead_host == route.peer.gid.to_ipv4_mapped();
        crate::wait::until("the dead host is back", || {
            route.peer.gid.to_ipv4_mapped().is_none() || !is_dead()
        });
        self.nic.shared.change(|state| {
            self.nic.check(
                state,
                route.mtu <= self.nic.card.mtu,
                "a path's MTU is above the port's",
            )?;
            let was_fresh = state.pair(self.number).route.replace(*route).is_none();
            state.connected_mtus.push(route.mtu);
            self.nic.check(state, was_fresh, "a pair was connected twice")
        })
    }

    fn fail(&mut self) -> io::Result<()> {
        self.nic.shared.change(|state| state.fail(self.number));
        Ok(())
    }

    unsafe fn post(&mut self, chain: &[Request]) -> io::Result<()> {
        self.nic
            .shared
            .change(|state| chain.iter().try_for_each(|request| self.queue(state, *request)))
    }

    unsafe fn post_receive(&mut self, id: u64, span: Span) -> io::Result<()> {
        self.nic.shared.change(|state| {
            self.nic.check_registered(state, span)?;
            let pair = state.pair(self.number);
            pair.receives.push_back((id, span));
            let fits = pair.receives.len() <= pair.shape.own_receives as usize;
            self.nic.check(state, fits, "a receive queue overflowed")
        })
    }
}

impl Drop for FakePair {
    /// A card drops a destroyed pair's completions, and so loses the shared buffers among them.
    fn drop(&mut self) {
        self.nic.shared.change(|state| {
            let shares =
                state.pairs.remove(&self.number).is_some_and(|it| it.shape.own_receives == 0);
            let completions = &mut state.device(self.nic.number).completions;
            let is_receive =
                |(it, frees): &(Completion, usize)| it.pair == self.number && *frees == 0;
            let loses_buffers = shares && completions.iter().any(is_receive);
            completions.retain(|(completion, _)| completion.pair != self.number);
            let harmless = !loses_buffers || state.removed.contains(self.nic.card.name);
            state.rule(harmless, "a pair was destroyed before its receives were polled");
        });
    }
}
