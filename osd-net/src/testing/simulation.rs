//! [`Simulation`], through which a test makes its cluster and disturbs it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::runtime::with_local_tasks;
use osd_net_msgr::{Workers, clock};
use parking_lot::Mutex;

use super::host::Host;
use super::links::{Interface, Links};
use super::map_draft::{MapDraft, uuid_of};
use super::monitor::SimulatedMonitor;
use super::panics;
use crate::client::Client;
use crate::cluster::{Monitor, OsdMap, PgId};
use crate::{Config, EntityName, EntityType, Network, OsdBuilder, Policy};

/// A test that has not ended after this much virtual time waits for something that will not come. The longest
/// of an OSD's own waits is a twelfth of it.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

/// An OSD does its periodic work once a second, and one piece of it may call for the next.
const SETTLING_TIME: Duration = Duration::from_secs(3);

const MONITOR_PORT: u16 = 3300;

/// The simulated monitor issues no tickets, and a worker that spins would keep the virtual time from passing.
const OPTIONS: [(&str, &str); 5] = [
    ("auth_cluster_required", "none"),
    ("auth_service_required", "none"),
    ("auth_client_required", "none"),
    ("ms_async_spin", "false"),
    ("ms_bind_msgr1", "false"),
];

/// A cluster for one test. Its OSDs, its clients and its monitor all run on the test's thread.
///
/// Time passes only while everything waits, and then jumps. So use tokio's `sleep`, `timeout` and `spawn`, and
/// start no thread: the simulation would not wait for it. A method that a test misuses panics.
pub struct Simulation {
    config: Mutex<Config>,
    links: Arc<Links>,
    monitor: Arc<SimulatedMonitor>,
}

impl Simulation {
    /// Runs a test in a new cluster, which has a monitor and nothing else. Call this from a plain `#[test]`.
    ///
    /// The seed decides each delay and each random choice, so it repeats a run exactly. That holds for your
    /// own code if its `select!`s are `biased`, and if it does not depend on the order of a `HashMap`.
    ///
    /// # Panics
    /// Panics if the test or any task or handler does, or if the test has not ended after a virtual hour.
    #[track_caller]
    pub fn run<T>(seed: u64, test: impl AsyncFnOnce(&Self) -> T) -> T {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let _name_the_seed = SeedOfFailure(seed);
        panics::take();
        let outcome =
            runtime.expect("a runtime without I/O needs nothing of the system").block_on(async {
                let _simulated = clock::Simulated::begin(seed);
                let sim = Self {
                    config: Mutex::new(Config::new()),
                    links: Arc::default(),
                    monitor: Arc::default(),
                };
                let monitor_addr = SocketAddr::new(Host::Monitor.ip(), MONITOR_PORT);
                OPTIONS.iter().for_each(|(name, value)| sim.set_option(name, value));
                sim.set_option("mon_host", &format!("v2:{monitor_addr}"));
                sim.change_map(|_| ());

                let network = sim.network(Host::Monitor);
                let builder = network.messenger(EntityName::new(EntityType::MON, 0));
                let messenger =
                    builder.default_policy(Policy::stateless_server()).build(sim.monitor.clone());
                messenger.bind(monitor_addr.into()).await.expect("nothing else listens yet");
                with_local_tasks(tokio::time::timeout(TIME_LIMIT, test(&sim))).await
            });
        assert!(panics::take() == 0, "a task or a handler has panicked: see above");
        outcome.expect("the test still waits after a virtual hour")
    }

    /// Sets an option for the OSDs and the clients that are made from now on.
    #[track_caller]
    pub fn set_option(&self, name: &str, value: &str) {
        if let Err(error) = self.config.lock().set(name, value) {
            panic!("{error}");
        }
    }

