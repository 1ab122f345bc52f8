//! Estimates the size of a request's reply from its encoded form, before the request is admitted.

use osd_net_msgr::wire::codec::Decoder;

use super::codes::*;
use super::encoded_operation::OpHeader;
use super::request_codec::TRACED_VERSION;
use crate::rados::pg_id::PgId;
use crate::{DecodeError, Message};

/// A read of a whole object is taken to give this much, which is the size of the objects of rbd, CephFS and RGW.
const USUAL_OBJECT: usize = 4 << 20;
/// Any other output of unknown size is taken to be a page of 1,024 omap entries, of 256 bytes each.
const USUAL_OUTPUT: usize = 256 << 10;

/// The data of a reply, as far as its request tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReplySize {
    pub(crate) bytes: usize,
    /// If this is not set, the reply has at most that many bytes.
    pub(crate) is_guess: bool,
}

impl ReplySize {
    /// Reads no more of an `MOSDOp` than it must, and allocates nothing. A malformed one gets no reply.
    #[inline]
    pub(crate) fn of(message: &Message) -> Self {
        Self::of_operations(message).unwrap_or_default()
    }

    #[inline]
    fn of_operations(message: &Message) -> Result<Self, DecodeError> {
        let (mut front, mut total) = (Decoder::new(&message.front), Self::default());
        let _: PgId = front.versioned("a placement group", 1)?.1.get()?;
        // The flags say nothing here, since reads run whether or not their client has set its flag.
        let _hash_epoch_and_flags: [u8; 12] = front.get()?;
        front.versioned("a request id", 2)?;
        let _trace: [u8; 24] = front.get()?;
        if message.version >= TRACED_VERSION {
            front.versioned("a tracing context", u8::MAX)?;
        }
        let _incarnation_and_time: [u8; 12] = front.get()?;
        front.versioned("an object locator", 6)?;
        let _object = front.blob()?;
        for _ in 0..front.get::<u16>()? {
            let Self { bytes, is_guess } = Self::of_output(&front.get()?);
            total = Self {
                bytes: total.bytes.saturating_add(bytes),
                is_guess: total.is_guess || is_guess,
            };
        }
        Ok(total)
    }

    #[inline]
    fn of_output(header: &OpHeader) -> Self {
        let (bytes, is_guess) = match (header.code, header.extent().1) {
            (READ, 0) => (USUAL_OBJECT, true),
            (READ | SPARSE_READ, len) => (len.try_into().unwrap_or(usize::MAX), false),
            // A notification may be held for long, and its acknowledgements are small.
            (STAT | ASSERT_VER | CMP_EXT | CMP_XATTR | OMAP_CMP | NOTIFY | NOTIFY_ACK, _) => {
                (0, false)
            }
            (code, _) if code & MODE_READ == 0 => (0, false),
            _ => (USUAL_OUTPUT, true),
        };
        Self { bytes, is_guess }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rados::{Operation, OsdOp};

    #[test]
    fn a_reply_is_bounded_by_its_reads_and_guessed_where_only_the_store_knows() {
        let size = |operations: &[Operation]| {
            let request =
                OsdOp::with_operations(1, "name", operations.to_vec()).in_namespace("space");
            let ReplySize { bytes, is_guess } = ReplySize::of(&request.encode());
            (bytes, is_guess)
        };
        assert_eq!(size(&[Operation::write(0, "data")]), (0, false));
        assert_eq!(
            size(&[Operation::Stat, Operation::read(9, 100), Operation::read(0, 20)]),
            (120, false)
        );
        assert_eq!(
            size(&[Operation::read(0, u64::MAX), Operation::read(0, 1)]),
            (usize::MAX, false)
        );
        assert_eq!(size(&[Operation::read(0, 0), Operation::Delete]), (USUAL_OBJECT, true));
        assert_eq!(size(&[Operation::GetXattrs, Operation::read(0, 1)]), (USUAL_OUTPUT + 1, true));
    }
}
