use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};

use super::watcher::{self, Shared, View};
use super::{ClusterError, OsdMap, messages};
use crate::network::Task;
use crate::{Connection, EntityAddr, EntityName, EntityType, Network};

/// A client of the cluster's monitors. It keeps a session with one of them, keeps the maps
/// current, and renews the tickets that the [`Network`]'s messengers use.
///
/// Clones share the session, which ends with the last of them. A process needs only one.
#[derive(Clone)]
pub struct Monitor {
    pub(super) shared: Arc<Shared>,
    pub(super) network: Network,
    pub(super) timeout: Duration,
    _watcher: Arc<Task>,
}

/// Follows the OSD map and the session, without keeping the session alive.
pub(crate) struct Feed(watch::Receiver<View>);

impl Feed {
    pub fn latest(&mut self) -> (Arc<OsdMap>, Option<Connection>) {
        let view = self.0.borrow_and_update();
        (view.osds.clone().unwrap_or_default(), view.connection.clone())
    }

    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// Where an object belongs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The OSD that serves it, if any does.
    pub primary: Option<u32>,
    /// Its placement group's number in the pool.
    pub group: u32,
    /// The hash of its name.
    pub hash: u32,
    /// The epoch at which this holds.
    pub epoch: u32,
}

impl Monitor {
    /// Logs in as a client to a monitor of `mon_host`, and waits for the maps.
    pub async fn connect(network: &Network) -> Result<Self, ClusterError> {
        Self::start(network, EntityName::client(-1), None).await
    }

    /// A monitor takes an OSD's address from its session, so an OSD's must pose as its own.
    pub(super) async fn start(
        network: &Network,
        name: EntityName,
        addr: Option<EntityAddr>,
    ) -> Result<Self, ClusterError> {
        network
            .auth
            .dial_with
            .iter()
            .chain(&network.auth.accept_with)
            .for_each(|it| it.defer_to_monitors());
        let seeds = network.config.monitors().map_err(ClusterError)?;
        let shared = Arc::new(Shared {
            view: Default::default(),
            awaited: Default::default(),
            credentials: network.auth.dial_with.clone(),
            is_service: name.kind() != EntityType::CLIENT,
        });
        let messenger = network.messenger(name).for_monitors(addr).build(shared.clone());
        let watcher = network.spawn(watcher::watch(shared.clone(), messenger, seeds));
        let (network, timeout) = (network.clone(), network.config.options.client_mount_timeout.0);
        let needs_keys = shared.is_service && shared.credentials.is_some();
        let monitor = Self { shared, network, timeout, _watcher: Arc::new(watcher) };
        let outcome = monitor.wait("a monitor", move |view| match &view.trouble {
            Some(why) if view.is_hopeless => {
                Some(Err(ClusterError(format!("the monitor at {why}"))))
            }
            _ => (view.monitors.is_some()
                && view.osds.is_some()
                && (view.has_service_keys || !needs_keys))
                .then_some(Ok(())),
        });
        outcome.await?.map(|()| monitor)
    }

    /// The name under which this client's messengers must talk to OSDs.
    pub fn client_name(&self) -> EntityName {
        // Without keys nobody checks it, and it only has to differ from other clients'.
        let id = self
            .shared
            .credentials
            .as_ref()
            .map_or_else(|| fastrand::u64(1 << 40..1 << 62), |it| it.global_id());
        EntityName::client(id as i64)
    }

    /// The latest OSD map.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.shared.view.borrow().osds.clone().unwrap_or_default()
    }

    /// Runs a command such as `{"prefix": "status", "format": "json"}`, and gives its output.
    /// If the session is lost or renewed meanwhile it is sent again, so it may run twice.
    pub async fn command(&self, json: &str) -> Result<Bytes, ClusterError> {
        static NEXT_TID: AtomicU64 = AtomicU64::new(1);
        let (shared, tid) = (self.shared.clone(), NEXT_TID.fetch_add(1, Ordering::Relaxed));
        let request = messages::command(self.osd_map().fsid(), json).with_tid(tid);
        let (answer, mut answered) = oneshot::channel();
        shared.awaited.lock().insert(tid, answer);
        let outcome = self.within("the answer to a command", async move {
            loop {
                let connection =
                    look_for(&shared, |view| view.connection.clone().filter(|it| !it.is_closed()))
                        .await;
                let _ = connection.try_send(request.clone());
                tokio::select! {
                    biased;
                    Ok(answer) = &mut answered => return answer,
                    _ = connection.closed() => {}
                }
            }
        });
        let outcome = outcome.await;
        self.shared.awaited.lock().remove(&tid);
        outcome?
    }

    /// Asks where an object of this pool belongs.
    pub async fn locate(&self, pool: &str, object: &str) -> Result<Placement, ClusterError> {
        let command =
            json!({ "prefix": "osd map", "pool": pool, "object": object, "format": "json" });
        let answer: Value =
            serde_json::from_slice(&self.command(&command.to_string()).await?).unwrap_or_default();
        let seed =
            |key: &str| u32::from_str_radix(answer[key].as_str()?.split_once('.')?.1, 16).ok();
        let number = |key: &str| u32::try_from(answer[key].as_u64()?).ok();
        let placement = || {
            Some(Placement {
                primary: number("acting_primary"),
                group: seed("pgid")?,
                hash: seed("raw_pgid")?,
                epoch: number("epoch")?,
            })
        };
        placement()
            .ok_or_else(|| ClusterError("the monitor's answer to `osd map` cannot be read".into()))
    }

    pub(super) async fn wait<T: Send + 'static>(
        &self,
        what: &str,
        find: impl Fn(&View) -> Option<T> + Send + 'static,
    ) -> Result<T, ClusterError> {
        let shared = self.shared.clone();
        self.within(what, async move { look_for(&shared, find).await }).await
    }

    pub(crate) fn feed(&self) -> Feed {
        Feed(self.shared.view.subscribe())
    }

    /// On a worker, since the caller's runtime may have no timers.
    async fn within<T: Send + 'static>(
        &self,
        what: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, ClusterError> {
        let timeout = self.timeout;
        let done = self
            .network
            .workers
            .spawn(async move { tokio::time::timeout(timeout, work).await.ok() });
        done.await.ok().flatten().ok_or_else(|| {
            let trouble = self.shared.view.borrow().trouble.clone();
            let why = trouble.unwrap_or("see the monitors' log".into());
            ClusterError(format!("waited {timeout:?} (client_mount_timeout) for {what}: {why}"))
        })
    }
}

async fn look_for<T>(shared: &Shared, find: impl Fn(&View) -> Option<T>) -> T {
    let mut view = shared.view.subscribe();
    loop {
        if let Some(found) = find(&view.borrow_and_update()) {
            return found;
        }
        // It cannot fail, since `shared` holds the sender.
        let _ = view.changed().await;
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Monitor")
    }
}
