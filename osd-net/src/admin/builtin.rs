//! The commands that every admin socket has.

use std::sync::Arc;

use serde_json::{Value, json};

use super::commands::Commands;
use super::threads;
use crate::{Config, Network};

pub(super) fn commands(network: &Network) -> Arc<Commands> {
    let commands = Arc::new(Commands::default());
    let about_all = |read: fn(&Commands) -> Value| {
        let all = Arc::downgrade(&commands);
        move |_: &_| Ok(all.upgrade().map(|all| read(&all)).unwrap_or_default())
    };
    commands.add("help", "list the commands", about_all(Commands::help));
    commands.add(
        "get_command_descriptions",
        "describe the commands to Ceph's tools",
        about_all(Commands::describe),
    );
    commands.add("version", "show the version of osd-net", |_| {
        Ok(json!({ "version": env!("CARGO_PKG_VERSION"), "release": "osd-net" }))
    });
    let config = network.config.clone();
    commands.add("config show", "show the value of every option", move |_| Ok(show(&config)));
    commands.add("dump_threads", "list every thread of the process", |_| Ok(threads::dump()));
    let status = rdma_status(network);
    commands.add("rdma status", "show each open RDMA device", move |_| Ok(status()));
    commands
}

fn show(config: &Config) -> Value {
    Config::options().iter().map(|option| (option.name, config.get(option.name))).collect()
}

#[cfg(feature = "rdma")]
fn rdma_status(network: &Network) -> impl Fn() -> Value + use<> {
    // Weak, so that the socket does not keep the polling thread alive.
    let dispatcher = std::sync::Arc::downgrade(&network.dispatcher);
    move || {
        let devices = dispatcher.upgrade().map(|it| it.status()).unwrap_or_default();
        let describe = |device: osd_net_rdma::DeviceStatus| {
            json!({
                "name": device.name,
                "pinned_bytes": device.pinned_bytes,
                "memory_windows": device.memory_windows,
                "queue_pairs": device.queue_pairs,
                "datagram_queue_pairs": device.datagram_pairs,
                "receive_buffers": device.receive_buffers,
                "receive_buffers_held": device.receive_buffers_held,
                "receive_buffers_missing": device.receive_buffers_missing,
                "credits_promised": device.credits_promised,
                "send_bytes_in_use": device.send_bytes_in_use,
                "bulk_bytes_in_use": device.bulk_bytes_in_use,
                "counters": device.stats.into_iter().collect::<Value>(),
            })
        };
        json!({ "devices": devices.into_iter().map(describe).collect::<Value>() })
    }
}

#[cfg(not(feature = "rdma"))]
fn rdma_status(_: &Network) -> impl Fn() -> Value + use<> {
    || json!({ "devices": [] })
}
