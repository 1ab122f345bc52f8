//! The `indep` steps, which erasure-coded pools use. Each round gives every open position one try,
//! and one that fails for good stays empty, so that the others keep their shards.

use super::bucket::Bucket;
use super::input::{CrushError, Found, Input};
use super::map::Tunables;

pub(super) struct Indep<'a, 'b> {
    pub(super) input: &'b mut Input<'a>,
    pub(super) tunables: Tunables,
    /// The number of items that the step asks for. The attempts of two rounds lie this far apart.
    pub(super) count: u32,
}

/// The end of one way down from a bucket.
enum Descent<'a> {
    /// The item, its bucket unless it is an OSD, and the attempt that has chosen it.
    Reached(i32, Option<&'a Bucket>, u32),
    EmptyBucket,
    DeadEnd,
}

impl<'a> Indep<'a, '_> {
    /// Chooses distinct items of one kind for at most `room` positions. With `to_leaf`, each item is
    /// replaced by one OSD below it.
    pub(super) fn choose(
        &mut self,
        root: &'a Bucket,
        (kind, to_leaf): (i32, bool),
        room: usize,
    ) -> Result<Vec<Option<i32>>, CrushError> {
        let len = room.min(self.count as usize);
        let (mut items, mut leaves) = (vec![None; len], vec![None; len]);
        let mut open: Vec<_> = (0..len).collect();
        for round in 0..self.tunables.tries {
            if open.is_empty() {
                break;
            }
            for position in std::mem::take(&mut open) {
                match self.descend(root, kind, (position as u32, round), 0)? {
                    Descent::DeadEnd => {
                        leaves[position] = None;
                        continue;
                    }
                    Descent::Reached(item, bucket, r) if !items.contains(&Some(item)) => {
                        // As in Ceph, an OSD that is out stays among the leaves if no later round
                        // replaces it.
                        leaves[position] = match bucket.filter(|_| to_leaf) {
                            Some(bucket) => self.find_leaf(bucket, r, position)?,
                            None => Some(item),
                        };
                        if leaves[position].is_some() && !self.input.is_out(item) {
                            items[position] = Some(item);
                            continue;
                        }
                    }
                    Descent::Reached(..) | Descent::EmptyBucket => {}
                }
                open.push(position);
            }
        }
        Ok(if to_leaf { leaves } else { items })
    }

    /// Chooses an OSD below a bucket that attempt `r` has chosen.
    fn find_leaf(
        &mut self,
        bucket: &'a Bucket,
        r: u32,
        position: usize,
    ) -> Result<Option<i32>, CrushError> {
        let first_r = r.wrapping_add(position as u32);
        for round in 0..self.tunables.leaf_tries.unwrap_or(1) {
            if let Descent::Reached(osd, ..) =
                self.descend(bucket, 0, (first_r, round), position)?
                && !self.input.is_out(osd)
            {
                return Ok(Some(osd));
            }
        }
        Ok(None)
    }

    /// Goes down from `bucket` to an item of one kind. `weight_set` selects among the choose args.
    fn descend(
        &mut self,
        mut bucket: &'a Bucket,
        kind: i32,
        (first_r, round): (u32, u32),
        weight_set: usize,
    ) -> Result<Descent<'a>, CrushError> {
        loop {
            // With a stride that divides its size, a uniform bucket would repeat its choices.
            let repeats =
                bucket.is_uniform() && bucket.items.len().is_multiple_of(self.count as usize);
            let r = first_r.wrapping_add(round.wrapping_mul(self.count + u32::from(repeats)));
            let Some(item) = self.input.choose(bucket, r, weight_set)? else {
                return Ok(Descent::EmptyBucket);
            };
            bucket = match self.input.classify(item, kind)? {
                Found::Wanted(bucket) => return Ok(Descent::Reached(item, bucket, r)),
                Found::DeadEnd => return Ok(Descent::DeadEnd),
                Found::Descend(child) => child,
            };
        }
    }
}
