//! The commands that every admin socket has.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::commands::Commands;
use super::{Arguments, connections, threads};
use crate::perf::Perf;
use crate::{Config, Network};

pub(super) fn commands(network: &Network, config: &Arc<Mutex<Config>>) -> Arc<Commands> {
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
    commands
        .add("dump_threads", "list every thread, and flag one that is stuck", |_| threads::dump());
    let messengers = network.messengers.clone();
    commands.add("messenger dump [msgr]", "show every connection", move |arguments| {
        connections::dump(&messengers, arguments.get("msgr"))
    });

    let (all, one) = (config.clone(), config.clone());
    commands.add("config show", "show the value of every option", move |_| {
        Ok(Config::options()
            .iter()
            .map(|option| (option.name, all.lock().get(option.name)))
            .collect())
    });
    commands.add("config get <var>", "show the value of one option", move |arguments| {
        let name: String = arguments.parse("var")?;
        let value = one
            .lock()
            .get(&name)
            .ok_or_else(|| format!("there is no option {name:?}: see `config show`"))?;
        Ok(json!({ name: value }))
    });

    let counting = |usage, help, run: fn(&Perf, &Arguments) -> Result<Value, String>| {
        let perf = network.perf.clone();
        commands.add(usage, help, move |arguments| run(&perf, arguments));
    };
    counting("perf dump [logger] [counter]", "show the counters", |perf, it| perf.dump(filter(it)));
    counting("perf schema", "describe the counters", |perf, _| perf.schema());
    counting("perf histogram dump [logger] [counter]", "show the histograms", |perf, it| {
        perf.histograms(filter(it))
    });
    counting("perf reset <var>", "count from 0 again, in one section or in all", |perf, it| {
        perf.reset(it.get("var").unwrap_or_default())
    });
    counting("rdma status", "show each open RDMA device", |perf, _| {
        Ok(json!({ "devices": devices(perf) }))
    });
    commands
}

fn filter(arguments: &Arguments) -> [Option<&str>; 2] {
    ["logger", "counter"].map(|name| arguments.get(name))
}

#[cfg(feature = "rdma")]
fn devices(perf: &Perf) -> Vec<Value> {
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
    perf.devices().into_iter().map(describe).collect()
}

#[cfg(not(feature = "rdma"))]
fn devices(_: &Perf) -> Vec<Value> {
    Vec::new()
}
