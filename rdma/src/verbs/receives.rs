//! A device's shared receive queue, and its completions as values that own what they stand for.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::{Completion, Failure, Nic, RequestId};
use crate::memory::{Extent, Span};

const NOT_POSTED: u64 = u64::MAX;

/// Equal slots, each of which is either posted or held by one [`Arrival`].
pub struct Receives {
    // The device holds the region too, so the slots outlive the queue that they are posted to.
    nic: Arc<dyn Nic>,
    slots: Extent,
    slot_len: usize,
    held: AtomicUsize,
    /// Each posted slot's place in the queue, counted from the first post ever.
    places: Vec<AtomicU64>,
    /// It is held during a post, or a slot that another thread overtook would count as missing.
    next_place: Mutex<u64>,
    furthest_completed: AtomicU64,
}

/// A received SEND. Its slot is posted again on drop, so none can leak.
pub struct Arrival {
    queue: Arc<Receives>,
    slot: u32,
    len: usize,
    pub immediate: Option<u32>,
}

/// Proof that a request of one queue pair has finished.
pub struct Receipt {
    pub(super) pair: u32,
    pub(super) id: RequestId,
    pub(super) len: usize,
}

/// A completion.
pub enum Done {
    Arrived(Arrival),
    Finished(Receipt),
    Failed { failure: Failure, receipt: Option<Receipt> },
}

impl Receives {
    /// Posts all of `slots`, which must lie in the device's region.
    pub fn new(nic: Arc<dyn Nic>, slots: Extent, slot_len: usize) -> io::Result<Arc<Self>> {
        let places = (0..slots.size() / slot_len).map(|_| AtomicU64::new(NOT_POSTED)).collect();
        let (held, next_place, furthest_completed) = Default::default();
        let queue = Self { nic, slots, slot_len, held, places, next_place, furthest_completed };
        for slot in 0..queue.count() as u32 {
            // SAFETY: no arrival exists yet, and each slot is posted once.
            unsafe { queue.post(slot) }?;
        }
        Ok(Arc::new(queue))
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    /// How many slots are off the queue.
    pub fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }

    /// How many slots later ones have overtaken. Each is being filled just now, or was when its
    /// pair failed: some drivers never complete those.
    pub fn missing(&self) -> usize {
        let furthest = self.furthest_completed.load(Ordering::Relaxed);
        self.places.iter().filter(|place| place.load(Ordering::Relaxed) < furthest).count()
    }

    /// Gives up to `most` completions, each with the number of its queue pair.
    pub fn poll<'a>(
        self: &'a Arc<Self>,
        scratch: &'a mut Vec<Completion>,
        most: usize,
    ) -> io::Result<impl ExactSizeIterator<Item = (u32, Done)> + 'a> {
        scratch.clear();
        self.nic.poll(scratch, most)?;
        Ok(scratch.iter().map(|completion| (completion.pair, self.claim(completion))))
    }

    fn claim(self: &Arc<Self>, completion: &Completion) -> Done {
        let Completion { id, pair, failure, len, immediate } = *completion;
        let (id, len) = (RequestId::unpack(id), len as usize);
        let RequestId::Shared(slot) = id else {
            let receipt = Receipt { pair, id, len };
            return match failure {
                None => Done::Finished(receipt),
                Some(failure) => Done::Failed { failure, receipt: Some(receipt) },
            };
        };
        self.held.fetch_add(1, Ordering::Relaxed);
        let place = self.places[slot as usize].swap(NOT_POSTED, Ordering::Relaxed);
        self.furthest_completed.fetch_max(place, Ordering::Relaxed);
        let arrival = Arrival { queue: self.clone(), slot, len: len.min(self.slot_len), immediate };
        failure.map_or(Done::Arrived(arrival), |failure| Done::Failed { failure, receipt: None })
    }

    /// # Safety
    /// The slot must be neither posted nor borrowed.
    unsafe fn post(&self, slot: u32) -> io::Result<()> {
        let addr = self.slots.at(slot as usize * self.slot_len).expose_provenance() as u64;
        let span = Span { addr, len: self.slot_len as u32 };
        let mut next_place = self.next_place.lock();
        self.places[slot as usize].store(*next_place, Ordering::Relaxed);
        *next_place += 1;
        // SAFETY: the slot is read next by the arrival that its completion makes.
        unsafe { self.nic.post_receive(RequestId::Shared(slot).pack(), span) }
    }
}

impl Receipt {
    /// Whether it is for a pair's own receive queue, as opposed to its send queue.
    pub fn is_receive(&self) -> bool {
        matches!(self.id, RequestId::Own(_))
    }

    /// Whether it is for a request that asked for no completion, and got one by failing.
    pub fn is_unsignalled(&self) -> bool {
        matches!(self.id, RequestId::Send { signalled: false, .. })
    }
}

impl Deref for Arrival {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = self.queue.slots.at(self.slot as usize * self.queue.slot_len);
        // SAFETY: the slot has completed, so the device is done with it until our drop.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        // SAFETY: this was the slot's one owner, and no borrow of it outlives the drop.
        match unsafe { self.queue.post(self.slot) } {
            Ok(()) => _ = self.queue.held.fetch_sub(1, Ordering::Relaxed),
            Err(error) => tracing::debug!("cannot post a receive buffer again: {error}"),
        }
    }
}
