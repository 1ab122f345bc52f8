//! Keeps a session with one of the monitors, as Ceph's `MonClient` does.
//!
//! [`MonClient::run`] alternates between two states:
//!
//! | State | What happens | Next state |
//! | --- | --- | --- |
//! | Hunting | It connects to the monitors one after another, in random order. Authenticating fetches all tickets. | In session, once a monitor accepts |
//! | In session | It subscribes to the monmap and the osdmap. A daemon also asks for the rotating keys whenever a monmap arrives. | Hunting, once the session fails or the tickets are due |
//!
//! Everything that it learns is published as a [`MonState`], on which other tasks wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::messages::mon::{self, MonMessage};
use crate::messages::{ClusterError, Errno, MonMap, OsdMap};
use crate::{Connection, EntityAddr, EntityType, Error, Handler, Message, Messenger};

/// The delay after every monitor has been tried. It is also the shortest time between two renewals
/// of the tickets.
const HUNT_DELAY: Duration = Duration::from_millis(500);

/// How long a session lasts if there are no tickets to renew.
const MAX_SESSION_TIME: Duration = Duration::from_secs(24 * 3600);

/// What the monitor client knows at present.
#[derive(Default)]
pub(super) struct MonState {
    /// The session with a monitor, which is `None` while the client is hunting.
    pub(super) connection: Option<Connection>,
    pub(super) mon_map: Option<MonMap>,
    pub(super) osd_map: Option<Arc<OsdMap>>,
    pub(super) has_rotating_keys: bool,
    /// The address and error of the latest monitor that failed. A new session clears it.
    pub(super) last_error: Option<String>,
    /// Whether every monitor refused our key in the latest round of hunting.
    pub(super) auth_refused: bool,
}

/// The monitor client. It is also the handler of its own messenger.
pub(super) struct MonClient {
    pub(super) state: watch::Sender<MonState>,
    /// The commands that wait for an `MMonCommandAck`, by transaction id.
    pub(super) pending_commands: Mutex<HashMap<u64, oneshot::Sender<Result<Bytes, ClusterError>>>>,
    pub(super) credentials: Option<Arc<Credentials>>,
    /// A daemon that uses cephx needs the rotating keys, to verify the tickets that peers present.
    pub(super) needs_rotating_keys: bool,
}

impl MonClient {
    pub(super) fn new(credentials: Option<Arc<Credentials>>, is_daemon: bool) -> Self {
        Self {
            state: watch::Sender::default(),
            pending_commands: Mutex::default(),
            needs_rotating_keys: is_daemon && credentials.is_some(),
            credentials,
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
            let mut addrs = match &self.state.borrow().mon_map {
                Some(map) if !map.addrs.is_empty() => map.addrs.clone(),
                _ => mon_host.clone(),
            };
            fastrand::shuffle(&mut addrs);
            let mut all_refused = true;
            for addr in addrs {
                let error = self.use_monitor(&*messenger, addr).await;
                tracing::info!("the monitor at {addr}: {error}");
                all_refused &= matches!(error, Error::Auth(_));
                self.state.send_modify(|state| state.last_error = Some(format!("{addr}: {error}")));
            }
            self.state.send_modify(|state| {
                // At the start, the caller gets this as an error. If the key is revoked later, only
                // the log can tell the operator.
                if all_refused && !state.auth_refused && state.osd_map.is_some() {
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
        let _ = connection.try_send(mon::subscribe(&["monmap", "osdmap"]));
        self.state.send_modify(|state| {
            state.connection = Some(connection.clone());
            state.last_error = None;
        });
        let now = Instant::now();
        let renew_at = self.credentials.as_ref().and_then(|credentials| credentials.renew_at());
        let renew_at = renew_at.unwrap_or(now + MAX_SESSION_TIME).max(now + HUNT_DELAY);
        let closed = tokio::time::timeout_at(renew_at.into(), connection.closed()).await;
        self.state.send_modify(|state| state.connection = None);
        connection.mark_down();
        closed.map_or(Ok(()), Err)
    }

    /// Waits until `find` gives a value for the state. The caller must set a deadline.
    pub(super) async fn wait_for<T>(&self, find: impl Fn(&MonState) -> Option<T>) -> T {
        let mut state = self.state.subscribe();
        loop {
            if let Some(found) = find(&state.borrow_and_update()) {
                return found;
            }
            // This cannot fail, since `self` holds the sender.
            let _ = state.changed().await;
        }
    }

    pub(super) fn subscribe(&self) -> MonSubscription {
        MonSubscription(self.state.subscribe())
    }

    fn handle_message(&self, connection: &Connection, message: Message) -> Result<(), Error> {
        let message = MonMessage::decode(message)?;
        let our_epoch = self.state.borrow().osd_map.as_ref().map_or(0, |map| map.epoch());
        match message {
            MonMessage::MonMap(map) => {
                // A monmap arrives in every new session, and also when an operator wipes the
                // rotating keys, so this is the moment to fetch them.
                if self.needs_rotating_keys {
                    let _ = connection.try_send(mon::rotating_keys_request());
                }
                self.state.send_modify(|state| state.mon_map = Some(map));
            }
            MonMessage::FullOsdMap(map) if map.epoch() > our_epoch => {
                self.state.send_modify(|state| state.osd_map = Some(Arc::new(map)));
            }
            // To apply an incremental map we would have to decode all of it. Subscribing again
            // makes the monitor send the full map instead.
            MonMessage::IncrementalOsdMap(epoch) if epoch > our_epoch => {
                let _ = connection.try_send(mon::subscribe(&["osdmap"]));
            }
            MonMessage::AuthReply(reply) => self.handle_rotating_keys(reply)?,
            MonMessage::CommandAck { tid, result, status, output } => {
                self.handle_command_ack(tid, result, &status, output);
            }
            _ => {}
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
        self.state.send_modify(|state| state.has_rotating_keys = true);
        Ok(())
    }

    fn handle_command_ack(&self, tid: u64, result: i32, status: &[u8], output: Bytes) {
        let Some(waiter) = self.pending_commands.lock().remove(&tid) else { return };
        let _ = waiter.send(if result < 0 {
            let (errno, status) = (Errno(result.saturating_neg()), status.escape_ascii());
            Err(ClusterError(format!("the monitor answers: {errno}: {status}")))
        } else {
            Ok(output)
        });
    }
}

impl Handler for MonClient {
    fn message(&self, connection: &Connection, message: Message) {
        if let Err(error) = self.handle_message(connection, message) {
            tracing::warn!("the monitor at {}: {error}", connection.peer_addr());
            connection.mark_down();
        }
    }
}

/// Follows the OSD map and the monitor session, without keeping the monitor client alive.
pub(crate) struct MonSubscription(watch::Receiver<MonState>);

impl MonSubscription {
    /// Returns the newest OSD map, or `None` if none has arrived.
    pub(crate) fn osd_map(&self) -> Option<Arc<OsdMap>> {
        self.0.borrow().osd_map.clone()
    }

    /// Returns the newest OSD map and the present session, and marks both as seen.
    pub(crate) fn latest(&mut self) -> (Arc<OsdMap>, Option<Connection>) {
        let state = self.0.borrow_and_update();
        (state.osd_map.clone().unwrap_or_default(), state.connection.clone())
    }

    /// Waits for a change since [`latest`](Self::latest). Once the monitor client has been dropped,
    /// this waits for ever.
    pub(crate) async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
