//! Keeps a session with one of the monitors, as Ceph's `MonClient` does.
//!
//! [`MonSession::run`] alternates between two states:
//!
//! | State | What happens | Next state |
//! | --- | --- | --- |
//! | Hunting | It connects to the monitors one after another, in random order. Authenticating fetches all tickets. | In session, once a monitor accepts |
//! | In session | It subscribes to what its [`Purpose`] needs. An OSD also asks for the rotating keys whenever a monmap arrives. | Hunting, once the session fails or the tickets are due |
//!
//! Everything that it learns is published as a [`MonState`], on which other tasks wait.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use osd_net_msgr::wire::codec::AddrVec;
use osd_net_msgr::{Watched, clock};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::process::config::{LiveConfig, short_hostname};
use crate::process::network::Network;
use crate::rados::mon::{self, Extent, MonMessage};
use crate::rados::{ClusterError, ClusterErrorKind, EncodedOsdMaps, Errno, MonMap, OsdMap, Uuid};
use crate::{Connection, EntityAddr, EntityType, Error, Event, Handler, Message, Messenger};

/// The delay after every monitor has been tried. It is also the shortest time between two renewals
/// of the tickets.
const HUNT_DELAY: Duration = Duration::from_millis(500);

/// How long a session lasts if there are no tickets to renew.
const MAX_SESSION_TIME: Duration = Duration::from_secs(24 * 3600);

/// What a monitor client is for.
pub(crate) enum Purpose {
    /// It only fetches the options that the monitors keep.
    Config,
    /// It follows the OSD map from the current epoch on.
    Client,
    /// It follows every OSD map that the monitors have, their options, and the manager map.
    Osd {
        id: u32,
        /// A monitor takes a booting OSD's public addresses from its session.
        public_addrs: AddrVec,
        /// The map after which to begin. It is empty unless the embedder has stored one.
        first_map: Arc<OsdMap>,
        /// This gets the sessions' events, and the messages that the monitor client has no use for.
        handler: Box<dyn Handler>,
    },
}

impl Purpose {
    pub(super) fn first_map(&self) -> Option<&Arc<OsdMap>> {
        if let Self::Osd { first_map, .. } = self { Some(first_map) } else { None }
    }
}

/// What the monitor client knows at present.
#[derive(Default)]
pub(crate) struct MonState {
    /// The session with a monitor, which is `None` while the client is hunting.
    pub(crate) connection: Option<Connection>,
    mon_map: Option<MonMap>,
    /// The cluster's UUID, which is known once an OSD map is in effect.
    pub(super) fsid: Option<Uuid>,
    /// The oldest epoch that the monitors still have.
    pub(crate) oldest_epoch: u32,
    /// The active manager's addresses.
    pub(super) manager: AddrVec,
    /// The options that the monitors keep for this entity.
    pub(super) config: Option<BTreeMap<String, String>>,
    has_rotating_keys: bool,
    /// The address and error of the latest monitor that failed. A new session clears it.
    pub(super) last_error: Option<String>,
    /// Whether every monitor refused our key in the latest round of hunting.
    pub(super) auth_refused: bool,
    /// Why these monitors are of no use, if that is certain.
    pub(super) refusal: Option<ClusterError>,
}

/// One message of maps, with the session of the monitor that has sent it. A peer's maps have none.
pub(super) type ReceivedMaps = (Option<Connection>, EncodedOsdMaps);

/// The state of a monitor client. It is also the handler of its own messenger.
pub(super) struct MonSession {
    pub(super) purpose: Purpose,
    pub(super) state: Watched<MonState>,
    /// The commands that wait for an `MMonCommandAck`, by transaction id.
    pub(super) pending_commands: Mutex<HashMap<u64, oneshot::Sender<Result<Bytes, ClusterError>>>>,
    pub(super) credentials: Option<Arc<Credentials>>,
    /// The epoch from which a new session asks for OSD maps.
    pub(super) next_epoch: AtomicU32,
    pub(super) map_queue: mpsc::Sender<ReceivedMaps>,
    config: Arc<LiveConfig>,
}

