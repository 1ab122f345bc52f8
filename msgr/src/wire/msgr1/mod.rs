//! The accepting side of msgr1, the protocol that Linux's client speaks by default.
//!
//! Its messages and keepalives are translated to and from msgr2's frames, so a session does not
//! know which protocol its link speaks.
//!
//! ```text
//! a message   tag | header, with its crc | front | middle | data | their 3 crcs, signature, flags
//! ```

mod connect;
mod message;
mod reader;
mod writer;

pub(crate) use connect::{
    BANNER_LEN, CONNECT_LEN, Connect, ConnectReply, Reply, read_banner, write_banner,
};
pub(crate) use message::Signer;
pub(super) use message::{FOOTER_LEN, SEED};
pub(crate) use reader::Msgr1Reader;
pub(crate) use writer::Msgr1Writer;
