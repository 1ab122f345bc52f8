//! [`MonClient`], the handle of a session with the monitors.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use osd_net_msgr::wire::codec::Decoder;
use osd_net_msgr::{Watched, clock};
use tokio::sync::{mpsc, oneshot};

use super::map_follower::MapFollower;
use super::mon_session::{MonSession, MonState, Purpose};
use crate::process::network::{Network, TaskGuard};
use crate::rados::{ClusterError, ClusterErrorKind, EncodedOsdMaps, Uuid, mon};
use crate::{Connection, EntityAddr, EntityName, Message};

/// A monitor loses its session if more of its messages of maps than this wait to be applied.
const MAX_QUEUED_MAPS: usize = 1 << 16;

/// A peer's maps are dropped while more messages than this are waiting, since each can be large.
const MAX_BEFORE_PEER_MAPS: usize = 64;

/// Keeps a session with one of the monitors, and renews the tickets that the network's messengers use, as
/// Ceph's `MonClient` does. Clones share the session, which ends when the last of them is dropped.
#[derive(Clone)]
pub(crate) struct MonClient {
    session: Arc<MonSession>,
    pub(crate) network: Network,
    /// The transaction id of the latest request that this entity has sent to an OSD.
    pub(crate) last_request_tid: Arc<AtomicU64>,
    _session_task: Arc<TaskGuard>,
}

