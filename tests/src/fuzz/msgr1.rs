//! The accepting side of msgr1 against a client that sends any bytes at all.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use osd_net::{EntityName, Policy};
use osd_net_msgr::proto::{
    Action, LocalEntity, Registry, Route, ServerHandshake, Settings, SocketAddrs,
};
use osd_net_msgr::wire::codec::Encoder;
use osd_net_msgr::wire::crc32c;
use osd_net_msgr::{Permit, Policies};

use super::Input;

/// The first byte says how much of the handshake is valid. After that, each piece of the input is
/// sent as it is, or as the header of a message with a valid checksum.
pub fn msgr1(bytes: &[u8]) {
    let (mut input, now) = (Input(bytes), Instant::now());
    let local = Arc::new(LocalEntity::new(EntityName::osd(0), Settings::default(), 0, 1));
    let addrs = SocketAddrs {
        local: ([192, 0, 2, 1], 6801).into(),
        remote: ([192, 0, 2, 2], 1).into(),
        starts_on_rdma: false,
    };
    let banner = Encoder::default().put(b"ceph v027").put([0; 136]).finish();
    let (client, protocol_version, auth_none) = (8u32, 24u32, 1u32);
    let connect = Encoder::default()
        .put(u64::MAX)
        .put(client)
        .put(0u64)
        .put(protocol_version)
        .put(auth_none)
        .put([0; 5])
        .finish();

    let mut handshake = ServerHandshake::for_msgr1(&local, addrs, now);
    let valid = usize::from(input.byte() % 3);
    [banner, connect].into_iter().take(valid).for_each(|bytes| handshake.link.feed(bytes));
    let link = loop {
        let Ok(()) = handshake.advance(&local, now) else { return assert!(valid < 2) };
        match handshake.finish() {
            Ok(link) => break link,
            Err(_) if input.0.is_empty() => return assert!(valid < 2),
            Err(unfinished) => handshake = unfinished,
        }
        handshake.link.feed(input.piece());
    };

    let registry = Registry::new(local, Policies::new(Policy::stateless_server()));
    let Route::New(mut session) = registry.route(link, 1, now) else {
        panic!("the registry is empty")
    };
    while !input.0.is_empty() {
        let bytes = if input.byte() % 2 == 0 { input.piece() } else { message_header(&mut input) };
        session.link().into_iter().for_each(|link| link.feed(bytes.clone()));
        loop {
            session.admit(Permit::default());
            match session.poll_action(now) {
                Some(Action::Event(event)) if event.is_final() => return,
                Some(_) => {}
                None => break,
            }
        }
        session.frame_output(now);
    }
}

fn message_header(input: &mut Input<'_>) -> Bytes {
    const TAG_MESSAGE: u8 = 7;
    let header = [(); 49].map(|()| input.byte());
    Encoder::default().put(TAG_MESSAGE).put(header).put(crc32c(0, &header)).finish()
}
