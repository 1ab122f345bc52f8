//! The protocol's end of one byte stream: its frame reader and writer, and all that its handshake
//! has negotiated.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;

use super::Settings;
use crate::auth::datagram::LinkSecret;
use crate::auth::{AuthConnectionMeta, Principal};
use crate::types::{DataSegment, Lender, Placement};
use crate::wire::banner::{self, Banner};
use crate::wire::compression::Algorithm;
use crate::wire::control::ControlFrame;
use crate::wire::frame::{PREAMBLE_LEN, Preamble, Revision};
use crate::wire::secure::Cipher;
use crate::wire::{Body, FrameReader, FrameWriter, OutBuffer, message};
use crate::{EntityType, Error, Mode};

/// The part that this process played in opening a link. msgr2 calls the two client and server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// This process called `connect`.
    Connecting,
    /// This process called `accept`.
    Accepting,
}

/// The addresses of a link's socket.
#[derive(Clone, Copy, Debug)]
pub struct SocketAddrs {
    /// This side's address.
    pub local: SocketAddr,
    /// The peer's address.
    pub remote: SocketAddr,
    /// Whether the link is on RDMA from its first byte, as in Ceph's dialect. It then has no
    /// upgrade to make.
    pub starts_on_rdma: bool,
}

/// One byte stream. The caller [feeds](Self::feed) it what a transport reads, and writes its
/// [`output`](Self::output) to that transport.
pub struct Link {
    pub(super) reader: FrameReader,
    pub(super) writer: FrameWriter,
    side: Side,
    addrs: SocketAddrs,
    /// The type in the peer's `HELLO`. It means nothing before that frame.
    pub(super) peer_type: EntityType,
    our_banner: Banner,
    /// The features that both banners have.
    common_features: u64,
    /// While this is set no message may be sent or received, because one side requires RDMA and the
    /// link is still on TCP.
    pub(super) must_upgrade: bool,
    bytes_fed: u64,
    /// The length of the handshake's frames so far.
    handshake_bytes: u64,
    /// This is kept until `AUTH_SIGNATURE` is sent.
    transcript: Option<Box<Transcript>>,
    pub(super) mode: Mode,
    pub(super) secret: LinkSecret,
    is_authenticated: bool,
    /// The identity that the peer of an accepted link has proved.
    pub(super) principal: Option<Arc<Principal>>,
    /// The error to report if the link ends before the peer has answered our cephx challenge.
    pub(super) error_if_unanswered: Option<Error>,
}

/// All bytes of the handshake so far. Each side signs those that it received, so the other can tell
/// whether anything on the path has changed them.
#[derive(Default)]
struct Transcript {
    received: Vec<u8>,
    sent: Vec<u8>,
}

impl Link {
    /// Creates a link whose output begins with `our_banner`. `crc_data` is the value of `ms_crc_data`.
    pub(super) fn new(
        side: Side,
        addrs: SocketAddrs,
        mut our_banner: Banner,
        crc_data: bool,
    ) -> Self {
        let mut reader = FrameReader::default();
        reader.accepts_blank_crcs = !crc_data;
        if addrs.starts_on_rdma {
            our_banner.supported &= !banner::UPGRADE;
            our_banner.required &= !banner::UPGRADE;
        }
        let (mut writer, sent) = (FrameWriter::default(), our_banner.to_bytes().to_vec());
        writer.out.copy(&sent);
        Self {
            reader,
            writer,
            side,
            addrs,
            peer_type: EntityType::from_code(0),
            our_banner,
            common_features: 0,
            must_upgrade: false,
            bytes_fed: 0,
            handshake_bytes: 0,
            transcript: Some(Box::new(Transcript { received: Vec::new(), sent })),
            mode: Mode::Crc,
            secret: LinkSecret::default(),
            is_authenticated: false,
            principal: None,
            error_if_unanswered: None,
        }
    }

    /// Creates an accepted link for msgr1, which has a banner of its own and signs no transcript.
    pub(super) fn for_msgr1(addrs: SocketAddrs) -> Self {
        let link = Self::new(Side::Accepting, addrs, Banner::default(), true);
        Self { writer: FrameWriter::default(), transcript: None, ..link }
    }

    /// Adds bytes that have arrived from the peer.
    pub fn feed(&mut self, bytes: Bytes) {
        self.bytes_fed += bytes.len() as u64;
        if let Some(transcript) = &mut self.transcript {
            transcript.received.extend_from_slice(&bytes);
        }
        self.reader.feed(bytes);
    }

    /// Returns the bytes that wait to be written to the peer.
    pub fn output(&mut self) -> &mut OutBuffer {
        &mut self.writer.out
    }

    /// Returns whether this process connected or accepted.
    pub fn side(&self) -> Side {
        self.side
    }

    pub(crate) fn addrs(&self) -> SocketAddrs {
        self.addrs
    }

    pub(crate) fn bytes_fed(&self) -> u64 {
        self.bytes_fed
    }

    /// See [`FrameReader::bytes_before_data`].
    pub(crate) fn bytes_before_data(&self) -> usize {
        self.reader.bytes_before_data()
    }

    /// Lets `read` place bytes in the [data segment](FrameReader::destination), if the next ones belong to one.
    /// Returns how many it has placed, and its result.
    #[inline]
    pub(crate) fn read_into_data<T>(
        &mut self,
        read: impl FnOnce(Option<&mut DataSegment>, Option<&Lender>) -> T,
    ) -> (usize, T) {
        let (data, lender) = self.reader.destination();
        let Some(data) = data else { return (0, read(None, lender)) };
        let missing = data.missing();
        let result = read(Some(&mut *data), lender);
        let placed = missing - data.missing();
        self.bytes_fed += placed as u64;
        (placed, result)
    }

