//! A priority queue that starves no priority: weighted fair queueing, by bytes.

use std::collections::VecDeque;

use crate::Priority;

/// A FIFO with capacity for more items than this frees half of it when it is a quarter full.
const SPARE_ITEMS: usize = 256;

/// Each priority has its own FIFO. Under load, its share doubles for every 32 priority levels.
pub(crate) struct FairQueue<T> {
    /// The highest priority comes first. Empty FIFOs stay, so that their buffers are used again.
    lanes: Vec<Lane<T>>,
    /// The virtual time at which the latest item popped was due.
    clock: u64,
}

struct Lane<T> {
    level: u8,
    /// Each item has the virtual time at which it is due.
    items: VecDeque<(u64, T)>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { lanes: Vec::new(), clock: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn push(&mut self, priority: Priority, cost: usize, item: T) {
        // A peer chooses the priorities, so the number of FIFOs must be bounded.
        let level = u8::try_from(priority.0).unwrap_or(u8::MAX);
        let place = self.lanes.partition_point(|lane| lane.level > level);
        if self.lanes.get(place).is_none_or(|lane| lane.level != level) {
            self.lanes.insert(place, Lane { level, items: VecDeque::new() });
        }
        let items = &mut self.lanes[place].items;
        let start = items.back().map_or(self.clock, |(due, _)| *due);
        items.push_back((start + (cost as u64 >> (level / 32)).max(1), item));
    }

    pub fn pop(&mut self) -> Option<T> {
        self.pop_where(|_| true)
    }

    /// Pops the item that is due first, among the FIFOs whose first item is `eligible`.
    pub fn pop_where(&mut self, eligible: impl Fn(&T) -> bool) -> Option<T> {
        let (_, lane) = self
            .lanes
            .iter_mut()
            .filter_map(|lane| {
                let (due, _) = lane.items.front().filter(|(_, item)| eligible(item))?;
                Some((*due, lane))
            })
            .min_by_key(|(due, _)| *due)?;
        let (due, item) = lane.items.pop_front()?;
        if lane.items.capacity() > SPARE_ITEMS.max(4 * lane.items.len()) {
            lane.items.shrink_to(lane.items.capacity() / 2);
        }
        self.clock = self.clock.max(due);
        Some(item)
    }

    /// Frees the spare capacity that a burst has left.
    pub fn shrink(&mut self) {
        self.lanes.retain(|lane| !lane.items.is_empty());
        self.lanes.shrink_to_fit();
        self.lanes.iter_mut().for_each(|lane| lane.items.shrink_to(2 * lane.items.len()));
    }

    /// Returns the first item of each FIFO.
    pub fn heads(&self) -> impl Iterator<Item = &T> {
        self.lanes.iter().filter_map(|lane| lane.items.front()).map(|(_, item)| item)
    }

    pub fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.items.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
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
