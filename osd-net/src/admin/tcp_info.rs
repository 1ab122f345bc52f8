//! The kernel's `TCP_INFO` for every socket, through `sock_diag(7)`. Unlike `getsockopt` it needs
//! no descriptor, which a worker could close at any moment.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use osd_net_msgr::wire::codec::Encoder;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use serde_json::Value;

const HEADER_LEN: usize = 16;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_DUMP: u16 = 0x301;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const IPPROTO_TCP: u8 = 6;
const INET_DIAG_INFO: u16 = 2;
/// Every state but `TIME_WAIT` and `LISTEN`.
const STATES: u32 = !(1 << 6 | 1 << 10);
/// The length of an `inet_diag_msg`.
const SOCKET_LEN: usize = 72;

/// The 32-bit fields of `struct tcp_info` that tell of a path's health, by offset.
const FIELDS: [(&str, usize); 12] = [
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
];

/// By local and remote address.
pub(super) type Sockets = HashMap<(SocketAddr, SocketAddr), TcpInfo>;

pub(super) struct TcpInfo {
    unread_bytes: u32,
    fields: [Option<u32>; FIELDS.len()],
}

impl TcpInfo {
    pub fn describe(&self) -> Value {
        let fields = FIELDS.iter().map(|(name, _)| *name).zip(self.fields);
        fields.chain([("unread_bytes", Some(self.unread_bytes))]).collect()
    }
}

pub(super) fn read_all() -> io::Result<Sockets> {
    let mut sockets = Sockets::new();
    read_family(AddressFamily::INET, &mut sockets)?;
    // A kernel may have no IPv6.
    let _ = read_family(AddressFamily::INET6, &mut sockets);
    Ok(sockets)
}

fn read_family(family: AddressFamily, sockets: &mut Sockets) -> io::Result<()> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        protocol,
    )?;
    sockopt::set_socket_timeout(&kernel, Timeout::Recv, Some(Duration::from_secs(1)))?;
    let mut request = Encoder::default();
    request
        .put(72u32.to_ne_bytes())
        .put(SOCK_DIAG_BY_FAMILY.to_ne_bytes())
        .put(REQUEST_DUMP.to_ne_bytes());
    request.put([0; 8]).put([family.as_raw() as u8, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0]);
    net::send(
        &kernel,
        &request.put(STATES.to_ne_bytes()).put([0; 48]).finish(),
        SendFlags::empty(),
    )?;

    let mut buffer = vec![0; 64 << 10];
    loop {
        let (len, _) = net::recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
        for message in records(&buffer[..len], |it| Some(word(it, 0)? as usize), HEADER_LEN) {
            match (half(message, 4), word(message, HEADER_LEN).map_or(0, |it| it as i32)) {
                (Some(DONE), 0) => return Ok(()),
                (Some(DONE | ERROR), errno) => return Err(io::Error::from_raw_os_error(-errno)),
                _ => sockets.extend(socket(&message[HEADER_LEN..])),
            }
        }
    }
}

fn socket(message: &[u8]) -> Option<((SocketAddr, SocketAddr), TcpInfo)> {
    let (fixed, attributes) = message.split_first_chunk::<SOCKET_LEN>()?;
    let addr = |port: usize, ip: usize| {
        let ip = match u16::from(fixed[0]) == AddressFamily::INET.as_raw() {
            true => IpAddr::from(*fixed[ip..].first_chunk::<4>()?),
            false => IpAddr::from(*fixed[ip..].first_chunk::<16>()?).to_canonical(),
        };
        Some(SocketAddr::new(ip, u16::from_be(half(fixed, port)?)))
    };
    let mut attributes = records(attributes, |it| half(it, 0).map(usize::from), 4);
    let info = &attributes.find(|it| half(it, 2) == Some(INET_DIAG_INFO))?[4..];
    let info =
        TcpInfo { unread_bytes: word(fixed, 56)?, fields: FIELDS.map(|(_, at)| word(info, at)) };
    Some(((addr(4, 8)?, addr(6, 24)?), info))
}

/// Netlink's records: each begins with its length, and is padded to four bytes.
fn records(
    mut bytes: &[u8],
    len: fn(&[u8]) -> Option<usize>,
    least: usize,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..len(bytes).filter(|len| *len >= least)?)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
