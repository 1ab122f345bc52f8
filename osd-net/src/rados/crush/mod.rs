//! CRUSH, the function with which every Ceph client and OSD computes where a placement group lies.
//!
//! A [`CrushMap`] is a hierarchy of *buckets*, such as racks and hosts, whose leaves are the OSDs.
//! Both are *items*: a bucket has a negative id, and an OSD its own. A *rule* walks down the
//! hierarchy, and lets each bucket choose an item by a hash of the input.
//!
//! Each result must equal Ceph's bit for bit, oddities included. The `placement` test suite compares
//! them with `osdmaptool`. Nothing here does I/O.
//!
//! | Module | Job |
//! | --- | --- |
//! | `map` | Decodes the buckets, the rules and the tunables |
//! | `rule` | Runs a rule's steps |
//! | `firstn`, `indep`, `msr` | The three ways to choose several distinct items |
//! | `input` | What one run of a rule works with, and its limit on work |
//! | `bucket`, `hash`, `log` | How one bucket chooses one item |

mod bucket;
mod firstn;
mod hash;
mod indep;
mod input;
mod log;
pub(crate) mod map;
mod msr;
pub(crate) mod rule;

pub(crate) use self::hash::{hash_name, hash2};
pub(crate) use self::input::{CrushError, Input};
pub(crate) use self::map::CrushMap;
