//! Registers the commands that every admin socket has.

use std::sync::Arc;

use serde_json::{Value, json};

use super::commands::{Arguments, CommandTable};
use super::{config, connections, rdma, threads};
use crate::process::network::Network;
use crate::process::perf::{Filter, PerfCollection};

/// Returns a table with the built-in commands. None of them keeps the network's threads alive.
pub(super) fn command_table(network: &Network) -> Arc<CommandTable> {
    let table = Arc::new(CommandTable::default());
    add_help_commands(&table);
    config::add_commands(&table, &network.live_config);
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

fn add_perf_commands(table: &CommandTable, perf: &Arc<PerfCollection>) {
    let add = |usage, help, run: fn(&PerfCollection, &Arguments) -> Result<Value, String>| {
        let perf = perf.clone();
        table.add(usage, help, move |arguments| run(&perf, arguments));
    };
    add("perf dump [logger] [counter]", "show the counters", |perf, arguments| {
        perf.dump(perf_filter(arguments))
    });
    add("counter dump", "show the counters in the form that ceph-exporter reads", |perf, _| {
        perf.dump(Filter::default()).map(without_labels)
    });
    add("counter schema", "describe the counters in that form", |perf, _| {
        perf.schema().map(without_labels)
    });
    add("perf schema", "describe the counters", |perf, _| perf.schema());
    add("perf histogram dump [logger] [counter]", "show the histograms", |perf, arguments| {
        perf.histograms(perf_filter(arguments))
    });
    add("perf reset <var>", "count from 0 again, in one section or in all", |perf, arguments| {
        perf.reset(arguments.get("var").unwrap_or_default())
    });
}

/// Gives each section the form of one that may have several sets of labels.
fn without_labels(mut sections: Value) -> Value {
    for counters in sections.as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
        *counters = json!([{ "labels": {}, "counters": counters.take() }]);
    }
    sections
}

fn perf_filter(arguments: &Arguments) -> Filter<'_> {
    Filter { section: arguments.get("logger"), counter: arguments.get("counter") }
}
