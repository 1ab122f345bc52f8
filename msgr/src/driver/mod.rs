//! Runs the engine: one task for each listener, handshake and session, on a `msgr-worker-N`.

mod accept;
mod admission;
mod backlog;
mod budget;
mod datagrams;
mod fabric;
mod handshakes;
mod hub;
mod inspection;
pub(crate) mod mailbox;
mod opening;
mod pipe;
mod read_buffer;
mod socket;
mod spin;
mod stack;
mod task;
#[allow(unsafe_code)]
mod tcp_info;
mod upgrade;
mod workers;

pub use budget::BudgetView;
pub use datagrams::{DatagramEndpoint, DatagramFabric, Outlet};
pub use fabric::{Block, Channel, Dialect, Endpoint, Fabric, Pool, Watchpost};
pub use inspection::Inspection;
pub use read_buffer::ReadBuffer;
pub use stack::{Parts, PosixStack, Stack};
pub use workers::{WorkerView, Workers};

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;
