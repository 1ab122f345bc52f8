//! Messages whose content follows from their number, so that a receiver can check every byte.

use std::sync::LazyLock;

use bytes::Bytes;
use osd_net::{Connection, Message};

use crate::rig::Node;

/// The message type of every numbered message. Ceph has no such type.
pub const KIND: u16 = 0x7001;

pub fn random_bytes(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// Returns message number `n`, with `len` bytes of data. `len` is at most 4 MiB.
pub fn message(n: u64, len: usize) -> Message {
    static CONTENT: LazyLock<Bytes> = LazyLock::new(|| random_bytes(0, (4 << 20) + 4099));
    let data = CONTENT.slice((n % 4099) as usize..).slice(..len);
    Message::new(KIND).with_tid(n).with_front(n.to_le_bytes().to_vec()).with_data(data)
}

/// Sends the messages with these numbers. `len` gives the length of each one's data.
pub async fn send(
    connection: &Connection,
    numbers: std::ops::Range<u64>,
    len: impl Fn(u64) -> usize,
) {
    for n in numbers {
        connection.send(message(n, len(n))).await.unwrap();
    }
}

/// Checks that exactly these messages arrive next, in order.
pub async fn expect(node: &Node, numbers: std::ops::Range<u64>, len: impl Fn(u64) -> usize) {
    for n in numbers {
        assert_eq!(node.message().await.1, message(n, len(n)));
    }
}

/// Sends and checks at the same time, so the messages need not fit in the queues.
pub async fn stream(
    from: &Connection,
    to: &Node,
    numbers: std::ops::Range<u64>,
    len: impl Fn(u64) -> usize,
) {
    tokio::join!(send(from, numbers.clone(), &len), expect(to, numbers, &len));
}
