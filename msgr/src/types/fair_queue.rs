//! A priority queue that starves no priority: weighted fair queueing, by bytes.

use std::collections::VecDeque;

use super::Priority;

/// A FIFO with capacity for more items than this frees half of it when it is a quarter full.
const SPARE_ITEMS: usize = 256;

/// Each priority has its own FIFO. Under load, its share doubles for every 32 priority levels.
pub(crate) struct FairQueue<T> {
    /// The highest priority comes first. Empty FIFOs stay, so that their buffers are used again.
    fifos: Vec<Fifo<T>>,
    /// The virtual time at which the latest item popped was due.
    clock: u64,
}

struct Fifo<T> {
    level: u8,
    /// Each item has the virtual time at which it is due.
    items: VecDeque<(u64, T)>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { fifos: Vec::new(), clock: 0 }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn push(&mut self, priority: Priority, weight: usize, item: T) {
        // A peer chooses the priorities, so the number of FIFOs must be bounded.
        let level = u8::try_from(priority.0).unwrap_or(u8::MAX);
        let place = self.fifos.partition_point(|fifo| fifo.level > level);
        if self.fifos.get(place).is_none_or(|fifo| fifo.level != level) {
            self.fifos.insert(place, Fifo { level, items: VecDeque::new() });
        }
        let items = &mut self.fifos[place].items;
        let start = items.back().map_or(self.clock, |(due, _)| *due);
        items.push_back((start + (weight as u64 >> (level / 32)).max(1), item));
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.pop_where(|_| true)
    }

    /// Pops the item that is due first, among the FIFOs whose first item is `eligible`.
    pub(crate) fn pop_where(&mut self, eligible: impl Fn(&T) -> bool) -> Option<T> {
        let (_, fifo) = self
            .fifos
            .iter_mut()
            .filter_map(|fifo| {
                let (due, _) = fifo.items.front().filter(|(_, item)| eligible(item))?;
                Some((*due, fifo))
            })
            .min_by_key(|(due, _)| *due)?;
        let (due, item) = fifo.items.pop_front()?;
        if fifo.items.capacity() > SPARE_ITEMS.max(4 * fifo.items.len()) {
            fifo.items.shrink_to(fifo.items.capacity() / 2);
        }
        self.clock = self.clock.max(due);
        Some(item)
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` items.
    pub(crate) fn shrink(&mut self, kept: usize) {
        // A peer chooses the priorities, so all FIFOs share what is kept.
        let kept = kept / self.fifos.len().max(1);
        self.fifos.iter_mut().for_each(|fifo| fifo.items.shrink_to(kept.max(2 * fifo.items.len())));
        self.fifos.retain(|fifo| fifo.items.capacity() > 0);
        self.fifos.shrink_to_fit();
    }

    /// Returns the first item of each FIFO.
    pub(crate) fn heads(&self) -> impl Iterator<Item = &T> {
        self.fifos.iter().filter_map(|fifo| fifo.items.front()).map(|(_, item)| item)
    }

    pub(crate) fn len(&self) -> usize {
        self.fifos.iter().map(|fifo| fifo.items.len()).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.heads().next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_urgent_item_overtakes_a_backlog() {
        let mut queue = FairQueue::default();
        (0..10).for_each(|n| queue.push(Priority::DEFAULT, 4 << 20, n));
        assert_eq!(queue.pop(), Some(0));
        queue.push(Priority::HIGH, 4096, 99);
        assert_eq!([queue.pop(), queue.pop()], [Some(99), Some(1)]);
    }

    #[test]
    fn an_endless_urgent_stream_leaves_the_lowest_priority_its_share() {
        let mut queue = FairQueue::default();
        (0..10).for_each(|n| queue.push(Priority(0), 4096, Some(n)));
        let mut served = Vec::new();
        for _ in 0..1300 {
            queue.push(Priority::HIGHEST, 4096, None);
            served.extend(queue.pop().flatten());
        }
        assert_eq!(served, (0..10).collect::<Vec<_>>());
    }
}
