//! The engine against a peer that sends any frames at all, with sound checksums.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net::{EntityAddr, EntityName, EntityType, Error, Message, Policy};
use osd_net_msgr::engine::{
    Account, Action, Ends, Incoming, Link, Local, Need, Permit, Session, Settings, Verdict,
};
use osd_net_msgr::wire::FrameWriter;
use osd_net_msgr::wire::banner::{Banner, REVISION_1, UPGRADE};
use osd_net_msgr::wire::codec::AddrList;
use osd_net_msgr::wire::control::{Control, Ident, Resume};

use super::Input;

const BANNER: Banner = Banner { supported: REVISION_1 | UPGRADE, required: 0 };

struct Target {
    local: Arc<Local>,
    policy: Policy,
    peer: EntityAddr,
    now: Instant,
    session: Option<Session>,
    /// While there is one, the peer's frames go to it and not to the session.
    incoming: Option<Box<Incoming>>,
}

pub fn session(bytes: &[u8]) {
    let mut input = Input(bytes);
    let policies = [
        Policy::lossless_peer(),
        Policy::stateful_server(),
        Policy::lossless_client(),
        Policy::lossy_client(),
    ];
    let mut local = Local::new(
        EntityName::osd(0),
        Settings { send_queue_bytes: 600, ..Settings::default() },
        0,
        1,
    );
    local.banner = BANNER;
    let (policy, peer) =
        (policies[usize::from(input.byte() % 4)], "192.0.2.2:6800".parse().unwrap());
    let mut target = Target {
        local: Arc::new(local),
        policy,
        peer,
        now: Instant::now(),
        session: None,
        incoming: None,
    };
    while !input.0.is_empty() {
        let step = input.byte();
        target.play(step % 16, &mut input);
        target.advance_incoming();
        target.advance_session(step & 16 == 0);
    }
}

impl Target {
    fn play(&mut self, step: u8, input: &mut Input<'_>) {
        let ends = Ends {
            local: ([192, 0, 2, 1], 6800).into(),
            remote: self.peer.socket(),
            on_fabric: false,
        };
        let addrs = AddrList(vec![self.peer]);
        // Small numbers, which can match, and the largest, which can overflow.
        let mut number = || i64::from(input.byte() as i8) as u64;
        let mut ident = || Ident {
            id: 1,
            global_seq: number(),
            supported: !0,
            required: 0,
            flags: number(),
            cookie: number(),
        };
        match step {
            0 => {
                self.incoming = Some(Incoming::new(&self.local, ends, self.now));
                self.greet(Control::AuthRequest {
                    method: 1,
                    modes: vec![1],
                    payload: Bytes::new(),
                });
            }
            1 => {
                let (local, peer, now) =
                    (self.local.clone(), (EntityType::OSD, self.peer), self.now);
                let session = self
                    .session
                    .get_or_insert_with(|| Session::dial(local, self.policy, peer, 1, now));
                session.flush(now);
                if let Need::Dial(_) = session.need() {
                    session.dialled(ends);
                    self.incoming = None;
                    self.greet(Control::AuthDone { global_id: 0, mode: 1, payload: Bytes::new() });
                }
            }
            2 => self.control(Control::ClientIdent {
                addrs,
                target: Some(ends.local.into()),
                ident: ident(),
            }),
            3 => self.control(Control::ServerIdent { addrs, ident: ident() }),
            4 => {
                // The second cookie is the one that a session seeded with 1 grants.
                let mut rng = fastrand::Rng::with_seed(1);
                let cookies = [rng.u64(1..), rng.u64(1..)];
                let [client_cookie, server_cookie] =
                    cookies.map(|ours| Some(number()).filter(|it| *it != 0).unwrap_or(ours));
                let resume = Resume {
                    client_cookie,
                    server_cookie,
                    global_seq: number(),
                    connect_seq: number(),
                    received: number(),
                };
                self.control(Control::Reconnect { addrs, resume });
            }
            5 => self.now += Duration::from_millis(u64::from(input.byte()).pow(3)),
            6 => self.session.iter_mut().for_each(|it| it.send(Message::new(1), Account::Sent)),
            7 => self.session.iter_mut().for_each(|it| it.link_failed(Error::PeerClosed, self.now)),
            8 => self.session.iter_mut().for_each(|it| it.close(self.now)),
            9 => self.feed(input.piece()),
            10 | 11 => {
                let header =
                    [&number().to_le_bytes()[..], &[0; 20], &number().to_le_bytes(), &[0; 5]]
                        .concat();
                self.frame(17, &header, &input.piece());
            }
            _ => self.frame(input.byte(), &input.piece(), &Bytes::new()),
        }
    }

    fn greet(&mut self, auth: Control) {
        self.feed(BANNER.to_bytes());
        let hello = Control::Hello { entity_type: EntityType::OSD.code(), peer_addr: None };
        [hello, auth, Control::AuthSignature { signature: [0; 32] }]
            .into_iter()
            .for_each(|it| self.control(it));
    }

    fn control(&mut self, control: Control) {
        let (tag, body) = control.encode();
        self.frame(tag, &body, &Bytes::new());
    }

    fn frame(&mut self, tag: u8, first: &[u8], data: &Bytes) {
        let mut writer = FrameWriter::default();
        writer.frame(tag, first, [&Bytes::new(); 2], &data.clone().into());
        self.feed(writer.out.slices().collect::<Vec<_>>().concat().into());
    }

    fn feed(&mut self, bytes: Bytes) {
        let link: Option<&mut Link> = match (&mut self.incoming, &mut self.session) {
            (Some(incoming), _) => Some(&mut incoming.link),
            (_, session) => session.as_mut().and_then(Session::link),
        };
        link.into_iter().for_each(|link| link.feed(bytes.clone()));
    }

    fn advance_incoming(&mut self) {
        let Some(mut incoming) = self.incoming.take() else { return };
        let Ok(()) = incoming.advance(&self.local, self.now) else { return };
        let applicant = match incoming.apply() {
            Ok(applicant) => applicant,
            Err(incoming) => return self.incoming = Some(incoming),
        };
        let verdict = match &mut self.session {
            Some(session) => session.offer(applicant, self.now),
            None => Verdict::Superseded(applicant),
        };
        match verdict {
            Verdict::Answered(incoming) => self.incoming = Some(incoming),
            Verdict::Superseded(applicant) => {
                match Session::accept(self.local.clone(), self.policy, applicant, 1, self.now) {
                    Ok(session) => self.session = Some(session),
                    Err(incoming) => self.incoming = Some(incoming),
                }
            }
            Verdict::Taken | Verdict::Stale => {}
        }
    }

    fn advance_session(&mut self, admits: bool) {
        while let Some(session) = &mut self.session {
            if admits {
                session.admit(Permit::default());
            }
            match session.poll(self.now) {
                Some(Action::Event(event)) if event.is_final() => self.session = None,
                None if !session.flush(self.now) => {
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
