//! Authentication, secure mode and compression between daemons that share a keyring.

use std::net::{TcpListener, TcpStream};

use bytes::Bytes;
use osd_net::{Counter, EntityAddr, EntityType, Error, Event, Message, Mode, Policy};
use osd_net_msgr::auth::AuthConfig;
use osd_net_msgr::proto::Settings;
use osd_net_msgr::wire::banner::REVISION_1;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use osd_net_msgr::wire::compression::Algorithm;
use osd_net_msgr::wire::control::ControlFrame;
use osd_net_tests::daemon::{Daemon, command, fails};
use osd_net_tests::keys::{self, AES_KEY, AES256K_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::finish;
use osd_net_tests::numbered::{message, send, stream};
use osd_net_tests::proxy::{Damage, Fault, Proxy};
use osd_net_tests::raw_peer::RawPeer;
use osd_net_tests::rig::{NodeBuilder, Rig};
use osd_net_tests::wait::until;

const ENTITIES: [[&str; 3]; 5] = [
    ["osd.0", AES_KEY, ""],
    ["client.admin", AES_KEY, "allow *"],
    ["client.new", AES256K_KEY, "allow rw"],
    ["client.reader", AES_KEY, "allow r"],
    ["client.odd", AES_KEY, "allow wr"],
];

#[test]
fn either_key_type_verifies_in_either_mode_and_on_any_address() {
    let file = keyring(&ENTITIES);
    let flag = format!("--keyring {}", file.path().display());
    let mut daemon = Daemon::start(&format!("{flag} --public-addr 0.0.0.0"));
    daemon.addr = format!("127.0.0.1:{}", daemon.addr.socket().port()).parse().unwrap();
    for (name, mode) in
        ["admin", "new"].into_iter().flat_map(|name| [(name, "crc"), (name, "secure")])
    {
        let report = daemon.bench(&format!(
            "{flag} --name client.{name} --ms-client-mode {mode} --verify --ops 50 --size 300K"
        ));
        assert_eq!(report["mode"], mode);
    }
}

#[test]
fn each_refusal_gives_its_reason_and_no_key_is_ever_shown() {
    let (ours, wrong) = (
        keyring(&ENTITIES),
        keyring(&[["client.admin", OTHER_KEY, "allow *"], ["client.x", AES_KEY, ""]]),
    );
    let [ours, wrong] = [&ours, &wrong].map(|file| format!("--keyring {}", file.path().display()));
    let daemon = Daemon::start(&format!("{ours} --ms-service-mode secure --debug-ms 20"));
    for (flags, client_error, logged) in [
        (String::new(), "the peer demands a key", ""),
        (
            wrong.clone(),
            "refuses our key",
            "its key for client.admin is not the one in our keyring",
        ),
        (format!("{wrong} --name client.x"), "refuses our key", "its name is not in our keyring"),
        (format!("{wrong} --name client.y"), "has no key for client.y", ""),
        (format!("{ours} --ms-client-mode crc"), "allows none of our modes", ""),
        (format!("{ours} --name client.reader"), "does not permit it", ""),
        (
            format!("{ours} --name client.odd"),
            "does not permit it",
            "cannot interpret \"allow wr\"",
        ),
    ] {
        fails("bench-osd", &format!("--addr {} --ops 1 {flags}", daemon.addr), 1, client_error);
        until("the line is logged", || daemon.log().contains(logged));
    }
    let shown = format!("{}{}", daemon.log(), daemon.admin("config show"));
    assert!([AES_KEY, AES256K_KEY].iter().all(|key| !shown.contains(&key[16..30])));

    let damaged = keyring(&[["osd.0", &AES_KEY[..32], ""]]);
    let printed =
        finish(&mut command("osd-netd", &format!("--keyring {}", damaged.path().display()))).stderr;
    let printed = String::from_utf8(printed).unwrap();
    assert!(
        printed.contains(":2: the key of osd.0 cannot be read")
            && !printed.contains(&AES_KEY[16..30]),
        "{printed}"
    );
}

#[test]
fn nothing_is_silently_downgraded() {
    let (file, keyless) = (keyring(&ENTITIES), Daemon::start(""));
    let target = format!("--addr {} --ops 1", keyless.addr);
    fails(
        "bench-osd",
        &format!("{target} --keyring {}", file.path().display()),
        1,
        "the peer has no keys",
    );
    fails("osd-netd", "--auth-service-required cephX", 2, "expected cephx, none or both");
    fails(
        "bench-osd",
        &format!("{target} --ms-client-mode secure"),
        1,
        "secure mode needs a keyring",
    );
}

/// Sends an AUTH_REQUEST, and returns the answer. Method 1 is "none", and 2 is cephx.
fn answer_to_auth_request(
    addr: EntityAddr,
    kind: EntityType,
    method: u32,
    payload: Bytes,
) -> ControlFrame {
    let mut peer =
        RawPeer::exchange_hellos(TcpStream::connect(addr.socket()).unwrap(), kind, REVISION_1);
    peer.send(ControlFrame::AuthRequest { method, modes: vec![1], payload });
    peer.control()
}

/// Makes the messenger connect with the credentials of `name`, whatever its own name is.
fn with_key_of<'a>(builder: NodeBuilder<'a>, name: &str, key: &str) -> NodeBuilder<'a> {
    builder.set(|it| it.auth.connect_with = Some(keys::credentials(name, key)))
}

