//! The bits that say what a PG is doing.

use std::fmt;
use std::ops::BitOr;

/// Ceph's `PG_STATE_*` bits. They are shown as `ceph status` shows them, such as `active+clean`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PgState(pub u64);

macro_rules! states {
    ($($name:ident = $bit:literal, $text:literal;)+) => {
        impl PgState {
            $(#[doc = concat!("`", $text, "`")] pub const $name: Self = Self(1 << $bit);)+
        }

        const NAMES: &[(PgState, &str)] = &[$((PgState::$name, $text)),+];
    };
}

// The order is the one in which Ceph shows them.
states! {
    STALE = 17, "stale";
    CREATING = 0, "creating";
    ACTIVE = 1, "active";
    ACTIVATING = 24, "activating";
    CLEAN = 2, "clean";
    RECOVERY_WAIT = 22, "recovery_wait";
    RECOVERY_TOOFULL = 28, "recovery_toofull";
    RECOVERING = 14, "recovering";
    FORCED_RECOVERY = 30, "forced_recovery";
    DOWN = 4, "down";
    RECOVERY_UNFOUND = 5, "recovery_unfound";
    BACKFILL_UNFOUND = 6, "backfill_unfound";
    UNDERSIZED = 23, "undersized";
    DEGRADED = 10, "degraded";
    REMAPPED = 18, "remapped";
    PREMERGE = 7, "premerge";
    SCRUBBING = 8, "scrubbing";
    DEEP_SCRUB = 19, "deep";
    INCONSISTENT = 11, "inconsistent";
    PEERING = 12, "peering";
    REPAIR = 13, "repair";
    BACKFILL_WAIT = 15, "backfill_wait";
    BACKFILLING = 20, "backfilling";
    FORCED_BACKFILL = 31, "forced_backfill";
    BACKFILL_TOOFULL = 21, "backfill_toofull";
    INCOMPLETE = 16, "incomplete";
    PEERED = 25, "peered";
    SNAPTRIM = 26, "snaptrim";
    SNAPTRIM_WAIT = 27, "snaptrim_wait";
    SNAPTRIM_ERROR = 29, "snaptrim_error";
    FAILED_REPAIR = 32, "failed_repair";
    LAGGY = 33, "laggy";
    WAIT = 34, "wait";
}

impl PgState {
    /// Returns whether all of these bits are set.
    pub fn contains(self, bits: Self) -> bool {
        self.0 & bits.0 == bits.0
    }
}

impl From<u32> for PgState {
    fn from(bits: u32) -> Self {
        Self(bits.into())
    }
}

impl BitOr for PgState {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for PgState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = NAMES.iter().filter(|it| self.contains(it.0)).map(|it| it.1).collect();
        if names.is_empty() { f.write_str("unknown") } else { f.write_str(&names.join("+")) }
    }
}

impl fmt::Debug for PgState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
