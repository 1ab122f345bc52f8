//! Runs the connecting side of the heartbeats to one peer on one interface.
//!
//! A [`Pinger`] sends the pings that the failure detector asks for, and reports what comes back.
//! It decides nothing about the peer. [`Pinger::run`] cycles through three states:
//!
//! | State | What happens | Ends when |
//! | --- | --- | --- |
//! | Connecting | It opens a heartbeat session. | The handshake succeeds or fails. |
//! | Pinging | It sends a first ping, and more on request. On an RDMA network it also offers datagrams, and offers again while they bring no reply. | The session closes, or has brought no reply for too long. |
//! | Backing off | It waits, for longer after each short-lived session. | The delay is over. |

use std::pin::pin;
use std::time::Duration;

use osd_net_msgr::auth::datagram::Nonce;
use osd_net_msgr::proto::Side;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::config::HeartbeatConfig;
use super::detector::PingTransport;
use super::handler::Response;
use super::messenger::HeartbeatMessenger;
use super::ud::{self, UdChannel, UdSetup, UdSource};
use crate::process::config::LiveConfig;
use crate::rados::{ExtensionMessage, OsdPing, UdParams};
use crate::{Connection, EntityAddr, EntityType, Error};

const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// This many rejections in a row are retried promptly, since a ticket may just be under renewal.
const MAX_PROMPT_RETRIES: u32 = 10;

/// How long datagrams may bring no reply before they are offered again. Two heartbeat intervals
/// are allowed if that is longer.
const OFFER_INTERVAL: Duration = Duration::from_secs(2);

/// Returns whether an error needs an operator. Retrying promptly would only fill the peer's log.
pub(crate) fn is_misconfiguration(error: &Error) -> bool {
    matches!(error, Error::Auth(_) | Error::WrongPeer(_) | Error::Incompatible(_))
}

/// What a [`Pinger`] reports to its owner.
pub(crate) enum PingerEvent {
    /// A ping was answered. The round-trip time is `None` if the reply had a bad time stamp.
    Reply(PingTransport, Option<Duration>),
    /// The peer has agreed to datagrams.
    DatagramsReady,
    /// The network is RDMA, but datagrams are not set up, for this reason.
    DatagramsUnavailable(String),
    /// The session has ended, or could not be opened.
    SessionFailed(Error),
}

pub(crate) struct Pinger<'a, F> {
    pub(crate) messenger: &'a HeartbeatMessenger,
    pub(crate) config: &'a LiveConfig,
    /// The pings that the failure detector has asked for.
    pub(crate) requests: &'a mut mpsc::Receiver<PingTransport>,
    pub(crate) on_event: F,
}

