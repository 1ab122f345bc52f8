//! The fuzz targets: one function for each parser of untrusted bytes. A target panics if it finds
//! a bug. `tests/fuzz` runs them under libFuzzer, and the `fuzzed` suite runs them on seeded input.

mod msgr1;
mod pg;
#[allow(unsafe_code, reason = "the peer posts work requests itself")]
mod rdma;
mod session;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use osd_net::cluster::OsdMap;
use osd_net::internals::apply_incremental;
use osd_net::osd::{OsdOp, OsdOpReply, Output, Stat};
use osd_net::{AdminSocket, Config, EntityAddr, Message, Network};
use osd_net_msgr::auth::Credentials;
use osd_net_msgr::wire::FrameReader;
use osd_net_msgr::wire::banner::Banner;
use osd_net_msgr::wire::compression::Algorithm;
use osd_net_msgr::wire::control::ControlFrame;
use osd_net_msgr::wire::frame::{Preamble, Revision};

pub use self::msgr1::msgr1;
pub use self::pg::{pack_pg_message, pg_messages};
pub use self::rdma::{rdma_peer, run_rdma_peer};
pub use self::session::session;
use crate::keys::{self, AES_KEY, AES256K_KEY};

/// Splits a target's input into values. Past the end it gives zeros and empty pieces, so that every
/// input is usable.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap()
    }

    fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    fn word(&mut self) -> u32 {
        u32::from_le_bytes([(); 4].map(|()| self.byte()))
    }

    /// Takes a length of one byte, and then that many bytes.
    fn piece(&mut self) -> Bytes {
        let len = self.byte();
        Bytes::copy_from_slice(self.take(len.into()))
    }
}

/// Parses the input as a banner, as a control frame's body, as compressed data, and as a frame
/// whose preamble has a valid CRC and arbitrary lengths.
pub fn frames(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (tag, step) = (input.byte(), usize::from(input.byte()) + 1);
    let rest = Bytes::copy_from_slice(input.0);
    let _ = (rest.first_chunk().map(Banner::body_len), Banner::from_body(&rest));
    if let Ok(control) = ControlFrame::decode(tag, &rest) {
        let (tag, body) = control.encode();
        assert_eq!(ControlFrame::decode(tag, &body).unwrap(), control);
    }

    let _ = Algorithm::ALL[usize::from(tag % 4)].0.decompress(&rest, &mut (1 << 20));

    let mut reader = FrameReader::default();
    reader.revision = if step % 2 == 0 { Revision::V20 } else { Revision::V21 };
    reader.feed(
        Preamble { tag, lengths: [(); 4].map(|()| input.word()), compressed: false }
            .to_bytes()
            .to_vec()
            .into(),
    );
    for piece in input.0.chunks(step) {
        reader.feed(Bytes::copy_from_slice(piece));
        while let Ok(Some(_)) = reader.preamble()
            && let Ok(Some(_)) = reader.body()
        {}
        let _ = (reader.bytes_before_data(), reader.destination());
    }
}

/// Decodes the input as an `MOSDOp` and as an `MOSDOpReply`. A request that decodes must survive
/// being encoded again, and so must its reply.
pub fn osd_messages(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (data, front) = (input.piece(), Bytes::copy_from_slice(input.0));
    let message = |kind| {
        let mut message = Message::new(kind).with_front(front.clone()).with_data(data.clone());
        message.version = 8;
        message
    };
    let _ = osd_net::osd::Listing::decode(data.clone().into());
    let _ = osd_net::osd::Backoff::decode(&message(osd_net::osd::Backoff::KIND));
    let _ = (OsdOpReply::decode(message(OsdOpReply::KIND)), Stat::decode(data.clone().into()));
    if let Ok(request) = OsdOp::decode(message(OsdOp::KIND)) {
        let reply = OsdOpReply::performing(&request, |_| Ok(Output::data("out")));
        assert_eq!(OsdOpReply::decode(reply.clone().encode()), Ok(reply));
        let again = OsdOp::decode(request.clone().encode()).unwrap();
        assert!(again.operations().eq(request.operations()));
        assert_eq!(again.encode(), request.encode());
    }
}

