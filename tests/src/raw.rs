//! A peer that is driven frame by frame, and so can break any rule.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use bytes::Bytes;
use osd_net::{EntityAddr, EntityType, Message};
use osd_net_msgr::wire::banner::{self, Banner};
use osd_net_msgr::wire::codec::AddrList;
use osd_net_msgr::wire::control::{Control, FLAG_LOSSY, Ident};
use osd_net_msgr::wire::frame::{Frame, Revision};
use osd_net_msgr::wire::{Body, FrameReader, FrameWriter};

use crate::wait::PATIENCE;

pub const MESSAGE_TAG: u8 = 17;

const IDENT: Ident =
    Ident { id: 9, global_seq: 1, supported: u64::MAX, required: 0, flags: FLAG_LOSSY, cookie: 0 };

pub struct RawPeer {
    pub stream: TcpStream,
    reader: FrameReader,
    writer: FrameWriter,
    sent: u64,
}

impl RawPeer {
    /// Exchanges banners and hellos.
    pub fn greet(stream: TcpStream, kind: EntityType, supported: u64) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        let (reader, writer) = Default::default();
        let mut peer = Self { stream, reader, writer, sent: 0 };
        if supported & banner::REVISION_1 == 0 {
            (peer.reader.revision, peer.writer.revision) = (Revision::V20, Revision::V20);
        }
        peer.write(&Banner { supported, required: 0 }.to_bytes());
        peer.stream.read_exact(&mut [0; 26]).unwrap();
        peer.send(Control::Hello { entity_type: kind.code(), peer_addr: None });
        assert!(matches!(peer.control(), Control::Hello { .. }));
        peer
    }

    /// A client that has said hello, and no more.
    pub fn stranger(addr: EntityAddr) -> Self {
        Self::greet(
            TcpStream::connect(addr.socket()).unwrap(),
            EntityType::CLIENT,
            banner::REVISION_1,
        )
    }

    /// A client with a lossy session.
    pub fn client(addr: EntityAddr) -> Self {
        Self::stranger(addr).begin(addr)
    }

    pub fn begin(mut self, addr: EntityAddr) -> Self {
        self.send(Control::AuthRequest { method: 1, modes: vec![1], payload: Bytes::new() });
        assert!(matches!(self.control(), Control::AuthDone { .. }));
        self.exchange_signatures();
        let addrs = AddrList(vec!["127.0.0.1:0/9".parse().unwrap()]);
        self.send(Control::ClientIdent { addrs, target: Some(addr), ident: IDENT });
        assert!(matches!(self.control(), Control::ServerIdent { .. }));
        self
    }

    /// An OSD that grants a lossy session.
    pub fn server(stream: TcpStream, supported: u64) -> Self {
        let addrs = AddrList(vec![stream.local_addr().unwrap().into()]);
        let mut peer = Self::greet(stream, EntityType::OSD, supported);
        assert!(matches!(peer.control(), Control::AuthRequest { .. }));
        peer.send(Control::AuthDone { global_id: 0, mode: 1, payload: Bytes::new() });
        peer.exchange_signatures();
        assert!(matches!(peer.control(), Control::ClientIdent { .. }));
        peer.send(Control::ServerIdent { addrs, ident: IDENT });
        peer
    }

    fn exchange_signatures(&mut self) {
        self.send(Control::AuthSignature { signature: [0; 32] });
        assert!(matches!(self.control(), Control::AuthSignature { .. }));
    }

    /// A write that fails is no error, since the other side may have hung up on us.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.stream.write_all(bytes);
    }

    pub fn send(&mut self, control: Control) {
        self.writer.control(&control);
        let bytes = self.take_output();
        self.write(&bytes);
    }

    /// The bytes of a message whose sequence number and transaction id are both `seq`.
    pub fn message_bytes(&mut self, seq: u64, data: &[u8]) -> Vec<u8> {
        let header = [&seq.to_le_bytes()[..], &seq.to_le_bytes(), &[0; 25]].concat();
        self.writer.frame(MESSAGE_TAG, &header, [&Bytes::new(); 2], &data.to_vec().into());
        self.take_output()
    }

    /// The bytes of `message` as the next of the session.
    pub fn bytes_of(&mut self, message: &Message) -> Vec<u8> {
        self.sent += 1;
        let fields = [message.kind, message.priority.0, message.version].map(u16::to_le_bytes);
        let numbers = [self.sent, message.tid].map(u64::to_le_bytes);
        let header = [numbers.as_flattened(), fields.as_flattened(), &[0; 19]].concat();
        self.writer.frame(MESSAGE_TAG, &header, [&message.front, &message.middle], &message.data);
        self.take_output()
    }

    pub fn send_all(&mut self, messages: impl IntoIterator<Item = Message>) {
        let bytes: Vec<_> = messages.into_iter().map(|it| self.bytes_of(&it)).collect();
        self.write(&bytes.concat());
    }

    /// The next message's frame.
    pub fn reply(&mut self) -> Frame {
        std::iter::repeat_with(|| self.frame()).find(|it| it.tag == MESSAGE_TAG).unwrap()
    }

    fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.writer.out).slices().collect::<Vec<_>>().concat()
    }

    pub fn frame(&mut self) -> Frame {
        loop {
            if self.reader.preamble().unwrap().is_some()
                && let Some(Body::Complete(frame)) = self.reader.body().unwrap()
            {
                return frame;
            }
            let mut bytes = [0; 4096];
            let len = self.stream.read(&mut bytes).unwrap();
            assert!(len > 0, "the other side hung up");
            self.reader.feed(Bytes::copy_from_slice(&bytes[..len]));
        }
    }

    pub fn control(&mut self) -> Control {
        let frame = self.frame();
        Control::decode(frame.tag, &frame.head[0]).unwrap()
    }
}

/// Reads until the other side hangs up, which it must.
pub fn expect_hang_up(stream: &mut TcpStream) {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    if let Err(error) = std::io::copy(stream, &mut std::io::sink()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the other side did not hang up");
    }
}