impl<F: Fn(PingerEvent) + Sync> Pinger<'_, F> {
    /// Keeps a session with the heartbeat address `addr` until the future is dropped.
    ///
    /// After a session that has lasted, it reconnects at once. A process that has died is then
    /// detected by the refused connection, long before the grace ends.
    pub(crate) async fn run(mut self, addr: EntityAddr) -> ! {
        let mut backoff = INITIAL_BACKOFF;
        let mut rejections = 0;
        loop {
            let (began, config) = (Instant::now(), HeartbeatConfig::new(&self.config.current()));
            if let Some(error) = self.run_session(addr, &config).await {
                rejections = if is_misconfiguration(&error) { rejections + 1 } else { 0 };
                (self.on_event)(PingerEvent::SessionFailed(error));
                if rejections > MAX_PROMPT_RETRIES {
                    sleep(config.session_timeout).await;
                }
            }
            backoff = if began.elapsed() > MAX_BACKOFF { INITIAL_BACKOFF } else { backoff * 2 };
            backoff = backoff.min(config.interval).min(MAX_BACKOFF);
            sleep_until(began + backoff).await;
        }
    }

    /// Opens one session and pings through it. Returns the error that ended it, or `None` if it was
    /// given up because it brought no reply for too long.
    async fn run_session(&mut self, addr: EntityAddr, config: &HeartbeatConfig) -> Option<Error> {
        let Self { messenger, requests, on_event, .. } = self;
        let (session, mut responses) = HeartbeatSession::connect(messenger, addr);
        let connection = &session.connection;
        let liveness = &messenger.handler.liveness;
        let encode_ping = |len| liveness.encode_ping(connection, len);
        let ping_on_session =
            || _ = connection.try_send(OsdPing::message(encode_ping(config.ping_len)));
        let ping_by_datagram = |channel: &mut UdChannel| {
            channel.send(&encode_ping(config.ping_len.min(channel.max_content_len())));
        };

        if let Err(error) = connection.ready().await {
            return Some(error);
        }
        ping_on_session();
        let mut unanswered_since = Some(Instant::now());
        let mut closed = pin!(connection.closed());

        let ud_source = messenger.handler.ud_source.as_ref();
        if ud_source.is_some() {
            let why = "the peer has not taken up our offer of datagrams";
            on_event(PingerEvent::DatagramsUnavailable(why.into()));
        }
        let mut channel = None;
        let ud_answers = watch::Sender::<UdAnswer>::default();
        // An offer that has been sent is never abandoned, because the peer drops its old channel
        // when it accepts the offer.
        let mut pending_offer = None;
        let mut next_offer_at = Instant::now();
        let offer_interval = OFFER_INTERVAL.max(2 * config.interval);
        let mut offer_backoff = offer_interval;

        loop {
            let may_offer = ud_source.is_some() && pending_offer.is_none();
            tokio::select! {
                biased;
                error = &mut closed => return Some(error),

                Some(transport) = requests.recv() => match transport {
                    PingTransport::Datagram => channel.iter_mut().for_each(ping_by_datagram),
                    PingTransport::Session => {
                        let waited = unanswered_since.get_or_insert_with(Instant::now).elapsed();
                        if waited > config.session_timeout {
                            return None;
                        }
                        ping_on_session();
                    }
                },

                Some(response) = responses.recv() => match response {
                    Response::PingReply(round_trip) => {
                        unanswered_since = None;
                        on_event(PingerEvent::Reply(PingTransport::Session, round_trip));
                    }
                    Response::UdAnswer { offer_nonce, params } => {
                        ud_answers.send_replace((offer_nonce, params));
                    }
                },

                front = ud::recv_if_open(&mut channel) => {
                    if let Ok(OsdPing::Reply(reply)) = OsdPing::decode(&front) {
                        messenger.handler.take_reply(connection, &reply);
                        on_event(PingerEvent::Reply(PingTransport::Datagram, reply.round_trip));
                        (next_offer_at, offer_backoff) = (Instant::now() + offer_interval, offer_interval);
                    }
                }

                () = sleep_until(next_offer_at), if may_offer => {
                    pending_offer = ud_source.map(|source| {
                        Box::pin(offer_datagrams(source, connection, ud_answers.subscribe()))
                    });
                }

                Some(outcome) = async { Some(pending_offer.as_mut()?.await) } => {
                    match outcome {
                        Ok(new_channel) => {
                            on_event(PingerEvent::DatagramsReady);
                            ping_by_datagram(channel.insert(new_channel));
                        }
                        Err(why) => on_event(PingerEvent::DatagramsUnavailable(why)),
                    }
                    pending_offer = None;
                    next_offer_at = Instant::now() + offer_backoff;
                    // A new channel ignores the old one's replies. So on a host that is too busy to answer in time,
                    // offers at a fixed rate would never get one through.
                    offer_backoff = (2 * offer_backoff).min(config.grace.max(offer_interval));
                }
            }
        }
    }
}

/// The nonce of the offer that a peer has answered, and the peer's parameters.
type UdAnswer = (Nonce, UdParams);

/// Offers datagrams, and waits for the answer. A peer that does not know the extension never
/// answers, so it gets only one offer in each session.
async fn offer_datagrams(
    source: &UdSource,
    session: &Connection,
    mut answers: watch::Receiver<UdAnswer>,
) -> Result<UdChannel, String> {
    let setup = UdSetup::new(source).await.map_err(|error| error.to_string())?;
    let offer = setup.params();
    let nonce = offer.nonce;
    session
        .try_send(ExtensionMessage::UdOffer(offer).encode())
        .map_err(|error| error.to_string())?;
    let answered = answers.wait_for(|(offer_nonce, _)| *offer_nonce == nonce);
    let peer = answered.await.ok().map(|answer| answer.1.clone());
    let peer = peer.filter(|peer| !peer.endpoint.is_empty());
    let peer = peer.ok_or("the peer cannot use RDMA: run `osd-netctl doctor` there")?;
    setup.finish(peer, session, Side::Connecting).await.map_err(|error| error.to_string())
}

/// A connection that is registered with the handler, so that its responses reach the pinger.
/// Dropping this marks the connection down.
struct HeartbeatSession<'a> {
    messenger: &'a HeartbeatMessenger,
    connection: Connection,
}

impl<'a> HeartbeatSession<'a> {
    fn connect(
        messenger: &'a HeartbeatMessenger,
        addr: EntityAddr,
    ) -> (Self, mpsc::Receiver<Response>) {
        let connection = messenger.messenger.connection(EntityType::OSD, addr);
        let (sender, responses) = mpsc::channel(16);
        messenger.handler.pingers.insert(connection.id(), sender);
        (Self { messenger, connection }, responses)
    }
}

impl Drop for HeartbeatSession<'_> {
    fn drop(&mut self) {
        self.messenger.handler.pingers.remove(&self.connection.id());
        self.connection.mark_down();
    }
}
