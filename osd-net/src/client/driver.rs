//! Runs an [`Objecter`] on a messenger, a source of maps and a timer.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::fast::FixedState;
use osd_net_msgr::{clock, log_limited};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{Notify, mpsc};

use super::objecter::{Action, Objecter};
use super::target::Wait;
use crate::cluster::MapSource;
use crate::process::network::{Network, TaskGuard};
use crate::rados::{Backoff, CEPH_MSG_OSD_MAP, Errno, OsdOp, OsdOpReply};
use crate::{Connection, EntityName, EntityType, Error, Handler, Message, Messenger, SendError};

/// A connection that has ended is replaced after this long. That is short beside the second which the monitors
/// take for a new map.
const FIRST_RECONNECT_DELAY: Duration = Duration::from_millis(50);

/// The delay doubles up to this while an OSD answers nothing, so that a crowd of clients does it no harm.
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

pub(super) type Callback = Box<dyn FnOnce(OsdOpReply) + Send>;

type Completions = SmallVec<[(Callback, OsdOpReply); 1]>;

pub(super) struct Driver {
    pub(super) maps: Arc<dyn MapSource>,
    pub(super) messenger: Arc<dyn Messenger>,
    network: Network,
    /// All clients under one name share this, since an OSD knows a request by the two.
    last_tid: Arc<AtomicU64>,
    state: Mutex<State>,
    /// This is notified when the earliest deadline has moved forward.
    new_deadline: Arc<Notify>,
    _tasks: [TaskGuard; 2],
}

struct State {
    objecter: Objecter<Callback>,
    links: BTreeMap<u32, Link>,
    /// The OSD of each link, by the id of its connection.
    osds: HashMap<u64, u32, FixedState>,
    /// For each OSD that has sent nothing since its connection ended, the reason and the delay that followed.
    faults: BTreeMap<u32, (Error, Duration)>,
    /// The task that asks the monitors for their newest epoch.
    question: Option<TaskGuard>,
}

/// The connection to one OSD.
struct Link {
    connection: Connection,
    /// This hands the link's task a message that the connection had no room for.
    overflow: mpsc::Sender<Message>,
    /// Nothing more is sent while that message waits, or once the connection has ended.
    is_blocked: bool,
    _task: TaskGuard,
}

impl Driver {
    pub(super) fn start(
        network: &Network,
        name: EntityName,
        last_tid: Arc<AtomicU64>,
        maps: Arc<dyn MapSource>,
    ) -> Arc<Self> {
        let new_deadline = Arc::new(Notify::new());
        let state = State {
            objecter: Objecter::new(),
            links: BTreeMap::new(),
            osds: HashMap::default(),
            faults: BTreeMap::new(),
            question: None,
        };
        Arc::new_cyclic(|driver| Self {
            messenger: network.messenger(name).label("objecter").build(FromOsds(driver.clone())),
            _tasks: [
                network.spawn(follow_maps(driver.clone(), maps.clone())),
                network.spawn(enforce_deadlines(driver.clone(), new_deadline.clone())),
            ],
            maps,
            network: network.clone(),
            last_tid,
            state: state.into(),
            new_deadline,
        })
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        op: OsdOp,
        timeout: Option<Duration>,
        callback: Callback,
    ) -> u64 {
        let deadline = timeout.and_then(|timeout| clock::now().checked_add(timeout));
        self.update_for_caller(|State { objecter, .. }| {
            if deadline.is_some()
                && objecter.next_deadline().is_none_or(|next| deadline < Some(next))
            {
                self.new_deadline.notify_one();
            }
            let tid = self.last_tid.fetch_add(1, Ordering::Relaxed) + 1;
            objecter.submit(op.with_tid(tid), deadline, callback);
            tid
        })
    }

    pub(super) fn cancel(&self, tid: u64) -> Option<bool> {
        // The callback is dropped after the lock, since it may own a request of this client.
        let cancelled = self.state.lock().objecter.cancel(tid);
        cancelled.map(|(_, was_sent)| was_sent)
    }

