//! The two encodings of a [`Transaction`]. Neither copies the data of a long write.
//!
//! Each change has a record of fixed length, which names its objects by their index in a table. What has no fixed length
//! follows in a stream of its own, in the order of the changes.
//!
//! | Version | Sent by | The message's middle | Its data |
//! | --- | --- | --- | --- |
//! | 9 | Ceph up to 19 | | The stream, then the records and tables |
//! | 10 | Ceph 20 | The records and tables | The stream |
//!
//! Version 10 can also have the whole blocks of each write before the stream. Ceph 20 sends that form only in
//! erasure-coded pools. It is decoded, and never encoded.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ids::{NO_SHARD, Spg};
use super::messages::RepOp;
use super::transaction::{Change, Transaction};
use crate::rados::codec::{self, Encoder, SERVER_TENTACLE, codes};
use crate::rados::osd_op::{CEPH_NOSNAP, ObjectId};
use crate::{DecodeError, Message, Payload, encoded};

const BLOCK: u64 = Payload::BLOCK_LEN as u64;
const RECORD_LEN: usize = 72;

/// In version 9, the stream begins after the structure's header and its own length.
const STREAM_START: usize = 10;

/// In version 10, these feature bits and this length say that no blocks travel apart.
const NO_BLOCKS: (u64, u32) = (0, 0);

/// A transaction with more changes is refused. A client's request has at most 65,535 operations.
const MAX_CHANGES: u64 = 1 << 18;

const NOT_REPLICATED: DecodeError =
    DecodeError::Invalid("a transaction reaches beyond the objects of one replicated PG");

codes! {
    /// The `OP_*` that a replicated pool's primary sends.
    enum Code: u32 {
        /// `OP_CREATE`
        Create = 7,
        /// `OP_TOUCH`
        Touch = 9,
        /// `OP_WRITE`
        Write = 10,
        /// `OP_ZERO`
        Zero = 11,
        /// `OP_TRUNCATE`
        Truncate = 12,
        /// `OP_REMOVE`
        Remove = 13,
        /// `OP_SETATTR`
        SetAttr = 14,
        /// `OP_SETATTRS`
        SetAttrs = 15,
        /// `OP_RMATTR`
        RemoveAttr = 16,
        /// `OP_CLONE`
        Clone = 17,
        /// `OP_RMATTRS`
        RemoveAttrs = 28,
        /// `OP_CLONERANGE2`
        CloneRange = 30,
        /// `OP_OMAP_CLEAR`
        OmapClear = 31,
        /// `OP_OMAP_SETKEYS`
        OmapSet = 32,
        /// `OP_OMAP_RMKEYS`
        OmapRemove = 33,
        /// `OP_OMAP_SETHEADER`
        OmapSetHeader = 34,
        /// `OP_OMAP_RMKEYRANGE`
        OmapRemoveRange = 37,
        /// `OP_COLL_MOVE_RENAME`
        Rename = 38,
        /// `OP_SETALLOCHINT`
        SetAllocHint = 39,
    }
}

encoded! {
    /// `Transaction::Op`. The fields that are skipped name collections, of which there is only one.
    struct Record {
        code: Code,
        _: u32 = |_| 0,
        object: u32,
        offset: u64,
        len: u64,
        _: u32 = |_| 0,
        to: u32,
        to_offset: u64,
        hint: u32,
        object_size: u64,
        write_size: u64,
        _: u64 = |_| 0,
    }

    /// `coll_t`. The default is the collection of a PG's objects.
    struct Collection {
        version_and_kind: (u8, u8) = (2, 2),
        pgid: Spg,
        _: u64 = |_| CEPH_NOSNAP,
    }

    /// `ghobject_t`. Only an erasure-coded pool's objects have a generation and a shard.
    struct StoreName [version 6, compat 3] {
        key: Bytes,
        name: Bytes,
        snapshot: u64,
        hash: u32,
        _: bool = |_| false,
        namespace: Bytes,
        pool: i64,
        generation_and_shard: (u64, i8) = (u64::MAX, NO_SHARD),
        _: bool = |_| false,
    }

    /// What the two versions share.
    struct Tables {
        records: Bytes,
        collections: Vec<(Collection, u32)>,
        objects: Vec<(StoreName, u32)>,
        count: u64,
        /// In version 9, the length of the longest write, its offset in its object, and its offset in the stream.
        longest_write: (u32, (u32, u32)),
        fadvise_flags: u32,
    }
}

