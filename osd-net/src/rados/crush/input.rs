//! The input of one run of a rule, and the choices that every kind of step is made of.

use super::bucket::Bucket;
use super::hash::hash2;
use super::map::CrushMap;

/// A run may weigh this many items. That is fifty times what the widest usual rule needs when every
/// try fails, and ends a run through a cyclic hierarchy in under a second. The fuzzer's build is
/// far slower, and would take such a run for a hang.
const MAX_WORK: usize = if cfg!(fuzzing) { 20_000 } else { 20_000_000 };

/// An OSD with this reweight is fully in.
const FULLY_IN: u32 = 0x1_0000;

/// The reason why a rule cannot be run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CrushError {
    #[error("the CRUSH map has no such rule")]
    NoRule,
    #[error("the rule has a step of type {0}, which this release does not know")]
    UnknownStep(u32),
    #[error("the rule's steps do not fit together")]
    MalformedRule,
    #[error("the CRUSH map names the item {0}, but does not have it")]
    NoItem(i32),
    #[error("the rule does not end: look for a cycle among the buckets, or lower its tries")]
    TooMuchWork,
}

pub(crate) struct Input<'a> {
    pub(super) map: &'a CrushMap,
    /// The value that is placed, which stands for one placement group.
    x: u32,
    pool: i64,
    /// The share of its placements that each OSD keeps, with 16 fractional bits.
    reweights: &'a [u32],
    work_left: usize,
}

/// What a bucket's choice turns out to be, for a step that looks for items of one kind.
pub(super) enum Found<'a> {
    /// The item is of that kind. It is an OSD unless a bucket comes with it.
    Wanted(Option<&'a Bucket>),
    /// The item is a bucket of another kind, so the search goes on in it.
    Descend(&'a Bucket),
    /// The item is an OSD, and the step wants a bucket.
    DeadEnd,
}

impl<'a> Input<'a> {
    pub(crate) fn new(map: &'a CrushMap, x: u32, pool: i64, reweights: &'a [u32]) -> Self {
        Self { map, x, pool, reweights, work_left: MAX_WORK }
    }

    /// Lets a bucket choose an item, in attempt `r` for this position of the result.
    pub(super) fn choose(
        &mut self,
        bucket: &Bucket,
        r: u32,
        position: usize,
    ) -> Result<Option<i32>, CrushError> {
        self.count_work(bucket)?;
        Ok(bucket.choose((self.x, r), self.map.choose_arg(self.pool, bucket), position))
    }

    /// Chooses one of a bucket's items by a shuffle, whatever the bucket's algorithm and weights.
    pub(super) fn choose_by_shuffle(
        &mut self,
        bucket: &Bucket,
        r: u32,
    ) -> Result<Option<i32>, CrushError> {
        self.count_work(bucket)?;
        Ok(bucket.choose_by_shuffle(self.x, r))
    }

    fn count_work(&mut self, bucket: &Bucket) -> Result<(), CrushError> {
        let left = self.work_left.checked_sub(bucket.items.len().max(16));
        self.work_left = left.ok_or(CrushError::TooMuchWork)?;
        Ok(())
    }

    /// Looks an item up. The kind of an OSD is 0.
    pub(super) fn classify(&self, item: i32, wanted_kind: i32) -> Result<Found<'a>, CrushError> {
        match self.map.bucket(item) {
            Some(bucket) if bucket.kind == wanted_kind => Ok(Found::Wanted(Some(bucket))),
            Some(bucket) => Ok(Found::Descend(bucket)),
            None if !(0..self.map.max_devices).contains(&item) => Err(CrushError::NoItem(item)),
            None if wanted_kind == 0 => Ok(Found::Wanted(None)),
            None => Ok(Found::DeadEnd),
        }
    }

    /// Returns whether `item` is an OSD whose reweight rejects this input.
    pub(super) fn is_out(&self, item: i32) -> bool {
        let Ok(osd) = usize::try_from(item) else { return false };
        let reweight = self.reweights.get(osd).copied().unwrap_or(0);
        reweight < FULLY_IN && hash2([self.x, item as u32]) & 0xffff >= reweight
    }
}