    pub(super) fn waits_for(&self, tid: u64) -> Option<Wait> {
        let state = self.state.lock();
        Some(match state.objecter.waits_for(tid)? {
            Wait::Reply(osd) if state.faults.contains_key(&osd) => {
                Wait::Connection(osd, state.faults[&osd].0.clone())
            }
            wait => wait,
        })
    }

    pub(super) fn connection(self: &Arc<Self>, osd: u32) -> Option<Connection> {
        self.update_for_caller(|state| state.objecter.open_session(osd));
        self.state.lock().links.get(&osd).map(|link| link.connection.clone())
    }

    /// Gives the objecter the newest map and a caller's input. Any callbacks run on a worker, since the caller may
    /// hold a lock that they need.
    fn update_for_caller<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        let (result, completions) = {
            let state = &mut *self.state.lock();
            state.objecter.handle_map(self.maps.osd_map());
            (input(state), self.carry_out_actions(state))
        };
        if !completions.is_empty() {
            self.network.workers.spawn(async move { complete(completions) });
        }
        result
    }

    /// Gives the objecter input on a worker, and runs the callbacks once the lock is free.
    fn update<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        let (result, completions) = {
            let state = &mut *self.state.lock();
            (input(state), self.carry_out_actions(state))
        };
        complete(completions);
        result
    }

    fn carry_out_actions(self: &Arc<Self>, state: &mut State) -> Completions {
        let mut completions = Completions::new();
        while let Some(action) = state.objecter.poll_action() {
            match action {
                Action::Transmit(osd) => self.transmit(state, osd),
                Action::Disconnect(osd) => {
                    state.remove_link(osd);
                    state.faults.remove(&osd);
                }
                Action::Complete(callback, reply) => completions.push((callback, reply)),
                Action::AskForNewestEpoch => {
                    let task = ask_for_newest_epoch(Arc::downgrade(self), self.maps.clone());
                    state.question = Some(self.network.spawn(task));
                }
            }
        }
        completions
    }

    /// Sends an OSD its messages for as long as its connection has room.
    fn transmit(self: &Arc<Self>, State { objecter, links, osds, .. }: &mut State, osd: u32) {
        let Some(addr) = objecter.map().client_addr(osd) else { return };
        let link = links.entry(osd).or_insert_with(|| {
            let connection = self.messenger.connection(EntityType::OSD, addr);
            let (overflow, waiting) = mpsc::channel(1);
            osds.insert(connection.id(), osd);
            let _task =
                self.network.spawn(run_link(Arc::downgrade(self), connection.clone(), waiting));
            Link { connection, overflow, is_blocked: false, _task }
        });
        while !link.is_blocked
            && let Some(message) = objecter.poll_transmit(osd)
        {
            match link.connection.try_send(message) {
                Ok(()) => {}
                Err(SendError::TooLarge(message)) => {
                    objecter.fail(message.tid, Errno::MESSAGE_TOO_LONG)
                }
                Err(refusal) => {
                    link.is_blocked = true;
                    let _ = link.overflow.try_send(refusal.into_message());
                }
            }
        }
    }

    /// Gives the objecter input about a connection, unless another has replaced it.
    fn update_link<T>(
        self: &Arc<Self>,
        connection: &Connection,
        input: impl FnOnce(&mut State, u32) -> T,
    ) -> Option<T> {
        self.update(|state| state.osds.get(&connection.id()).copied().map(|osd| input(state, osd)))
    }
}

impl State {
    fn remove_link(&mut self, osd: u32) {
        if let Some(Link { connection, .. }) = self.links.remove(&osd) {
            self.osds.remove(&connection.id());
            connection.mark_down();
        }
    }

    /// Records why a connection has ended, and returns how long to wait before the next.
    fn note_fault(&mut self, osd: u32, reason: Error) -> Duration {
        let doubled = |(_, delay): &(Error, Duration)| MAX_RECONNECT_DELAY.min(*delay * 2);
        let delay = self.faults.get(&osd).map_or(FIRST_RECONNECT_DELAY, doubled);
        self.faults.insert(osd, (reason, delay));
        delay
    }
}

