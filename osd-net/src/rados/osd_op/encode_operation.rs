//! Encodes an [`Operation`] as its fixed-size arguments and its input, as librados does.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Encode, Encoder};

use super::codes::*;
use super::encoded_operation::{EncodedOperation, OpHeader};
use super::operation::{Operation, Truncation};
use crate::Payload;

/// A code, the arguments, and the input.
type Parts = (u16, [u8; 28], Payload);

fn encoded(value: impl Encode) -> Bytes {
    Encoder::default().put(value).finish()
}

/// Encodes the start of an operation's arguments, and pads them with zeros.
fn arguments(start: impl Encode) -> [u8; 28] {
    let start = encoded(start);
    std::array::from_fn(|index| start.get(index).copied().unwrap_or(0))
}

/// Encodes the arguments of a read or a write. This allocates nothing, since most requests need it.
#[inline]
fn extent(offset: u64, len: u64, truncation: Option<Truncation>) -> [u8; 28] {
    let Truncation { size, sequence } = truncation.unwrap_or(Truncation { size: 0, sequence: 0 });
    let words = [offset, len, size, sequence.into()].map(u64::to_le_bytes);
    std::array::from_fn(|index| words.as_flattened()[index])
}

/// Makes an operation whose extent is its input.
fn with_input(code: u16, input: impl Into<Payload>) -> Parts {
    let input = input.into();
    (code, extent(0, input.len() as u64, None), input)
}

fn with_xattr(code: u16, name: Bytes, value: Bytes, comparison: [u8; 2]) -> Parts {
    let lens = (name.len() as u32, value.len() as u32);
    (code, arguments((lens, comparison)), [name, value].into_iter().collect())
}

impl Operation {
    #[inline]
    pub(super) fn encode(self) -> EncodedOperation {
        let flags =
            if matches!(self, Self::Create { exclusive: true }) { FLAG_EXCLUSIVE } else { 0 };
        let (code, arguments, input) = self.into_parts();
        let header = OpHeader { code, flags, arguments, data_len: input.len() as u32 };
        EncodedOperation { header, input }
    }

    #[inline]
    fn into_parts(self) -> Parts {
        use Operation::*;
        let bare = |code, arguments| (code, arguments, Payload::new());
        match self {
            Read { offset, len, truncation } => bare(READ, extent(offset, len, truncation)),
            SparseRead { offset, len, truncation } => {
                bare(SPARSE_READ, extent(offset, len, truncation))
            }
            Stat => bare(STAT, [0; 28]),
            ListSnapshots => bare(LIST_SNAPS, [0; 28]),
            Checksum { offset, len, chunk_len, kind, seed } => (
                CHECKSUM,
                arguments(((offset, len), (chunk_len, kind as u8))),
                encoded(seed).slice(..kind.width()).into(),
            ),
            Create { .. } => bare(CREATE, [0; 28]),
            Write { offset, data, truncation } => {
                (WRITE, extent(offset, data.len() as u64, truncation), data)
            }
            WriteFull { data } => with_input(WRITE_FULL, data),
            WriteSame { offset, len, pattern } => {
                (WRITE_SAME, arguments(((offset, len), pattern.len() as u64)), pattern)
            }
            Append { data } => with_input(APPEND, data),
            Truncate { size, truncation } => bare(TRUNCATE, extent(size, 0, truncation)),
            TrimTruncate { truncation } => bare(TRIM_TRUNC, extent(0, 0, Some(truncation))),
            Zero { offset, len } => bare(ZERO, extent(offset, len, None)),
            Delete => bare(DELETE, [0; 28]),
            AllocationHint { object_size, write_size, flags } => {
                bare(SET_ALLOC_HINT, arguments(((object_size, write_size), flags)))
            }
            GetXattr { name } => with_xattr(GET_XATTR, name, Bytes::new(), [0; 2]),
            GetXattrs => bare(GET_XATTRS, [0; 28]),
            SetXattr { name, value } => with_xattr(SET_XATTR, name, value, [0; 2]),
            RemoveXattr { name } => with_xattr(RM_XATTR, name, Bytes::new(), [0; 2]),
            OmapGetKeys { after, max } => with_input(OMAP_GET_KEYS, encoded((after, max))),
            OmapGetValues { after, max, prefix } => {
                with_input(OMAP_GET_VALS, encoded((after, (max, prefix))))
            }
            OmapGetByKeys { keys } => with_input(OMAP_GET_VALS_BY_KEYS, encoded(keys)),
            OmapGetHeader => bare(OMAP_GET_HEADER, [0; 28]),
            OmapSet { entries } => with_input(OMAP_SET_VALS, encoded(entries)),
            OmapSetHeader { header } => with_input(OMAP_SET_HEADER, header),
            OmapRemove { keys } => with_input(OMAP_RM_KEYS, encoded(keys)),
            OmapRemoveRange { start, end } => with_input(OMAP_RM_KEY_RANGE, encoded((start, end))),
            OmapClear => bare(OMAP_CLEAR, [0; 28]),
            AssertVersion { version } => bare(ASSERT_VER, arguments((0u64, version))),
            CompareExtent { offset, data, truncation } => {
                (CMP_EXT, extent(offset, data.len() as u64, truncation), data)
            }
            CompareXattr { name, comparison, value, as_number } => with_xattr(
                CMP_XATTR,
                name,
                value,
                [comparison as u8, if as_number { COMPARE_AS_NUMBER } else { COMPARE_AS_TEXT }],
            ),
            OmapCompare { assertions } => {
                let assertions =
                    assertions.into_iter().map(|(key, how, value)| (key, (value, how as u32)));
                with_input(OMAP_CMP, encoded(assertions.collect::<Vec<_>>()))
            }
            List { cursor, max, first_epoch } => {
                (PG_NLS, arguments((max, first_epoch)), encoded(cursor).into())
            }
            Call { class, method, input } => {
                let name_len = |name: &Bytes| {
                    u8::try_from(name.len()).expect("the name of a class or a method is too long")
                };
                (
                    CALL,
                    arguments(([name_len(&class), name_len(&method), 0], input.len() as u32)),
                    [class, method].into_iter().chain(input.chunks().cloned()).collect(),
                )
            }
            Watch { action, cookie, generation, timeout } => {
                bare(WATCH, arguments(((cookie, 0u64), (action as u8, (generation, timeout)))))
            }
            Notify { cookie, timeout, payload } => {
                (NOTIFY, arguments(cookie), encoded((1u32, (timeout, payload))).into())
            }
            NotifyAck { notify_id, cookie, reply } => {
                (NOTIFY_ACK, [0; 28], encoded((notify_id, (cookie, reply))).into())
            }
            Other { code, arguments, data } => (code, arguments, data),
        }
    }
}
