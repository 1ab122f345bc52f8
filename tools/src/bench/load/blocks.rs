//! Chooses the place of each operation, and knows what a read from there must return.
//!
//! A *block* is the part of an object that one operation covers. Each size of a mix has objects of its own, so no
//! two blocks overlap. All data is a slice of one random buffer, so an offset into that describes a block's content.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use osd_net::Payload;

use super::object::Object;
use crate::bench::size_mix::Share;
use crate::bench::workload::Workload;

/// Fresh data starts at one of this many offsets, so the buffer must be that much longer than an object.
pub(in crate::bench) const CONTENT_OFFSETS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Block {
    set: usize,
    index: u64,
}

pub(in crate::bench) struct Blocks {
    sets: Vec<Set>,
    content: Bytes,
    is_random: bool,
    has_fresh_data: bool,
    rng: fastrand::Rng,
}

/// The objects for one size of operation.
struct Set {
    share: Share,
    objects: Vec<Arc<Object>>,
    object_len: usize,
    blocks_per_object: u64,
    order: Order,
    /// With `--verify`, this has the offset of each block's content.
    written: Vec<u32>,
    /// Without fresh data every write sends this, as Ceph's benchmark sends one buffer.
    repeated_data: Payload,
}

enum Order {
    /// Each block has at most one operation at a time. These have none.
    Exclusive(VecDeque<u32>),
    /// Any block may be chosen, so a slow OSD gets its full share however busy its blocks are. This one is next in
    /// sequence.
    Shared(u64),
}

impl Blocks {
    /// Takes the objects for each of the workload's sizes. With `is_exclusive`, each size needs as many blocks as there
    /// are operations in flight.
    pub(in crate::bench) fn new(
        workload: &Workload,
        objects: Vec<Vec<Arc<Object>>>,
        content: &Bytes,
        is_exclusive: bool,
    ) -> Self {
        debug_assert!(
            is_exclusive || !workload.verify,
            "a read must not race with a write that it is compared to"
        );
        let set = |(share, objects): (Share, Vec<_>)| {
            let blocks_per_object = workload.blocks_per_object(share.size);
            let all = 0..objects.len() as u64 * blocks_per_object;
            let filled = |index| {
                (fill_offset(index / blocks_per_object)
                    + (index % blocks_per_object) as usize * share.size) as u32
            };
            Set {
                share,
                objects,
                object_len: workload.object_len(share.size),
                blocks_per_object,
                written: if workload.verify {
                    all.clone().map(filled).collect()
                } else {
                    Vec::new()
                },
                order: if is_exclusive {
                    Order::Exclusive(all.map(|it| it as u32).collect())
                } else {
                    Order::Shared(0)
                },
                repeated_data: content.slice(..share.size).into(),
            }
        };
        Self {
            sets: workload.sizes().into_iter().zip(objects).map(set).collect(),
            content: content.clone(),
            is_random: workload.is_random(),
            has_fresh_data: workload.has_fresh_data(),
            rng: fastrand::Rng::new(),
        }
    }

    /// Returns the objects of the largest size, and that size.
    pub(in crate::bench) fn largest(&self) -> (&[Arc<Object>], usize) {
        let largest = self.sets.iter().max_by_key(|set| set.share.size);
        largest.map_or((&[], 0), |set| (&set.objects, set.share.size))
    }

    /// Returns each object, with the data that fills it before a workload that reads.
    pub(in crate::bench) fn objects(&self) -> impl Iterator<Item = (&Arc<Object>, Bytes)> {
        let filled = |set: &Set, n| self.content.slice(fill_offset(n)..).slice(..set.object_len);
        self.sets.iter().flat_map(move |set| {
            set.objects.iter().zip(0..).map(move |(object, n)| (object, filled(set, n)))
        })
    }

    /// Chooses the block of the next operation. [`release`](Self::release) it afterwards.
    pub(super) fn choose(&mut self) -> Block {
        let mut left = self.rng.f64() * 100.0;
        let is_chosen = |set: &Set| {
            left -= set.share.percent;
            left < 0.0
        };
        let set = self.sets.iter().position(is_chosen).unwrap_or(0);
        let Set { order, objects, blocks_per_object, .. } = &mut self.sets[set];
        let count = objects.len() as u64 * *blocks_per_object;
        let index = match order {
            Order::Exclusive(idle) => {
                let place = if self.is_random { self.rng.usize(..idle.len()) } else { 0 };
                idle.swap_remove_front(place).expect("each operation in flight has a block").into()
            }
            Order::Shared(_) if self.is_random => self.rng.u64(..count),
            Order::Shared(next) => std::mem::replace(next, (*next + 1) % count),
        };
        Block { set, index }
    }

    pub(super) fn release(&mut self, Block { set, index }: Block) {
        if let Order::Exclusive(idle) = &mut self.sets[set].order {
            idle.push_back(index as u32);
        }
    }

    /// Returns a block's object, its offset in that, and its length.
    pub(super) fn locate(&self, Block { set, index }: Block) -> (&Object, u64, usize) {
        let Set { objects, blocks_per_object, share, .. } = &self.sets[set];
        (
            &objects[(index / blocks_per_object) as usize],
            index % blocks_per_object * share.size as u64,
            share.size,
        )
    }

    /// Returns the data for a write to a block. If it is fresh, it differs from the last, so a lost write is noticed.
    pub(super) fn next_data(&mut self, Block { set, index }: Block) -> Payload {
        let Set { written, share, repeated_data, .. } = &mut self.sets[set];
        if !self.has_fresh_data {
            return repeated_data.clone();
        }
        let mut untracked = 0;
        let offset = written.get_mut(index as usize).unwrap_or(&mut untracked);
        *offset = (*offset + self.rng.u32(1..CONTENT_OFFSETS as u32)) % CONTENT_OFFSETS as u32;
        self.content.slice(*offset as usize..).slice(..share.size).into()
    }

    /// Returns whether a read has given other data than was written. Only `--verify` can tell.
    pub(super) fn differs(&self, Block { set, index }: Block, data: &Payload) -> bool {
        let Set { written, share, .. } = &self.sets[set];
        let expected = |offset: &u32| {
            Payload::from(self.content.slice(*offset as usize..).slice(..share.size))
        };
        written.get(index as usize).is_some_and(|offset| *data != expected(offset))
    }
}

/// Returns where the content of the object with this index starts, so that neighbours differ.
fn fill_offset(object: u64) -> usize {
    object as usize % CONTENT_OFFSETS
}
