use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;

use super::Settings;
use crate::auth::datagram::LinkSecret;
use crate::auth::{Principal, Proof};
use crate::wire::banner::{self, Banner};
use crate::wire::compression::Algorithm;
use crate::wire::control::Control;
use crate::wire::frame::{PREAMBLE_LEN, Preamble, Revision};
use crate::wire::message;
use crate::wire::secure::Cipher;
use crate::wire::{Body, FrameReader, FrameWriter, Outgoing};
use crate::{EntityType, Error, Mode};

/// The addresses of a link's socket.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// This side.
    pub local: SocketAddr,
    /// The peer's side.
    pub remote: SocketAddr,
    /// Whether the link is on a fabric from its first byte, and so has no move to make.
    pub on_fabric: bool,
}

/// The engine's end of one byte stream. A transport feeds it and drains it.
pub struct Link {
    pub(super) reader: FrameReader,
    pub(super) writer: FrameWriter,
    pub(super) ends: Ends,
    /// What the peer's hello said. It means nothing before that.
    pub(super) peer_type: EntityType,
    banner: Banner,
    /// The banner bits that both sides have.
    agreed: u64,
    /// Set while no message may cross, because one side allows them only on a fabric.
    pub must_upgrade: bool,
    /// All the bytes that were fed.
    pub(super) fed: u64,
    handshake_bytes: u64,
    /// All that was fed and all that was sent, until authentication signs them.
    transcript: Option<Box<[Vec<u8>; 2]>>,
    pub(super) mode: Mode,
    pub(super) secret: LinkSecret,
    /// Who an accepted peer has proved to be.
    pub(super) principal: Option<Arc<Principal>>,
    /// What is reported if the handshake ends before an accepted peer has answered our challenge.
    pub(super) withheld_refusal: Option<Error>,
}

impl Link {
    pub(super) fn new(ends: Ends, mut banner: Banner) -> Self {
        if ends.on_fabric {
            banner.supported &= !banner::UPGRADE;
            banner.required &= !banner::UPGRADE;
        }
        let mut writer = FrameWriter::default();
        writer.out.copy(&banner.to_bytes());
        Self {
            reader: FrameReader::default(),
            writer,
            ends,
            peer_type: EntityType::from_code(0),
            banner,
            agreed: 0,
            must_upgrade: false,
            fed: 0,
            handshake_bytes: 0,
            transcript: Some(Box::new([Vec::new(), banner.to_bytes().to_vec()])),
            mode: Mode::Crc,
            secret: LinkSecret::default(),
            principal: None,
            withheld_refusal: None,
        }
    }

    /// Adds bytes from the peer.
    pub fn feed(&mut self, bytes: Bytes) {
        self.fed += bytes.len() as u64;
        if let Some([fed, _]) = self.transcript.as_deref_mut() {
            fed.extend_from_slice(&bytes);
        }
        self.reader.feed(bytes);
    }

    /// How many bytes were fed.
    pub fn fed(&self) -> u64 {
        self.fed
    }

    /// See [`FrameReader::data_wanted`].
    pub fn data_wanted(&self) -> usize {
        self.reader.data_wanted()
    }

    /// The bytes for the peer.
    pub fn output(&mut self) -> &mut Outgoing {
        &mut self.writer.out
    }

    /// The addresses of its socket.
    pub fn ends(&self) -> Ends {
        self.ends
    }

    /// Whether both sides can move the link to a fabric.
    pub fn can_upgrade(&self) -> bool {
        self.agreed & banner::UPGRADE != 0
    }

    /// Appends a control frame to the output.
    pub fn send(&mut self, control: Control) {
        if let Some([_, sent]) = self.transcript.as_deref_mut() {
            let mut copy = FrameWriter::new(self.writer.revision);
            copy.control(&control);
            copy.out.slices().for_each(|bytes| sent.extend_from_slice(bytes));
        }
        self.writer.control(&control);
    }

    /// Enters the agreed mode, and signs all that we have read. Gives what the peer must sign.
    pub(super) fn conclude_auth(
        &mut self,
        mode: Mode,
        proof: Option<&Proof>,
        dialled: bool,
    ) -> Result<[u8; 32], Error> {
        let [mut read, sent] = *self.transcript.take().unwrap_or_default();
        read.truncate(read.len().saturating_sub(self.reader.unread()));
        (self.mode, self.secret) = (mode, LinkSecret::new(proof));
        if mode == Mode::Secure {
            let [incoming, outgoing] = Cipher::pair(proof.map_or(&[], |it| &it.secret), dialled)?;
            self.reader.secure(incoming);
            self.writer.cipher = Some(Box::new(outgoing));
        }
        // Auth "none" has no key, and signs with zeros.
        let sign = |bytes| proof.map_or([0; 32], |it| it.session_key.sign(bytes));
        self.send(Control::AuthSignature { signature: sign(&read) });
        Ok(sign(&sent))
    }

    pub(super) fn can_compress(&self) -> bool {
        self.agreed & banner::COMPRESSION != 0
    }

    pub(super) fn compress(&mut self, algorithm: Option<Algorithm>, settings: &Settings) {
        let room = settings.max_message_bytes + message::HEADER_LEN as u64;
        self.reader.compression = algorithm.map(|it| (it, [settings.max_control_bytes, room]));
        self.writer.compression = algorithm.map(|it| (it, settings.compress_from_bytes));
    }

    /// The compression that was agreed.
    pub fn compression(&self) -> Option<Algorithm> {
        self.writer.compression.map(|(algorithm, _)| algorithm)
    }

    pub(super) fn agree(&mut self, theirs: Banner) -> Result<(), Error> {
        let ours = self.banner;
        let unmet = (theirs.required & !ours.supported) | (ours.required & !theirs.supported);
        if unmet == banner::UPGRADE {
            let which = if ours.required & unmet != 0 { "this side" } else { "the peer" };
            return Err(Error::Incompatible(format!(
                "{which} has ms_async_rdma_required, and the other offers only TCP: set ms_type \
                 to async+rdma on both"
            )));
        } else if unmet != 0 {
            return Err(Error::Incompatible(format!(
                "msgr2 features {unmet:#x} are required by one side and unknown to the other: \
                 upgrade the older side"
            )));
        }
        self.agreed = ours.supported & theirs.supported;
        self.must_upgrade = (ours.required | theirs.required) & banner::UPGRADE != 0;
        let revision =
            if self.agreed & banner::REVISION_1 != 0 { Revision::V21 } else { Revision::V20 };
        (self.reader.revision, self.writer.revision) = (revision, revision);
        Ok(())
    }

    /// The next frame of the handshake, which has a budget of bytes as a whole.
    pub(super) fn handshake_frame(
        &mut self,
        settings: &Settings,
    ) -> Result<Option<Control>, Error> {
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
                Control::decode(frame.tag, &frame.head[0]).map(Some)
            }
        }
    }
}

pub(super) fn check_control_size(preamble: &Preamble, settings: &Settings) -> Result<(), Error> {
    let (size, limit) = (preamble.total_len(), settings.max_control_bytes);
    Error::check_limit("a control frame's size", size, limit, "ms_max_control_frame_size")
}
