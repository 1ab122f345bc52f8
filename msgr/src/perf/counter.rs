//! The events that a messenger counts.

crate::named_enum! {
    /// An event that a messenger counts. `perf dump` and `metrics` show each one by worker.
    #[non_exhaustive]
    Counter {
        /// Sessions that began.
        Sessions = "msgr_sessions",
        /// Lossless sessions that got a link again.
        Reconnects = "msgr_reconnects",
        /// Lossless sessions that ended because the peer had lost them.
        Resets = "msgr_resets",
        /// Peers refused for going past a limit.
        OverLimit = "msgr_over_limit",
        /// Deadlines that passed.
        Timeouts = "msgr_timeouts",
        /// Frames with a bad checksum or authentication tag.
        CorruptFrames = "msgr_corrupt_frames",
        /// Handshakes that failed over a key, a ticket or a mode.
        AuthFailures = "msgr_auth_failures",
        /// Links dropped because the peer broke the protocol or speaks another.
        ProtocolErrors = "msgr_protocol_errors",
        /// Messages that waited for a policy's throttle.
        ThrottleWaits = "msgr_throttle_waits",
        /// Failed `accept` calls, as when file descriptors run out.
        AcceptErrors = "msgr_accept_errors",
        /// Panics in the handler.
        HandlerPanics = "msgr_handler_panics",
        /// Links cut by `ms_inject_socket_failures`.
        InjectedFailures = "msgr_injected_failures",
        /// Links that were upgraded to RDMA.
        RdmaUpgrades = "msgr_rdma_upgrades",
        /// Links that should have been upgraded to RDMA, and stayed on TCP.
        RdmaFallbacks = "msgr_rdma_fallbacks",
        /// Times that a connection waited for room in `ms_memory_budget`.
        MemoryWaits = "msgr_memory_waits",
        /// Links dropped for `ms_memory_budget`: they had stopped while others waited, or got unannounced replies.
        MemoryDrops = "msgr_memory_drops",
        /// Sockets that a lossless session has left because they kept losing packets.
        LossyFlows = "msgr_lossy_flows",
    }
}