    /// Says where messages' data goes from now on. Only a peer that has proved its key gets lent memory.
    pub(super) fn set_placement(&mut self, placement: &Placement) {
        let lender =
            placement.lender.clone().filter(|_| self.is_authenticated || self.principal.is_some());
        self.reader.placement = Placement { lender, ..*placement };
    }

    /// Returns whether both banners offer the upgrade to RDMA.
    pub fn can_upgrade(&self) -> bool {
        self.common_features & banner::UPGRADE != 0
    }

    /// Returns whether our banner offers the upgrade to RDMA, and the peer's does not.
    pub(crate) fn peer_lacks_upgrade(&self) -> bool {
        self.our_banner.supported & banner::UPGRADE != 0 && !self.can_upgrade()
    }

    pub(super) fn can_compress(&self) -> bool {
        self.common_features & banner::COMPRESSION != 0
    }

    pub(super) fn compression(&self) -> Option<Algorithm> {
        self.writer.compression.map(|(algorithm, _)| algorithm)
    }

    pub(super) fn set_compression(&mut self, algorithm: Option<Algorithm>, settings: &Settings) {
        let max_message = settings.max_message_bytes + message::HEADER_LEN as u64;
        let limits = [settings.max_control_bytes, max_message];
        self.reader.compression = algorithm.map(|it| (it, limits));
        self.writer.compression = algorithm.map(|it| (it, settings.compress_from_bytes));
    }

    /// Appends a control frame to the output.
    pub(super) fn send(&mut self, frame: ControlFrame) {
        if let Some(transcript) = &mut self.transcript {
            let mut copy = FrameWriter::new(self.writer.revision);
            copy.control(&frame);
            copy.out.slices().for_each(|bytes| transcript.sent.extend_from_slice(bytes));
        }
        self.writer.control(&frame);
    }

    /// Settles the features of the link. It fails if one side requires any that the other lacks.
    pub(super) fn handle_banner(&mut self, theirs: Banner) -> Result<(), Error> {
        let ours = self.our_banner;
        let missing = (theirs.required & !ours.supported) | (ours.required & !theirs.supported);
        if missing == banner::UPGRADE {
            let which = if ours.required & missing != 0 { "this side" } else { "the peer" };
            return Err(Error::Incompatible(format!(
                "{which} has ms_async_rdma_required, and the other offers only TCP: set ms_type \
                 to async+rdma on both"
            )));
        } else if missing != 0 {
            return Err(Error::Incompatible(format!(
                "msgr2 features {missing:#x} are required by one side and unknown to the other: \
                 upgrade the older side"
            )));
        }
        self.common_features = ours.supported & theirs.supported;
        self.must_upgrade = (ours.required | theirs.required) & banner::UPGRADE != 0;
        let has_revision_1 = self.common_features & banner::REVISION_1 != 0;
        let revision = if has_revision_1 { Revision::V21 } else { Revision::V20 };
        (self.reader.revision, self.writer.revision) = (revision, revision);
        Ok(())
    }

    /// Enters the connection mode, and sends `AUTH_SIGNATURE`. Returns the signature that the peer
    /// must send.
    pub(super) fn finish_auth(
        &mut self,
        mode: Mode,
        meta: Option<&AuthConnectionMeta>,
    ) -> Result<[u8; 32], Error> {
        let Transcript { mut received, sent } = *self.transcript.take().unwrap_or_default();
        // The peer's own signature may have arrived already, and is not among the signed bytes.
        received.truncate(received.len().saturating_sub(self.reader.unread()));
        (self.mode, self.secret) = (mode, LinkSecret::new(meta));
        self.is_authenticated = meta.is_some();
        if mode == Mode::Secure {
            let secret = meta.map_or(&[][..], |it| &it.connection_secret);
            let [rx, tx] = Cipher::pair(secret, self.side == Side::Connecting)?;
            self.reader.enter_secure_mode(rx);
            self.writer.cipher = Some(Box::new(tx));
        }
        // The method "none" has no key, and signs with zeros.
        let sign = |bytes| meta.map_or([0; 32], |it| it.session_key.sign(bytes));
        self.send(ControlFrame::AuthSignature { signature: sign(&received) });
        Ok(sign(&sent))
    }

    /// Returns the next frame of the handshake, once all of it has arrived. It fails as soon as a
    /// preamble shows that the frame, or the handshake as a whole, would be over its limit.
    pub(super) fn read_handshake_frame(
        &mut self,
        settings: &Settings,
    ) -> Result<Option<ControlFrame>, Error> {
        let Some(preamble) = self.reader.preamble()? else { return Ok(None) };
        let total = self.handshake_bytes + PREAMBLE_LEN as u64 + preamble.total_len();
        check_control_size(&preamble, settings)?;
        let limit = settings.max_handshake_bytes;
        Error::check_limit("a handshake's size", total, limit, "ms_max_handshake_bytes")?;
        match self.reader.body()? {
            None => Ok(None),
            Some(Body::Aborted) => Err(Error::protocol("a frame of the handshake was aborted")),
            Some(Body::Complete(frame)) => {
                self.handshake_bytes = total;
                ControlFrame::decode(frame.tag, &frame.head[0]).map(Some)
            }
        }
    }
}

pub(super) fn check_control_size(preamble: &Preamble, settings: &Settings) -> Result<(), Error> {
    let (size, limit) = (preamble.total_len(), settings.max_control_bytes);
    Error::check_limit("a control frame's size", size, limit, "ms_max_control_frame_size")
}
