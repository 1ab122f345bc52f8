//! The banner of msgr1, and its request for a session with the replies to that.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;

use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityAddr, Error, encoded_as_fields};

const MAGIC: &[u8; 9] = b"ceph v027";
const SOCKADDR_LEN: usize = 128;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// The length of a client's banner: the magic string, and its address.
pub(crate) const BANNER_LEN: usize = MAGIC.len() + 8 + SOCKADDR_LEN;
/// The length of a [`Connect`].
pub(crate) const CONNECT_LEN: usize = 33;

/// Encodes the server's banner, which has its own address and the client's as it sees that.
pub(crate) fn write_banner(ours: EntityAddr, theirs: SocketAddr) -> Bytes {
    let mut out = Encoder::default();
    out.put(MAGIC);
    for addr in [ours, theirs.into()] {
        // Unlike all else in Ceph, the family is big-endian here.
        let (mut sockaddr, port) = (Encoder::default(), addr.socket().port().to_be_bytes());
        match addr.socket().ip() {
            IpAddr::V4(ip) => sockaddr.put(AF_INET.to_be_bytes()).put(port).put(ip.octets()),
            IpAddr::V6(ip) => {
                sockaddr.put(AF_INET6.to_be_bytes()).put(port).put(0u32).put(ip.octets())
            }
        };
        let sockaddr = sockaddr.put([0; SOCKADDR_LEN]).finish();
        out.put(0u32).put(addr.nonce()).raw(&sockaddr[..SOCKADDR_LEN]);
    }
    out.finish()
}

/// Returns the address in a client's banner. One that does not know its IP address gets `seen`.
pub(crate) fn read_banner(banner: &Bytes, seen: IpAddr) -> Result<EntityAddr, Error> {
    let mut input = Decoder::new(banner);
    if input.raw(MAGIC.len())? != MAGIC {
        return Err(Error::Incompatible(
            "the peer does not speak msgr1, which this port is for: use the v2: address".into(),
        ));
    }
    let ((_type, nonce), (family, port)): ((u32, _), _) = input.get()?;
    let ip = match u16::from_be_bytes(family) {
        AF_INET => input.get::<[u8; 4]>()?.into(),
        AF_INET6 => input.get::<(u32, [u8; 16])>()?.1.into(),
        _ => seen,
    };
    let ip = if ip.is_unspecified() { seen } else { ip };
    Ok(EntityAddr::new(SocketAddr::new(ip, u16::from_be_bytes(port)), nonce))
}

/// A client's request for a session, Ceph's `ceph_msg_connect`. Its authorizer follows it.
#[derive(Clone, Copy)]
pub(crate) struct Connect {
    pub features: u64,
    pub entity_type: u32,
    pub global_seq: u32,
    pub connect_seq: u32,
    pub protocol_version: u32,
    pub auth_method: u32,
    pub authorizer_len: u32,
}

encoded_as_fields!(Connect {
    features,
    entity_type,
    global_seq,
    connect_seq,
    protocol_version,
    auth_method,
    authorizer_len
});

/// The tags of the replies to a [`Connect`].
#[derive(Clone, Copy)]
pub(crate) enum Reply {
    Ready = 1,
    ResetSession = 2,
    BadProtocolVersion = 10,
    BadAuthorizer = 11,
    MissingFeatures = 12,
    ChallengeAuthorizer = 16,
}

/// Ceph's `ceph_msg_connect_reply`, with the part of the cephx exchange that follows it.
pub(crate) struct ConnectReply<'a> {
    pub tag: Reply,
    pub features: u64,
    pub connect_seq: u32,
    pub protocol_version: u32,
    pub auth_payload: &'a [u8],
}

impl ConnectReply<'_> {
    pub(crate) fn to_bytes(&self) -> Bytes {
        // A lossy session is never resumed, so nothing compares our `global_seq`.
        let (global_seq, is_lossy) = (1u32, true);
        let mut out = Encoder::default();
        out.put(self.tag as u8).put(self.features).put(global_seq).put(self.connect_seq);
        out.put(self.protocol_version).put(self.auth_payload.len() as u32).put(is_lossy);
        out.raw(self.auth_payload).finish()
    }
}
