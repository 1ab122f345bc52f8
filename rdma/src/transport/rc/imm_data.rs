//! The 32 bits of immediate data that every SEND of the RC transport carries.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ImmData {
    /// Bit 0: the SEND has no stream bytes, and uses a control credit. Any other SEND uses a data credit.
    pub(super) control: bool,
    /// Bit 1: the SEND's last 16 bytes are a `RemoteBuf`.
    pub(super) has_remote_buf: bool,
    /// Bit 2: the SEND used its sender's last data credit, so the sender could use more.
    pub(super) last_credit: bool,
    /// Bit 3: the SEND's receiver should release all of its unused data credits but one.
    pub(super) recall: bool,
    /// Bit 4: no more data will follow.
    pub(super) end_of_stream: bool,
    /// Bits 5 and 6: the control credits that the SEND's receiver gets back.
    pub(super) control_returned: u8,
    /// Bit 7: a control SEND holds a message about a rail, or a `RemoteBuf` has the rails' keys before it.
    pub(super) for_rails: bool,
    /// Bits 8 to 15: the data credits that the SEND's receiver may now use.
    pub(super) data_granted: u8,
    /// Bits 16 to 23: the unused data credits that the SEND's sender gives up, after a recall.
    pub(super) data_released: u8,
    /// Bits 24 to 31: how many more `RemoteBuf`s the SEND's sender has read, oldest first.
    pub(super) reads_completed: u8,
}

impl ImmData {
    pub(super) fn pack(self) -> u32 {
        let flags = u8::from(self.control)
            | u8::from(self.has_remote_buf) << 1
            | u8::from(self.last_credit) << 2
            | u8::from(self.recall) << 3
            | u8::from(self.end_of_stream) << 4
            | self.control_returned << 5
            | u8::from(self.for_rails) << 7;
        u32::from_le_bytes([flags, self.data_granted, self.data_released, self.reads_completed])
    }

    pub(super) fn unpack(bits: u32) -> Self {
        let [flags, data_granted, data_released, reads_completed] = bits.to_le_bytes();
        let is_set = |bit: u8| flags >> bit & 1 != 0;
        Self {
            control: is_set(0),
            has_remote_buf: is_set(1),
            last_credit: is_set(2),
            recall: is_set(3),
            end_of_stream: is_set(4),
            control_returned: flags >> 5 & 3,
            for_rails: is_set(7),
            data_granted,
            data_released,
            reads_completed,
        }
    }
}
