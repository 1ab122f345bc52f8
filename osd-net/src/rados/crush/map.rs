//! Decodes a CRUSH map, as Ceph's `CrushWrapper` encodes it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use osd_net_msgr::encoded_as_fields;
use osd_net_msgr::wire::codec::{Decode, Decoder};

use super::bucket::{Bucket, ChooseArg};
use crate::DecodeError;

pub(crate) const MAGIC: u32 = 0x1_0000;

/// The choose args with this index serve every pool that has none of its own.
const DEFAULT_CHOOSE_ARGS: i64 = -1;

/// Ceph's value of both MSR tunables in a map that is too old to have them.
const DEFAULT_MSR_TRIES: u32 = 100;

#[derive(Debug)]
pub(crate) struct CrushMap {
    /// The bucket with the id `-1 - n` is at index `n`.
    buckets: Vec<Option<Bucket>>,
    pub(super) rules: Vec<Option<Rule>>,
    /// Every OSD of the hierarchy has a lower id than this.
    pub(super) max_devices: i32,
    pub(super) tunables: Tunables,
    /// The name of each level of the hierarchy, such as `host`.
    kind_names: BTreeMap<i32, String>,
    pub(crate) bucket_names: BTreeMap<i32, String>,
    /// The device class of each OSD that has one.
    pub(crate) classes: BTreeMap<i32, i32>,
    /// The choose args by pool, and then by the index of their bucket.
    choose_args: BTreeMap<i64, BTreeMap<u32, ChooseArg>>,
}

#[derive(Debug)]
pub(super) struct Rule {
    pub(super) kind: u8,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) op: u32,
    pub(super) arg1: i32,
    pub(super) arg2: i32,
}

encoded_as_fields!(Step { op, arg1, arg2 });

/// The settings that select between CRUSH's versions. A rule's steps may override them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tunables {
    /// How often a choice is tried from the top, for each position.
    pub(super) tries: u32,
    /// How often the leaf below a chosen bucket is tried, if a rule says so.
    pub(super) leaf_tries: Option<u32>,
    /// How often a collision is retried within its bucket.
    pub(super) local_tries: u32,
    /// After this many failures in one bucket, all of its items are tried. With 0 that never happens.
    pub(super) local_fallback_tries: u32,
    /// Whether a leaf is tried only once.
    pub(super) descend_once: bool,
    /// Unless this is 0, a leaf's attempt depends on that of its bucket.
    pub(super) vary_r: u32,
    /// Whether a leaf's attempt does not depend on its position.
    pub(super) stable: bool,
    pub(super) msr_descents: u32,
    pub(super) msr_collision_tries: u32,
}

impl CrushMap {
    /// Returns the bucket with this id. An OSD's id gives `None`.
    pub(super) fn bucket(&self, id: i32) -> Option<&Bucket> {
        self.buckets.get(usize::try_from(!id).ok()?)?.as_ref()
    }

    /// Returns the OSDs among these items and below them.
    pub(crate) fn osds_below(&self, items: impl Iterator<Item = i32>) -> Vec<u32> {
        self.items_below(items).range(0..).map(|osd| *osd as u32).collect()
    }

    /// Returns these items, with the buckets and the OSDs below them.
    pub(super) fn items_below(&self, items: impl Iterator<Item = i32>) -> BTreeSet<i32> {
        let (mut to_visit, mut seen) = (Vec::from_iter(items), BTreeSet::new());
        while let Some(item) = to_visit.pop() {
            if seen.insert(item) {
                to_visit.extend(self.bucket(item).into_iter().flat_map(|bucket| &bucket.items));
            }
        }
        seen
    }

    fn kind_name(&self, bucket: &Bucket) -> &str {
        self.kind_names.get(&bucket.kind).map_or("", String::as_str)
    }

