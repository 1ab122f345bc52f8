//! Encodes an [`Operation`] as its fixed-size arguments and its input, as librados does.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Encode, Encoder};

use super::codes::*;
use super::op::OpHeader;
use super::operation::{Operation, Truncation};
use crate::Payload;

/// A code, the start of the arguments, and the input.
type Parts = (u16, Bytes, Payload);

fn encoded(value: impl Encode) -> Bytes {
    Encoder::default().put(value).finish()
}

fn extent(offset: u64, len: u64, truncation: Option<Truncation>) -> Bytes {
    encoded(((offset, len), truncation.map_or((0, 0), |it| (it.size, it.sequence))))
}

/// Makes an operation whose extent is its input.
fn with_input(code: u16, input: impl Into<Payload>) -> Parts {
    let input = input.into();
    (code, extent(0, input.len() as u64, None), input)
}

fn with_xattr(code: u16, name: Bytes, value: Bytes, comparison: [u8; 2]) -> Parts {
    let arguments = encoded(((name.len() as u32, value.len() as u32), comparison));
    (code, arguments, [name, value].into_iter().collect())
}

impl Operation {
    pub(super) fn encode(self) -> (OpHeader, Payload) {
        let flags = if self == (Self::Create { exclusive: true }) { FLAG_EXCLUSIVE } else { 0 };
        let (code, start, data) = self.into_parts();
        let arguments = std::array::from_fn(|index| start.get(index).copied().unwrap_or(0));
        (OpHeader { code, flags, arguments, data_len: data.len() as u32 }, data)
    }

    fn into_parts(self) -> Parts {
        use Operation::*;
        let bare = |code, arguments| (code, arguments, Payload::new());
        match self {
            Read { offset, len, truncation } => bare(READ, extent(offset, len, truncation)),
            SparseRead { offset, len, truncation } => {
                bare(SPARSE_READ, extent(offset, len, truncation))
            }
            Stat => bare(STAT, Bytes::new()),
            ListSnapshots => bare(LIST_SNAPS, Bytes::new()),
            Checksum { offset, len, chunk_len, kind, seed } => (
                CHECKSUM,
                encoded(((offset, len), (chunk_len, kind as u8))),
                encoded(seed).slice(..kind.width()).into(),
            ),
            Create { .. } => bare(CREATE, Bytes::new()),
            Write { offset, data, truncation } => {
                (WRITE, extent(offset, data.len() as u64, truncation), data)
            }
            WriteFull { data } => with_input(WRITE_FULL, data),
            WriteSame { offset, len, pattern } => {
                (WRITE_SAME, encoded(((offset, len), pattern.len() as u64)), pattern)
            }
            Append { data } => with_input(APPEND, data),
            Truncate { size, truncation } => bare(TRUNCATE, extent(size, 0, truncation)),
            TrimTruncate { truncation } => bare(TRIM_TRUNC, extent(0, 0, Some(truncation))),
            Zero { offset, len } => bare(ZERO, extent(offset, len, None)),
            Delete => bare(DELETE, Bytes::new()),
            AllocationHint { object_size, write_size, flags } => {
                bare(SET_ALLOC_HINT, encoded(((object_size, write_size), flags)))
            }
            GetXattr { name } => with_xattr(GET_XATTR, name, Bytes::new(), [0; 2]),
            GetXattrs => bare(GET_XATTRS, Bytes::new()),
            SetXattr { name, value } => with_xattr(SET_XATTR, name, value, [0; 2]),
            RemoveXattr { name } => with_xattr(RM_XATTR, name, Bytes::new(), [0; 2]),
            OmapGetKeys { after, max } => with_input(OMAP_GET_KEYS, encoded((after, max))),
            OmapGetValues { after, max, prefix } => {
                with_input(OMAP_GET_VALS, encoded((after, (max, prefix))))
            }
            OmapGetByKeys { keys } => with_input(OMAP_GET_VALS_BY_KEYS, encoded(keys)),
            OmapGetHeader => bare(OMAP_GET_HEADER, Bytes::new()),
            OmapSet { entries } => with_input(OMAP_SET_VALS, encoded(entries)),
            OmapSetHeader { header } => with_input(OMAP_SET_HEADER, header),
            OmapRemove { keys } => with_input(OMAP_RM_KEYS, encoded(keys)),
            OmapRemoveRange { start, end } => with_input(OMAP_RM_KEY_RANGE, encoded((start, end))),
            OmapClear => bare(OMAP_CLEAR, Bytes::new()),
            AssertVersion { version } => bare(ASSERT_VER, encoded((0u64, version))),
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
                (PG_NLS, encoded((max, first_epoch)), encoded(cursor).into())
            }
            Call { class, method, input } => {
                let arguments =
                    encoded(([class.len() as u8, method.len() as u8, 0], input.len() as u32));
                (
                    CALL,
                    arguments,
                    [class, method].into_iter().chain(input.chunks().cloned()).collect(),
                )
            }
            Watch { action, cookie, generation, timeout } => {
                bare(WATCH, encoded(((cookie, 0u64), (action as u8, (generation, timeout)))))
            }
            Notify { cookie, timeout, payload } => {
                (NOTIFY, encoded(cookie), encoded((1u32, (timeout, payload))).into())
            }
            NotifyAck { notify_id, cookie, reply } => {
                (NOTIFY_ACK, Bytes::new(), encoded((notify_id, (cookie, reply))).into())
            }
            Other { code, arguments, data } => (code, encoded(arguments), data),
        }
    }
}
