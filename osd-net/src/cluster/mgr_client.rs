//! Keeps an OSD's session with the active manager, as Ceph's `MgrClient` does.

use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::wire::codec::AddrVec;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::mon_client::MonClient;
use crate::process::config::{Config, Source};
use crate::rados::mgr::{self, MgrWishes, ShownOption};
use crate::{Connection, EntityAddr, EntityName, EntityType, Event, Handler, Message};

/// The delay before a new session. A manager ends the first one while it fetches our metadata.
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// The session with the manager. It is also the handler of its own messenger.
pub(crate) struct MgrClient {
    /// This is set once the session has been opened with `MMgrOpen`.
    session: Mutex<Option<Connection>>,
    wishes: Mutex<MgrWishes>,
    /// This is notified to have the next report sent at once.
    pub(crate) flush: Notify,
    /// This gets the sessions' messages and events.
    handler: Box<dyn Handler>,
}

impl MgrClient {
    pub(crate) fn new(handler: Box<dyn Handler>) -> Arc<Self> {
        Arc::new(Self {
            session: None.into(),
            wishes: MgrWishes::DEFAULT.into(),
            flush: Notify::new(),
            handler,
        })
    }

    pub(crate) fn session(&self) -> Option<Connection> {
        self.session.lock().clone()
    }

    /// Keeps a session for the OSD at these public addresses, until the task is aborted. It sends what
    /// `report` gives in each of the manager's periods, and after each new map.
    pub(crate) async fn run(
        self: Arc<Self>,
        monitor: MonClient,
        (osd, public_addrs): (u32, AddrVec),
        mut report: impl FnMut(MgrWishes) -> Vec<Message>,
    ) {
        let builder = monitor.network.messenger(EntityName::osd(osd));
        let messenger =
            builder.for_monitors(Some(public_addrs)).label("manager").build(self.clone());
        let Some(ours) = messenger.local_addr().as_ref().map(EntityAddr::socket) else { return };
        loop {
            let addr = monitor.state().wait_for(|state| state.manager.msgr2_towards(ours)).await;
            match messenger.connect(EntityType::MGR, addr).await {
                Ok(session) => {
                    let is_active = || {
                        monitor
                            .state()
                            .read(|state| state.manager.msgr2_towards(ours) == Some(addr))
                    };
                    self.use_session(&session, (&monitor, osd), is_active, &mut report).await;
                    *self.session.lock() = None;
                    session.mark_down();
                }
                Err(error) => tracing::info!("the manager at {addr}: {error}"),
            }
            sleep(RECONNECT_DELAY).await;
        }
    }

    /// Reports until the session ends or the manager changes. It also returns when the options
    /// change, since the manager learns those at the start of a session.
    async fn use_session(
        &self,
        session: &Connection,
        (monitor, osd): (&MonClient, u32),
        is_active: impl Fn() -> bool,
        mut report: impl FnMut(MgrWishes) -> Vec<Message>,
    ) {
        let live_config = &monitor.network.live_config;
        let config = live_config.current();
        let _ = session.try_send(mgr::open(osd, &shown_options(&config)));
        *self.session.lock() = Some(session.clone());
        self.handler.event(session, Event::Connected);
        while is_active() && Arc::ptr_eq(&config, &live_config.current()) {
            let changed = monitor.state().changed();
            let wishes = *self.wishes.lock();
            report(wishes).into_iter().for_each(|message| _ = session.try_send(message));
            tokio::select! {
                biased;
                _ = session.closed() => return,
                () = changed => {}
                () = self.flush.notified() => {}
                () = sleep(wishes.stats_period) => {}
            }
        }
    }
}

fn shown_options(config: &Config) -> Vec<ShownOption> {
    let shown = Config::options().iter().map(|option| {
        let source = Some(config.source(option.name)).filter(|it| *it != Source::Default);
        let set_to = source.map(|source| source as i32).zip(config.get(option.name));
        ShownOption { name: option.name, default: option.default, set_to }
    });
    shown.collect()
}

impl Handler for MgrClient {
    fn message(&self, connection: &Connection, message: Message) {
        if let Some(wishes) = MgrWishes::decode(&message) {
            *self.wishes.lock() = wishes;
        }
        self.handler.message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        // The manager drops a session whose first message is not `MMgrOpen`, so the handler learns
        // of a new one only after that.
        if event.is_final() {
            self.handler.event(connection, event);
        }
    }
}
