//! The rates of bare sockets on loopback, with no protocol.

use std::process::Command;

use osd_net_tests::lab::{self, succeed};

/// Returns the rate of one connection, whose two sides busy-poll.
pub(crate) fn bare_sockets(size: usize, depth: usize, ops: usize) -> f64 {
    rate_of(
        Command::new(lab::file("polling_tcp")).args([size, depth, ops].map(|it| it.to_string())),
    )
}

/// Returns the rate of many connections at depth 1, which one process on each side polls with epoll.
pub(crate) fn shallow_sockets(connections: usize, size: usize) -> f64 {
    let arguments = [connections.to_string(), size.to_string(), "0.5".into()];
    rate_of(Command::new(lab::file("bare_epoll")).args(arguments))
}

pub(crate) fn rate_of(command: &mut Command) -> f64 {
    succeed(command).trim().parse().unwrap()
}
