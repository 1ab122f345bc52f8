//! Decodes an [`Operation`] from its fixed-size arguments and its input.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder};

use super::codes::*;
use super::encoded_operation::{EncodedOperation, MAX_KEYS, OpHeader};
use super::operation::{ChecksumKind, Comparison, Operation, Truncation, WatchAction};
use crate::{DecodeError, Payload};

const INVALID: DecodeError =
    DecodeError::Invalid("an operation has an argument that it cannot have");

/// A key, how its value must compare, and with what.
type Assertion = (Bytes, Option<Comparison>, Bytes);

impl Operation {
    #[inline]
    pub(super) fn decode(encoded @ EncodedOperation { header, input }: &EncodedOperation) -> Self {
        let OpHeader { code, arguments, .. } = *header;
        let other = |_| Self::Other { code, arguments, data: input.clone() };
        if encoded.key_count() > MAX_KEYS {
            return other(INVALID);
        }
        decode_known(header, input).unwrap_or_else(other)
    }
}

fn input<T: Decode>(data: &Payload) -> Result<T, DecodeError> {
    Decoder::new(&data.clone().into_bytes()).get()
}

/// Splits off the pieces of these lengths, which the data must hold.
fn pieces<const N: usize>(data: &Payload, lens: [u64; N]) -> Result<[Payload; N], DecodeError> {
    let mut rest = data.clone();
    if lens.iter().sum::<u64>() > rest.len() as u64 {
        return Err(DecodeError::Truncated);
    }
    Ok(lens.map(|len| rest.take_front(len as usize)))
}

fn comparison(number: u64) -> Result<Comparison, DecodeError> {
    Comparison::ALL.into_iter().find(|it| *it as u64 == number).ok_or(INVALID)
}

/// Decodes the input of an `OMAP_CMP`. A comparison is `None` if Ceph has none of that number.
pub(super) fn omap_assertions(data: &Payload) -> Result<Vec<Assertion>, DecodeError> {
    let assertions = input::<Vec<(Bytes, (Bytes, u32))>>(data)?.into_iter();
    Ok(assertions.map(|(key, (value, how))| (key, comparison(how.into()).ok(), value)).collect())
}

/// Makes the checksum of the range and the chunks that a `CHECKSUM`'s header gives.
pub(super) fn checksum_of_range(header: &OpHeader, kind: ChecksumKind, seed: u64) -> Operation {
    let (offset, len) = header.extent();
    let chunk_len = header.number::<4>(16) as u32;
    Operation::Checksum { offset, len, chunk_len, kind, seed }
}

#[inline]
fn decode_known(header: &OpHeader, data: &Payload) -> Result<Operation, DecodeError> {
    use Operation::*;
    let (byte, word, long) =
        (|at| header.number::<1>(at), |at| header.number::<4>(at), |at| header.number::<8>(at));
    let (offset, len) = header.extent();
    let latest = Truncation { size: long(16), sequence: word(24) as u32 };
    let truncation = Some(latest).filter(|it| (it.size, it.sequence) != (0, 0));
    let whole_input = || (data.len() as u64 == len).then(|| data.clone()).ok_or(INVALID);
    let xattr = || pieces(data, [word(0), word(4)]).map(|pair| pair.map(Payload::into_bytes));
    Ok(match header.code {
        READ => Read { offset, len, truncation },
        SPARSE_READ => SparseRead { offset, len, truncation },
        STAT => Stat,
        LIST_SNAPS => ListSnapshots,
        CHECKSUM => {
            let kind = *ChecksumKind::ALL.get(byte(20) as usize).ok_or(INVALID)?;
            let seed = if kind.width() == 8 { input(data)? } else { input::<u32>(data)?.into() };
            checksum_of_range(header, kind, seed)
        }
        // Old clients send a category, which means nothing any more.
        CREATE if !data.is_empty() && input::<Bytes>(data).is_err() => return Err(INVALID),
        CREATE => Create { exclusive: header.flags & FLAG_EXCLUSIVE != 0 },
        WRITE => Write { offset, data: whole_input()?, truncation },
        WRITE_FULL => WriteFull { data: whole_input()? },
        WRITE_SAME if len == 0 || long(16) == data.len() as u64 => {
            WriteSame { offset, len, pattern: data.clone() }
        }
        APPEND => Append { data: whole_input()? },
        TRUNCATE => Truncate { size: offset, truncation },
        TRIM_TRUNC => TrimTruncate { truncation: latest },
        ZERO => Zero { offset, len },
        DELETE => Delete,
        SET_ALLOC_HINT => {
            AllocationHint { object_size: long(0), write_size: long(8), flags: word(16) as u32 }
        }
        GET_XATTR => xattr().map(|[name, _]| GetXattr { name })?,
        GET_XATTRS => GetXattrs,
        SET_XATTR => xattr().map(|[name, value]| SetXattr { name, value })?,
        RM_XATTR => xattr().map(|[name, _]| RemoveXattr { name })?,
        OMAP_GET_KEYS => input(data).map(|(after, max)| OmapGetKeys { after, max })?,
        OMAP_GET_VALS => {
            input(data).map(|(after, (max, prefix))| OmapGetValues { after, max, prefix })?
        }
        OMAP_GET_VALS_BY_KEYS => OmapGetByKeys { keys: input(data)? },
        OMAP_GET_HEADER => OmapGetHeader,
        OMAP_SET_VALS => OmapSet { entries: input(data)? },
        OMAP_SET_HEADER => OmapSetHeader { header: data.clone().into_bytes() },
        OMAP_RM_KEYS => OmapRemove { keys: input(data)? },
        OMAP_RM_KEY_RANGE => input(data).map(|(start, end)| OmapRemoveRange { start, end })?,
        OMAP_CLEAR => OmapClear,
        ASSERT_VER => AssertVersion { version: long(8) },
        CMP_EXT => CompareExtent { offset, data: whole_input()?, truncation },
        CMP_XATTR if [COMPARE_AS_TEXT, COMPARE_AS_NUMBER].contains(&(byte(9) as u8)) => {
            let [name, value] = xattr()?;
            CompareXattr {
                name,
                comparison: comparison(byte(8))?,
                value,
                as_number: byte(9) as u8 == COMPARE_AS_NUMBER,
            }
        }
        OMAP_CMP => {
            let assertions = omap_assertions(data)?.into_iter();
            let typed = assertions.map(|(key, how, value)| Some((key, how?, value)));
            OmapCompare { assertions: typed.collect::<Option<_>>().ok_or(INVALID)? }
        }
        PG_NLS => List { cursor: input(data)?, max: long(0), first_epoch: word(8) as u32 },
        CALL => {
            let [class, method, input] = pieces(data, [byte(0), byte(1), word(3)])?;
            Call { class: class.into_bytes(), method: method.into_bytes(), input }
        }
        WATCH => {
            let action =
                WatchAction::ALL.into_iter().find(|it| *it as u64 == byte(16)).ok_or(INVALID)?;
            Watch { action, cookie: long(0), generation: word(17) as u32, timeout: word(21) as u32 }
        }
        NOTIFY => input(data).map(|(_version, (timeout, payload)): (u32, _)| Notify {
            cookie: long(0),
            timeout,
            payload,
        })?,
        NOTIFY_ACK => input(data).map(|(notify_id, (cookie, reply))| NotifyAck {
            notify_id,
            cookie,
            reply,
        })?,
        _ => return Err(INVALID),
    })
}
