//! The *multi-step retry* rules of Ceph 19 and later. An OSD that is out restarts the choice from
//! the rule's first step, so another host can take its place although each host gives several OSDs.
//!
//! Each step divides its positions into equal *strides*. A bucket serves only one stride, but a
//! stride may use several buckets.

use std::ops::Range;

use super::bucket::Bucket;
use super::input::{CrushError, Found, Input};
use super::map::Tunables;

/// A block has at most this many steps, which bounds the recursion. Ceph's hierarchy has 12 levels.
const MAX_STEPS: usize = 32;

/// A `choosemsr` step: how many strides it makes, and the kind of item that each takes.
#[derive(Clone, Copy)]
pub(super) struct MsrStep {
    pub(super) strides: usize,
    pub(super) kind: i32,
}

/// The run of one block of steps, from its `take` to its `emit`.
pub(super) struct Msr<'a, 'b> {
    input: &'b mut Input<'a>,
    tunables: Tunables,
    steps: &'b [MsrStep],
    /// The number of positions in the rule's whole result.
    size: usize,
    /// For each step, the items that are in use. A stride keeps its own at its first positions.
    used: Vec<Vec<Option<i32>>>,
    /// The positions and their OSDs, in the order in which they were found.
    found: Vec<(usize, i32)>,
}

impl<'a, 'b> Msr<'a, 'b> {
    pub(super) fn new(
        input: &'b mut Input<'a>,
        tunables: Tunables,
        steps: &'b [MsrStep],
        size: usize,
    ) -> Self {
        Self { input, tunables, steps, size, used: Vec::new(), found: Vec::new() }
    }

    /// Fills the positions from `*next` on, and moves that past them. Returns each position that
    /// has found an OSD, in the order of finding.
    pub(super) fn run(
        mut self,
        root: &'a Bucket,
        next: &mut usize,
    ) -> Result<Vec<(usize, i32)>, CrushError> {
        let is_well_formed = self.steps.len() <= MAX_STEPS
            && self.steps.split_last().is_some_and(|(last, others)| {
                last.kind == 0 && others.iter().all(|step| step.kind != 0)
            });
        let width =
            self.steps.iter().try_fold(1_usize, |width, step| width.checked_mul(step.strides));
        let width = width.filter(|_| is_well_formed).ok_or(CrushError::MalformedRule)?;
        let positions = *next..next.saturating_add(width).min(self.size);
        *next = positions.end;
        self.used = vec![vec![None; self.size]; self.steps.len()];
        for descent in 0..self.tunables.msr_descents {
            if self.found.len() == positions.len() || self.tunables.msr_collision_tries == 0 {
                break;
            }
            self.fill(root, 0, (positions.clone(), width), descent)?;
        }
        Ok(self.found)
    }

    /// Runs the steps from `level` on, for positions that would be `width` if the result had room.
    fn fill(
        &mut self,
        bucket: &'a Bucket,
        level: usize,
        (positions, width): (Range<usize>, usize),
        descent: u32,
    ) -> Result<(), CrushError> {
        let stride_len = width / self.steps[level].strides;
        let mut fruitless = Vec::new();
        for (index, start) in positions.clone().step_by(stride_len).enumerate() {
            let stride = start..start.saturating_add(stride_len).min(positions.end);
            if self.used[self.steps.len() - 1][stride.clone()].iter().all(Option::is_some) {
                continue;
            }
            let Some(item) = self.choose(bucket, level, (&positions, &stride), (descent, index))?
            else {
                continue;
            };
            let found_before = self.found.len();
            match self.input.map.bucket(item).filter(|_| level + 1 < self.steps.len()) {
                Some(child) => {
                    self.fill(child, level + 1, (stride.clone(), stride_len), descent)?
                }
                None if self.input.is_out(item) => continue,
                None => self.found.push((start, item)),
            }
            let used = &mut self.used[level];
            if let Some(slot) = stride.clone().find(|slot| used[*slot].is_none_or(|it| it == item))
                && used[slot].replace(item).is_none()
                && self.found.len() == found_before
            {
                fruitless.push(slot);
            }
        }
        // A bucket that gave no OSD is freed only now, so that it does not change the later strides.
        fruitless.into_iter().for_each(|slot| self.used[level][slot] = None);
        Ok(())
    }

    /// Chooses an item for a stride, out of those that no other stride of `positions` uses.
    fn choose(
        &mut self,
        root: &'a Bucket,
        level: usize,
        (positions, stride): (&Range<usize>, &Range<usize>),
        (descent, index): (u32, usize),
    ) -> Result<Option<i32>, CrushError> {
        let first_r = descent.wrapping_mul(self.size as u32).wrapping_add(index as u32) << 16;
        for collisions in 0..self.tunables.msr_collision_tries {
            let (mut bucket, r) = (root, first_r.wrapping_add(collisions));
            let item = loop {
                // Ceph itself aborts at an empty bucket or a dead end, so there is no right answer.
                let item = self.input.choose(bucket, r, index)?.ok_or(CrushError::MalformedRule)?;
                bucket = match self.input.classify(item, self.steps[level].kind)? {
                    Found::Wanted(_) => break item,
                    Found::DeadEnd => return Err(CrushError::MalformedRule),
                    Found::Descend(child) => child,
                };
            };
            let user = positions.clone().find(|position| self.used[level][*position] == Some(item));
            if user.is_none_or(|position| stride.contains(&position)) {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }
}
