//! The totals and histograms that a worker keeps. Where Ceph has the same one, the name is Ceph's.

crate::named_enum! {
    /// A running total.
    Stat {
        /// Bytes read from transports, framing included.
        RecvBytes = "msgr_recv_bytes",
        /// Bytes written to transports, framing included.
        SendBytes = "msgr_send_bytes",
        /// Connections that were given to the worker.
        CreatedConnections = "msgr_created_connections",
        /// Connections that have moved here from another worker.
        MovedConnections = "msgr_moved_connections",
        /// Bytes decrypted.
        RecvEncryptedBytes = "msgr_recv_encrypted_bytes",
        /// Bytes encrypted.
        SendEncryptedBytes = "msgr_send_encrypted_bytes",
        /// System calls that read from a socket, and got bytes.
        RecvSyscalls = "msgr_recv_syscalls",
        /// System calls that wrote to a socket.
        SendSyscalls = "msgr_send_syscalls",
        /// Times that the worker woke from sleep.
        Wakeups = "msgr_wakeups",
        /// Bytes of payloads, sent or received, that were copied from one buffer to another.
        CopiedBytes = "msgr_copied_bytes",
        /// Bytes of payloads that were read in order to make a checksum.
        ChecksummedBytes = "msgr_checksummed_bytes",
        /// Messages sent again on a new link.
        Replays = "msgr_replayed_messages",
        /// Log lines that were left out, because peers caused too many of their kind.
        SuppressedLogLines = "msgr_suppressed_log_lines",
    }
}

crate::named_enum! {
    /// A histogram.
    Histogram {
        /// The time that the handler took, for one message in 61.
        HandlerTime = "msgr_handler_lat",
        /// The time that a connection held its worker for one turn of reading and writing.
        TurnTime = "msgr_turn_lat",
        /// The time from a send on an idle connection until its worker took the message.
        WakeTime = "msgr_wake_lat",
        /// The round trip of a heartbeat.
        HeartbeatTime = "msgr_heartbeat_lat",
        /// The messages that one turn's reads brought.
        RecvBatch = "msgr_recv_batch",
        /// The messages that a worker took from a connection's queue at once.
        SendBatch = "msgr_send_batch",
    }
}

impl Histogram {
    /// Returns whether the values are nanoseconds, as opposed to numbers of messages.
    pub fn is_time(self) -> bool {
        !matches!(self, Self::RecvBatch | Self::SendBatch)
    }
}
