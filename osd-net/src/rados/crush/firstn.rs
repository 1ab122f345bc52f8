//! The `firstn` steps, which replicated pools use. Each position is tried until it succeeds before
//! the next begins, and one that fails leaves no gap.

use super::bucket::Bucket;
use super::input::{CrushError, Found, Input};
use super::map::Tunables;

pub(super) struct FirstN<'a, 'b> {
    pub(super) input: &'b mut Input<'a>,
    pub(super) tunables: Tunables,
}

/// The search for one position's item.
#[derive(Clone, Copy)]
struct Search<'a> {
    kind: i32,
    first_r: u32,
    tries: u32,
    /// The items of the earlier positions.
    taken: &'a [i32],
    /// The OSDs below those items, if an OSD is wanted below this one too.
    taken_leaves: Option<&'a [i32]>,
}

impl<'a> FirstN<'a, '_> {
    /// Makes `count` attempts to choose distinct items of one kind, and returns at most `room`. With
    /// `to_leaf`, each item is replaced by one OSD below it.
    pub(super) fn choose(
        &mut self,
        root: &'a Bucket,
        (kind, to_leaf): (i32, bool),
        count: u32,
        room: usize,
    ) -> Result<Vec<i32>, CrushError> {
        let (mut items, mut leaves) = (Vec::new(), Vec::new());
        for first_r in 0..count {
            if items.len() == room {
                break;
            }
            let (tries, taken_leaves) = (self.tunables.tries, to_leaf.then_some(&leaves[..]));
            let search = Search { kind, first_r, tries, taken: &items, taken_leaves };
            if let Some((item, leaf)) = self.find(root, search)? {
                items.push(item);
                leaves.push(leaf);
            }
        }
        Ok(leaves)
    }

    /// Returns an item and the OSD below it, or the item twice if no OSD is wanted.
    fn find(
        &mut self,
        root: &'a Bucket,
        search: Search<'_>,
    ) -> Result<Option<(i32, i32)>, CrushError> {
        let Tunables { local_tries, local_fallback_tries: fallback, .. } = self.tunables;
        let (mut bucket, mut failures, mut local_failures) = (root, 0, 0);
        loop {
            let (r, size) = (search.first_r.wrapping_add(failures), bucket.items.len() as u32);
            let chosen = if fallback > 0 && local_failures > fallback && local_failures >= size / 2
            {
                self.input.choose_by_shuffle(bucket, r)?
            } else {
                self.input.choose(bucket, r, search.taken.len())?
            };
            let mut collides = false;
            if let Some(item) = chosen {
                let leaf = match (self.input.classify(item, search.kind)?, search.taken_leaves) {
                    (Found::DeadEnd, _) => return Ok(None),
                    (Found::Descend(child), _) => {
                        bucket = child;
                        continue;
                    }
                    _ if search.taken.contains(&item) => {
                        collides = true;
                        None
                    }
                    (Found::Wanted(Some(child)), Some(taken)) => self.find_leaf(child, r, taken)?,
                    (Found::Wanted(_), _) => (!self.input.is_out(item)).then_some(item),
                };
                if let Some(leaf) = leaf {
                    return Ok(Some((item, leaf)));
                }
            }
            failures += 1;
            local_failures += 1;
            let stays_in_bucket = collides && local_failures <= local_tries
                || fallback > 0 && local_failures <= size.saturating_add(fallback);
            if !stays_in_bucket {
                if failures >= search.tries {
                    return Ok(None);
                }
                (bucket, local_failures) = (root, 0);
            }
        }
    }

    /// Chooses an OSD below a bucket that attempt `r` has chosen.
    fn find_leaf(
        &mut self,
        bucket: &'a Bucket,
        r: u32,
        taken: &[i32],
    ) -> Result<Option<i32>, CrushError> {
        let Tunables { tries, leaf_tries, descend_once, vary_r, stable, .. } = self.tunables;
        let from_parent = vary_r.checked_sub(1).map_or(0, |shift| r.wrapping_shr(shift));
        let search = Search {
            kind: 0,
            first_r: from_parent.wrapping_add(if stable { 0 } else { taken.len() as u32 }),
            tries: leaf_tries.unwrap_or(if descend_once { 1 } else { tries }),
            taken,
            taken_leaves: None,
        };
        Ok(self.find(bucket, search)?.map(|(osd, _)| osd))
    }
}
