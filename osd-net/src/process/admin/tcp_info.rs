//! Reads the kernel's `TCP_INFO` for one socket or for all, through `sock_diag(7)`.
//!
//! `getsockopt` would need each socket's descriptor, which a worker could close at any moment.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::wire::codec::Encoder;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use serde_json::Value;

// These constants are from linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
const NLMSG_HDRLEN: usize = 16;
const NLA_HDRLEN: usize = 4;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_REQUEST: u16 = 0x001;
const NLM_F_DUMP: u16 = 0x300;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_NOCOOKIE: [u8; 8] = [0xff; 8];
const IPPROTO_TCP: u8 = 6;

/// The length of an `nlmsghdr` with an `inet_diag_req_v2`.
const REQUEST_LEN: u32 = 72;
const INET_DIAG_MSG_LEN: usize = 72;

/// The mask of the TCP states to list: all but `TIME_WAIT` and `LISTEN`.
const TCP_STATES: u32 = !(1 << 6 | 1 << 10);

/// The 32-bit fields of `struct tcp_info` that show a path's health, each with its offset.
const FIELDS: [(&str, usize); 15] = [
    ("tcpi_rto", 8),
    ("tcpi_snd_mss", 16),
    ("tcpi_unacked", 24),
    ("tcpi_lost", 32),
    ("tcpi_last_data_recv", 52),
    ("tcpi_pmtu", 60),
    ("tcpi_rtt", 68),
    ("tcpi_rttvar", 72),
    ("tcpi_snd_cwnd", 80),
    ("tcpi_rcv_space", 96),
    ("tcpi_total_retrans", 100),
    ("tcpi_notsent_bytes", 144),
    ("tcpi_data_segs_out", 156),
    ("tcpi_dsack_dups", 216),
    ("tcpi_rcv_ooopack", 224),
];

/// The TCP sockets of this network namespace, by their local and remote address.
pub(super) type TcpSockets = HashMap<(SocketAddr, SocketAddr), TcpInfo>;

pub(crate) struct TcpInfo {
    unread_bytes: u32,
    /// The value of each of `FIELDS`, or `None` if the kernel is too old to have it.
    fields: [Option<u32>; FIELDS.len()],
}

impl TcpInfo {
    /// Returns the field of `struct tcp_info` with this name.
    pub(crate) fn get(&self, name: &str) -> Option<u32> {
        self.fields[FIELDS.iter().position(|(field, _)| *field == name)?]
    }

    pub(super) fn to_json(&self) -> Value {
        let fields = FIELDS.iter().map(|(name, _)| *name).zip(self.fields);
        fields.chain([("unread_bytes", Some(self.unread_bytes))]).collect()
    }
}

pub(super) fn read_all() -> io::Result<TcpSockets> {
    let mut sockets = query(AddressFamily::INET, None)?;
    // An error is ignored here, since the kernel may have no IPv6.
    sockets.extend(query(AddressFamily::INET6, None).unwrap_or_default());
    Ok(sockets)
}

pub(crate) fn read_one(local: SocketAddr, remote: SocketAddr) -> Option<TcpInfo> {
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    query(family, Some([local, remote])).ok()?.remove(&(local, remote))
}

/// Asks for the sockets of a family, or `only` for the one with this local and remote address.
fn query(family: AddressFamily, only: Option<[SocketAddr; 2]>) -> io::Result<TcpSockets> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        protocol,
    )?;
    sockopt::set_socket_timeout(&kernel, Timeout::Recv, Some(Duration::from_secs(1)))?;
    net::send(&kernel, &encode_request(family, only), SendFlags::empty())?;

    let (mut sockets, mut buffer) = (TcpSockets::new(), vec![0; 64 << 10]);
    loop {
        let (len, _) = net::recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
        let message_len = |message: &[u8]| Some(u32_at(message, 0)? as usize);
        for message in records(&buffer[..len], message_len, NLMSG_HDRLEN) {
            // The body of a final message begins with a negative errno, or with 0.
            let result = u32_at(message, NLMSG_HDRLEN).map_or(0, |result| result as i32);
            match u16_at(message, 4) {
                Some(NLMSG_DONE) if result == 0 => return Ok(sockets),
                Some(NLMSG_DONE | NLMSG_ERROR) => {
                    return Err(io::Error::from_raw_os_error(-result));
                }
                _ => sockets.extend(decode_socket(&message[NLMSG_HDRLEN..])),
            }
        }
        // Only a dump has a final message.
        if only.is_some() {
            return Ok(sockets);
        }
    }
}

fn encode_request(family: AddressFamily, only: Option<[SocketAddr; 2]>) -> Bytes {
    let mut out = Encoder::default();
    // This is the `nlmsghdr`, whose sequence number and port id stay 0.
    out.put(REQUEST_LEN.to_ne_bytes()).put(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    let flags = NLM_F_REQUEST | if only.is_some() { 0 } else { NLM_F_DUMP };
    out.put(flags.to_ne_bytes()).put([0; 8]);
    // This is the `inet_diag_req_v2`. A blank socket id matches every socket.
    out.put([family.as_raw() as u8, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0]);
    out.put(TCP_STATES.to_ne_bytes());
    let Some(addrs) = only else { return out.put([0; 48]).finish() };
    for addr in addrs {
        out.put(addr.port().to_be_bytes());
    }
    for addr in addrs {
        match addr.ip() {
            IpAddr::V4(ip) => out.put(ip.octets()).put([0; 12]),
            IpAddr::V6(ip) => out.put(ip.octets()),
        };
    }
    out.put([0; 4]).put(INET_DIAG_NOCOOKIE).finish()
}

/// Decodes an `inet_diag_msg` and the attributes that follow it.
fn decode_socket(message: &[u8]) -> Option<((SocketAddr, SocketAddr), TcpInfo)> {
    let (fixed, attributes) = message.split_first_chunk::<INET_DIAG_MSG_LEN>()?;
    let addr_at = |port: usize, ip: usize| {
        let ip = match u16::from(fixed[0]) == AddressFamily::INET.as_raw() {
            true => IpAddr::from(*fixed[ip..].first_chunk::<4>()?),
            false => IpAddr::from(*fixed[ip..].first_chunk::<16>()?).to_canonical(),
        };
        Some(SocketAddr::new(ip, u16::from_be(u16_at(fixed, port)?)))
    };
    let (local, remote) = (addr_at(4, 8)?, addr_at(6, 24)?);
    let idiag_rqueue = u32_at(fixed, 56)?;

    let attribute_len = |attribute: &[u8]| u16_at(attribute, 0).map(usize::from);
    let attribute = records(attributes, attribute_len, NLA_HDRLEN)
        .find(|attribute| u16_at(attribute, 2) == Some(INET_DIAG_INFO))?;
    let fields = FIELDS.map(|(_, offset)| u32_at(&attribute[NLA_HDRLEN..], offset));
    Some(((local, remote), TcpInfo { unread_bytes: idiag_rqueue, fields }))
}

/// Splits netlink messages or attributes. Each begins with its length, which `read_len` reads, and
/// is padded to four bytes. The iteration ends at a record that is truncated or under `min_len`.
fn records(
    mut bytes: &[u8],
    read_len: fn(&[u8]) -> Option<usize>,
    min_len: usize,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..read_len(bytes).filter(|len| *len >= min_len)?)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
