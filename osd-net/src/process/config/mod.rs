//! The configuration, with Ceph's option names and the syntax of ceph.conf.
//!
//! | Module | Job |
//! | --- | --- |
//! | `options`, `value`, `configuration` | Declare every option, parse their values, and hold them. |
//! | `file`, `environment`, `ceph_args`, `from_monitors`, `source` | Take values from a ceph.conf, from variables and from the monitors, and rank those. |
//! | `unsupported` | Refuses the options of Ceph that must not be ignored and cannot be followed. |
//! | `live` | Holds the values of a running daemon, some of which can change. |
//! | `listening`, `interfaces`, `mon_host` | Find this host's addresses and those of the monitors. |
//! | `auth`, `settings` | Turn the options into the forms that the messenger and RDMA crates take. |

mod auth;
mod ceph_args;
mod configuration;
mod environment;
mod error;
mod file;
mod from_monitors;
mod interfaces;
mod listening;
mod live;
mod mon_host;
mod options;
mod settings;
mod source;
mod unsupported;
mod value;

pub use self::configuration::Config;
pub use self::error::ConfigError;
pub(crate) use self::file::short_hostname;
pub(crate) use self::listening::NoAddress;
pub(crate) use self::live::{Change, LiveConfig};
pub(crate) use self::mon_host::{look_up_srv_records, resolve_mon_host};
pub use self::options::OptionInfo;
pub(crate) use self::source::Source;
pub(crate) use self::value::StackType;
pub use self::value::parse_size;
