//! Real verbs with a hand in them, to cause faults that a healthy device never has.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use osd_net_rdma::memory::{Region, Span};
use osd_net_rdma::verbs::{
    Abilities, Completion, Event, Libibverbs, Nic, Port, QueuePair, Request, Route, Shape, Sizes,
    Verbs, Work,
};
use parking_lot::Mutex;

/// What the next queue pair to post does first.
#[derive(Clone, Copy)]
pub enum Trick {
    /// Goes into the error state.
    Fail,
    /// Repeats the latest READ, with its old key.
    ReadAgain,
}

#[derive(Clone, Default)]
pub struct Spy(Arc<Mutex<Plans>>);

#[derive(Default)]
struct Plans {
    trick: Option<Trick>,
    latest_read: Option<Request>,
}

impl Spy {
    pub fn play(&self, trick: Trick) {
        self.0.lock().trick = Some(trick);
    }

    pub fn has_played(&self) -> bool {
        self.0.lock().trick.is_none()
    }
}

struct Spied<T>(T, Spy);

/// A pair that is being drained posts a marker. A trick that it took would be lost.
fn is_drain_marker(request: &Request) -> bool {
    matches!(request.work, Work::Send { immediate: None, .. })
}

impl Verbs for Spy {
    fn ports(&self) -> io::Result<Vec<Port>> {
        Libibverbs.ports()
    }

    fn open(&self, device: &str, region: Arc<Region>, sizes: Sizes) -> io::Result<Arc<dyn Nic>> {
        Ok(Arc::new(Spied(Libibverbs.open(device, region, sizes)?, self.clone())))
    }
}

// SAFETY: it passes every call on to a real device.
unsafe impl Nic for Spied<Arc<dyn Nic>> {
    fn abilities(&self) -> Abilities {
        self.0.abilities()
    }

    fn queue_pair(self: Arc<Self>, shape: Shape) -> io::Result<Box<dyn QueuePair>> {
        Ok(Box::new(Spied(self.0.clone().queue_pair(shape)?, self.1.clone())))
    }

    unsafe fn post_receive(&self, id: u64, span: Span) -> io::Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.post_receive(id, span) }
    }

    fn poll(&self, out: &mut Vec<Completion>, most: usize) -> io::Result<()> {
        self.0.poll(out, most)
    }

    fn arm(&self) -> io::Result<()> {
        self.0.arm()
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.0.descriptors()
    }

    fn take_notice(&self) {
        self.0.take_notice();
    }

    fn take_event(&self) -> Option<Event> {
        self.0.take_event()
    }

    fn is_present(&self) -> bool {
        self.0.is_present()
    }
}

// SAFETY: as above. The one request that it adds is for a test that expects it to be refused.
unsafe impl QueuePair for Spied<Box<dyn QueuePair>> {
    fn number(&self) -> u32 {
        self.0.number()
    }

    fn inline_limit(&self) -> usize {
        self.0.inline_limit()
    }

    fn window_keys(&self) -> Vec<u32> {
        self.0.window_keys()
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        self.0.connect(route)
    }

    fn fail(&mut self) -> io::Result<()> {
        self.0.fail()
    }

    unsafe fn post(&mut self, chain: &[Request]) -> io::Result<()> {
        let mut plans = self.1.0.lock();
        let mut chain = chain.to_vec();
        match plans.trick.take_if(|_| !chain.iter().any(is_drain_marker)) {
            Some(Trick::Fail) => self.0.fail()?,
            Some(Trick::ReadAgain) => chain.insert(0, plans.latest_read.expect("an earlier READ")),
            None => {}
        }
        let read = chain.iter().rfind(|request| matches!(request.work, Work::Read { .. }));
        plans.latest_read = read.copied().or(plans.latest_read);
        drop(plans);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.post(&chain) }
    }

    unsafe fn post_receive(&mut self, id: u64, span: Span) -> io::Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.post_receive(id, span) }
    }
}
