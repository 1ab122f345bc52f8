//! The test kit: several OSDs, their clients and a monitor in one test, with no socket and on virtual time.
//!
//! The OSDs run the code that ships, down to the frames of msgr2. Only the monitor and the links are
//! simulated. One seed gives one run. The manual's page on testing has a whole example.
//!
//! ```
//! use osd_net::osd::{Errno, Operation, OsdOp, Request, Requests};
//! use osd_net::testing::{Host, Simulation};
//!
//! Simulation::run(1, async |sim| {
//!     let pool = sim.create_pool("data", 1, &[0]);
//!     let builder = sim.osd(0);
//!     let clients = Requests::new(&builder.handle(), |it: Request| it.fail(Errno::NO_ENTRY));
//!     let _osd = builder.start(clients, ()).await.unwrap();
//!
//!     let client = sim.client(1).await;
//!     let stat = || client.submit(OsdOp::with_operations(pool, "name", [Operation::Stat]));
//!     assert_eq!(stat().await.result(), Err(Errno::NO_ENTRY));
//!
//!     sim.change_map(|map| map.blocklist(Host::Client(1)));
//!     sim.settle().await;
//!     assert_eq!(stat().await.result(), Err(Errno::BLOCKLISTED));
//! });
//! ```

// | Module | Job |
// | --- | --- |
// | `host`, `pipe`, `links` | Stand in for the network. |
// | `map_draft`, `incremental` | Describe a cluster, and encode each change of it. |
// | `monitor` | Answers what OSDs and clients ask of a monitor. |
// | `panics` | Notices a panic that a task or an OSD would swallow. |
// | `simulation` | Puts these together. |

mod host;
mod incremental;
mod links;
mod map_draft;
pub(crate) mod monitor;
mod panics;
mod pipe;
mod simulation;

pub use self::host::Host;
pub use self::map_draft::MapDraft;
pub use self::simulation::Simulation;
