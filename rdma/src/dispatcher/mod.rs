//! The [`Dispatcher`], which all RDMA messengers of a process share, and the threads that it owns.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`poll_set`] | The devices of one polling thread |
//! | [`registry`] | Finds or opens the device for a local address, and follows port changes |
//! | [`poller`] | The `rdma-polling` threads, which poll CQs and read asynchronous events |
//! | [`setup_thread`] | The `rdma-setup` thread, which makes the slow verbs calls |
//! | [`threads`] | Starts and stops both kinds of thread |
//! | [`handle`] | The public type |

mod handle;
mod poll_set;
mod poller;
mod registry;
mod setup_thread;
mod threads;

pub use handle::Dispatcher;
