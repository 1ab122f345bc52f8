//! Decodes an [`Operation`] from its fixed-size arguments and its input.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder};

use super::codes::*;
use super::op::OpHeader;
use super::operation::{ChecksumKind, Comparison, Operation, Truncation, WatchAction};
use crate::{DecodeError, Payload};

const INVALID: DecodeError =
    DecodeError::Invalid("an operation has an argument that it cannot have");

impl Operation {
    pub(super) fn decode(header: &OpHeader, data: &Payload) -> Self {
        let OpHeader { code, arguments, .. } = *header;
        decode_known(header, data).unwrap_or_else(|_| Self::Other {
            code,
            arguments,
            data: data.clone(),
        })
    }
}

/// Reads the little-endian number of `LEN` bytes at this offset.
fn number<const LEN: usize>(arguments: &[u8; 28], at: usize) -> u64 {
    let mut bytes = [0; 8];
    bytes[..LEN].copy_from_slice(&arguments[at..at + LEN]);
    u64::from_le_bytes(bytes)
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

fn decode_known(header: &OpHeader, data: &Payload) -> Result<Operation, DecodeError> {
    use Operation::*;
    let arguments = &header.arguments;
    let (byte, word, long) = (
        |at| number::<1>(arguments, at),
        |at| number::<4>(arguments, at),
        |at| number::<8>(arguments, at),
    );
    let (offset, len) = (long(0), long(8));
    let truncation = Some(Truncation { size: long(16), sequence: word(24) as u32 })
        .filter(|it| (it.size, it.sequence) != (0, 0));
    let whole_input = || (data.len() as u64 == len).then(|| data.clone()).ok_or(INVALID);
    let xattr = || pieces(data, [word(0), word(4)]).map(|pair| pair.map(Payload::into_bytes));
    Ok(match header.code {
        READ => Read { offset, len, truncation },
        SPARSE_READ => SparseRead { offset, len, truncation },
        STAT => Stat,
        CHECKSUM => {
            let kind = *ChecksumKind::ALL.get(byte(20) as usize).ok_or(INVALID)?;
            let seed = if kind.width() == 8 { input(data)? } else { input::<u32>(data)?.into() };
            Checksum { offset, len, chunk_len: word(16) as u32, kind, seed }
        }
        CREATE => Create { exclusive: header.flags & FLAG_EXCLUSIVE != 0 },
        WRITE => Write { offset, data: data.clone(), truncation },
        WRITE_FULL => WriteFull { data: data.clone() },
        WRITE_SAME if long(16) == data.len() as u64 => {
            WriteSame { offset, len, pattern: data.clone() }
        }
        APPEND => Append { data: whole_input()? },
        TRUNCATE => Truncate { size: offset, truncation },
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
            let assertions = input::<Vec<(Bytes, (Bytes, u32))>>(data)?.into_iter();
            let typed =
                assertions.map(|(key, (value, how))| Ok((key, comparison(how.into())?, value)));
            OmapCompare { assertions: typed.collect::<Result<_, DecodeError>>()? }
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
