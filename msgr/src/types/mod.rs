//! The plain values that every layer uses, with one type or family in each file. The memory of payloads
//! is here too: `chunks` for short ones, and `pages`, `loan` and `data_segment` for long ones. `fair_queue` orders messages by priority.
//! Nothing here does I/O.

mod addr;
mod arrival;
pub(crate) mod chunks;
pub(crate) mod crc;
mod data_segment;
mod entity;
mod error;
mod event;
mod fair_queue;
mod kept_sums;
mod loan;
mod message;
mod mode;
pub(crate) mod pages;
mod payload;
mod payload_on_disk;
mod permit;
mod placement;
mod policy;
mod rdma_fault;
mod receipt;
mod transport;

pub use addr::{AddrParseError, EntityAddr};
pub use arrival::{Arrival, Hold};
pub use data_segment::DataSegment;
pub(crate) use data_segment::PLACED_FROM;
pub use entity::{EntityName, EntityType};
pub use error::{Error, SendError};
pub use event::Event;
pub(crate) use fair_queue::FairQueue;
pub use loan::Loan;
pub use message::{Message, Priority};
pub use mode::Mode;
pub use payload::Payload;
pub use permit::Permit;
pub(crate) use permit::{Release, Shares};
pub use placement::{Lender, Locator, Placement, PooledBuffer};
pub use policy::{Policies, Policy};
pub use rdma_fault::{RdmaFault, RdmaFaultKind};
pub use receipt::{Receipt, ReceiptHolder};
pub use transport::Transport;

pub(crate) type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;
