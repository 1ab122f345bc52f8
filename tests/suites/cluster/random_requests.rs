//! Makes random requests: sound, failing and malformed ones, with any flags.
//!
//! These are left out, because a stock OSD aborts on them, runs out of memory or never answers:
//!
//! - an attribute's name or value that is longer than the operation's input;
//! - a read whose offset and length add up to more than 64 bits;
//! - a `Truncate` to another size than that of its `Truncation`, and a `Truncation` past the largest size;
//! - an `OmapRemoveRange` that ends before its start, once RocksDB is given the range;
//! - a `WriteSame` of gigabytes;
//! - a listing of the omap in the request that creates the object with one, in Ceph 18;
//! - a request without operations that has the flag `RWORDERED` or `RETURNVEC`.
//!
//! These are left out, because a stock OSD's answer is an accident that we do not repeat:
//!
//! - a second `Delete` in one request, after which it forgets the first;
//! - the attribute with the empty name, in which it keeps its own `object_info_t`;
//! - a `Zero` after a `CompareXattr`, whose result 1 it repeats if the range lies past the end;
//! - a `CompareExtent` whose stated length is not that of its input.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fastrand::Rng;
use osd_net::internals::encoded_operations;
use osd_net::osd::{ChecksumKind, Comparison, Operation, OsdOp, Truncation};

/// The default of Ceph's `osd_max_object_size`.
const MAX_SIZE: u64 = 128 << 20;

const CEPH_SNAPDIR: u64 = u64::MAX;

// These are Ceph's `CEPH_OSD_FLAG_*`.
const RW_ORDERED: u32 = 0x4000;
pub(crate) const RETURN_VEC: u32 = 0x400_0000;

/// Makes a request for an object that has this version, or is missing. A seed gives the same request
/// for any version, apart from the versions that it asserts.
pub(crate) fn request(seed: u64, pool: i64, name: &str, version: Option<u64>) -> OsdOp {
    let mut dice = Dice { rng: Rng::with_seed(seed), version };
    let mut operations = Vec::new();
    for _ in 0..if dice.one_in(200) { 0 } else { dice.pick([1, 1, 1, 2, 2, 3, 4, 6]) } {
        let operation = dice.operation();
        let operation = if dice.one_in(12) { dice.damage(operation) } else { operation };
        if dice.may_follow(&operation, &operations) {
            operations.push(operation);
        }
    }
    if dice.one_in(50) {
        operations = vec![Operation::ListSnapshots];
    }
    // How long the output of a sparse read is depends on how the store has allocated the object.
    let is_sparse = operations.iter().any(|it| matches!(it, Operation::SparseRead { .. }));
    let mut request = OsdOp::with_operations(pool, name.to_owned(), operations);
    for index in 0..request.operations().count() {
        request = request.with_operation_flags(index, dice.flags());
        if dice.one_in(3) {
            request = request.with_operation_flags(index, 2);
        }
    }
    let mut flags = request.flags() ^ dice.flags() | if dice.one_in(4) { RETURN_VEC } else { 0 };
    if is_sparse || request.operations().next().is_none() {
        flags &= !(RETURN_VEC | RW_ORDERED);
    }
    if dice.one_in(60) {
        // We have no snapshots to read, but a write to one is invalid anywhere.
        let is_write = request.is_write();
        request =
            request.at_snapshot(if is_write { dice.pick([3, CEPH_SNAPDIR]) } else { CEPH_SNAPDIR });
    }
    let time = Duration::new(dice.rng.u64(..1 << 32), dice.rng.u32(..1_000_000_000));
    let time = dice.pick([Duration::ZERO, time, time, time]);
    request.with_flags(flags).with_modified(SystemTime::UNIX_EPOCH + time)
}

struct Dice {
    rng: Rng,
    version: Option<u64>,
}

