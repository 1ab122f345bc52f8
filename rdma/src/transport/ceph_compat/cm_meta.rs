//! The text message with which stock Ceph exchanges QP addresses over TCP.

use osd_net_msgr::Error;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::verbs::QpAddr;

/// One message of stock Ceph's RDMA handshake, which Ceph calls `ib_cm_meta_t`.
///
/// Its wire form is `LID:QPN:PSN:PEER_QPN:GID` in fixed-width hex, followed by a NUL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmMeta {
    /// The address of the sender's QP.
    pub(super) sender: QpAddr,
    /// The number of the receiver's QP, or 0 in the first message, whose sender cannot know it.
    pub(super) peer_qpn: u32,
}

impl CmMeta {
    pub(super) const ENCODED_LEN: usize = 65;

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let Self { sender: QpAddr { gid, lid, qpn, psn }, peer_qpn } = self;
        format!("{lid:04x}:{qpn:08x}:{psn:08x}:{peer_qpn:08x}:{:032x}\0", gid.to_bits()).into()
    }

    /// Parses a message. Returns `None` unless `bytes` is exactly one message, with its NUL.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut fields = std::str::from_utf8(bytes).ok()?.strip_suffix('\0')?.split(':');
        let mut next_field = |digits| {
            // `from_str_radix` would accept a leading plus sign.
            let text =
                fields.next().filter(|text| text.len() == digits && !text.starts_with('+'))?;
            u128::from_str_radix(text, 16).ok()
        };
        let (lid, qpn, psn) = (next_field(4)? as u16, next_field(8)? as u32, next_field(8)? as u32);
        let (peer_qpn, gid) = (next_field(8)? as u32, next_field(32)?.into());
        (bytes.len() == Self::ENCODED_LEN)
            .then_some(Self { sender: QpAddr { gid, lid, qpn, psn }, peer_qpn })
    }
}

pub(super) async fn send_cm_meta(
    socket: &mut TcpStream,
    sender: QpAddr,
    peer_qpn: u32,
) -> Result<(), Error> {
    // Ceph expects the whole message from one read, so it must go in one write.
    Ok(socket.write_all(&CmMeta { sender, peer_qpn }.to_bytes()).await?)
}

/// Reads the rest of a message that begins with `prefix`, and returns its sender's address. The
/// message's `peer_qpn` must be `expected_qpn`.
pub(super) async fn recv_cm_meta(
    socket: &mut TcpStream,
    prefix: &[u8],
    expected_qpn: u32,
) -> Result<QpAddr, Error> {
    let mut bytes = [0; CmMeta::ENCODED_LEN];
    let (start, rest) = bytes.split_at_mut(prefix.len());
    start.copy_from_slice(prefix);
    socket.read_exact(rest).await?;
    match CmMeta::parse(&bytes) {
        Some(meta) if meta.peer_qpn == expected_qpn => Ok(meta.sender),
        _ => Err(Error::Protocol(format!(
            "a bad line of Ceph's RDMA set-up: \"{}\"",
            bytes.escape_ascii()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENCODED: &[u8] = b"0000:00000011:00a1b2c3:00000000:00000000000000000000ffffc0000201\0";

    #[test]
    fn a_message_round_trips_byte_for_byte() {
        let meta = CmMeta::parse(ENCODED).unwrap();
        assert_eq!((meta.sender.qpn, meta.sender.psn), (0x11, 0xa1_b2c3));
        assert_eq!(meta.sender.gid.to_string(), "::ffff:192.0.2.1");
        assert_eq!(meta.to_bytes(), ENCODED);
    }

    #[test]
    fn an_invalid_byte_at_any_offset_is_rejected() {
        for offset in 0..CmMeta::ENCODED_LEN {
            for byte in [b'+', b'g', 0xff] {
                let mut damaged = ENCODED.to_vec();
                damaged[offset] = byte;
                assert_eq!(CmMeta::parse(&damaged), None, "byte {offset}");
            }
        }
    }
}
