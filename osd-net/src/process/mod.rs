//! What a process has once, whether it is an OSD or a client.
//!
//! | Module | Job |
//! | --- | --- |
//! | `config` | The options, and the sources of their values |
//! | `perf` | The counters |
//! | `network` | The threads and the keys, and the builder of messengers |
//! | `admin` | The admin socket |

pub(crate) mod admin;
pub(crate) mod config;
pub(crate) mod network;
pub(crate) mod perf;