impl Dice {
    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices.into_iter().nth(self.rng.usize(..N)).unwrap()
    }

    /// Returns no flags, one of all 32, or several.
    fn flags(&mut self) -> u32 {
        let (one, several) = (1 << self.rng.u32(..32), self.rng.u32(..) & self.rng.u32(..));
        self.pick([0, 0, 0, 0, 0, one, one, several])
    }

    /// Returns an offset or a length. Most are small, so that ranges often meet.
    fn number(&mut self) -> u64 {
        match self.rng.u8(..40) {
            0 => self.pick([MAX_SIZE - 1, MAX_SIZE, MAX_SIZE + 1, 1 << 32, 1 << 62]),
            1..3 => self.pick([4095, 4096, 4097, 70_000]),
            3..12 => 0,
            12..18 => self.rng.u64(..200),
            _ => self.rng.u64(..13),
        }
    }

    fn data(&mut self) -> Bytes {
        let len = if self.one_in(30) { 5000 } else { self.pick([0, 1, 2, 3, 4, 8, 64, 65]) };
        (0..len).map(|_| self.pick(*b"\0ab\xff")).collect()
    }

    fn key(&mut self) -> Bytes {
        self.pick([&b""[..], b"a", b"a", b"ab", b"b", b"b\0", b"c", b"\xff"]).into()
    }

    fn keys(&mut self) -> Vec<Bytes> {
        let mut keys = Vec::new();
        for _ in 0..self.rng.u8(..4) {
            keys.extend(Some(self.key()).filter(|key| !keys.contains(key)));
        }
        keys
    }

    fn name(&mut self) -> Bytes {
        match self.rng.u8(..20) {
            0 => vec![b'n'; self.pick([100, 101])].into(),
            _ => self.pick(["a", "a", "a", "b", "_"]).into(),
        }
    }

    fn value(&mut self) -> Bytes {
        match self.rng.u8(..8) {
            0 => self.data(),
            1 => self.pick(["007", "7x", " 7", "-7", "+7", "99999999999999999999"]).into(),
            _ => self.pick(["", "7", "12", "a", "é"]).into(),
        }
    }

    fn comparison(&mut self) -> Comparison {
        use Comparison::*;
        self.pick([Equal, Equal, NotEqual, Greater, GreaterOrEqual, Less, LessOrEqual])
    }

    fn some_truncation(&mut self) -> Truncation {
        let any = Truncation { sequence: self.rng.u32(..5), size: self.rng.u64(..20) };
        if self.one_in(6) { Truncation { sequence: 1, size: u64::MAX } } else { any }
    }

    fn truncation(&mut self) -> Option<Truncation> {
        self.one_in(6).then(|| self.some_truncation())
    }

    fn operation(&mut self) -> Operation {
        use Operation::*;
        let (offset, len, truncation) = (self.number(), self.number(), self.truncation());
        match self.rng.u8(..38) {
            0 | 1 => Read { offset, len, truncation },
            2 => SparseRead { offset, len, truncation },
            3 => Stat,
            4 | 5 => Checksum {
                offset,
                len,
                chunk_len: self.pick([0, 0, 1, 2, 3]),
                kind: self.pick([
                    ChecksumKind::XxHash32,
                    ChecksumKind::XxHash64,
                    ChecksumKind::Crc32c,
                ]),
                seed: self.rng.u32(..).into(),
            },
            6 => Create { exclusive: self.rng.bool() },
            7..10 => Write { offset, data: self.data().into(), truncation },
            10 => WriteFull { data: self.data().into() },
            11 => WriteSame { offset, len: len % 5000, pattern: self.data().into() },
            12 => Append { data: self.data().into() },
            13 => {
                let is_real = |it: &Truncation| it.sequence > 0 && it.size != u64::MAX;
                Truncate {
                    size: truncation.filter(is_real).map_or(offset, |it| it.size),
                    truncation,
                }
            }
            14 => TrimTruncate { truncation: self.some_truncation() },
            15 | 16 => Zero { offset, len },
            17 | 18 => Delete,
            19 => {
                AllocationHint { object_size: offset, write_size: len, flags: self.rng.u32(..1024) }
            }
            20 => GetXattr { name: self.name() },
            21 => GetXattrs,
            22 | 23 => SetXattr { name: self.name(), value: self.value() },
            24 => RemoveXattr { name: self.name() },
            25 => OmapGetKeys { after: self.key(), max: len },
            26 => OmapGetValues { after: self.key(), max: len, prefix: self.key() },
            27 => {
                let keys = self.keys();
                self.pick([OmapGetByKeys { keys }, OmapGetHeader])
            }
            28 | 29 => OmapSet {
                entries: self.keys().into_iter().map(|key| (key, self.value())).collect(),
            },
            30 => {
                let header = self.data();
                self.pick([OmapSetHeader { header }, OmapClear])
            }
            31 => OmapRemove { keys: self.keys() },
            32 => {
                let (a, b) = (self.key(), self.key());
                OmapRemoveRange { start: a.clone().min(b.clone()), end: a.max(b) }
            }
            33 => {
                let now = self.version.unwrap_or(0);
                AssertVersion { version: self.pick([0, now.saturating_sub(1), now, now, now + 1]) }
            }
            34 => CompareExtent { offset, data: self.data().into(), truncation },
            35 => {
                let (as_number, number) = (self.rng.bool(), self.pick([0, 7, 12, u64::MAX]));
                let value =
                    if as_number { number.to_le_bytes().to_vec().into() } else { self.value() };
                CompareXattr { name: self.name(), comparison: self.comparison(), value, as_number }
            }
            36 => {
                let keys = self.keys().into_iter();
                OmapCompare {
                    assertions: keys.map(|key| (key, self.comparison(), self.value())).collect(),
                }
            }
            _ => {
                let code = self.pick([0x12f0, 0x22f0]);
                let unknown = Other { code, arguments: [0; 28], data: self.data().into() };
                self.pick([unknown.clone(), unknown, ListSnapshots])
            }
        }
    }

    /// Says whether `operation` may be sent after the `earlier` ones of its request.
    fn may_follow(&self, operation: &Operation, earlier: &[Operation]) -> bool {
        use Operation::*;
        let sets_omap = |it: &Operation| matches!(it, OmapSet { .. } | OmapSetHeader { .. });
        match operation {
            Zero { .. } => !earlier.iter().any(|it| matches!(it, CompareXattr { .. })),
            Delete => !earlier.contains(&Delete),
            OmapGetKeys { .. } | OmapGetValues { .. } => {
                self.version.is_some() || !earlier.iter().any(sets_omap)
            }
            _ => true,
        }
    }

    /// Cuts an operation's input short, or gives it an argument that has no meaning.
    fn damage(&mut self, operation: Operation) -> Operation {
        use Operation::*;
        let request = OsdOp::with_operations(0, "", [operation.clone()]);
        let (code, mut arguments, data) = encoded_operations(&request).remove(0);
        match &operation {
            Write { data, .. } | WriteFull { data } if !data.is_empty() => arguments = [0; 28],
            Write { .. } | WriteFull { .. } | Read { .. } | Stat | Delete => return operation,
            _ => {}
        }
        let mut data = Bytes::from(data);
        match operation {
            CompareXattr { .. } => arguments[self.pick([8, 9])] = self.pick([0, 7]),
            Checksum { .. } if self.rng.bool() => arguments[20] = 3,
            Create { .. } => data = self.pick(["\0\0\0\0", "\x09\0\0\0"]).into(),
            Write { .. } | WriteFull { .. } => {}
            GetXattr { .. } | SetXattr { .. } | RemoveXattr { .. } | CompareExtent { .. } => {}
            _ => data.truncate(self.rng.usize(..data.len().max(1))),
        }
        let damaged = OsdOp::with_operations(0, "", [Other { code, arguments, data: data.into() }]);
        // It may still be valid, and then has its type again.
        damaged.operations().next().unwrap()
    }
}
