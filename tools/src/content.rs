//! Makes the payloads that benchmarks and probes send.

use std::io::Write;

use bytes::Bytes;
use osd_net::Connection;

/// Returns `len` bytes that `connection` can send without a copy. They are random, so that no link can
/// compress them.
pub(crate) fn random_bytes(connection: &Connection, len: usize) -> Bytes {
    let (mut buffer, mut block) = (connection.buffer_with_capacity(len), [0; 4096]);
    loop {
        fastrand::fill(&mut block);
        if buffer.write_all(&block).is_err() {
            return buffer.into();
        }
    }
}