/// Returns how many bytes of a write come before its whole blocks, and how many those have.
fn cut_at_blocks(offset: u64, len: usize) -> (usize, usize) {
    let head = (offset.wrapping_neg() % BLOCK) as usize;
    match len.saturating_sub(head) / BLOCK as usize * BLOCK as usize {
        0 => (len, 0),
        blocks => (head, blocks),
    }
}

/// Collects the parts of an encoding.
#[derive(Default)]
struct Writer {
    stream: Payload,
    /// The end of the stream, which is not in it yet.
    pending: Encoder,
    longest_write: (u32, (u32, u32)),
    objects: BTreeMap<ObjectId, u32>,
}

impl Writer {
    fn index_of(&mut self, object: &ObjectId) -> u32 {
        let next = self.objects.len() as u32;
        *self.objects.entry(object.clone()).or_insert(next)
    }

    fn put_data(&mut self, offset: u64, data: &Payload) {
        self.stream.push(self.pending.put(data.len() as u32).finish());
        if data.len() as u32 > self.longest_write.0 {
            self.longest_write = (data.len() as u32, (offset as u32, self.stream.len() as u32));
        }
        self.stream.append(data.clone());
    }

    fn put(&mut self, object: &ObjectId, change: &Change) -> Record {
        let object = self.index_of(object);
        let plain = |code| Record { code, object, ..Record::default() };
        let mut with = |code, value: &dyn codec::Encode| {
            self.pending.put(value);
            plain(code)
        };
        match change {
            Change::Create => plain(Code::Create),
            Change::Touch => plain(Code::Touch),
            Change::Write { offset, data } => {
                self.put_data(*offset, data);
                Record { offset: *offset, len: data.len() as u64, ..plain(Code::Write) }
            }
            &Change::Zero { offset, len } => Record { offset, len, ..plain(Code::Zero) },
            &Change::Truncate { len } => Record { offset: len, ..plain(Code::Truncate) },
            Change::Remove => plain(Code::Remove),
            Change::SetAttrs(attrs) => with(Code::SetAttrs, attrs),
            Change::RemoveAttr(name) => with(Code::RemoveAttr, name),
            Change::RemoveAttrs => plain(Code::RemoveAttrs),
            Change::Clone { to } => Record { to: self.index_of(to), ..plain(Code::Clone) },
            &Change::CloneRange { offset, len, ref to, to_offset } => {
                Record { offset, len, to: self.index_of(to), to_offset, ..plain(Code::CloneRange) }
            }
            Change::Rename { to } => Record { to: self.index_of(to), ..plain(Code::Rename) },
            Change::OmapClear => plain(Code::OmapClear),
            Change::OmapSet(entries) => with(Code::OmapSet, entries),
            Change::OmapRemove(keys) => with(Code::OmapRemove, keys),
            Change::OmapRemoveRange { first, end } => with(Code::OmapRemoveRange, &(first, end)),
            Change::OmapSetHeader(header) => with(Code::OmapSetHeader, header),
            &Change::SetAllocHint { object_size, write_size, flags } => {
                Record { object_size, write_size, hint: flags, ..plain(Code::SetAllocHint) }
            }
        }
    }
}

/// Takes an encoding apart.
struct Reader {
    /// This is `None` unless the whole blocks travel apart.
    blocks: Option<Payload>,
    stream: Payload,
    objects: BTreeMap<u32, ObjectId>,
}

fn take(from: &mut Payload, len: usize) -> Result<Payload, DecodeError> {
    if len <= from.len() { Ok(from.take_front(len)) } else { Err(DecodeError::Truncated) }
}

impl Reader {
    fn object(&self, index: u32) -> Result<ObjectId, DecodeError> {
        self.objects
            .get(&index)
            .cloned()
            .ok_or(DecodeError::Invalid("a transaction names an object that it lacks"))
    }

    fn number(&mut self) -> Result<u32, DecodeError> {
        codec::decode(&take(&mut self.stream, 4)?.into_bytes())
    }

    fn string(&mut self) -> Result<Bytes, DecodeError> {
        let len = self.number()?;
        Ok(take(&mut self.stream, len as usize)?.to_vec().into())
    }

    fn pair(&mut self) -> Result<(Bytes, Bytes), DecodeError> {
        Ok((self.string()?, self.string()?))
    }

