//! `PastIntervals`: the OSDs that have served a PG since it was last clean. A new primary must hear from one OSD of
//! each interval in which the PG may have taken writes.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::ids::PgShard;
use crate::rados::codec::{Decode, Decoder, Encode, Encoder};
use crate::{DecodeError, encoded};

// The kinds of representation. Ceph sends the first where it has nothing to say.
const ABSENT: u8 = 0;
const COMPACT: u8 = 2;

/// The intervals of a PG between the last one in which it was clean and the present one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PastIntervals(Option<Compact>);

encoded! {
    struct Compact [version 1, compat 1] {
        first: u32,
        last: u32,
        all_participants: BTreeSet<PgShard>,
        intervals: Vec<PastInterval>,
    }

    /// One interval in which a PG may have taken writes.
    pub struct PastInterval [version 1, compat 1] {
        first: u32,
        last: u32,
        acting: BTreeSet<PgShard>,
    }
}

impl PastIntervals {
    /// Returns the epochs that are covered, unless there are none.
    pub fn epochs(&self) -> Option<RangeInclusive<u32>> {
        self.0.as_ref().map(|it| it.first..=it.last).filter(|it| *it.end() > 0 && !it.is_empty())
    }

    /// Returns each OSD that was in an acting set.
    pub fn all_participants(&self) -> impl Iterator<Item = PgShard> {
        self.0.iter().flat_map(|it| &it.all_participants).copied()
    }

    /// Returns the intervals in which the PG may have taken writes, oldest first. One is left out if a later one had
    /// only OSDs that it had too, since any of those knows of both.
    pub fn maybe_went_rw(&self) -> &[PastInterval] {
        self.0.as_ref().map_or(&[], |it| &it.intervals)
    }

    /// Adds the interval that follows the others.
    pub fn push(&mut self, interval: PastInterval, maybe_went_rw: bool) {
        let all = self.0.get_or_insert_default();
        (all.first, all.last) =
            (if all.first == 0 { interval.first } else { all.first }, interval.last);
        all.all_participants.extend(&interval.acting);
        if maybe_went_rw {
            all.intervals.retain(|earlier| !interval.acting.is_subset(&earlier.acting));
            all.intervals.push(interval);
        }
    }
}

impl Encode for PastIntervals {
    fn encode(&self, out: &mut Encoder) {
        out.versioned(1, 1, |out| match &self.0 {
            Some(compact) => _ = out.put(COMPACT).put(compact),
            None => _ = out.put(ABSENT),
        });
    }
}

impl Decode for PastIntervals {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut body) = input.versioned("PastIntervals", 1)?;
        match body.get()? {
            ABSENT => Ok(Self(None)),
            COMPACT => Ok(Self(Some(body.get()?))),
            _ => Err(DecodeError::Invalid("past intervals are in a form from before Ceph 12")),
        }
    }
}
