//! Sets of snapshot ids, as Ceph's `interval_set<snapid_t>`.

use std::collections::BTreeMap;
use std::ops::Range;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use crate::DecodeError;

/// The end of each range, by its start. No two ranges touch, which Ceph asserts of a set it is sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SnapIntervals(BTreeMap<u64, u64>);

impl SnapIntervals {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    pub(super) fn insert(&mut self, range: Range<u64>) {
        let merged = self.take_touching(&range).unwrap_or(range.clone());
        self.insert_apart(merged.start.min(range.start)..merged.end.max(range.end));
    }

    pub(super) fn remove(&mut self, range: Range<u64>) {
        if let Some(taken) = self.take_touching(&range) {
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

impl Decode for SnapIntervals {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let mut set = Self::default();
        for (start, len) in input.get::<Vec<(u64, u64)>>()?.into_iter().filter(|it| it.1 > 0) {
            set.insert(start..start.saturating_add(len));
        }
        Ok(set)
    }
}

impl Encode for SnapIntervals {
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
        let (mut set, mut model) = (SnapIntervals::default(), BTreeSet::new());
        for _ in 0..2000 {
            let start = rng.u64(..60);
            let range = start..start + rng.u64(1..9);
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