    fn list<T>(
        &mut self,
        item: fn(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Vec<T>, DecodeError> {
        let count = self.number()?;
        (0..codec::Decoder::check_count(count, self.stream.len())?).map(|_| item(self)).collect()
    }

    fn data(&mut self, offset: u64, len: u64) -> Result<Payload, DecodeError> {
        let len = usize::try_from(len).map_err(|_| DecodeError::Truncated)?;
        let Some(blocks) = &mut self.blocks else {
            if self.number()? as usize != len {
                return Err(DecodeError::Invalid("a write in a transaction has two lengths"));
            }
            return take(&mut self.stream, len);
        };
        let (head, whole) = cut_at_blocks(offset, len);
        let parts = [
            take(&mut self.stream, head)?,
            take(blocks, whole)?,
            take(&mut self.stream, len - head - whole)?,
        ];
        Ok(Payload::around_blocks(offset, parts))
    }

    fn get(&mut self, record: Record) -> Result<(ObjectId, Change), DecodeError> {
        let Record { code, object, offset, len, to, to_offset, hint, object_size, write_size } =
            record;
        let change = match code {
            Code::Create => Change::Create,
            Code::Touch => Change::Touch,
            Code::Write => Change::Write { offset, data: self.data(offset, len)? },
            Code::Zero => Change::Zero { offset, len },
            Code::Truncate => Change::Truncate { len: offset },
            Code::Remove => Change::Remove,
            Code::SetAttr => Change::SetAttrs(vec![self.pair()?]),
            Code::SetAttrs => Change::SetAttrs(self.list(Self::pair)?),
            Code::RemoveAttr => Change::RemoveAttr(self.string()?),
            Code::RemoveAttrs => Change::RemoveAttrs,
            Code::Clone => Change::Clone { to: self.object(to)? },
            Code::CloneRange => Change::CloneRange { offset, len, to: self.object(to)?, to_offset },
            Code::Rename => Change::Rename { to: self.object(to)? },
            Code::OmapClear => Change::OmapClear,
            Code::OmapSet => Change::OmapSet(self.list(Self::pair)?),
            Code::OmapRemove => Change::OmapRemove(self.list(Self::string)?),
            Code::OmapRemoveRange => {
                Change::OmapRemoveRange { first: self.string()?, end: self.string()? }
            }
            Code::OmapSetHeader => Change::OmapSetHeader(self.string()?),
            Code::SetAllocHint => Change::SetAllocHint { object_size, write_size, flags: hint },
        };
        Ok((self.object(object)?, change))
    }
}

/// Reads the middle of version 10. Returns the tables, the length of the blocks if they travel apart, and that of the stream.
fn decode_head(head: &Bytes) -> Result<(Tables, Option<u32>, u32), DecodeError> {
    let (_, mut body) = codec::decoder(head).versioned("Transaction", 10)?;
    let ((tables, features), (blocks_len, stream_len)): ((_, u64), _) = body.get()?;
    if features & SERVER_TENTACLE == 0 && blocks_len > 0 {
        return Err(DecodeError::Invalid("a transaction has blocks that it does not use"));
    }
    Ok((tables, (features & SERVER_TENTACLE != 0).then_some(blocks_len), stream_len))
}

/// Returns the offset for which a message's data must be placed, so that its transaction's longest write is aligned. Ceph 20
/// leaves that out of the header. Its writes are at the end of the stream, so their records tell where they lie.
pub(crate) fn locate_write(kind: u16, middle: &Bytes) -> Option<u64> {
    let (tables, None, stream_len) = (kind == RepOp::KIND).then(|| decode_head(middle).ok())??
    else {
        return None;
    };
    let (mut position, mut longest) = (u64::from(stream_len), (0, 0));
    for record in tables.records.chunks_exact(RECORD_LEN).rev() {
        let Record { code, offset, len, .. } =
            codec::decode(&tables.records.slice_ref(record)).ok()?;
        match code {
            Code::Write => {
                let start = position.checked_sub(len)?;
                position = start.checked_sub(4)?;
                longest =
                    if len >= longest.0 { (len, offset.wrapping_sub(start)) } else { longest };
            }
            Code::SetAttr | Code::SetAttrs | Code::RemoveAttr => break,
            Code::OmapSet | Code::OmapRemove | Code::OmapRemoveRange | Code::OmapSetHeader => break,
            _ => {}
        }
    }
    Some(longest.1 % BLOCK)
}

impl Transaction {
    /// Puts the transaction into a message's middle and data, for a receiver with these feature bits.
    pub fn encode_into(&self, message: &mut Message, features: u64) {
        let (mut writer, mut records) = (Writer::default(), Encoder::default());
        self.changes
            .iter()
            .for_each(|(object, change)| _ = records.put(writer.put(object, change)));
        let Writer { mut stream, mut pending, longest_write, objects } = writer;
        stream.push(pending.finish());
        let name = |(object, index): (ObjectId, u32)| {
            let (snapshot, ObjectId { pool, hash, namespace, key, name, .. }) =
                (object.snapshot(), object);
            (
                StoreName { key, name, snapshot, hash, namespace, pool, ..StoreName::default() },
                index,
            )
        };
        let collection = Collection { pgid: self.pg.into(), ..Collection::default() };
        let mut tables = Tables {
            records: records.finish(),
            collections: Vec::from_iter(self.changes.first().map(|_| (collection, 0))),
            objects: objects.into_iter().map(name).collect(),
            count: self.changes.len() as u64,
            longest_write,
            fadvise_flags: self.fadvise_flags,
        };
        let (mut out, stream_len) = (Encoder::default(), stream.len() as u32);
        let stream_start = if features & SERVER_TENTACLE != 0 && !self.changes.is_empty() {
            tables.longest_write = Default::default();
            let head = out
                .versioned(10, 10, |out| _ = out.put(tables).put(NO_BLOCKS).put(stream_len))
                .finish();
            (message.middle, message.data) =
                if stream.is_empty() { (Bytes::new(), head.into()) } else { (head, stream) };
            0
        } else {
            let tables = codec::encode(&tables);
            out.put([9, 9]).put(4 + stream_len + tables.len() as u32).put(stream_len);
            message.data = out.finish().into();
            message.data.append(stream);
            message.data.push(tables);
            STREAM_START as u32
        };
        // The receiver then places the data so that the longest write is aligned.
        if let (1.., (offset, position)) = longest_write {
            message.data_offset =
                (u64::from(offset.wrapping_sub(position + stream_start)) % BLOCK) as u16;
        }
    }

    /// Takes the transaction out of a message's middle and data.
    ///
    /// # Errors
    /// Fails if it is malformed, if it has over 262,144 changes, or if it is not of one replicated PG.
    pub fn decode_from(message: &mut Message) -> Result<Self, DecodeError> {
        let (middle, mut data) =
            (std::mem::take(&mut message.middle), std::mem::take(&mut message.data));
        let is_version_9 = middle.is_empty() && data.chunks().next().is_some_and(|it| it[0] == 9);
        let (tables, blocks, stream): (Tables, _, _) = if is_version_9 {
            let (_header, len): ([u8; 6], u32) =
                codec::decode(&take(&mut data, STREAM_START)?.into_bytes())?;
            let stream = take(&mut data, len as usize)?;
            (codec::decode(&data.into_bytes())?, None, stream)
        } else {
            let head =
                if middle.is_empty() { std::mem::take(&mut data).into_bytes() } else { middle };
            let (tables, blocks_len, stream_len) = decode_head(&head)?;
            let blocks = blocks_len.map(|len| take(&mut data, len as usize)).transpose()?;
            (tables, blocks, take(&mut data, stream_len as usize)?)
        };
        if tables.count > MAX_CHANGES {
            return Err(DecodeError::Invalid("a transaction has over 262,144 changes"));
        } else if tables.count != (tables.records.len() / RECORD_LEN) as u64 {
            return Err(DecodeError::Invalid(
                "a transaction does not have the changes that it counts",
            ));
        }
        let pg = match &tables.collections[..] {
            [] if tables.count == 0 => Default::default(),
            [(it, _)]
                if *it == (Collection { pgid: it.pgid.pg.into(), ..Collection::default() }) =>
            {
                it.pgid.pg
            }
            _ => return Err(NOT_REPLICATED),
        };
        let object = |(it, index): (StoreName, u32)| {
            let mut object = ObjectId::new(it.pool, it.hash, it.name).at_snapshot(it.snapshot);
            (object.key, object.namespace) = (it.key, it.namespace);
            (it.generation_and_shard == (u64::MAX, NO_SHARD))
                .then_some((index, object))
                .ok_or(NOT_REPLICATED)
        };
        let objects = tables.objects.into_iter().map(object).collect::<Result<_, _>>()?;
        let (mut reader, mut records) =
            (Reader { blocks, stream, objects }, codec::decoder(&tables.records));
        let changes =
            (0..tables.count).map(|_| reader.get(records.get()?)).collect::<Result<_, _>>()?;
        Ok(Self { pg, changes, fadvise_flags: tables.fadvise_flags })
    }
}