    /// Makes the network of a new process on a host. Use it for plain messengers.
    pub fn network(&self, host: Host) -> Network {
        let (ip, config) = (host.ip(), self.config.lock().clone());
        let config = config.with("public_addr", &ip.to_string()).expect("this is an address");
        let workers =
            || Ok(Workers::simulated(Arc::new(Interface { links: self.links.clone(), ip })));
        Network::with_workers(&config, workers).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Returns the builder of a new process of `osd.id`, which will join this cluster. Drop the
    /// [`OsdNetwork`](crate::OsdNetwork) to crash the OSD, and call this again to restart it.
    pub fn osd(&self, id: u32) -> OsdBuilder {
        self.monitor.0.lock().propose(|map| map.create_osds(&[id]));
        self.network(Host::Osd(id)).osd(id).join(uuid_of(id))
    }

    /// Starts a client on [`Host::Client`] with this number, and waits until it has the OSD map.
    pub async fn client(&self, number: u32) -> Client {
        let monitor = Monitor::connect(&self.network(Host::Client(number))).await;
        Client::new(&monitor.unwrap_or_else(|error| panic!("{error}")))
    }

    /// Makes a replicated pool of 8 PGs, and returns its id. CRUSH puts each PG on `size` of these OSDs, in
    /// an order of its own. They need not run yet.
    pub fn create_pool(&self, name: &str, size: u8, osds: &[u32]) -> i64 {
        self.change_map(|map| map.create_pool(name, size, osds))
    }

    /// Makes one new epoch of the OSD map, and returns what `change` does. The map is then on its way to the
    /// other hosts, so [`settle`](Self::settle) unless the test is about that race.
    pub fn change_map<T>(&self, change: impl FnOnce(&mut MapDraft) -> T) -> T {
        self.monitor.0.lock().commit(change)
    }

    /// Returns the monitor's OSD map, which is the newest.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.monitor.0.lock().map.clone()
    }

    /// Returns the PG of an object in the default namespace, by the monitor's map.
    #[track_caller]
    pub fn pg_of(&self, pool: i64, object: &str) -> PgId {
        let map = self.osd_map();
        let pool = map.pool(pool).expect("the map has no pool with this id");
        pool.pg_of(pool.hash_of(b"", object.as_bytes()))
    }

    /// Returns the OSD that serves an object by the monitor's map, unless all OSDs of its PG are down.
    #[track_caller]
    pub fn primary_of(&self, pool: i64, object: &str) -> Option<u32> {
        self.osd_map().pg_mapping(self.pg_of(pool, object)).ok()?.acting_primary
    }

    /// Returns the lines that the OSDs have sent to the cluster's log.
    pub fn cluster_log(&self) -> Vec<String> {
        self.monitor.0.lock().log.clone()
    }

    /// Lets 3 virtual seconds pass. Whatever needs no timeout has then happened, unless a cut holds it back.
    pub async fn settle(&self) {
        tokio::time::sleep(SETTLING_TIME).await;
    }

    /// Cuts the path between two hosts. As with TCP, what they send is held back, until the path heals or
    /// they give up.
    pub fn cut(&self, one: Host, other: Host) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Holds back only what `from` sends to `to`. No new link opens between them.
    pub fn cut_one_way(&self, from: Host, to: Host) {
        self.links.cut(Some(from), Some(to));
    }

    /// Cuts a host off from all others. The other OSDs report it after `osd_heartbeat_grace`.
    pub fn isolate(&self, host: Host) {
        self.links.cut(Some(host), None);
        self.links.cut(None, Some(host));
    }

    /// Mends every cut.
    pub fn heal(&self) {
        self.links.heal();
    }

    /// Resets each link between two hosts, and loses what is on its way. They may connect again at once.
    pub fn reset(&self, one: Host, other: Host) {
        self.links.reset(one, other);
    }

    /// Returns how many tasks and handlers have panicked since the last call. Those no longer fail the test.
    pub fn take_panics(&self) -> usize {
        panics::take()
    }
}

/// Prints the seed if its run fails, since a test usually tries many.
struct SeedOfFailure(u64);

impl Drop for SeedOfFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation with the seed {} has failed", self.0);
        }
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Simulation")
    }
}
