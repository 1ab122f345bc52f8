//! A msgr2 peer that a test drives frame by frame, so that it can break any rule of the protocol.
//!
//! It uses a blocking socket, crc mode and the auth method "none". Any unexpected frame is a panic.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use bytes::Bytes;
use osd_net::{EntityAddr, EntityType, Message};
use osd_net_msgr::wire::banner::{self, Banner};
use osd_net_msgr::wire::codec::AddrVec;
use osd_net_msgr::wire::control::{ControlFrame, FLAG_LOSSY, Ident};
use osd_net_msgr::wire::frame::{Frame, Revision};
use osd_net_msgr::wire::{Body, FrameReader, FrameWriter};

use crate::wait::WAIT_TIMEOUT;

/// The tag of a MESSAGE frame.
pub const MESSAGE_TAG: u8 = 17;

const IDENT: Ident =
    Ident { gid: 9, global_seq: 1, supported: u64::MAX, required: 0, flags: FLAG_LOSSY, cookie: 0 };

/// One side of a msgr2 connection.
pub struct RawPeer {
    pub stream: TcpStream,
    reader: FrameReader,
    writer: FrameWriter,
    out_seq: u64,
}

impl RawPeer {
    /// Exchanges banners and HELLO frames. `supported` is the feature bits of our banner.
    pub fn exchange_hellos(stream: TcpStream, kind: EntityType, supported: u64) -> Self {
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        let (reader, writer) = Default::default();
        let mut peer = Self { stream, reader, writer, out_seq: 0 };
        if supported & banner::REVISION_1 == 0 {
            (peer.reader.revision, peer.writer.revision) = (Revision::V20, Revision::V20);
        }
        peer.write(&Banner { supported, required: 0 }.to_bytes());
        peer.stream.read_exact(&mut [0; 26]).unwrap();
        peer.send(ControlFrame::Hello { entity_type: kind.code(), peer_addr: Default::default() });
        assert!(matches!(peer.control(), ControlFrame::Hello { .. }));
        peer
    }

    /// Connects as a client, and stops after the exchange of HELLO frames.
    pub fn in_handshake(addr: EntityAddr) -> Self {
        Self::exchange_hellos(
            TcpStream::connect(addr.socket()).unwrap(),
            EntityType::CLIENT,
            banner::REVISION_1,
        )
    }

    /// Connects as a client, and opens a lossy session.
    pub fn client(addr: EntityAddr) -> Self {
        Self::in_handshake(addr).open_session(addr)
    }

    /// Runs the client's side of the handshake, from AUTH_REQUEST to SERVER_IDENT.
    pub fn open_session(mut self, addr: EntityAddr) -> Self {
        self.send(ControlFrame::AuthRequest { method: 1, modes: vec![1], payload: Bytes::new() });
        assert!(matches!(self.control(), ControlFrame::AuthDone { .. }));
        self.exchange_signatures();
        let addrs = AddrVec::from("127.0.0.1:0/9".parse::<osd_net::EntityAddr>().unwrap());
        self.send(ControlFrame::ClientIdent { addrs, target: addr.into(), ident: IDENT });
        assert!(matches!(self.control(), ControlFrame::ServerIdent { .. }));
        self
    }

    /// Runs the server's side of the whole handshake, as an OSD that grants a lossy session.
    pub fn server(stream: TcpStream, supported: u64) -> Self {
        let addrs = AddrVec::from(osd_net::EntityAddr::from(stream.local_addr().unwrap()));
        let mut peer = Self::exchange_hellos(stream, EntityType::OSD, supported);
        assert!(matches!(peer.control(), ControlFrame::AuthRequest { .. }));
        peer.send(ControlFrame::AuthDone { global_id: 0, mode: 1, payload: Bytes::new() });
        peer.exchange_signatures();
        assert!(matches!(peer.control(), ControlFrame::ClientIdent { .. }));
        peer.send(ControlFrame::ServerIdent { addrs, ident: IDENT });
        peer
    }

    fn exchange_signatures(&mut self) {
        self.send(ControlFrame::AuthSignature { signature: [0; 32] });
        assert!(matches!(self.control(), ControlFrame::AuthSignature { .. }));
    }

    /// Writes raw bytes. A failure is ignored, since the other side may rightly have disconnected.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.stream.write_all(bytes);
    }

    pub fn send(&mut self, control: ControlFrame) {
        self.writer.control(&control);
        let bytes = self.take_output();
        self.write(&bytes);
    }

    /// Encodes a message frame whose sequence number and transaction id are both `seq`.
    pub fn message_bytes(&mut self, seq: u64, data: &[u8]) -> Vec<u8> {
        let header = [&seq.to_le_bytes()[..], &seq.to_le_bytes(), &[0; 25]].concat();
        self.writer.frame(MESSAGE_TAG, &header, [&Bytes::new(); 2], &data.to_vec().into());
        self.take_output()
    }

    /// Encodes `message` with the session's next sequence number.
    pub fn encode_next(&mut self, message: &Message) -> Vec<u8> {
        self.out_seq += 1;
        let fields = [message.kind, message.priority.0, message.version].map(u16::to_le_bytes);
        let numbers = [self.out_seq, message.tid].map(u64::to_le_bytes);
        let header = [numbers.as_flattened(), fields.as_flattened(), &[0; 19]].concat();
        self.writer.frame(MESSAGE_TAG, &header, [&message.front, &message.middle], &message.data);
        self.take_output()
    }

    pub fn send_all(&mut self, messages: impl IntoIterator<Item = Message>) {
        let bytes: Vec<_> = messages.into_iter().map(|it| self.encode_next(&it)).collect();
        self.write(&bytes.concat());
    }

    /// Reads up to the next MESSAGE frame, and returns it.
    pub fn reply(&mut self) -> Frame {
        std::iter::repeat_with(|| self.frame()).find(|it| it.tag == MESSAGE_TAG).unwrap()
    }

    fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.writer.out).slices().collect::<Vec<_>>().concat()
    }

    /// Reads the next frame.
    pub fn frame(&mut self) -> Frame {
        loop {
            if self.reader.preamble().unwrap().is_some()
                && let Some(Body::Complete(frame)) = self.reader.body().unwrap()
            {
                return frame;
            }
            let mut bytes = [0; 4096];
            let len = self.stream.read(&mut bytes).unwrap();
            assert!(len > 0, "the other side disconnected");
            self.reader.feed(Bytes::copy_from_slice(&bytes[..len]));
        }
    }

    /// Reads the next frame, which must be a control frame.
    pub fn control(&mut self) -> ControlFrame {
        let frame = self.frame();
        ControlFrame::decode(frame.tag, &frame.head[0]).unwrap()
    }
}

/// Discards input until the other side closes or resets the connection, which it must do.
pub fn expect_disconnect(stream: &mut TcpStream) {
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    if let Err(error) = std::io::copy(stream, &mut std::io::sink()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the other side did not disconnect");
    }
}