fn complete(completions: Completions) {
    completions.into_iter().for_each(|(callback, reply)| callback(reply));
}

async fn follow_maps(driver: Weak<Driver>, maps: Arc<dyn MapSource>) {
    loop {
        let changed = maps.changed();
        if let Some(driver) = driver.upgrade() {
            driver.update(|state| state.objecter.handle_map(maps.osd_map()));
        }
        changed.await;
    }
}

async fn enforce_deadlines(driver: Weak<Driver>, new_deadline: Arc<Notify>) {
    loop {
        let expire = |State { objecter, .. }: &mut State| {
            objecter.handle_time(clock::now());
            objecter.next_deadline()
        };
        match driver.upgrade().and_then(|driver| driver.update(expire)) {
            Some(deadline) => {
                _ = tokio::time::timeout_at(deadline.into(), new_deadline.notified()).await
            }
            None => new_deadline.notified().await,
        }
    }
}

async fn ask_for_newest_epoch(driver: Weak<Driver>, maps: Arc<dyn MapSource>) {
    let epoch = loop {
        let Some(monitors) = maps.mon_client() else { return };
        // The request's own deadline ends the wait for monitors that do not answer.
        if let Ok(epoch) = monitors.newest_epoch().await {
            break epoch;
        }
    };
    if let Some(driver) = driver.upgrade() {
        driver.update(|state| state.objecter.handle_newest_epoch(epoch));
    }
}

/// Sends the messages that have had to wait for room. Once the connection has ended, it has the requests sent again.
async fn run_link(
    driver: Weak<Driver>,
    connection: Connection,
    mut waiting: mpsc::Receiver<Message>,
) {
    let send_waiting = async {
        while let Some(message) = waiting.recv().await
            && connection.send(message).await.is_ok()
            && let Some(driver) = driver.upgrade()
        {
            driver.update_link(&connection, |state, osd| {
                state.links.entry(osd).and_modify(|link| link.is_blocked = false);
                driver.transmit(state, osd);
            });
        }
        std::future::pending().await
    };
    let reason = tokio::select! {
        biased;
        reason = connection.closed() => reason,
        never = send_waiting => never,
    };
    let note_fault = |state: &mut State, osd| state.note_fault(osd, reason);
    let Some(delay) = driver.upgrade().and_then(|it| it.update_link(&connection, note_fault))
    else {
        return;
    };
    tokio::time::sleep(delay).await;
    if let Some(driver) = driver.upgrade() {
        driver.update_link(&connection, |state, osd| {
            state.remove_link(osd);
            state.objecter.handle_reset(osd);
        });
    }
}

struct FromOsds(Weak<Driver>);

impl Handler for FromOsds {
    fn message(&self, connection: &Connection, message: Message) {
        let Some(driver) = self.0.upgrade() else { return };
        let outcome = match message.kind {
            OsdOpReply::KIND => OsdOpReply::decode(message).map_err(Error::from).map(|reply| {
                driver.update_link(connection, |state, osd| {
                    state.faults.remove(&osd);
                    state.objecter.handle_reply(osd, reply);
                });
            }),
            Backoff::KIND => Backoff::decode(&message).map_err(Error::from).and_then(|backoff| {
                match driver.update_link(connection, |state, osd| {
                    state.objecter.handle_backoff(osd, backoff)
                }) {
                    Some(false) => Err(Error::Protocol("it sends backoffs without end".into())),
                    _ => Ok(()),
                }
            }),
            CEPH_MSG_OSD_MAP => {
                driver.maps.mon_client().inspect(|monitors| monitors.handle_peers_maps(&message));
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            log_limited!(
                WARN,
                "dropping the connection to the OSD at {}: {error}",
                connection.peer_addr()
            );
            connection.mark_down();
        }
    }
}