impl MonClient {
    /// Begins to hunt for a monitor. The caller must run the follower of the maps.
    pub(crate) fn start(
        network: &Network,
        mon_host: Vec<EntityAddr>,
        purpose: Purpose,
    ) -> (Self, MapFollower) {
        let auth = &network.auth;
        for credentials in auth.connect_with.iter().chain(&auth.accept_with) {
            credentials.defer_to_monitors();
        }
        let (osd, my_addrs) = match &purpose {
            Purpose::Osd { id, public_addrs, .. } => (Some(*id), Some(public_addrs.clone())),
            // The monitors match an option's mask by an OSD's own place and class in the CRUSH map.
            Purpose::Config => (network.config().osd_id(), None),
            Purpose::Client => (None, None),
        };
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_MAPS);
        let session = Arc::new(MonSession::new(network, purpose, sender));
        let name = osd.map_or(EntityName::client(-1), EntityName::osd);
        let messenger = network.messenger(name).for_monitors(my_addrs).build(session.clone());
        let _session_task = Arc::new(network.spawn(session.clone().run(messenger, mon_host)));
        let follower = MapFollower::new(session.clone(), receiver);
        // An OSD keeps its name when it restarts, so its requests must not repeat the ids of an earlier process.
        let now = clock::system_time().duration_since(UNIX_EPOCH).unwrap_or_default();
        let last_request_tid = Arc::new(osd.map_or(0, |_| now.as_micros() as u64).into());
        (Self { session, network: network.clone(), last_request_tid, _session_task }, follower)
    }

    /// Waits until everything that the client's purpose needs has arrived.
    ///
    /// An OSD reads every map that the monitors have kept, which may take far longer than the time
    /// limit. So the limit begins again whenever it has got further.
    pub(crate) async fn wait_until_ready(&self) -> Result<(), ClusterError> {
        let next_epoch = || self.session.next_epoch.load(Ordering::Relaxed);
        loop {
            let (session, before) = (self.session.clone(), next_epoch());
            let is_ready = async move {
                let outcome_in = |state: &MonState| match &state.last_error {
                    _ if state.refusal.is_some() => state.refusal.clone().map(Err),
                    Some(error) if state.auth_refused => {
                        Some(Err(ClusterErrorKind::Auth.because(format!("the monitor at {error}"))))
                    }
                    _ => session.is_ready(state).then_some(Ok(())),
                };
                session.state.wait_for(outcome_in).await
            };
            match self.with_timeout("a monitor", is_ready).await {
                Err(_) if next_epoch() > before && self.fsid().is_none() => {
                    tracing::info!("still reading the OSD maps, now at epoch {}", next_epoch())
                }
                outcome => return outcome?.and_then(|()| self.check_fsid()),
            }
        }
    }

    fn fsid(&self) -> Option<Uuid> {
        self.state().read(|state| state.fsid)
    }

    /// Refuses a cluster other than the one that the option `fsid` names. Nothing has been sent to it
    /// but subscriptions. A client that only fetches options has no map, and is not checked.
    fn check_fsid(&self) -> Result<(), ClusterError> {
        let Some(text) = &self.network.config().options.fsid else { return Ok(()) };
        let malformed =
            |why| ClusterErrorKind::Config.because(format!("fsid cannot be {text:?}: {why}"));
        let (wanted, found) = (text.parse().map_err(malformed)?, self.fsid().unwrap_or_default());
        if found == wanted || [found, wanted].contains(&Uuid::nil()) {
            return Ok(());
        }
        Err(ClusterErrorKind::Config.because(format!(
            "the monitors are those of cluster {found}, but fsid is {wanted}: check mon_host and \
             the ceph.conf"
        )))
    }

    pub(crate) fn state(&self) -> &Watched<MonState> {
        &self.session.state
    }

    /// Returns the session with a monitor, unless the client is hunting for one.
    pub(crate) fn session(&self) -> Option<Connection> {
        self.state().read(|state| state.connection.clone())
    }

    /// Returns the id that the monitors have assigned. Without cephx there is none.
    pub(super) fn global_id(&self) -> Option<u64> {
        Some(self.session.credentials.as_ref()?.global_id())
    }

    /// Takes an `MOSDMap` from an OSD. These reach a process that is cut off from the monitors too.
    pub(crate) fn handle_peers_maps(&self, message: &Message) {
        let queue = &self.session.map_queue;
        if queue.capacity() > MAX_QUEUED_MAPS - MAX_BEFORE_PEER_MAPS
            && let Some(maps) = EncodedOsdMaps::from_peer(message)
        {
            let _ = queue.try_send((None, maps));
        }
    }

    /// Runs a monitor command.
    pub(crate) async fn command(&self, json: &str) -> Result<Bytes, ClusterError> {
        self.ask(|tid| mon::command(self.fsid().unwrap_or_default(), json).with_tid(tid)).await
    }

    /// Asks for the epoch of the monitors' newest OSD map.
    pub(crate) async fn newest_epoch(&self) -> Result<u32, ClusterError> {
        let version = self.ask(mon::newest_epoch_request).await?;
        Ok(Decoder::new(&version).get().unwrap_or_default())
    }

    /// Sends the request that `encode` makes for a new id. It is sent again in each new session, until it is answered.
    async fn ask(&self, encode: impl FnOnce(u64) -> Message) -> Result<Bytes, ClusterError> {
        static NEXT_TID: AtomicU64 = AtomicU64::new(1);
        let tid = NEXT_TID.fetch_add(1, Ordering::Relaxed);
        let request = encode(tid);
        let (ack_sender, mut ack) = oneshot::channel();
        self.session.pending_commands.lock().insert(tid, ack_sender);

        let pending = PendingCommand { session: self.session.clone(), tid };
        let send_until_acked = async move {
            let open_session = |state: &MonState| {
                state.connection.clone().filter(|connection| !connection.is_closed())
            };
            let pending = &pending;
            loop {
                let connection = pending.session.state.wait_for(open_session).await;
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

    /// Runs `work` for at most `client_mount_timeout`. It runs on a worker, since the caller's runtime may
    /// have no timers. `what` names it in the error.
    pub(crate) async fn with_timeout<T: Send + 'static>(
        &self,
        what: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, ClusterError> {
        let timeout = self.network.config().options.client_mount_timeout.0;
        let timed = async move { tokio::time::timeout(timeout, work).await.ok() };
        self.network.workers.spawn(timed).await.ok().flatten().ok_or_else(|| {
            let last_error = self.state().read(|state| state.last_error.clone());
            let why = last_error.unwrap_or("see the monitors' log".into());
            ClusterErrorKind::TimedOut
                .because(format!("waited {timeout:?} (client_mount_timeout) for {what}: {why}"))
        })
    }
}

/// Removes a command's waiter when it is dropped, even if the caller has stopped waiting.
struct PendingCommand {
    session: Arc<MonSession>,
    tid: u64,
}

impl Drop for PendingCommand {
    fn drop(&mut self) {
        self.session.pending_commands.lock().remove(&self.tid);
    }
}