impl MonSession {
    pub(super) fn new(
        network: &Network,
        purpose: Purpose,
        map_queue: mpsc::Sender<ReceivedMaps>,
    ) -> Self {
        Self {
            state: Watched::default(),
            pending_commands: Mutex::default(),
            credentials: network.auth.connect_with.clone(),
            // A monitor does not answer if asked for an epoch that is still to come, so a stored map is asked for again.
            next_epoch: purpose.first_map().map_or(0, |map| map.epoch().max(1)).into(),
            purpose,
            map_queue,
            config: network.live_config.clone(),
        }
    }

    fn osds_handler(&self) -> Option<&dyn Handler> {
        match &self.purpose {
            Purpose::Osd { handler, .. } => Some(&**handler),
            _ => None,
        }
    }

    /// An OSD that uses cephx needs the rotating keys, to verify the tickets that peers present.
    fn needs_rotating_keys(&self) -> bool {
        matches!(self.purpose, Purpose::Osd { .. }) && self.credentials.is_some()
    }

    /// Returns whether everything that the purpose needs has arrived.
    pub(super) fn is_ready(&self, state: &MonState) -> bool {
        match self.purpose {
            Purpose::Config => state.config.is_some(),
            _ => {
                state.mon_map.is_some()
                    && state.fsid.is_some()
                    && (state.has_rotating_keys || !self.needs_rotating_keys())
            }
        }
    }

    /// Keeps a session until the task is aborted. The addresses in `mon_host` are used only until
    /// a monmap has arrived.
    pub(super) async fn run(
        self: Arc<Self>,
        messenger: Arc<dyn Messenger>,
        mon_host: Vec<EntityAddr>,
    ) {
        loop {
            let mut addrs = self.state.read(|state| match &state.mon_map {
                Some(map) if !map.addrs.is_empty() => map.addrs.clone(),
                _ => mon_host.clone(),
            });
            fastrand::shuffle(&mut addrs);
            let (mut all_refused, mut any_refused) = (true, false);
            for addr in addrs {
                let error = self.use_monitor(&*messenger, addr).await;
                tracing::info!("the monitor at {addr}: {error}");
                let is_refusal = matches!(error, Error::Auth(_));
                (all_refused, any_refused) = (all_refused && is_refusal, any_refused || is_refusal);
                self.state.update(|state| state.last_error = Some(format!("{addr}: {error}")));
            }
            if let Some(credentials) = self.credentials.as_deref().filter(|_| any_refused) {
                // An operator may have rotated the key, either in the keyring or with a wrong `rotate-key`.
                if self.config.current().reload_keys(credentials).unwrap_or(false) {
                    continue;
                }
                credentials.try_other_key();
            }
            self.state.update(|state| {
                // At the start, the caller gets this as an error. If the key is revoked later, only
                // the log can tell the operator.
                if all_refused && !state.auth_refused && self.is_ready(state) {
                    let error = state.last_error.as_deref().unwrap_or_default();
                    tracing::warn!("the monitor at {error}");
                }
                state.auth_refused = all_refused;
            });
            tokio::time::sleep(HUNT_DELAY).await;
        }
    }

    /// Stays with one monitor until it fails. When the tickets are due, this reconnects to the same
    /// monitor, because authenticating again renews them all.
    async fn use_monitor(&self, messenger: &dyn Messenger, addr: EntityAddr) -> Error {
        loop {
            let connection = match messenger.connect(EntityType::MON, addr).await {
                Ok(connection) => connection,
                Err(error) => return error,
            };
            if let Err(error) = self.run_session(connection).await {
                return error;
            }
        }
    }

    /// Uses a session until it fails, or returns `Ok` once the tickets are due for renewal.
    async fn run_session(&self, connection: Connection) -> Result<(), Error> {
        let maps: &[_] = match self.purpose {
            Purpose::Config => &["monmap", "config"],
            Purpose::Client => &["monmap"],
            Purpose::Osd { .. } => &["monmap", "config", "mgrmap"],
        };
        let _ = connection.try_send(mon::subscribe(maps, 0, Extent::Continuous, &short_hostname()));
        if !matches!(self.purpose, Purpose::Config) {
            request_osd_maps(
                &connection,
                self.next_epoch.load(Ordering::Relaxed),
                Extent::OneMessage,
            );
        }
        self.state.update(|state| {
            state.connection = Some(connection.clone());
            state.last_error = None;
        });
        let now = clock::now();
        let renew_at = self.credentials.as_ref().and_then(|credentials| credentials.renew_at());
        let renew_at = renew_at.unwrap_or(now + MAX_SESSION_TIME).max(now + HUNT_DELAY);
        let closed = tokio::time::timeout_at(renew_at.into(), connection.closed()).await;
        self.state.update(|state| state.connection = None);
        connection.mark_down();
        closed.map_or(Ok(()), Err)
    }