    /// Returns the type and the name of each bucket above an OSD, the nearest first.
    pub(crate) fn location_of(&self, osd: u32) -> Vec<(&str, &str)> {
        let (mut location, mut seen, mut item) = (Vec::new(), BTreeSet::new(), osd as i32);
        // The hierarchy of a device class has a tilde in each name.
        let named = self
            .buckets
            .iter()
            .flatten()
            .filter_map(|it| Some((it, self.bucket_names.get(&it.id)?)));
        let real: Vec<_> = named.filter(|(_, name)| !name.contains('~')).collect();
        while let Some((parent, name)) =
            real.iter().find(|it| it.0.items.contains(&item)).filter(|_| seen.insert(item))
        {
            location.push((self.kind_name(parent), name.as_str()));
            item = parent.id;
        }
        location
    }

    /// Returns the host bucket that holds this OSD. The monitors count one reporter of a failure for each.
    pub(crate) fn host_of(&self, osd: u32) -> Option<i32> {
        // The hierarchy of a device class has its own copy of each host, with a lower id.
        let mut hosts = self.buckets.iter().flatten().filter(|it| self.kind_name(it) == "host");
        hosts.find(|host| host.items.contains(&(osd as i32))).map(|host| host.id)
    }

    pub(super) fn choose_arg(&self, pool: i64, bucket: &Bucket) -> Option<&ChooseArg> {
        let args = self.choose_args.get(&pool).or(self.choose_args.get(&DEFAULT_CHOOSE_ARGS))?;
        args.get(&(!bucket.id as u32))
    }
}

impl Decode for CrushMap {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        if input.get::<u32>()? != MAGIC {
            return Err(DecodeError::Invalid("this is no CRUSH map"));
        }
        let ((max_buckets, max_rules), max_devices) = input.get()?;
        let buckets = sparse_list(input, max_buckets)?;
        let rules = sparse_list(input, max_rules)?;
        let kind_names = input.get()?;
        let item_names: Vec<(i32, Bytes)> = input.get()?;
        let _rule_names: Vec<(i32, Bytes)> = input.get()?;
        let of_buckets = item_names.iter().filter(|(id, _)| *id < 0);
        let bucket_names =
            of_buckets.map(|(id, name)| (*id, String::from_utf8_lossy(name).into())).collect();

        let ((local_tries, local_fallback_tries), retries): (_, u32) = input.get()?;
        let (descend_once, vary_r): (u32, u8) = input.get()?;
        let (_straw_version_and_allowed_algorithms, stable): ([u8; 5], _) = input.get()?;

        // A device class has a hierarchy of its own among the buckets, which is all that rules need.
        let classes = input.get()?;
        let _class_names: Vec<(i32, Bytes)> = input.get()?;
        let _class_buckets: Vec<(i32, Vec<(i32, i32)>)> = input.get()?;
        let choose_args = input.get()?;
        let (msr_descents, msr_collision_tries) = if input.remaining() > 0 {
            input.get()?
        } else {
            (DEFAULT_MSR_TRIES, DEFAULT_MSR_TRIES)
        };
        // The encoding has no version, so a later tunable shows only as more bytes.
        if input.remaining() > 0 {
            return Err(DecodeError::Invalid("it has tunables of a later Ceph release"));
        }
        let tunables = Tunables {
            tries: retries.saturating_add(1),
            leaf_tries: None,
            local_tries,
            local_fallback_tries,
            descend_once: descend_once != 0,
            vary_r: vary_r.into(),
            stable,
            msr_descents,
            msr_collision_tries,
        };
        Ok(Self {
            buckets,
            rules,
            max_devices,
            tunables,
            kind_names,
            bucket_names,
            classes,
            choose_args,
        })
    }
}

/// Reads `len` entries. Each begins with a word that is 0 if the entry is unused.
fn sparse_list<T: Decode>(
    input: &mut Decoder<'_>,
    len: u32,
) -> Result<Vec<Option<T>>, DecodeError> {
    (0..len).map(|_| (input.get::<u32>()? != 0).then(|| input.get()).transpose()).collect()
}

impl Decode for Rule {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (len, [_id, kind, _min_size, _max_size]): (u32, [u8; 4]) = input.get()?;
        Ok(Self { kind, steps: input.get_many(len as usize)? })
    }
}
