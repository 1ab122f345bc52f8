//! Encodes and decodes `MOSDOp`.

use bytes::Bytes;
use osd_net_msgr::Permit;
use osd_net_msgr::wire::codec::{Decoder, Encoder, UTime};
use smallvec::SmallVec;

use super::codes::WRITE;
use super::common::{VERSION, check_header};
use super::encoded_operation::EncodedOperation;
use super::request::{OsdOp, RareFields, RequestId, SnapContext};
use crate::{DecodeError, EntityName, Message};

/// The length of a front without the object's names, the snapshots and the operations.
const FIXED_LEN: usize = 171;
/// The length that each operation adds to a front.
const OP_LEN: usize = 38;

/// This version adds an OpenTelemetry context.
pub(super) const TRACED_VERSION: u16 = 9;

impl OsdOp {
    /// Encodes this request as an `MOSDOp`. The data is not copied.
    ///
    /// To pass a client's [`Request`](crate::osd::Request) on, as to a replica, is to run it. So one that is
    /// [void](crate::osd::Request::is_void) is encoded without its operations, and any other stays valid.
    pub fn encode(mut self) -> Message {
        if !self.begin() {
            self.ops.clear();
        }
        let rare = self.rare();
        let names = self.object.len() + self.namespace.len() + rare.locator_key.len();
        let len =
            FIXED_LEN + names + OP_LEN * self.ops.len() + 8 * rare.snap_context.snapshots.len();
        let mut front = Encoder::with_capacity(len);
        front.versioned(1, 1, |out| _ = out.put(self.pgid).put(rare.shard));
        front.put(self.hash).put(self.epoch).put(self.flags);
        // A blank `osd_reqid_t` stands for the sender's name and the header's transaction id. It still has the
        // incarnation, since a stock OSD aborts if that differs from the later field.
        front.versioned(2, 2, |out| match rare.id {
            Some(id) => _ = out.put(id.client).put(id.tid).put(id.incarnation),
            None => _ = out.put([0; 17]).put(self.incarnation),
        });
        front.put(rare.trace);
        if let Some(span) = &rare.span {
            front.versioned(1, 1, |out| _ = out.raw(span));
        }
        front.put(self.incarnation).put(UTime(self.modified));
        // The `object_locator_t` has no preferred OSD any more.
        front.versioned(6, if rare.locator_hash < 0 { 3 } else { 6 }, |out| {
            out.put(self.pgid.pool)
                .put(-1i32)
                .put(&rare.locator_key)
                .put(&self.namespace)
                .put(rare.locator_hash);
        });
        front.put(&self.object).put(self.ops.len() as u16);
        self.headers().for_each(|header| _ = front.put(header));
        front.put(self.snapshot).put(rare.snap_context.sequence).put(&rare.snap_context.snapshots);
        let front = front.put(self.retry_attempt).put(self.features).finish();
        debug_assert!(
            front.len() == len || rare.span.is_some(),
            "any other length costs a second allocation"
        );

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) =
            (if rare.span.is_some() { TRACED_VERSION } else { VERSION }, 3);
        message.front = front;
        let first_input = self.ops.iter().find(|op| !op.input.is_empty());
        let write = first_input.filter(|op| op.header.code == WRITE);
        message.data_offset = write.map_or(0, |op| op.header.extent().0 as u16);
        self.ops.into_iter().for_each(|op| message.data.append(op.input));
        message
    }

    /// Decodes an `MOSDOp`. The request keeps the message's share of the throttle until it is
    /// dropped or encoded.
    ///
    /// # Errors
    /// Fails if the message has another type or an unsupported version, or is malformed.
    #[inline]
    pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
        check_header(&message, Self::KIND, "MOSDOp")?;
        let mut front = Decoder::new(&message.front);
        let (pgid, shard) = front.versioned("a placement group", 1)?.1.get()?;
        let (hash, (epoch, flags)) = front.get()?;
        let id = front.versioned("a request id", 2)?.1.get::<(EntityName, _)>().ok();
        let id = id.map(|(client, (tid, incarnation))| RequestId { client, incarnation, tid });
        let id = id.filter(|id| id.client.kind().code() != 0 || id.tid != 0);
        let trace = front.get()?;
        let span = if message.version >= TRACED_VERSION { decode_span(&mut front)? } else { None };
        let (incarnation, UTime(modified)) = front.get()?;
        let (_, mut locator) = front.versioned("an object locator", 6)?;
        let _pool_and_preferred: (i64, i32) = locator.get()?;
        let locator_key = locator.get()?;
        let namespace = locator.get()?;
        // The kernel's client sends an older locator, which has no hash.
        let locator_hash = if locator.remaining() > 0 { locator.get()? } else { -1 };
        let object = front.get()?;
        let mut ops = SmallVec::new();
        for _ in 0..front.get::<u16>()? {
            ops.push(EncodedOperation::take(front.get()?, &mut message.data)?);
        }
        let (snapshot, (sequence, snapshots)) = front.get()?;
        let (retry_attempt, features) = front.get()?;
        let snap_context = SnapContext { sequence, snapshots };
        let rare = RareFields { shard, id, trace, span, locator_key, locator_hash, snap_context };
        Ok(Self {
            tid: message.tid,
            priority: message.priority,
            pgid,
            epoch,
            flags,
            retry_attempt,
            incarnation,
            object,
            hash,
            namespace,
            snapshot,
            modified,
            features,
            ops,
            rare: (!rare.is_usual()).then(|| Box::new(rare)),
            writes: None,
            admission: None,
            permit: Permit::take_from(&mut message),
        })
    }
}

/// A context that says "not traced" is dropped, so that the request is passed on in the version
/// which every release reads.
fn decode_span(front: &mut Decoder<'_>) -> Result<Option<Bytes>, DecodeError> {
    let (_, mut context) = front.versioned("a tracing context", u8::MAX)?;
    let span = context.raw(context.remaining())?;
    Ok(span.first().is_some_and(|is_valid| *is_valid != 0).then(|| Bytes::copy_from_slice(span)))
}
