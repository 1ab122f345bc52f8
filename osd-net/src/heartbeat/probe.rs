//! Keeps a heartbeat session with one peer on one network, and a lane for datagrams beside it.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::auth::datagram::Nonce;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::lane::{self, Lane, Proposal};
use super::ping::{self, Heard, Ping};
use super::responder::Echo;
use super::watch::Via;
use super::{Datagrams, Station, is_misconfiguration};
use crate::note::Note;
use crate::{Connection, EntityAddr, EntityType, Error};

const FIRST_REDIAL: Duration = Duration::from_millis(10);
const SLOWEST_REDIAL: Duration = Duration::from_secs(1);

/// So many in a row may be no more than a ticket that is being renewed.
const BRIEF_REFUSALS: u32 = 10;

/// How often a lane that brings nothing is offered again, unless two rounds take longer.
const OFFER_INTERVAL: Duration = Duration::from_secs(2);

/// What a probe finds.
pub enum Report {
    Reply(Via, Option<Duration>),
    /// The peer has agreed to datagrams.
    Lane,
    /// Why there is no lane.
    NoLane(String),
    /// The session has ended, or could not begin.
    Lost(Error),
}

/// What all of an OSD's pings have in common.
pub struct Pulse {
    pub interval: Duration,
    pub grace: Duration,
    pub len: usize,
    /// How long a session that brings nothing is kept.
    pub patience: Duration,
}

pub struct Probe<'a, R> {
    pub station: &'a Station,
    pub pulse: &'a Pulse,
    /// The pings that are due.
    pub orders: &'a mut mpsc::Receiver<Via>,
    pub report: R,
}

impl<R: Fn(Report) + Sync> Probe<'_, R> {
    /// Dials again whenever the session ends: at once, so that a dead process shows as a refusal.
    pub async fn run(mut self, addr: EntityAddr) -> ! {
        let (mut pause, mut refusals) = (FIRST_REDIAL, 0);
        loop {
            let began = Instant::now();
            if let Some(error) = self.follow(addr).await {
                refusals = if is_misconfiguration(&error) { refusals + 1 } else { 0 };
                (self.report)(Report::Lost(error));
                if refusals > BRIEF_REFUSALS {
                    sleep(self.pulse.patience).await;
                }
            }
            pause = if began.elapsed() > SLOWEST_REDIAL { FIRST_REDIAL } else { pause * 2 };
            pause = pause.min(self.pulse.interval).min(SLOWEST_REDIAL);
            sleep_until(began + pause).await;
        }
    }

    /// Gives `None` for a session that it gave up, because it brought no reply for too long.
    async fn follow(&mut self, addr: EntityAddr) -> Option<Error> {
        let Self { station, pulse, orders, report } = self;
        let (session, mut echoes) = Session::dial(station, addr);
        let connection = &session.connection;
        let request =
            |longest: usize| Ping::request(&station.responder.map.lock(), pulse.len.min(longest));
        let ping = || _ = connection.try_send(ping::message(request(usize::MAX)));
        if let Err(error) = connection.ready().await {
            return Some(error);
        }
        ping();

        let (answers, mut lane) = (watch::Sender::new(Default::default()), None::<Lane>);
        // An offer that has gone out is never given up, since the peer drops its old lane for it.
        let (mut offering, mut offer_at) = (None, Instant::now());
        let datagrams = station.responder.datagrams.as_ref();
        if datagrams.is_some() {
            report(Report::NoLane("the peer has not taken up our offer of datagrams".into()));
        }
        let (mut closed, mut unanswered_since) = (pin!(connection.closed()), Some(Instant::now()));
        let offer_interval = OFFER_INTERVAL.max(2 * pulse.interval);
        loop {
            tokio::select! {
                error = &mut closed => return Some(error),
                Some(via) = orders.recv() => match (via, &mut lane) {
                    (Via::Datagram, Some(lane)) => lane.send(&request(lane.longest())),
                    (Via::Datagram, None) => {}
                    (Via::Session, _) => {
                        if unanswered_since.get_or_insert_with(Instant::now).elapsed() > pulse.patience {
                            return None;
                        }
                        ping();
                    }
                },
                Some(echo) = echoes.recv() => match echo {
                    Echo::Answer { offer, half } => _ = answers.send_replace((offer, half)),
                    Echo::Reply(round_trip) => {
                        unanswered_since = None;
                        report(Report::Reply(Via::Session, round_trip));
                    }
                },
                content = lane::next_on(&mut lane) => {
                    if let Ok(Heard::Reply(round_trip)) = ping::read(&content) {
                        report(Report::Reply(Via::Datagram, round_trip));
                        offer_at = Instant::now() + offer_interval;
                    }
                }
                () = sleep_until(offer_at), if offering.is_none() && datagrams.is_some() => {
                    offering = datagrams.map(|it| Box::pin(offer(it, connection, answers.subscribe())));
                }
                Some(made) = async { Some(offering.as_mut()?.await) } => {
                    match made {
                        Ok(made) => {
                            report(Report::Lane);
                            let made = lane.insert(made);
                            made.send(&request(made.longest()));
                        }
                        Err(why) => report(Report::NoLane(why)),
                    }
                    (offering, offer_at) = (None, Instant::now() + offer_interval);
                }
            }
        }
    }
}

type Answer = (Nonce, (Nonce, Bytes));

/// A peer that knows no datagrams never answers, and so is asked only once.
async fn offer(
    datagrams: &Datagrams,
    session: &Connection,
    mut answers: watch::Receiver<Answer>,
) -> Result<Lane, String> {
    let ours = Proposal::new(datagrams).await.map_err(|error| error.to_string())?;
    let offer = Note::Offer { nonce: ours.nonce, endpoint: ours.describe() };
    session.try_send(offer.encode()).map_err(|error| error.to_string())?;
    let answer = answers.wait_for(|(offer, _)| *offer == ours.nonce).await.map(|it| it.1.clone());
    let half = answer.ok().filter(|(_, endpoint)| !endpoint.is_empty());
    let half = half.ok_or("the peer cannot use RDMA: run `osd-netctl doctor` there")?;
    ours.join(half, session, true).await.map_err(|error| error.to_string())
}

/// A connection whose replies come to us, and that ends when this is dropped.
struct Session<'a> {
    station: &'a Station,
    connection: Connection,
}

impl<'a> Session<'a> {
    fn dial(station: &'a Station, addr: EntityAddr) -> (Self, mpsc::Receiver<Echo>) {
        let connection = station.messenger.connection(EntityType::OSD, addr);
        let (probe, echoes) = mpsc::channel(16);
        station.responder.probes.insert(connection.id(), probe);
        (Self { station, connection }, echoes)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.station.responder.probes.remove(&self.connection.id());
        self.connection.mark_down();
    }
}
