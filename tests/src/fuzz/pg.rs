//! The fuzz target for the messages about PGs, and for all that a replica does with them.

use bytes::Bytes;
use osd_net::Message;
use osd_net::cluster::PgId;
use osd_net::codec::{self, Decoder, Encoder};
use osd_net::pg::{ObjectInfo, PgMessage, PgMeta, SnapSet, StoredObject};

/// Returns a message as the target reads it.
pub fn pack_pg_message(message: &Message) -> Bytes {
    let mut out = Encoder::default();
    out.put(message.kind as u8).put(message.version as u8).put(&message.front).put(&message.middle);
    out.blob(&message.data.to_vec()).finish()
}

/// Reads the input as a series of messages, which one copy of a PG takes in turn. Each that decodes must survive
/// encoding, for an old reader and for a new one. Returns how many did.
pub fn pg_messages(bytes: &[u8]) -> usize {
    let bytes = Bytes::copy_from_slice(bytes);
    let _ = (
        codec::decode::<ObjectInfo>(&bytes),
        codec::decode::<SnapSet>(&bytes),
        codec::decode::<PgMeta>(&bytes),
    );
    let (mut input, mut meta, mut count) = (Decoder::new(&bytes), PgMeta::new(PgId::new(1, 0)), 0);
    while let Ok(([kind, version], (front, (middle, data)))) =
        input.get::<([u8; 2], (Bytes, (_, Bytes)))>()
    {
        let mut message = Message::new(kind.into()).with_front(front).with_data(data);
        (message.version, message.middle) = (version.into(), middle);
        let Ok(decoded) = PgMessage::decode(message) else { continue };
        for features in [0, u64::MAX] {
            let encoded = decoded.encode(features);
            let again = PgMessage::decode(encoded.clone()).unwrap();
            assert_eq!((again.pg(), again.map_epoch()), (decoded.pg(), decoded.map_epoch()));
            assert_eq!(again.encode(features), encoded);
        }
        take(&mut meta, decoded);
        count += 1;
    }
    count
}

fn take(meta: &mut PgMeta, message: PgMessage) {
    match message {
        PgMessage::Query(query) => _ = meta.answer(&query, 1),
        PgMessage::Log(log) => _ = meta.take_log(*log),
        PgMessage::Info(info) => _ = (meta.take_info(*info), meta.activate(1, true, 1)),
        PgMessage::Lease(lease) => _ = meta.take_lease(&lease, 1),
        PgMessage::Trim(trim) => meta.trim(trim.trim_to),
        PgMessage::RepOp(write) => _ = meta.take_write(&write),
        PgMessage::UpdateLogMissing(update) => _ = meta.take_entries(&update),
        PgMessage::Push(push) => push
            .pushes
            .iter()
            .for_each(|it| _ = (it.changes(), meta.recovered(&it.object, it.version))),
        PgMessage::Pull(pull) => {
            for pull in &pull.pulls {
                let info =
                    ObjectInfo { version: pull.recovery_info.version, ..ObjectInfo::default() };
                let attrs = &[(ObjectInfo::ATTR.into(), codec::encode(&info))].into();
                let stored = StoredObject {
                    data: &[1; 100],
                    attrs,
                    omap_header: &Bytes::new(),
                    omap: attrs,
                };
                pull.answer(Some(stored), 40).changes().unwrap();
            }
        }
        _ => {}
    }
}
