//! The protocol core against a peer that sends any frames at all, with valid checksums.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::{EntityAddr, EntityName, EntityType, Error, Message, Policy};
use osd_net_msgr::proto::{
    AcceptedLink, Action, Link, LinkDecision, LocalEntity, QueueLimit, Registry, Route,
    ServerHandshake, Session, Settings, SocketAddrs, UpgradeAction, UpgradeOutcome, WantedLink,
};
use osd_net_msgr::wire::FrameWriter;
use osd_net_msgr::wire::banner::{Banner, REVISION_1, UPGRADE};
use osd_net_msgr::wire::codec::AddrVec;
use osd_net_msgr::wire::control::{ControlFrame, Ident, Reconnect};
use osd_net_msgr::wire::upgrade::{UpgradeFrame, UpgradeStep};
use osd_net_msgr::{Permit, Policies};

use super::Input;

const BANNER: Banner = Banner { supported: REVISION_1 | UPGRADE, required: 0 };

struct Target {
    local: Arc<LocalEntity>,
    registry: Registry,
    peer: EntityAddr,
    now: Instant,
    session: Option<Session>,
    /// While there is one, the peer's frames go to it and not to the session.
    handshake: Option<Box<ServerHandshake>>,
}

pub fn session(bytes: &[u8]) {
    let mut input = Input(bytes);
    let policies = [
        Policy::lossless_peer(),
        Policy::stateful_server(),
        Policy::lossless_client(),
        Policy::lossy_client(),
    ];
    let mut local = LocalEntity::new(
        EntityName::osd(0),
        Settings { send_queue_bytes: 600, ..Settings::default() },
        0,
        1,
    );
    local.banner = BANNER;
    let (policy, peer) =
        (policies[usize::from(input.byte() % 4)], "192.0.2.2:6800".parse().unwrap());
    let local = Arc::new(local);
    let mut target = Target {
        local: local.clone(),
        registry: Registry::new(local, Policies::new(policy)),
        peer,
        now: Instant::now(),
        session: None,
        handshake: None,
    };
    while !input.0.is_empty() {
        let step = input.byte();
        target.play(step % 16, &mut input);
        target.advance_handshake();
        target.advance_session(step & 16 == 0);
    }
}

impl Target {
    fn play(&mut self, step: u8, input: &mut Input<'_>) {
        let socket = SocketAddrs {
            local: ([192, 0, 2, 1], 6800).into(),
            remote: self.peer.socket(),
            starts_on_rdma: false,
        };
        let addrs = AddrVec::from(self.peer);
        // Small numbers, which can match, and the largest, which can overflow.
        let mut number = || i64::from(input.byte() as i8) as u64;
        let mut ident = || Ident {
            gid: 1,
            global_seq: number(),
            supported: !0,
            required: 0,
            flags: number(),
            cookie: number(),
        };
        match step {
            0 => {
                self.handshake = Some(ServerHandshake::new(&self.local, socket, self.now));
                self.send_handshake(ControlFrame::AuthRequest {
                    method: 1,
                    modes: vec![1],
                    payload: Bytes::new(),
                });
            }
            1 => {
                let (peer, now) = ((EntityType::OSD, self.peer), self.now);
                let session =
                    self.session.get_or_insert_with(|| self.registry.connect(peer, 1, now));
                session.handle_timeout(now);
                if let WantedLink::Connect(_) = session.wanted_link() {
                    session.handle_connected(socket);
                    self.handshake = None;
                    self.send_handshake(ControlFrame::AuthDone {
                        global_id: 0,
                        mode: 1,
                        payload: Bytes::new(),
                    });
                }
            }
            2 => self.control(ControlFrame::ClientIdent {
                addrs,
                target: osd_net::EntityAddr::from(socket.local).into(),
                ident: ident(),
            }),
            3 => self.control(ControlFrame::ServerIdent { addrs, ident: ident() }),
            4 => {
                // The second cookie is the one that a session with the seed 1 grants.
                let mut rng = fastrand::Rng::with_seed(1);
                let cookies = [rng.u64(1..), rng.u64(1..)];
                let [client_cookie, server_cookie] =
                    cookies.map(|ours| Some(number()).filter(|it| *it != 0).unwrap_or(ours));
                let reconnect = Reconnect {
                    client_cookie,
                    server_cookie,
                    global_seq: number(),
                    connect_seq: number(),
                    msg_seq: number(),
                };
                self.control(ControlFrame::SessionReconnect { addrs, reconnect });
            }
            5 => self.now += Duration::from_millis(u64::from(input.byte()).pow(3)),
            6 => self.session.iter_mut().for_each(|it| it.send(Message::new(1), QueueLimit::Send)),
            7 => {
                self.session.iter_mut().for_each(|it| it.handle_fault(Error::PeerClosed, self.now))
            }
            8 => self.session.iter_mut().for_each(|it| it.close(self.now)),
            9 => self.feed(input.piece()),
            10 | 11 => {
                let header =
                    [&number().to_le_bytes()[..], &[0; 20], &number().to_le_bytes(), &[0; 5]]
                        .concat();
                self.frame(17, &header, &input.piece());
            }
            12 => {
                let steps = [
                    UpgradeStep::Offer(Bytes::new()),
                    UpgradeStep::Answer(Bytes::new()),
                    UpgradeStep::Switch,
                    UpgradeStep::Decline(osd_net::RdmaFaultKind::Other.because("")),
                ];
                let choice = input.byte();
                let (attempt, step) =
                    ((choice / 4 % 3).into(), steps[usize::from(choice % 4)].clone());
                self.control(ControlFrame::Upgrade { frame: UpgradeFrame { attempt, step } });
            }
            _ => self.frame(input.byte(), &input.piece(), &Bytes::new()),
        }
    }

