//! The model of a link's two byte streams: its TCP connection, and the queue pairs that it may
//! upgrade to. Bytes wait at the receiving end until the simulation delivers them.

use std::collections::VecDeque;

use osd_net::Error;
use osd_net_msgr::proto::{AcceptedLink, Link, ServerHandshake};

use super::qp::Qp;

/// This byte of a banner holds only feature bits that no release uses.
const UNUSED_FEATURE_BYTE: usize = 17;

/// One TCP connection. End 0 connected, and end 1 accepted.
pub struct Wire {
    pub ends: [End; 2],
    /// Nothing passes, and neither end is told.
    pub is_silent: bool,
    /// The network has changed or repeated bytes, so a correct peer may seem to break the protocol.
    pub is_corrupted: bool,
    /// The banner that reaches this end has one more feature bit. No checksum covers a banner.
    pub changed_banner: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndId {
    pub wire: usize,
    pub end: usize,
}

impl EndId {
    pub(super) fn peer(self) -> Self {
        Self { end: 1 - self.end, ..self }
    }
}

#[derive(Default)]
pub struct End {
    pub(super) node: usize,
    pub(super) owner: Owner,
    /// The session that has or had this end.
    pub(super) session: Option<usize>,
    pub(super) tcp_input: VecDeque<u8>,
    pub(super) tcp_bytes_received: usize,
    /// Once its input is read, this end finds the connection broken.
    pub is_broken: bool,
    pub(super) qp: Option<Qp>,
    pub(super) writes_to_qp: bool,
    pub(super) reads_from_qp: bool,
    /// Whether the session has reported a fallback to TCP on this link.
    pub(super) has_fallen_back: bool,
}

#[derive(Default)]
pub(super) enum Owner {
    Handshake(Box<ServerHandshake>),
    /// The handshake is over, and the link waits to be routed to its session.
    Router(AcceptedLink),
    Session,
    #[default]
    Closed,
}

impl Wire {
    /// Passes bytes from the end `from` to the other, on the stream that `from` writes to.
    pub(super) fn write(&mut self, from: usize, bytes: &[u8]) {
        let [sender, receiver] = self.ends.get_disjoint_mut([from, 1 - from]).unwrap();
        if self.is_silent || receiver.is_broken {
            return;
        }
        if sender.writes_to_qp {
            if let Some(qp) = receiver.qp.as_mut().filter(|it| it.is_connected_to(&sender.qp)) {
                qp.input.extend(bytes);
            }
            return;
        }
        let (offset, queued) = (receiver.tcp_bytes_received, receiver.tcp_input.len());
        receiver.tcp_input.extend(bytes);
        receiver.tcp_bytes_received += bytes.len();
        if self.changed_banner == Some(1 - from)
            && (offset..receiver.tcp_bytes_received).contains(&UNUSED_FEATURE_BYTE)
        {
            receiver.tcp_input[queued + UNUSED_FEATURE_BYTE - offset] ^= 0x40;
        }
    }

    /// Closes one end. The other finds the connection broken, unless the wire is silent.
    pub(super) fn close(&mut self, end: usize) {
        (self.ends[end].owner, self.ends[end].qp) = (Owner::Closed, None);
        self.ends[1 - end].is_broken |= !self.is_silent;
    }

    pub(super) fn is_open(&self) -> bool {
        self.ends.iter().any(|end| !matches!(end.owner, Owner::Closed))
    }
}

impl End {
    /// Returns the bytes that wait on each stream.
    pub(super) fn inputs(&mut self) -> impl Iterator<Item = &mut VecDeque<u8>> {
        [Some(&mut self.tcp_input), self.qp.as_mut().map(|qp| &mut qp.input)].into_iter().flatten()
    }

    /// Returns whether [`read`](Self::read) has bytes or an error to give.
    pub(super) fn is_readable(&self) -> bool {
        let has_qp_input = self.qp.as_ref().is_some_and(|qp| !qp.input.is_empty());
        self.is_broken || !self.tcp_input.is_empty() || self.reads_from_qp && has_qp_input
    }

    /// Reads up to `max` bytes, by the rules of the real `LinkTransport`.
    pub(super) fn read(&mut self, max: usize) -> Result<Vec<u8>, Error> {
        let has_tcp_input = !self.tcp_input.is_empty();
        let input = match &mut self.qp {
            Some(qp) if self.reads_from_qp => &mut qp.input,
            _ => &mut self.tcp_input,
        };
        match input.len() {
            0 if has_tcp_input => Err(Error::Protocol("bytes on TCP after the switch".into())),
            0 => Err(Error::PeerClosed),
            len => Ok(input.drain(..max.min(len)).collect()),
        }
    }
}

/// Takes up to `max` bytes of a link's output.
pub(super) fn take_output(link: &mut Link, max: usize) -> Vec<u8> {
    let mut bytes = vec![0; max.min(link.output().len())];
    link.output().move_to(&mut bytes);
    bytes
}
