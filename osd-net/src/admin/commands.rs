//! The table of admin commands.

use serde_json::{Map, Value, json};

use super::threads;
use crate::{Config, Network};

type Run = Box<dyn Fn(&Commands) -> Value + Send + Sync>;

pub(super) struct Commands(Vec<Command>);

struct Command {
    name: &'static str,
    help: &'static str,
    run: Run,
}

impl Commands {
    pub fn new(network: &Network) -> Self {
        let mut commands = Self(Vec::new());
        let config = network.config.clone();
        commands.add("config show", "show the value of every option", move |_| show(&config));
        commands.add("dump_threads", "list every thread of the process", |_| threads::dump());
        commands.add(
            "get_command_descriptions",
            "describe the commands to Ceph's tools",
            Self::describe,
        );
        commands.add("help", "list the commands", |all| {
            all.0.iter().map(|command| (command.name, command.help)).collect()
        });
        commands.add("rdma status", "show each open RDMA device", rdma_status(network));
        commands.add(
            "version",
            "show the version of osd-net",
            |_| json!({ "version": env!("CARGO_PKG_VERSION"), "release": "osd-net" }),
        );
        commands
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        run: impl Fn(&Self) -> Value + Send + Sync + 'static,
    ) {
        self.0.push(Command { name, help, run: Box::new(run) });
    }

    /// Answers `{"prefix": COMMAND}`.
    pub fn run(&self, request: &[u8]) -> Value {
        let request: Value = serde_json::from_slice(request).unwrap_or_default();
        let Some(name) = request["prefix"].as_str() else {
            return json!({ "error": r#"expected a request such as {"prefix": "help"}"# });
        };
        match self.0.iter().find(|command| command.name == name) {
            Some(command) => (command.run)(self),
            None => json!({ "error": format!("there is no command {name:?}: try \"help\"") }),
        }
    }

    fn describe(&self) -> Value {
        let describe = |(n, command): (usize, &Command)| {
            let words: Vec<_> = command.name.split(' ').collect();
            (format!("cmd{n:03}"), json!({ "sig": words, "help": command.help }))
        };
        self.0.iter().enumerate().map(describe).collect::<Map<_, _>>().into()
    }
}

fn show(config: &Config) -> Value {
    Config::options().iter().map(|option| (option.name, config.get(option.name))).collect()
}

#[cfg(feature = "rdma")]
fn rdma_status(network: &Network) -> impl Fn(&Commands) -> Value + use<> {
    // Weak, so that the socket does not keep the polling thread alive.
    let dispatcher = std::sync::Arc::downgrade(&network.dispatcher);
    move |_| {
        let devices = dispatcher.upgrade().map(|it| it.status()).unwrap_or_default();
        let describe = |device: osd_net_rdma::DeviceStatus| {
            json!({
                "name": device.name,
                "pinned_bytes": device.pinned_bytes,
                "memory_windows": device.memory_windows,
                "queue_pairs": device.queue_pairs,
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
fn rdma_status(_: &Network) -> impl Fn(&Commands) -> Value + use<> {
    |_| json!({ "devices": [] })
}
