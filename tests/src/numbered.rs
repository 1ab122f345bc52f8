//! Messages whose every byte follows from their number, so that a receiver can check them.

use std::sync::LazyLock;

use bytes::Bytes;
use osd_net::{Connection, Message};

use crate::rig::Node;

pub const KIND: u16 = 0x7001;

pub fn random_bytes(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// Message `n`, with up to 4 MiB of data.
pub fn message(n: u64, len: usize) -> Message {
    static CONTENT: LazyLock<Bytes> = LazyLock::new(|| random_bytes(0, (4 << 20) + 4099));
    let data = CONTENT.slice((n % 4099) as usize..).slice(..len);
    Message::new(KIND).with_tid(n).with_front(n.to_le_bytes().to_vec()).with_data(data)
}

pub async fn send(
    connection: &Connection,
    numbers: std::ops::Range<u64>,
    len: impl Fn(u64) -> usize,
) {
    for n in numbers {
        connection.send(message(n, len(n))).await.unwrap();
    }
}

/// Checks that exactly these come next, in order.
pub async fn expect(node: &Node, numbers: std::ops::Range<u64>, len: impl Fn(u64) -> usize) {
    for n in numbers {
        assert_eq!(node.message().await.1, message(n, len(n)));
    }
}

/// Sends and checks at once, as a run longer than the queues needs.
pub async fn stream(
    from: &Connection,
    to: &Node,
    numbers: std::ops::Range<u64>,
    len: impl Fn(u64) -> usize,
) {
    tokio::join!(send(from, numbers.clone(), &len), expect(to, numbers, &len));
}