    fn send_handshake(&mut self, auth: ControlFrame) {
        self.feed(BANNER.to_bytes());
        let hello = ControlFrame::Hello {
            entity_type: EntityType::OSD.code(),
            peer_addr: Default::default(),
        };
        [hello, auth, ControlFrame::AuthSignature { signature: [0; 32] }]
            .into_iter()
            .for_each(|it| self.control(it));
    }

    fn control(&mut self, control: ControlFrame) {
        let (tag, body) = control.encode();
        self.frame(tag, &body, &Bytes::new());
    }

    fn frame(&mut self, tag: u8, first: &[u8], data: &Bytes) {
        let mut writer = FrameWriter::default();
        writer.frame(tag, first, [&Bytes::new(); 2], &data.clone().into());
        self.feed(writer.out.slices().collect::<Vec<_>>().concat().into());
    }

    fn feed(&mut self, bytes: Bytes) {
        let link: Option<&mut Link> = match (&mut self.handshake, &mut self.session) {
            (Some(handshake), _) => Some(&mut handshake.link),
            (_, session) => session.as_mut().and_then(Session::link),
        };
        link.into_iter().for_each(|link| link.feed(bytes.clone()));
    }

    fn advance_handshake(&mut self) {
        let Some(mut handshake) = self.handshake.take() else { return };
        let Ok(()) = handshake.advance(&self.local, self.now) else { return };
        match handshake.finish() {
            Ok(link) => self.route(link),
            Err(handshake) => self.handshake = Some(handshake),
        }
    }

    /// The registry stays empty, so that the one session gets every link, whatever its address.
    fn route(&mut self, link: AcceptedLink) {
        let decision = match &mut self.session {
            Some(session) => session.handle_accepted_link(link, self.now),
            None => LinkDecision::SessionEnded(link),
        };
        match decision {
            LinkDecision::Rejected(handshake) => self.handshake = Some(handshake),
            LinkDecision::SessionEnded(link) => match self.registry.route(link, 1, self.now) {
                Route::New(session) => self.session = Some(*session),
                Route::Reset(handshake) => self.handshake = Some(handshake),
                Route::Existing(..) | Route::Refused(..) => panic!("the registry is empty"),
            },
            LinkDecision::Taken | LinkDecision::Dropped => {}
        }
    }

    /// Runs the session. The throttle and the steps of an upgrade wait unless `is_prompt`.
    fn advance_session(&mut self, is_prompt: bool) {
        while let Some(session) = &mut self.session {
            if is_prompt {
                session.admit(Permit::default());
            }
            match session.poll_action(self.now) {
                Some(Action::Event(event)) if event.is_final() => self.session = None,
                Some(Action::Upgrade(action)) if is_prompt => {
                    let outcome = match action {
                        UpgradeAction::CreateQp => UpgradeOutcome::Created(Bytes::new()),
                        UpgradeAction::ConnectQp(_) => UpgradeOutcome::Connected,
                        UpgradeAction::Probe(_) => UpgradeOutcome::Probed,
                        _ => continue,
                    };
                    session.handle_upgrade_outcome(outcome, self.now);
                }
                None => {
                    session.frame_output(self.now);
                    if session.handle_timeout(self.now) {
                        continue;
                    }
                    assert!(
                        session.deadline().is_some_and(|at| at > self.now),
                        "it would spin, or wait for ever"
                    );
                    return session
                        .link()
                        .into_iter()
                        .for_each(|link| link.output().advance(usize::MAX));
                }
                _ => {}
            }
        }
    }
}
