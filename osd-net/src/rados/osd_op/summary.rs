//! What is kept of a request in order to describe it later.

use std::fmt;

use smallvec::SmallVec;

use super::codes::{APPEND, CMP_EXT, READ, SPARSE_READ, WRITE, WRITE_FULL, ZERO, name_of};
use super::request::OsdOp;
use crate::rados::pg_id::PgId;

/// Longer names and further operations are cut off, so that a peer cannot make a summary large.
const MAX_NAME_LEN: usize = 256;
const MAX_OPERATIONS: usize = 3;

/// A request's object and operations. It keeps none of the request's memory alive, and usually allocates nothing.
#[derive(Clone)]
pub(crate) struct OpSummary {
    pg: PgId,
    hash: u32,
    epoch: u32,
    namespace: SmallVec<[u8; 16]>,
    object: SmallVec<[u8; 64]>,
    /// The code and the extent of each of the first operations.
    operations: [(u16, (u64, u64)); MAX_OPERATIONS],
    count: usize,
}

impl OpSummary {
    #[inline]
    pub(crate) fn of(op: &OsdOp) -> Self {
        let cut = |name: &'_ [u8]| name.len().min(MAX_NAME_LEN);
        let mut operations = [Default::default(); MAX_OPERATIONS];
        operations.iter_mut().zip(op.headers()).for_each(|(to, it)| *to = (it.code, it.extent()));
        Self {
            pg: op.pgid,
            hash: op.hash,
            epoch: op.epoch,
            namespace: SmallVec::from_slice(&op.namespace[..cut(&op.namespace)]),
            object: SmallVec::from_slice(&op.object[..cut(&op.object)]),
            operations,
            count: op.ops.len(),
        }
    }
}

/// This is the form of Ceph's dumps, such as `1.2 1:444c70ea:::name:head [write 0~4096] e17`.
impl fmt::Display for OpSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pg, hash, epoch, namespace, object, operations, count } = self;
        let describe = |&(code, (offset, len)): &(u16, _)| match (name_of(code), code) {
            (Some(name), READ | SPARSE_READ | CMP_EXT | WRITE | WRITE_FULL | APPEND | ZERO) => {
                format!("{name} {offset}~{len}")
            }
            (name, _) => name.map_or_else(|| format!("{code:#x}"), String::from),
        };
        let mut operations: Vec<_> = operations.iter().take(*count).map(describe).collect();
        operations
            .extend((*count > MAX_OPERATIONS).then(|| format!("{} more", count - MAX_OPERATIONS)));
        let (namespace, object) = (namespace.escape_ascii(), object.escape_ascii());
        write!(
            f,
            "{pg} {}:{:08x}:{namespace}::{object}:head [{}] e{epoch}",
            pg.pool,
            hash.reverse_bits(),
            operations.join(",")
        )
    }
}
