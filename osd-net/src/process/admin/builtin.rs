//! Registers the commands that every admin socket has.

use std::sync::Arc;

use serde_json::{Value, json};

use super::commands::{Arguments, CommandTable};
use super::{connections, rdma, threads};
use crate::process::config::{Config, LiveConfig};
use crate::process::network::Network;
use crate::process::perf::{Filter, PerfCollection};

/// Returns a table with the built-in commands. None of them keeps the network's threads alive.
pub(super) fn command_table(network: &Network) -> Arc<CommandTable> {
    let table = Arc::new(CommandTable::default());
    add_help_commands(&table);
    add_config_commands(&table, &network.live_config);
    add_perf_commands(&table, &network.perf);
    table.add("version", "show the version of osd-net", |_| {
        Ok(json!({ "version": env!("CARGO_PKG_VERSION"), "release": "osd-net", "release_type": "stable" }))
    });
    table.add("dump_threads", "list every thread, and flag one that is stuck", |_| threads::dump());
    let messengers = network.messengers.clone();
    table.add("messenger dump [msgr]", "show every connection", move |arguments| {
        connections::dump(&messengers, arguments.get("msgr"))
    });
    let (perf, messengers) = (network.perf.clone(), network.messengers.clone());
    table.add("rdma status", "show each open RDMA device", move |_| {
        Ok(rdma::status(&perf, &messengers))
    });
    table
}

fn add_help_commands(table: &Arc<CommandTable>) {
    let add = |usage, help, run: fn(&CommandTable) -> Value| {
        // A strong reference from the table to itself would leak it.
        let weak = Arc::downgrade(table);
        table.add(usage, help, move |_| Ok(weak.upgrade().as_deref().map(run).unwrap_or_default()));
    };
    add("help", "list the commands", CommandTable::help);
    add(
        "get_command_descriptions",
        "describe the commands to Ceph's tools",
        CommandTable::descriptions,
    );
}

fn add_config_commands(table: &CommandTable, config: &Arc<LiveConfig>) {
    let add = |usage, help, run: fn(&LiveConfig, &Arguments) -> Result<Value, String>| {
        let config = config.clone();
        table.add(usage, help, move |arguments| run(&config, arguments));
    };
    add("config show", "show the value and the source of every option", |live, _| {
        let (config, names) = (live.current(), Config::options().iter().map(|option| option.name));
        let mut shown: Value = names.clone().map(|name| (name, config.get(name))).collect();
        shown["sources"] = names.map(|name| (name, config.source(name).name())).collect();
        shown["needs_restart"] = live.needs_restart().into_iter().collect();
        Ok(shown)
    });
    add("config get <var>", "show the value of one option", |config, arguments| {
        let name: String = arguments.parse("var")?;
        match config.current().get(&name) {
            Some(value) => Ok(json!({ name: value })),
            None => Err(format!("there is no option {name:?}: see `config show`")),
        }
    });
}

fn add_perf_commands(table: &CommandTable, perf: &Arc<PerfCollection>) {
    let add = |usage, help, run: fn(&PerfCollection, &Arguments) -> Result<Value, String>| {
        let perf = perf.clone();
        table.add(usage, help, move |arguments| run(&perf, arguments));
    };
    add("perf dump [logger] [counter]", "show the counters", |perf, arguments| {
        perf.dump(perf_filter(arguments))
    });
    add("perf schema", "describe the counters", |perf, _| perf.schema());
    add("perf histogram dump [logger] [counter]", "show the histograms", |perf, arguments| {
        perf.histograms(perf_filter(arguments))
    });
    add("perf reset <var>", "count from 0 again, in one section or in all", |perf, arguments| {
        perf.reset(arguments.get("var").unwrap_or_default())
    });
}

fn perf_filter(arguments: &Arguments) -> Filter<'_> {
    Filter { section: arguments.get("logger"), counter: arguments.get("counter") }
}
