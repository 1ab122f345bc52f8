//! The configuration, with Ceph's option names and the syntax of ceph.conf.
//!
//! `options` declares every option, `value` parses their values, and `configuration` holds them.
//! `file` reads a ceph.conf. `auth` and `settings` turn the options into the forms that the
//! messenger and RDMA crates take.

mod addresses;
mod auth;
mod configuration;
mod error;
mod file;
mod options;
mod settings;
mod value;

pub use self::configuration::Config;
pub use self::error::ConfigError;
pub use self::options::OptionInfo;
pub(crate) use self::value::StackType;
pub use self::value::parse_size;