    /// Ends a session because of something that the monitor sent.
    pub(super) fn fail_session(&self, session: &Connection, error: &Error) {
        tracing::warn!("the monitor at {}: {error}", session.peer_addr());
        session.mark_down();
    }

    fn handle_message(&self, connection: &Connection, message: Message) -> Result<(), Error> {
        match MonMessage::decode(message)? {
            MonMessage::MonMap(map) => {
                if let Some(stored) =
                    self.purpose.first_map().filter(|it| it.epoch() > 0 && it.fsid() != map.fsid)
                {
                    let (ours, theirs) = (stored.fsid(), map.fsid);
                    let why = format!(
                        "the stored OSD map is of cluster {ours}, and the monitors are of {theirs}: check mon_host"
                    );
                    self.state.update(|state| {
                        state.refusal = Some(ClusterErrorKind::Config.because(why))
                    });
                    return Ok(());
                }
                // A monmap arrives in every new session, and also when an operator wipes the
                // rotating keys, so this is the moment to fetch them.
                if self.needs_rotating_keys() {
                    let _ = connection.try_send(mon::rotating_keys_request());
                }
                self.state.update(|state| state.mon_map = Some(map));
            }
            MonMessage::OsdMaps(maps) => {
                let too_fast = |_| Error::Protocol("its maps come faster than they apply".into());
                self.map_queue.try_send((Some(connection.clone()), maps)).map_err(too_fast)?;
            }
            MonMessage::MgrMap(addrs) => self.state.update(|state| state.manager = addrs),
            MonMessage::Config(values) => {
                if matches!(self.purpose, Purpose::Osd { .. })
                    && !self.config.current().options.no_mon_config
                {
                    self.config.set_from_monitors(&values);
                }
                self.state.update(|state| state.config = Some(values));
            }
            MonMessage::AuthReply(reply) => self.handle_rotating_keys(reply)?,
            MonMessage::CommandAck { tid, result, status, output } => {
                self.handle_command_ack(tid, result, &status, output);
            }
            MonMessage::Other(message) => {
                if let Some(handler) = self.osds_handler() {
                    handler.message(connection, message);
                }
            }
        }
        Ok(())
    }

    fn handle_rotating_keys(&self, reply: Result<Bytes, i32>) -> Result<(), Error> {
        if let Some(credentials) = &self.credentials {
            let keys = reply.map_err(|result| {
                Error::Auth(format!("the monitor gives no service keys (error {result})"))
            })?;
            credentials.take_service_keys(&keys)?;
        }
        self.state.update(|state| state.has_rotating_keys = true);
        Ok(())
    }

    fn handle_command_ack(&self, tid: u64, result: i32, status: &[u8], output: Bytes) {
        let Some(waiter) = self.pending_commands.lock().remove(&tid) else { return };
        let _ = waiter.send(if result < 0 {
            let (errno, status) = (Errno(result.saturating_neg()), status.escape_ascii());
            Err(ClusterErrorKind::Command(errno)
                .because(format!("the monitor answers: {errno}: {status}")))
        } else {
            Ok(output)
        });
    }
}

pub(super) fn request_osd_maps(session: &Connection, start: u32, extent: Extent) {
    let _ = session.try_send(mon::subscribe(&["osdmap"], start, extent, &short_hostname()));
}

impl Handler for MonSession {
    fn message(&self, connection: &Connection, message: Message) {
        if let Err(error) = self.handle_message(connection, message) {
            self.fail_session(connection, &error);
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if let Some(handler) = self.osds_handler() {
            handler.event(connection, event);
        }
    }
}