/// Parses the input as a ceph.conf, as a keyring, and as the value of the option that its first
/// byte selects.
pub fn config_file(bytes: &[u8]) {
    thread_local!(static FILE: tempfile::NamedTempFile = tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    let mut input = Input(bytes);
    let name = Config::options()[usize::from(input.byte()) % Config::options().len()].name;
    let (mut config, text) = (Config::new(), String::from_utf8_lossy(input.0));
    let _ = (config.set(name, &text), text.parse::<EntityAddr>());
    FILE.with(|file| {
        std::fs::write(file, [name.as_bytes(), b" = ", input.0].concat()).unwrap();
        let _ = config.read_file(file, "osd.0");
        std::fs::write(file, [b"[client.admin]\nkey = ", input.0].concat()).unwrap();
        osd_net::internals::read_keyring(
            &Config::new().with("keyring", file.path().to_str().unwrap()).unwrap(),
        );
    });
    Config::new().set(name, &config.get(name).unwrap()).unwrap();
}

/// Feeds the input to the cephx parsers, under either type of key, and reads it as a frame in
/// secure mode.
pub fn encrypted(bytes: &[u8]) {
    static CREDENTIALS: LazyLock<[Arc<Credentials>; 2]> =
        LazyLock::new(|| [AES_KEY, AES256K_KEY].map(|key| keys::credentials("osd.0", key)));
    let mut input = Input(bytes);
    let (choice, outer) = (input.byte(), input.piece());
    osd_net_msgr::auth::fuzzing::exchange(&CREDENTIALS[usize::from(choice % 2)], &outer, input.0)
        .unwrap();
    let lengths =
        [(); 4].map(|()| if choice & 2 == 0 { input.byte().into() } else { input.word() });
    let _ = osd_net_msgr::wire::read_encrypted(
        Preamble { tag: 17, lengths, compressed: choice & 4 != 0 },
        input.0,
    );
}

/// Decodes the input as each message that monitors and other OSDs send, and as a capability string.
pub fn cluster_messages(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (kind, rest) = (
        [2, 4, 18, 41, 51, 62, 70, 130, 131, 0x704][usize::from(input.byte() % 10)],
        Bytes::copy_from_slice(input.0),
    );
    osd_net::internals::decode_daemon_message(Message::new(kind).with_front(rest.clone()));

    osd_net::internals::capabilities_allow_stat(&String::from_utf8_lossy(&rest));
}

/// Decodes the input as a whole OSD map, followed by incremental ones. Returns the last good map.
pub fn osd_maps(bytes: &[u8]) -> Option<OsdMap> {
    let mut input = Input(bytes);
    let mut next_map = || {
        // A versioned structure has two bytes of versions, and then the length of its body.
        let len = Input(input.0.get(2..).unwrap_or_default()).word();
        Bytes::copy_from_slice(input.take(6 + len as usize))
    };
    let mut map = OsdMap::decode(&next_map()).ok()?;
    while let Ok(next) = apply_incremental(map.clone(), &next_map()) {
        map = next;
    }
    Some(map)
}

/// Sends the input to an admin socket, and checks that the reply is JSON.
pub fn admin_request(bytes: &[u8]) {
    static SOCKET: LazyLock<(std::path::PathBuf, AdminSocket)> = LazyLock::new(|| {
        let path = std::env::temp_dir().join(format!("osd-net-fuzz.{}.asok", std::process::id()));
        let socket = AdminSocket::start(&path, &Network::new(&Config::new()).unwrap()).unwrap();
        (path, socket)
    });
    let mut stream = UnixStream::connect(&SOCKET.0).unwrap();
    // The write may fail, since the socket can answer and close before it has read everything.
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut len = [0; 4];
    stream.read_exact(&mut len).unwrap();
    serde_json::from_reader::<_, serde_json::Value>(std::io::BufReader::new(
        stream.take(u32::from_be_bytes(len).into()),
    ))
    .unwrap();
}

/// Reads the input as a mesh's list of hosts and as its messages, and renders the results among them. It also
/// reads it as the figures of a host that takes part in a benchmark.
/// No text of a peer may control a terminal, or become an element of the page.
pub fn mesh(bytes: &[u8]) {
    let _ = osd_net_tools::bench::read_crew_input(bytes);
    let [text, page] = osd_net_tools::bench::read_mesh_input(bytes);
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    assert!(!page.contains("<script"), "{page}");
}
