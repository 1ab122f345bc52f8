//! [`Monitor`], the public handle of the monitor client.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::discovery::find_monitors;
use super::map_follower::MapFollower;
use super::map_queue::{Input, MapQueue};
use super::mon_client::{MonClient, Purpose};
use super::state::{MonState, MonSubscription};
use crate::messages::{ClusterError, OsdMap, Uuid, mon};
use crate::network::{Network, TaskGuard};
use crate::pgs::News;
use crate::{EntityAddr, EntityName};

/// A client of the cluster's monitors, like Ceph's `MonClient`. It keeps a session with one of
/// them, keeps the maps current, and renews the tickets that the [`Network`]'s messengers use.
///
/// Clones share the session, which ends when the last of them is dropped. A process needs only one
/// monitor client.
#[derive(Clone)]
pub struct Monitor {
    client: Arc<MonClient>,
    network: Network,
    /// The deadline of each wait for the monitors.
    timeout: Duration,
    _session_task: Arc<TaskGuard>,
}

/// Where an object belongs, as `ceph osd map` reports it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The acting primary OSD, if the placement group has one.
    pub primary: Option<u32>,
    /// The placement group's number within its pool.
    pub group: u32,
    /// The hash of the object's name.
    pub hash: u32,
    /// The epoch of the OSD map for which this placement holds.
    pub epoch: u32,
}

impl Monitor {
    /// Authenticates as a client with a monitor of `mon_host` or of DNS, and waits for the monitor map and
    /// the OSD map.
    ///
    /// From this call on, the network's messengers accept only tickets that the monitors issued,
    /// and no longer a key that is merely in the local keyring.
    ///
    /// # Errors
    /// Fails if no monitor can be found, if every monitor refuses the key, or if the maps
    /// have not arrived within `client_mount_timeout`.
    pub async fn connect(network: &Network) -> Result<Self, ClusterError> {
        Self::start(network, find_monitors(network).await?, Purpose::Client, MapQueue::new()).await
    }

    /// Starts a monitor client, and waits for what its purpose needs.
    pub(crate) async fn start(
        network: &Network,
        mon_host: Vec<EntityAddr>,
        purpose: Purpose,
        MapQueue { sender, receiver }: MapQueue,
    ) -> Result<Self, ClusterError> {
        let auth = &network.auth;
        for credentials in auth.connect_with.iter().chain(&auth.accept_with) {
            credentials.defer_to_monitors();
        }
        // A monitor takes a booting OSD's public addresses from its session.
        let (name, my_addrs) = match &purpose {
            Purpose::Osd(osd, ..) => (EntityName::osd(osd.id), Some(osd.addr_vecs[0].clone())),
            // The monitors match an option's mask by an OSD's own place and class in the CRUSH map.
            Purpose::Config => {
                (network.config().osd_id().map_or(EntityName::client(-1), EntityName::osd), None)
            }
            Purpose::Client => (EntityName::client(-1), None),
        };
        let client = Arc::new(MonClient::new(network, purpose, sender));
        let messenger = network.messenger(name).for_monitors(my_addrs).build(client.clone());
        let session = client.clone().run(messenger, mon_host);
        let maps = MapFollower::new(client.clone()).run(receiver);
        let monitor = Self {
            _session_task: Arc::new(network.spawn(async { _ = tokio::join!(session, maps) })),
            client: client.clone(),
            network: network.clone(),
            timeout: network.config().options.client_mount_timeout.0,
        };
        monitor.wait_until_ready().await?;
        monitor.check_fsid().map(|()| monitor)
    }

    /// Refuses a cluster other than the one that the option `fsid` names. Nothing has been sent to it
    /// but subscriptions. A client that only fetches options has no map, and is not checked.
    fn check_fsid(&self) -> Result<(), ClusterError> {
        let Some(text) = &self.network.config().options.fsid else { return Ok(()) };
        let wanted: Uuid =
            text.parse().map_err(|why| ClusterError(format!("fsid cannot be {text:?}: {why}")))?;
        let found = self.osd_map().fsid();
        if found == wanted || [found, wanted].contains(&Uuid::default()) {
            return Ok(());
        }
        Err(ClusterError(format!(
            "the monitors are those of cluster {found}, but fsid is {wanted}: check mon_host and \
             the ceph.conf"
        )))
    }

    /// An OSD reads every map that the monitors have kept, which may take far longer than the time
    /// limit. So the limit begins again whenever it has got further.
    async fn wait_until_ready(&self) -> Result<(), ClusterError> {
        let next_epoch = || self.client.next_epoch.load(Ordering::Relaxed);
        loop {
            let (client, before) = (self.client.clone(), next_epoch());
            let outcome = self.wait_for("a monitor", move |state| match &state.last_error {
                Some(error) if state.auth_refused => {
                    Some(Err(ClusterError(format!("the monitor at {error}"))))
                }
                _ => client.is_ready(state).then_some(Ok(())),
            });
            match outcome.await {
                Err(_) if next_epoch() > before && self.osd_map().epoch() == 0 => {
                    tracing::info!("still reading the OSD maps, now at epoch {}", next_epoch())
                }
                outcome => return outcome?,
            }
        }
    }

