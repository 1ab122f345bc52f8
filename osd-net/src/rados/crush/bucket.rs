//! A bucket, and the five algorithms by which it chooses one of its items.

use osd_net_msgr::wire::codec::{Decode, Decoder};

use super::hash::{hash3, hash4};
use super::log::{MAX_LOG, log2};
use crate::DecodeError;

const RJENKINS1: u8 = 0;

#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) id: i32,
    /// The bucket's level in the hierarchy, such as host or rack. Ceph calls this its type.
    pub(super) kind: i32,
    pub(super) items: Vec<i32>,
    algorithm: Algorithm,
}

/// Each list has one entry for each item, except a tree's. A weight has 16 fractional bits.
#[derive(Debug)]
enum Algorithm {
    Uniform,
    /// The item's weight, and the sum of the weights up to it.
    List(Vec<(u32, u32)>),
    /// The weights of a binary tree's nodes, in order. The odd nodes are the items.
    Tree(Vec<u32>),
    /// The item's weight, and the factor of its straw.
    Straw(Vec<(u32, u32)>),
    Straw2(Vec<u32>),
}

/// The weights and ids that a pool uses in place of a straw2 bucket's own. Ceph's balancer sets
/// them. An empty list replaces nothing.
#[derive(Debug)]
pub(super) struct ChooseArg {
    /// The weights for each position in the result. The last also serves all later positions.
    pub(super) weight_sets: Vec<Vec<u32>>,
    pub(super) ids: Vec<i32>,
}

impl Bucket {
    pub(super) fn is_uniform(&self) -> bool {
        matches!(self.algorithm, Algorithm::Uniform)
    }

    /// Chooses an item for the input `x` and the attempt `r`. Returns `None` if there is none.
    pub(super) fn choose(
        &self,
        (x, r): (u32, u32),
        arg: Option<&ChooseArg>,
        position: usize,
    ) -> Option<i32> {
        let (id, items) = (self.id as u32, &self.items);
        let index = match &self.algorithm {
            Algorithm::Uniform => return self.choose_by_shuffle(x, r),
            Algorithm::List(weights) => {
                let wins = |(item, (weight, sum)): (&i32, &(u32, u32))| {
                    let draw = u64::from(hash4([x, *item as u32, r, id]) as u16);
                    (draw * u64::from(*sum)) >> 16 < u64::from(*weight)
                };
                items.iter().zip(weights).rposition(wins).unwrap_or(0)
            }
            Algorithm::Tree(weights) => {
                let mut node = weights.len() / 2;
                for height in (0..node.checked_ilog2()?).rev() {
                    let draw = u64::from(hash4([x, node as u32, r, id]));
                    let left = node - (1 << height);
                    let goes_left = (draw * u64::from(weights[node])) >> 32 < weights[left].into();
                    node = if goes_left { left } else { node + (1 << height) };
                }
                node / 2
            }
            Algorithm::Straw(straws) => {
                longest(items.iter().zip(straws).map(|(item, (_, factor))| {
                    i64::from(hash3([x, *item as u32, r]) as u16) * i64::from(*factor)
                }))?
            }
            Algorithm::Straw2(weights) => {
                let sets = arg.map_or(&[][..], |arg| &arg.weight_sets);
                let weights = sets.get(position).or(sets.last()).unwrap_or(weights);
                let ids = arg.map(|arg| &arg.ids).filter(|ids| !ids.is_empty()).unwrap_or(items);
                longest(ids.iter().zip(weights).map(|(id, weight)| {
                    let log = log2(hash3([x, *id as u32, r]) as u16) - MAX_LOG;
                    // Ceph divides by the weight as a signed number.
                    log.checked_div((*weight as i32).into()).unwrap_or(i64::MIN)
                }))?
            }
        };
        items.get(index).copied()
    }

    /// Shuffles the items by `x`, and takes the one at `r`. So attempts in a row never collide.
    pub(super) fn choose_by_shuffle(&self, x: u32, r: u32) -> Option<i32> {
        let mut items = self.items.clone();
        let chosen = (r as usize).checked_rem(items.len())?;
        for index in 0..=chosen {
            let draw = hash3([x, self.id as u32, index as u32]) as usize;
            let other = index + draw % (items.len() - index);
            items.swap(index, other);
        }
        Some(items[chosen])
    }
}

/// Returns the index of the longest straw. Of equal ones, the first wins.
fn longest(straws: impl Iterator<Item = i64>) -> Option<usize> {
    straws.enumerate().min_by_key(|(_, straw)| std::cmp::Reverse(*straw)).map(|(index, _)| index)
}

impl Decode for Bucket {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((id, kind), (algorithm, hash)): ((_, u16), (u8, u8)) = input.get()?;
        let (_weight, items): (u32, Vec<i32>) = input.get()?;
        if hash != RJENKINS1 {
            return Err(DecodeError::Invalid("a bucket has an unknown hash function"));
        }
        let algorithm = match algorithm {
            1 => input.get().map(|_weight: u32| Algorithm::Uniform)?,
            2 => Algorithm::List(input.get_many(items.len())?),
            3 => {
                let nodes: u8 = input.get()?;
                if nodes != 0 && !nodes.is_power_of_two() {
                    return Err(DecodeError::Invalid("a tree bucket is not a binary tree"));
                }
                Algorithm::Tree(input.get_many(nodes.into())?)
            }
            4 => Algorithm::Straw(input.get_many(items.len())?),
            5 => Algorithm::Straw2(input.get_many(items.len())?),
            _ => return Err(DecodeError::Invalid("a bucket has an unknown algorithm")),
        };
        Ok(Self { id, kind: kind.into(), items, algorithm })
    }
}

impl Decode for ChooseArg {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self { weight_sets: input.get()?, ids: input.get()? })
    }
}
