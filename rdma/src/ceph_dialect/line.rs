use crate::verbs::PairAddr;

/// 64 characters and a NUL.
pub const LEN: usize = 65;

/// A line of stock Ceph's RDMA set-up: `LID:QPN:PSN:PEER_QPN:GID`, in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    /// The sender's queue pair.
    pub sender: PairAddr,
    /// The receiver's queue pair, or 0 in the first line.
    pub answers: u32,
}

impl Line {
    /// The line with its NUL.
    pub fn to_bytes(self) -> Vec<u8> {
        let (PairAddr { gid, lid, number, first_psn }, answers) = (self.sender, self.answers);
        format!("{lid:04x}:{number:08x}:{first_psn:08x}:{answers:08x}:{:032x}\0", gid.to_bits())
            .into()
    }

    /// `None` unless the bytes are exactly one line.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut fields = std::str::from_utf8(bytes).ok()?.strip_suffix('\0')?.split(':');
        let mut field = |digits| {
            let text = fields.next().filter(|it| it.len() == digits && !it.starts_with('+'))?;
            u128::from_str_radix(text, 16).ok()
        };
        let (lid, number, first_psn) = (field(4)? as u16, field(8)? as u32, field(8)? as u32);
        let (answers, gid) = (field(8)? as u32, field(32)?.into());
        (bytes.len() == LEN)
            .then_some(Self { sender: PairAddr { gid, lid, number, first_psn }, answers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &[u8] = b"0000:00000011:00a1b2c3:00000000:00000000000000000000ffffc0000201\0";

    #[test]
    fn a_line_is_read_and_written_to_the_byte() {
        let line = Line::parse(LINE).unwrap();
        assert_eq!((line.sender.number, line.sender.first_psn), (0x11, 0xa1_b2c3));
        assert_eq!(line.sender.gid.to_string(), "::ffff:192.0.2.1");
        assert_eq!(line.to_bytes(), LINE);
    }

    #[test]
    fn any_foreign_byte_is_refused() {
        for (at, byte) in (0..LEN).flat_map(|at| [b'+', b'g', 0xff].map(|byte| (at, byte))) {
            let mut damaged = LINE.to_vec();
            damaged[at] = byte;
            assert_eq!(Line::parse(&damaged), None, "byte {at}");
        }
    }
}