    /// Returns the name that this client's messengers must use towards OSDs: `client.` and the
    /// global id that the monitors assigned.
    ///
    /// Without cephx there is no global id, and each call returns a new random name.
    pub fn client_name(&self) -> EntityName {
        let id = match &self.client.credentials {
            Some(credentials) => credentials.global_id(),
            // No OSD checks the name then. It only has to differ from those of other clients.
            None => fastrand::u64(1 << 40..1 << 62),
        };
        EntityName::client(id as i64)
    }

    /// Returns the newest OSD map that has arrived.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.client.state.borrow().view.map.clone()
    }

    /// Waits for an OSD map of at least this epoch, and returns the newest. It has no time limit.
    pub async fn wait_for_epoch(&self, epoch: u32) -> Arc<OsdMap> {
        self.subscribe().wait_for_epoch(epoch).await
    }

    /// Runs a monitor command such as `{"prefix": "status", "format": "json"}`, and returns its
    /// output.
    ///
    /// If the session is lost or renewed before the answer arrives, the command is sent again, so
    /// it may run twice.
    ///
    /// # Errors
    /// Fails if the monitor answers with an error, or not within `client_mount_timeout`.
    pub async fn command(&self, json: &str) -> Result<Bytes, ClusterError> {
        static NEXT_TID: AtomicU64 = AtomicU64::new(1);
        let tid = NEXT_TID.fetch_add(1, Ordering::Relaxed);
        let request = mon::command(self.osd_map().fsid(), json).with_tid(tid);
        let (ack_sender, mut ack) = oneshot::channel();
        self.client.pending_commands.lock().insert(tid, ack_sender);

        let pending = PendingCommand { client: self.client.clone(), tid };
        let send_until_acked = async move {
            let client = &pending.client;
            let open_session = |state: &MonState| {
                state.connection.clone().filter(|connection| !connection.is_closed())
            };
            loop {
                let connection = client.wait_for(open_session).await;
                let _ = connection.try_send(request.clone());
                tokio::select! {
                    biased;
                    Ok(result) = &mut ack => return result,
                    _ = connection.closed() => {}
                }
            }
        };
        self.with_timeout("the answer to a command", send_until_acked).await?
    }

    /// Asks the monitors where an object of this pool belongs, with the command `osd map`.
    ///
    /// # Errors
    /// Fails as [`command`](Self::command) does, for instance if there is no such pool.
    pub async fn locate(&self, pool: &str, object: &str) -> Result<Placement, ClusterError> {
        let command =
            json!({ "prefix": "osd map", "pool": pool, "object": object, "format": "json" });
        let output = self.command(&command.to_string()).await?;
        Placement::from_json(&serde_json::from_slice(&output).unwrap_or_default())
            .ok_or_else(|| ClusterError("the monitor's answer to `osd map` cannot be read".into()))
    }

    /// Gives an OSD's tracker news. A full queue drops it, so the caller must repeat it.
    pub(crate) fn tell_tracker(&self, news: News) {
        let _ = self.client.map_queue.try_send(Input::News(0, news));
    }

    pub(crate) fn network(&self) -> &Network {
        &self.network
    }

    pub(crate) fn subscribe(&self) -> MonSubscription {
        MonSubscription(self.client.state.subscribe())
    }

    /// Waits until `find` gives a value for the client's state. `what` names it in a timeout.
    async fn wait_for<T: Send + 'static>(
        &self,
        what: &str,
        find: impl Fn(&MonState) -> Option<T> + Send + 'static,
    ) -> Result<T, ClusterError> {
        let client = self.client.clone();
        self.with_timeout(what, async move { client.wait_for(find).await }).await
    }

    /// Runs `work` with a deadline. It runs on a worker, since the caller's runtime may have no
    /// timers.
    pub(crate) async fn with_timeout<T: Send + 'static>(
        &self,
        what: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, ClusterError> {
        let timeout = self.timeout;
        let timed = async move { tokio::time::timeout(timeout, work).await.ok() };
        self.network.workers.spawn(timed).await.ok().flatten().ok_or_else(|| {
            let last_error = self.client.state.borrow().last_error.clone();
            let why = last_error.unwrap_or("see the monitors' log".into());
            ClusterError(format!("waited {timeout:?} (client_mount_timeout) for {what}: {why}"))
        })
    }
}

/// Removes a command's waiter when it is dropped, even if the caller has stopped waiting.
struct PendingCommand {
    client: Arc<MonClient>,
    tid: u64,
}

impl Drop for PendingCommand {
    fn drop(&mut self) {
        self.client.pending_commands.lock().remove(&self.tid);
    }
}

impl Placement {
    fn from_json(output: &Value) -> Option<Self> {
        // A PG id is written as `pool.seed`, with the seed in hexadecimal.
        let seed =
            |key: &str| u32::from_str_radix(output[key].as_str()?.split_once('.')?.1, 16).ok();
        let number = |key: &str| u32::try_from(output[key].as_u64()?).ok();
        Some(Self {
            primary: number("acting_primary"),
            group: seed("pgid")?,
            hash: seed("raw_pgid")?,
            epoch: number("epoch")?,
        })
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Monitor")
    }
}
