//! The parts of a pool that only an OSD which peers needs.

use std::collections::BTreeMap;

use super::skip::ANY_VERSION;
use crate::rados::codec::Decoder;
use crate::rados::pg::EVersion;
use crate::rados::pg_id::PgId;
use crate::{DecodeError, encoded};

/// The names that `ceph osd pool set` has for the options, in the order of their numbers.
const OPTION_NAMES: &str = "scrub_min_interval scrub_max_interval deep_scrub_interval recovery_priority \
    recovery_op_priority scrub_priority compression_mode compression_algorithm compression_required_ratio \
    compression_max_blob_size compression_min_blob_size csum_type csum_max_block csum_min_block fingerprint_algorithm \
    pg_num_min target_size_bytes target_size_ratio pg_autoscale_bias read_lease_interval dedup_tier \
    dedup_chunk_algorithm dedup_cdc_chunk_size pg_num_max read_ratio pct_update_delay";

/// The value of one of a pool's options.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PoolOption {
    /// A word, such as a compression mode.
    Text(String),
    /// A count, a size or a priority.
    Integer(i64),
    /// A ratio, or a time in seconds.
    Float(f64),
}

encoded! {
    /// How the OSDs of a stretched pool's PG must be spread before it takes writes.
    #[derive(Copy, Eq)]
    pub struct Stretch {
        /// They must be in at least so many buckets.
        bucket_count: u32,
        /// They should be in so many.
        bucket_target: u32,
        /// The type of those buckets, such as a data centre.
        bucket_barrier: i32,
        /// One of them must be this bucket, unless it is `i32::MAX`.
        mandatory_member: i32,
    }

    /// `pg_merge_meta_t`: the state in which two PGs were when they merged.
    pub struct LastMerge [version 1, compat 1] {
        source: PgId,
        ready_epoch: u32,
        last_epoch_started: u32,
        last_epoch_clean: u32,
        source_version: EVersion,
        target_version: EVersion,
    }
}

/// Reads a `pool_opts_t`. What a later Ceph has added is left out.
pub(super) fn decode_options(
    pool: &mut Decoder<'_>,
) -> Result<BTreeMap<&'static str, PoolOption>, DecodeError> {
    let ((_, mut input), mut options) =
        (pool.versioned("a pool's options", ANY_VERSION)?, BTreeMap::new());
    for _ in 0..input.count()? {
        let (key, kind): (u32, u32) = input.get()?;
        let value = match kind {
            0 => PoolOption::Text(input.get()?),
            1 => PoolOption::Integer(input.get()?),
            2 => PoolOption::Float(input.get()?),
            _ => break,
        };
        options.extend(OPTION_NAMES.split(' ').nth(key as usize).map(|name| (name, value)));
    }
    Ok(options)
}
