//! The errors of messengers and connections. Each text names the cause and, where one is known, the
//! remedy.

use std::io;
use std::sync::Arc;

use super::{EntityAddr, Message, RdmaFault, RdmaFaultKind};

/// The reason why a bind failed, or why a connection was interrupted or closed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The messenger could not listen.
    #[error("cannot listen on {addr}: {cause}{}", bind_advice(cause))]
    #[non_exhaustive]
    Bind {
        /// The address that was asked for.
        addr: EntityAddr,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
    /// The messenger has no keyring, so it listens only on loopback unless `auth_service_required` is `none`.
    #[error(
        "anyone who reaches {0} would be served without a key: pass --keyring, or if that is \
         intended, --auth-service-required none"
    )]
    Exposed(EntityAddr),
    /// Nothing listens at the peer's address.
    #[error("connection refused: check that the daemon runs and listens on that address")]
    Refused,
    /// The socket failed.
    #[error("{0}")]
    Io(Arc<io::Error>),
    /// The peer closed the connection.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// The peer closed the connection before a session began.
    #[error(
        "the peer hung up during the handshake: check the address's nonce and the peer's ms_type, \
         and see its log"
    )]
    HandshakeCut,
    /// A deadline passed.
    #[error("timed out {during}: check the peer and the network, or raise {option}")]
    #[non_exhaustive]
    TimedOut {
        /// The step that timed out.
        during: &'static str,
        /// The option that sets the deadline.
        option: &'static str,
    },
    /// A lossless session has left a socket that kept losing packets, and connects again from another port.
    #[error(
        "TCP keeps losing packets, so the session moves to another port: look for a bad link with `osd-netctl survey`"
    )]
    LossyFlow,
    /// A checksum did not match.
    #[error("bad checksum in a frame's {0}: the network or a host's memory is corrupting data")]
    Corrupt(&'static str),
    /// The peer sends no checksums, and `ms_crc_data` asks for them.
    #[error("a frame has no checksums: if the cluster has ms_crc_data = false, set that here too")]
    NoChecksum,
    /// An encrypted frame or the handshake's signature fails verification.
    #[error("a frame fails its authentication: something on the path is changing the stream")]
    Tampered,
    /// One side did not accept the other's key, ticket or mode.
    #[error("authentication failed: {0}")]
    Auth(String),
    /// The peer broke the protocol.
    #[error("protocol violation: {0}")]
    Protocol(String),
    /// The peer and this messenger have no protocol, method or feature set in common.
    #[error("{0}")]
    Incompatible(String),
    /// The peer went past a limit.
    #[error(
        "{what} of {found} is over the limit of {limit}: raise {option} if the peer is legitimate"
    )]
    #[non_exhaustive]
    OverLimit {
        /// The quantity that is limited.
        what: &'static str,
        /// The amount that the peer asked for.
        found: u64,
        /// The largest amount that is allowed.
        limit: u64,
        /// The option that sets the limit.
        option: &'static str,
    },
    /// The process that answered is not the one that the address names.
    #[error("wrong peer: {0}")]
    WrongPeer(String),
    /// RDMA could not be set up, or a queue pair or device failed.
    #[error("{0}")]
    Rdma(RdmaFault),
    /// The peer restarted or dropped the session. Messages in flight may be lost.
    #[error("the peer restarted or dropped the session")]
    PeerReset,
    /// This side called `mark_down`.
    #[error("the connection was marked down")]
    MarkedDown,
    /// This side closed the connection or shut the messenger down.
    #[error("the connection was shut down")]
    Shutdown,
    /// The handler panicked while it served this connection.
    #[error("the handler panicked")]
    HandlerPanicked,
}

impl Error {
    pub(crate) fn protocol(what: impl Into<String>) -> Self {
        Self::Protocol(what.into())
    }

    /// Makes an [`Error::Rdma`] of no particular kind.
    #[doc(hidden)]
    pub fn rdma(text: impl ToString) -> Self {
        RdmaFaultKind::Other.because(text).into()
    }

    pub(crate) fn auth(why: impl Into<String>) -> Self {
        Self::Auth(why.into())
    }

    /// Fails with [`Error::OverLimit`] if `found` is above `limit`.
    pub(crate) fn check_limit(
        what: &'static str,
        found: u64,
        limit: u64,
        option: &'static str,
    ) -> Result<(), Self> {
        if found > limit { Err(Self::OverLimit { what, found, limit, option }) } else { Ok(()) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::ConnectionReset
            | io::ErrorKind::BrokenPipe => Self::PeerClosed,
            _ => Self::Io(Arc::new(error)),
        }
    }
}

fn bind_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => {
            "; stop the process that holds it, or use port 0 for a free one"
        }
        io::ErrorKind::AddrNotAvailable => "; use an address of this host (see `ip address`)",
        io::ErrorKind::PermissionDenied => "; use a port above 1023",
        _ => "",
    }
}

/// The reason why a message was not queued. The error hands the message back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// The send queue is full. Only [`try_send`](crate::Connection::try_send) returns this.
    #[error("the send queue is full")]
    Full(Box<Message>),
    /// The message is larger than `ms_max_message_size`.
    #[error("a message of {} bytes is over the limit: split it, or raise ms_max_message_size", .0.size())]
    TooLarge(Box<Message>),
    /// The connection has closed, for the given reason.
    #[error("{1}")]
    Closed(Box<Message>, Error),
}

impl SendError {
    /// Returns the message that was not queued.
    pub fn into_message(self) -> Message {
        match self {
            Self::Full(message) | Self::TooLarge(message) | Self::Closed(message, _) => *message,
        }
    }
}
