//! The task that keeps a session with some monitor: it hunts, fails over, and renews tickets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net_msgr::auth::Credentials;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::maps::MonMap;
use super::messages::{self, News};
use super::{ClusterError, OsdMap};
use crate::osd::Errno;
use crate::{Connection, EntityAddr, EntityType, Error, Handler, Message, Messenger};

/// The pause after every monitor has been tried, and the least between two logins.
const PAUSE: Duration = Duration::from_millis(500);

/// Without tickets there is nothing to renew, but the wait needs some end.
const LONGEST_SESSION: Duration = Duration::from_secs(24 * 3600);

/// What is known of the cluster.
#[derive(Default)]
pub(super) struct View {
    pub connection: Option<Connection>,
    pub monitors: Option<MonMap>,
    pub osds: Option<Arc<OsdMap>>,
    pub has_service_keys: bool,
    /// Why there is no session.
    pub trouble: Option<String>,
    /// Whether every monitor refuses us.
    pub is_hopeless: bool,
}

pub(super) struct Shared {
    pub view: watch::Sender<View>,
    pub awaited: Mutex<HashMap<u64, oneshot::Sender<Result<Bytes, ClusterError>>>>,
    pub credentials: Option<Arc<Credentials>>,
    /// Whether peers will show us tickets, for which we need the rotating keys.
    pub is_service: bool,
}

pub(super) async fn watch(
    shared: Arc<Shared>,
    messenger: Arc<dyn Messenger>,
    seeds: Vec<EntityAddr>,
) {
    loop {
        let known = shared.view.borrow().monitors.clone();
        let mut addrs =
            known.map(|map| map.addrs).filter(|it| !it.is_empty()).unwrap_or_else(|| seeds.clone());
        fastrand::shuffle(&mut addrs);
        let mut all_refuse = true;
        for addr in addrs {
            let error = loop {
                let connection = match messenger.connect(EntityType::MON, addr).await {
                    Ok(connection) => connection,
                    Err(error) => break error,
                };
                // A monitor that serves us well is the first to be asked for new tickets.
                if let Err(error) = shared.hold(connection).await {
                    break error;
                }
            };
            tracing::info!("the monitor at {addr}: {error}");
            all_refuse &= matches!(error, Error::Auth(_));
            shared.view.send_modify(|view| view.trouble = Some(format!("{addr}: {error}")));
        }
        shared.view.send_modify(|view| {
            // At the start the caller is told. Later only the log can say that our key is gone.
            if all_refuse && !view.is_hopeless && view.osds.is_some() {
                tracing::warn!("the monitor at {}", view.trouble.as_deref().unwrap_or_default());
            }
            view.is_hopeless = all_refuse;
        });
        tokio::time::sleep(PAUSE).await;
    }
}

impl Shared {
    /// Uses a session until it ends or the tickets are due. Logging in again renews them all.
    async fn hold(&self, connection: Connection) -> Result<(), Error> {
        let _ = connection.try_send(messages::subscribe(&["monmap", "osdmap"]));
        self.view
            .send_modify(|view| (view.connection, view.trouble) = (Some(connection.clone()), None));
        let (now, due) = (Instant::now(), self.credentials.as_ref().and_then(|it| it.renew_at()));
        let due = due.unwrap_or(now + LONGEST_SESSION).max(now + PAUSE);
        let ended = tokio::time::timeout_at(due.into(), connection.closed()).await;
        self.view.send_modify(|view| view.connection = None);
        connection.mark_down();
        ended.map_or(Ok(()), Err)
    }

    fn take(&self, connection: &Connection, news: News) -> Result<(), Error> {
        let epoch = self.view.borrow().osds.as_ref().map_or(0, |map| map.epoch());
        match news {
            News::Monitors(map) => {
                // This map comes with each login, and also when an operator wipes the keys.
                if self.is_service && self.credentials.is_some() {
                    let _ = connection.try_send(messages::service_keys_request());
                }
                self.view.send_modify(|view| view.monitors = Some(map));
            }
            News::Osds(map) if map.epoch() > epoch => {
                self.view.send_modify(|view| view.osds = Some(Arc::new(map)))
            }
            // Applying changes would need all of the map understood. Fetching it whole does not.
            News::OsdsChanged(newer) if newer > epoch => {
                _ = connection.try_send(messages::subscribe(&["osdmap"]))
            }
            News::ServiceKeys(reply) => {
                let refused = |result| {
                    Error::Auth(format!("the monitor gives no service keys (error {result})"))
                };
                self.credentials
                    .iter()
                    .try_for_each(|it| it.take_service_keys(&reply.clone().map_err(refused)?))?;
                self.view.send_modify(|view| view.has_service_keys = true);
            }
            News::Answer { tid, result, text, data } => {
                let refusal = || {
                    ClusterError(format!(
                        "the monitor answers: {}: {}",
                        Errno(result.saturating_neg()),
                        text.escape_ascii()
                    ))
                };
                let waiter = self.awaited.lock().remove(&tid);
                waiter.into_iter().for_each(|it| {
                    _ = it.send(if result < 0 { Err(refusal()) } else { Ok(data.clone()) })
                });
            }
            _ => {}
        }
        Ok(())
    }
}

impl Handler for Shared {
    fn message(&self, connection: &Connection, message: Message) {
        if let Err(error) =
            News::decode(message).map_err(Error::from).and_then(|news| self.take(connection, news))
        {
            tracing::warn!("the monitor at {}: {error}", connection.peer_addr());
            connection.mark_down();
        }
    }
}
