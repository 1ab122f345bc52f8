//! How long the operations of each set of OSDs took. A slow replica delays its primary's writes, so the
//! figures by primary cannot tell which of them is slow.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{ByKind, Ending, Kind, Sample};

/// An operation has stalled if it takes this long, and many times as long as those before it.
const STALL: Duration = Duration::from_secs(1);
const STALL_FACTOR: f64 = 20.0;

/// The OSDs of one PG at one epoch.
pub(in crate::bench) struct Placement {
    pub(in crate::bench) primary: u32,
    /// The OSDs that a read and a write wait for, in the order of their ids.
    pub(in crate::bench) members: ByKind<Vec<u32>>,
}

/// The operations that have waited for one set of OSDs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Group {
    pub(in crate::bench) ops: f64,
    /// The sum of their service times.
    pub(in crate::bench) seconds: f64,
    /// How many of them have stalled.
    pub(in crate::bench) stalls: f64,
}

impl Group {
    pub(in crate::bench) fn add(&mut self, other: &Self) {
        self.ops += other.ops;
        self.seconds += other.seconds;
        self.stalls += other.stalls;
    }

    pub(in crate::bench) fn mean_seconds(&self) -> f64 {
        self.seconds / self.ops.max(1.0)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Evidence {
    groups: ByKind<Groups>,
    /// This host's operations that have not stalled.
    #[serde(skip)]
    usual: ByKind<Group>,
}

/// JSON has no lists for keys, so this travels as a list of pairs.
#[derive(Clone, Default)]
struct Groups(BTreeMap<Vec<u32>, Group>);

impl Evidence {
    pub(super) fn record(&mut self, placement: &Placement, sample: &Sample) {
        if sample.ending == Ending::Failed {
            return;
        }
        let seconds = sample.service_time.as_secs_f64();
        let has_stalled = sample.service_time > STALL
            && seconds > STALL_FACTOR * self.usual[sample.kind].mean_seconds();
        let operation = Group { ops: 1.0, seconds, stalls: u8::from(has_stalled).into() };
        if !has_stalled {
            self.usual[sample.kind].add(&operation);
        }
        self.add(sample.kind, &placement.members[sample.kind], &operation);
    }

    pub(in crate::bench) fn add(&mut self, kind: Kind, members: &[u32], group: &Group) {
        match self.groups[kind].0.get_mut(members) {
            Some(known) => known.add(group),
            None => _ = self.groups[kind].0.insert(members.into(), *group),
        }
    }

    pub(in crate::bench) fn forget_stalls(&mut self) {
        let ByKind { read, write } = &mut self.groups;
        read.0.values_mut().chain(write.0.values_mut()).for_each(|group| group.stalls = 0.0);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for kind in [Kind::Read, Kind::Write] {
            other.groups(kind).for_each(|(members, group)| self.add(kind, members, group));
        }
    }

    pub(in crate::bench) fn groups(&self, kind: Kind) -> impl Iterator<Item = (&[u32], &Group)> {
        self.groups[kind].0.iter().map(|(members, group)| (&members[..], group))
    }
}

impl Serialize for Groups {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&self.0)
    }
}

impl<'de> Deserialize<'de> for Groups {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Vec::<(_, _)>::deserialize(deserializer)?.into_iter().collect()))
    }
}