/// An answer that depended on the padding would be a CBC padding oracle.
#[test]
fn the_answer_to_a_recorded_authorizer_does_not_depend_on_its_padding() {
    let (listener, rig) = (TcpListener::bind("127.0.0.1:0").unwrap(), Rig::posix("127.0.0.1"));
    let client = with_key_of(rig.client(), "client.7", AES_KEY).start();
    let _connecting = client.connection(EntityType::OSD, listener.local_addr().unwrap().into());
    let mut recorder =
        RawPeer::exchange_hellos(listener.accept().unwrap().0, EntityType::OSD, REVISION_1);
    let ControlFrame::AuthRequest { payload, .. } = recorder.control() else {
        panic!("no request")
    };
    let (start, (ticket, proof)): ([u8; 22], (Bytes, Bytes)) =
        Decoder::new(&payload).get().unwrap();

    let file = keyring(&[["osd.0", OTHER_KEY, ""], ["client.7", AES_KEY, "allow *"]]);
    let daemon = Daemon::start(&format!("--keyring {}", file.path().display()));
    // One of these 256 bytes makes the padding valid.
    for (last, part) in (0..=u8::MAX).flat_map(|last| [(last, 0), (last, 1)]) {
        let mut parts = [ticket.clone(), proof.clone()];
        parts[part] = [&parts[part][..], &[0; 15], &[last], &ticket[48..64]].concat().into();
        let payload = Encoder::default().put(start).put(&parts[0]).put(&parts[1]).finish();
        let answer = answer_to_auth_request(daemon.addr, EntityType::CLIENT, 2, payload);
        assert!(
            matches!(&answer, ControlFrame::AuthReplyMore { payload } if payload.len() == 32),
            "byte {last} after part {part}: {answer:?}"
        );
    }

    let cut = Encoder::default().put(start).put(ticket.slice(..32)).put(&proof).finish();
    let answer = answer_to_auth_request(daemon.addr, EntityType::CLIENT, 2, cut);
    assert!(matches!(answer, ControlFrame::AuthReplyMore { .. }), "{answer:?}");
    until("only the log says why", || daemon.log().contains("its ticket has been changed"));

    // A valid ticket whose challenge goes unanswered is counted as a failure, like a damaged one.
    answer_to_auth_request(daemon.addr, EntityType::CLIENT, 2, payload);
    until("each failure is counted", || daemon.count("msgr_auth_failures") == 514);
}

