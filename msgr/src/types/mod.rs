//! The plain values that every layer uses, with one type or family in each file. Two containers are
//! here too: `chunks` has each worker's read buffers, and `fair_queue` orders messages by priority.
//! Nothing here does I/O.

mod addr;
pub(crate) mod chunks;
mod counter;
mod entity;
mod error;
mod event;
mod fair_queue;
mod kept_crc;
mod message;
mod mode;
mod named_enum;
mod payload;
mod permit;
mod policy;
mod rdma_fault;
mod transport;

pub use addr::{AddrParseError, EntityAddr};
pub use counter::Counter;
pub use entity::{EntityName, EntityType};
pub use error::{Error, SendError};
pub use event::Event;
pub(crate) use fair_queue::FairQueue;
pub use message::{Message, Priority};
pub use mode::Mode;
pub use payload::Payload;
pub use permit::Permit;
pub(crate) use permit::{Release, Shares};
pub use policy::{Policies, Policy};
pub use rdma_fault::{RdmaFault, RdmaFaultKind};
pub use transport::Transport;

pub(crate) type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;
