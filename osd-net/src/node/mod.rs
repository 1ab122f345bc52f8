//! Assembles the whole network of one OSD from the layers above: its four messengers, its peer
//! table, its membership in the cluster and its admin socket.

mod builder;
mod osd_network;

pub use self::builder::{OsdBuilder, StartError};
pub use self::osd_network::OsdNetwork;