#[test]
fn every_messenger_chooses_the_methods_by_the_type_of_the_peer() {
    let file = keyring(&ENTITIES);
    for (cluster, service) in [("cephx", "cephx,none"), ("none", "cephx")] {
        let daemon = Daemon::start(&format!(
            "--keyring {} --auth-cluster-required {cluster} --auth-service-required {service}",
            file.path().display()
        ));
        let dump = daemon.admin("messenger dump");
        assert_eq!(dump["messengers"].as_array().unwrap().len(), 4);
        for messenger in dump["messengers"].as_array().unwrap() {
            let addr = messenger["addr"].as_str().unwrap().parse().unwrap();
            for kind in [0, 1, 2, 4, 8, 16, 32].map(EntityType::from_code) {
                let allowed = if kind == EntityType::CLIENT { service } else { cluster };
                let answer = answer_to_auth_request(addr, kind, 1, Bytes::new());
                let is_admitted = matches!(answer, ControlFrame::AuthDone { .. });
                assert_eq!(is_admitted, allowed.contains("none"), "{kind} at {messenger}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_key_of_an_osd_opens_a_session_in_its_name() {
    let rig = Rig::posix("127.0.0.1").with_auth(keys::secure);
    let server = rig.osd(0).listen().await;
    for (name, refusals) in [("client.7", 1), ("osd.3", 2)] {
        let impostor = with_key_of(rig.osd(7), name, AES256K_KEY).start();
        assert!(impostor.connect(EntityType::OSD, server.addr()).await.is_err(), "{name}");
        until("the counter has risen", || server.count(Counter::AuthFailures) == refusals);
    }
    assert_eq!(server.count(Counter::Sessions), 0);
    rig.connect(&rig.osd(7).start(), &server).await;
    rig.connect(&with_key_of(rig.client(), "osd.3", AES256K_KEY).start(), &server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_that_claims_the_address_of_an_osd_gets_none_of_its_messages() {
    let rig = Rig::posix("127.0.0.1").with_auth(keys::secure);
    let lossless = |id| rig.osd(id).policy(Policy::lossless_peer());
    let (us, osd) = (lossless(0).listen().await, lossless(1).listen().await);

    let client = rig.client().with_my_addr(osd.addr()).start();
    rig.connect(&client, &us).await;
    let connection = rig.connect(&us, &osd).await;
    assert_eq!(connection.peer_name(), Some(osd.name()));

    let other_osd = rig.osd(2).with_my_addr(osd.addr()).start();
    assert!(other_osd.connect(EntityType::OSD, us.addr()).await.is_err());
    stream(&connection, &osd, 0..1, |_| 100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_tampered_byte_of_a_secure_link_gets_through() {
    let rig = Rig::posix("127.0.0.1").with_auth(keys::secure);
    for after in (0..).step_by(7) {
        let short_handshake =
            |it: &mut Settings| it.handshake_timeout = std::time::Duration::from_secs(2);
        let (client, server) =
            (rig.client().set(short_handshake).start(), rig.osd(0).listen().await);
        let proxy = Proxy::start(
            server.addr(),
            [Fault { towards_server: true, after, damage: Damage::Corrupt }],
        )
        .await;
        let connection = client.connection(EntityType::OSD, proxy.addr);
        let _ = connection.try_send(message(0, 100));
        let ended = tokio::select! {
            _ = connection.closed() => true,
            () = async { while !matches!(server.next().await, osd_net::Received::Message(..)) {} } => false,
        };
        if proxy.faults_injected() == 0 {
            return assert!(!ended && after > 900, "the exchange has only {after} bytes");
        }
        assert!(ended, "a change to byte {after} went unnoticed");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tampered_frame_closes_the_connection_with_its_own_error() {
    let rig = Rig::posix("127.0.0.1").with_auth(keys::secure);
    let (client, server) = (rig.client().start(), rig.osd(0).listen().await);
    let proxy = Proxy::start(
        server.addr(),
        [Fault { towards_server: true, after: 5000, damage: Damage::Corrupt }],
    )
    .await;
    send(&client.connection(EntityType::OSD, proxy.addr), 0..1, |_| 10_000).await;
    let (connection, event) = server.event(Event::is_final).await;
    assert!(matches!(event, Event::Closed(Error::Tampered)), "{event:?}");
    assert_eq!(
        (connection.mode(), connection.principal().unwrap().name()),
        (Mode::Secure, "client.7".into())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn compressed_messages_are_throttled_and_limited_by_their_true_size() {
    for (rig, (algorithm, name)) in
        [Rig::posix("127.0.0.1"), Rig::posix("127.0.0.1").with_auth(keys::secure)]
            .iter()
            .cycle()
            .zip(Algorithm::ALL)
    {
        let osd = |id| {
            rig.osd(id).set(|it| (it.compression, it.compress_secure) = (vec![algorithm], true))
        };
        let server = osd(0)
            .policy(Policy::stateful_server().throttle(1 << 20, 100))
            .set(|it| it.max_message_bytes = 1 << 20);
        let client = || osd(1).policy(Policy::lossless_client());
        let (_client, to_public_addr, _server) = rig.pair(client(), osd(0)).await;
        assert_eq!(to_public_addr.compression(), None);
        let (_client, connection, server) = rig.pair(client(), server).await;
        assert_eq!(connection.compression(), Some(name));
        stream(&connection, &server, 0..20, |n| n as usize * 1000).await;

        let zeros = |len| Message::new(1).with_data(vec![0; len]);
        let waits = server.count(Counter::ThrottleWaits);
        (0..2).for_each(|_| connection.try_send(zeros(600_000)).unwrap());
        until("the second message waits", || server.count(Counter::ThrottleWaits) > waits);
        for _ in 0..2 {
            assert_eq!(server.message().await.1, zeros(600_000));
        }
        connection.try_send(zeros(2 << 20)).unwrap();
        until("the message is refused", || server.count(Counter::OverLimit) > 0);
        connection.mark_down();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_authenticated_peers_oversized_request_is_delivered_without_its_data() {
    const REQUEST: u16 = 42;
    const LIMIT: usize = 1 << 20;
    let in_crc_mode = |name| AuthConfig {
        client_modes: vec![Mode::Crc],
        service_modes: vec![Mode::Crc],
        ..keys::secure(name)
    };
    let request = |len| Message::new(REQUEST).with_front("front").with_data(vec![7; len]);
    let keyless = Rig::posix("127.0.0.1");
    let with_keys = [in_crc_mode, keys::secure].map(|auth| keyless.clone().with_auth(auth));
    let pair = async |rig: &Rig| {
        let policy = Policy::stateless_server().discard_oversized_data(REQUEST);
        let server = rig.osd(0).policy(policy).set(|it| it.max_message_bytes = LIMIT as u64);
        rig.pair(rig.client(), server).await
    };
    let mut refused = vec![(&keyless, request(LIMIT))];
    for rig in &with_keys {
        let (_client, connection, server) = pair(rig).await;
        for (len, kept) in [(LIMIT - 5, LIMIT - 5), (LIMIT - 4, 0), (40 * LIMIT, 0), (9, 9)] {
            connection.send(request(len)).await.unwrap();
            let (_, message) = server.message().await;
            assert_eq!(message.discarded_len(), len - kept);
            assert_eq!((message.front, message.data), (request(0).front, request(kept).data));
        }
        refused.push((rig, Message::new(REQUEST + 1).with_data(vec![7; LIMIT + 1])));
        refused.push((rig, request(1).with_front(vec![7; LIMIT + 1])));
    }
    for (rig, message) in refused {
        let (_client, connection, server) = pair(rig).await;
        connection.send(message).await.unwrap();
        let (_, event) = server.event(Event::is_final).await;
        assert!(matches!(event, Event::Closed(Error::OverLimit { .. })), "{event:?}");
    }
}

#[test]
fn a_key_or_a_keyfile_serves_without_a_keyring_and_is_never_shown() {
    let (file, keyfile) = (keyring(&ENTITIES), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&keyfile, format!("{AES_KEY}\n")).unwrap();
    let daemon = Daemon::start(&format!(
        "--keyring {} --key {OTHER_KEY} --debug-ms 5",
        file.path().display()
    ));
    for flag in [format!("--key {AES_KEY}"), format!("-K {}", keyfile.path().display())] {
        assert_eq!(
            daemon.bench(&format!("{flag} --ms-client-mode secure --ops 5"))["mode"],
            "secure"
        );
    }
    let wrong =
        format!("--addr {} --keyring {} --key {OTHER_KEY}", daemon.addr, file.path().display());
    fails("bench-osd", &wrong, 1, "key");
    let shown = format!(
        "{} {} {}",
        daemon.admin("config show"),
        daemon.ctl("config get key"),
        daemon.log()
    );
    assert!(shown.contains("(hidden)") && !shown.contains(OTHER_KEY), "{shown}");
}
