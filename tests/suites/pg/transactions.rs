//! Where a replicated write's data lies once it has arrived, and the limits of its decoder.

use osd_net::cluster::PgId;
use osd_net::codec::{Encoder, SERVER_TENTACLE};
use osd_net::osd::ObjectId;
use osd_net::pg::{Change, PgMessage, RepOp, Transaction};
use osd_net::{
    Bytes, Config, EntityName, EntityType, Inbox, Message, Network, Payload, Policy, Received,
};
use osd_net_msgr::wire::crc32c;
use osd_net_tests::wait::block_on;

const BLOCK: usize = Payload::BLOCK_LEN;

fn transaction(changes: impl IntoIterator<Item = Change>) -> Transaction {
    let changes = changes.into_iter().map(|it| (ObjectId::new(1, 5, "name"), it)).collect();
    Transaction { pg: PgId::new(1, 5), changes, fadvise_flags: 0 }
}

fn bytes(len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    Vec::from_iter((0..len).map(|_| rng.u8(..)))
}

/// Sends a message over TCP, and returns its transaction. The write with this index must lie in the received buffers,
/// aligned.
async fn received_write(message: Message, index: usize) -> Transaction {
    let (network, (handler, inbox)) = (Network::new(&Config::new()).unwrap(), Inbox::new());
    let server = network.messenger(EntityName::osd(1)).default_policy(Policy::stateless_server());
    let server = server.with_block_checksums().build(handler);
    let addr = server.bind("127.0.0.1:0".parse().unwrap()).await.unwrap();
    let client = network.messenger(EntityName::client(1)).build(());
    client.connect(EntityType::OSD, addr).await.unwrap().send(message).await.unwrap();
    let message = loop {
        if let Received::Message(_, message) = inbox.recv().await.unwrap() {
            break message;
        }
    };
    let buffers = Vec::from_iter(message.data.chunks().map(|it| it.as_ptr_range()));
    let PgMessage::RepOp(write) = PgMessage::decode(message).unwrap() else { panic!("no write") };
    let Change::Write { offset, data } = write.transaction.changes[index].1.clone() else {
        panic!("no write")
    };
    let is_copied = |chunk: &&Bytes| !buffers.iter().any(|it| it.contains(&chunk.as_ptr()));
    assert!(data.chunks().filter(is_copied).map(Bytes::len).sum::<usize>() < 2 * BLOCK);
    assert!(data.is_aligned(offset), "{offset}");
    let all = data.to_vec();
    let (first, rest) = all.split_at(BLOCK - offset as usize % BLOCK);
    let sums = std::iter::once(first).chain(rest.chunks(BLOCK)).map(|it| crc32c(!0, it));
    assert_eq!(data.block_checksums(offset), Vec::from_iter(sums));
    write.transaction
}

#[test]
fn the_longest_write_stays_aligned_in_its_received_buffers() {
    for (features, offset, len) in [
        (0, 8192, 1 << 20),
        (0, 77, 40_000),
        (SERVER_TENTACLE, 0, 40_000),
        (SERVER_TENTACLE, 5000, 700_001),
    ] {
        let sent = transaction([
            Change::SetAttrs(vec![("_".into(), bytes(263).into())]),
            Change::Write { offset: 3, data: "short".into() },
            Change::Write { offset, data: bytes(len).into() },
            Change::Zero { offset: 9, len: 9 },
            Change::Write { offset: 1 << 30, data: bytes(5000).into() },
        ]);
        let mut message = PgMessage::from(RepOp { transaction: sent.clone(), ..RepOp::default() })
            .encode(features);
        if features == SERVER_TENTACLE {
            // Ceph 20 gives no offset in the header.
            message.data_offset = 0;
        }
        assert_eq!(block_on(received_write(message, 2)), sent);
    }
}

#[test]
fn a_write_whose_blocks_travel_apart_is_put_together() {
    let (offset, data) = (BLOCK as u64 - 100, bytes(100 + 20 * BLOCK + 50));
    let sent = transaction([Change::Write { offset, data: data.clone().into() }]);
    let mut message = PgMessage::from(RepOp { transaction: sent.clone(), ..RepOp::default() })
        .encode(SERVER_TENTACLE);
    let mut middle = Encoder::default();
    middle
        .raw(&message.middle[..message.middle.len() - 16])
        .put(SERVER_TENTACLE)
        .put(20 * BLOCK as u32)
        .put(150u32);
    let (head, rest) = data.split_at(100);
    let (blocks, tail) = rest.split_at(20 * BLOCK);
    (message.middle, message.data, message.data_offset) =
        (middle.finish(), [blocks, head, tail].concat().into(), 0);
    assert_eq!(block_on(received_write(message, 0)), sent);
}

#[test]
fn a_transaction_over_the_limit_is_refused() {
    let decode = |count| {
        let mut message = Message::new(RepOp::KIND);
        transaction(vec![Change::Touch; count]).encode_into(&mut message, 0);
        Transaction::decode_from(&mut message).map(|it| it.changes.len())
    };
    assert_eq!(decode(1 << 18), Ok(1 << 18));
    assert!(decode((1 << 18) + 1).unwrap_err().to_string().contains("262,144"));
}

#[test]
fn a_message_of_an_erasure_coded_pool_keeps_its_bytes() {
    let front = Encoder::default()
        .put(osd_net::pg::Spg { pg: PgId::new(2, 3), shard: 1 })
        .put(17u32)
        .raw(b"the rest")
        .finish();
    let message = Message::new(108).with_front(front).with_data("shard");
    let decoded = PgMessage::decode(message.clone()).unwrap();
    assert_eq!(
        (decoded.pg(), decoded.map_epoch(), decoded.encode(0)),
        (Some(PgId::new(2, 3)), 17, message)
    );
}
