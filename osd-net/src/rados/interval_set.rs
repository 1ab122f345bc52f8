//! Ceph's `interval_set`.

use std::collections::BTreeMap;
use std::ops::Range;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use crate::DecodeError;

/// A set of snapshot ids or of byte offsets, kept as ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntervalSet(
    /// The end of each range, by its start. Ranges touch only if they were decoded so, since Ceph asserts of most sets
    /// that they do not.
    BTreeMap<u64, u64>,
);

impl IntervalSet {
    /// Returns whether the set has no number.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the ranges in ascending order. None is empty.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    /// Returns the numbers that are in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let (mut both, mut gap_start) = (self.clone(), 0);
        for range in other.ranges().chain(std::iter::once(u64::MAX..u64::MAX)) {
            both.remove(gap_start..range.start);
            gap_start = range.end;
        }
        both
    }

    /// Adds the numbers of a range.
    pub fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let merged = self.take_touching(&range).unwrap_or(range.clone());
        self.insert_apart(merged.start.min(range.start)..merged.end.max(range.end));
    }

    /// Removes the numbers of a range.
    pub fn remove(&mut self, range: Range<u64>) {
        if !range.is_empty()
            && let Some(taken) = self.take_touching(&range)
        {
            self.insert_apart(taken.start..range.start);
            self.insert_apart(range.end..taken.end);
        }
    }

    /// Removes the ranges that overlap or touch `range`. Returns the span from the first to the last.
    fn take_touching(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let mut span: Option<Range<u64>> = None;
        while let Some((&start, &end)) =
            self.0.range(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            self.0.remove(&start);
            span = Some(start..span.map_or(end, |span| span.end));
        }
        span
    }

    fn insert_apart(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.0.insert(range.start, range.end);
        }
    }
}

impl FromIterator<Range<u64>> for IntervalSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.insert(range));
        set
    }
}

impl From<Range<u64>> for IntervalSet {
    fn from(range: Range<u64>) -> Self {
        Self::from_iter([range])
    }
}

impl Decode for IntervalSet {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let mut set = Self::default();
        for (start, len) in input.get::<Vec<(u64, u64)>>()? {
            // A write of no bytes cuts an object's clean range in two. Those stay apart, so that they are encoded as they came.
            let follows = set.0.last_key_value().is_none_or(|(_, end)| *end <= start);
            let range = start..start.saturating_add(len);
            if follows { set.insert_apart(range) } else { set.insert(range) }
        }
        Ok(set)
    }
}

impl Encode for IntervalSet {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.ranges().map(|it| (it.start, it.end - it.start)).collect::<Vec<_>>());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_ranges_hold_exactly_the_ids_and_never_touch() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut set, mut model) = (IntervalSet::default(), BTreeSet::new());
        for _ in 0..2000 {
            let start = rng.u64(..60);
            let range = start..start + rng.u64(1..9);
            let other = IntervalSet::from_iter([range.clone(), 30..40]);
            let in_both =
                model.iter().copied().filter(|id| range.contains(id) || (30..40).contains(id));
            assert!(set.intersection(&other).ranges().flatten().eq(in_both));
            if rng.bool() {
                model.extend(range.clone());
                set.insert(range);
            } else {
                model.retain(|id| !range.contains(id));
                set.remove(range);
            }
            assert!(set.ranges().flatten().eq(model.iter().copied()));
            assert!(set.ranges().zip(set.ranges().skip(1)).all(|(a, b)| a.end < b.start));
        }
    }
}
