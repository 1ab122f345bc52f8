//! Renders the JSON replies of admin commands as tables.

use serde_json::{Map, Value};

use crate::table::Table;

/// Each column's heading, and the JSON pointer to its value.
type Columns<'a> = &'a [(&'a str, &'a str)];

const THREADS: Columns = &[
    ("name", "/name"),
    ("tid", "/tid"),
    ("role", "/role"),
    ("state", "/state"),
    ("activity", "/activity"),
    ("for s", "/activity_seconds"),
    ("busy", "/busy_share"),
    ("user s", "/user_seconds"),
    ("system s", "/system_seconds"),
    ("cpu", "/cpu"),
    ("affinity", "/affinity"),
    ("switches", "/voluntary_switches"),
    ("preempted", "/involuntary_switches"),
];

const PEERS: Columns = &[
    ("osd", "/osd"),
    ("state", "/state"),
    ("heartbeat", "/heartbeat"),
    ("addr", "/public/addr"),
    ("public ms", "/public/round_trip_ms"),
    ("cluster ms", "/cluster/round_trip_ms"),
    ("failures", "/failures"),
    ("reason", "/reason"),
];

const ROUND_TRIPS: Columns = &[
    ("osd", "/to osd"),
    ("interface", "/interface"),
    ("heartbeat", "/heartbeat"),
    ("last ms", "/last"),
    ("1 min", "/average/1min"),
    ("5 min", "/average/5min"),
    ("15 min", "/average/15min"),
    ("min", "/min/15min"),
    ("max", "/max/15min"),
    ("stale", "/stale"),
];

const CONNECTIONS: Columns = &[
    ("id", "/id"),
    ("peer", "/peer"),
    ("addr", "/addr"),
    ("state", "/state"),
    ("transport", "/transport"),
    ("mode", "/mode"),
    ("in", "/received_messages"),
    ("out", "/sent_messages"),
    ("queued", "/queued_messages"),
    ("unacked", "/unacked_messages"),
    ("rtt µs", "/tcp_info/tcpi_rtt"),
    ("retrans", "/tcp_info/tcpi_total_retrans"),
    ("fallback", "/fallback_reason"),
    ("latest fault", "/latest_fault"),
];

const OPS: Columns = &[
    ("seconds", "/duration"),
    ("state", "/type_data/flag_point"),
    ("memory", "/type_data/waits/memory"),
    ("throttle", "/type_data/waits/throttle"),
    ("map", "/type_data/waits/map"),
    ("store", "/type_data/waits/store"),
    ("send queue", "/type_data/waits/send_queue"),
    ("request", "/description"),
];

const RAILS: Columns = &[
    ("id", "/id"),
    ("rail", "/addr"),
    ("device", "/device"),
    ("state", "/state"),
    ("read bytes", "/read_bytes"),
    ("reason", "/reason"),
];

/// Renders the reply to `command`. One without a table of its own gets a line for each value.
pub(crate) fn render(command: &str, reply: &Value) -> String {
    let begins = |name: &str| command.starts_with(name);
    match reply.as_object() {
        Some(_) if begins("dump_threads") => {
            let summary_line = |key: &str, what: &str| match items(&reply[key]) {
                [] => String::new(),
                _ => format!("{what}: {}\n", crate::table::printable(&cell(&reply[key]))),
            };
            list(THREADS, &reply["threads"])
                + &summary_line("duplicate_names", "duplicate names")
                + &summary_line("stuck", "STUCK")
        }
        Some(_) if begins("peers") => list(PEERS, &reply["peers"]),
        Some(_) if begins("dump_osd_network") => list(ROUND_TRIPS, &reply["entries"]),
        Some(_) if reply["ops"].is_array() && !begins("dump_blocked_ops_count") => {
            ops(&reply["ops"])
        }
        Some(_) if reply["Ops"].is_array() => ops(&reply["Ops"]),
        // A stock daemon's has another form.
        Some(_) if begins("messenger dump") && reply["messengers"][0].is_object() => {
            let messenger = |it: &Value| {
                let title = Table::new(["label", "name", "addr"].map(|key| cell(&it[key])));
                format!(
                    "{title}{}{}",
                    list(CONNECTIONS, &it["connections"]),
                    rails(&it["connections"])
                )
            };
            items(&reply["messengers"]).iter().map(messenger).collect::<Vec<_>>().join("\n")
        }
        Some(sections) if begins("perf dump") => counters(sections),
        Some(sections) if begins("perf schema") => schema(sections),
        // A stock daemon's histograms have two axes.
        Some(sections)
            if begins("perf histogram dump")
                && sections.values().flat_map(fields).all(|(_, it)| it["axes"][1].is_null()) =>
        {
            histograms(sections)
        }
        Some(_) if begins("perf reset") => key_value_lines(&reply["success"]),
        _ => key_value_lines(reply),
    }
}

/// Renders a list of requests. Each wait is in seconds.
pub(super) fn ops(ops: &Value) -> String {
    list(OPS, ops)
}

/// Renders the rails of these connections, if any has some.
fn rails(connections: &Value) -> String {
    let mut rows = Vec::new();
    for connection in items(connections) {
        for mut rail in items(&connection["rails"]).iter().filter_map(Value::as_object).cloned() {
            rail.insert("id".into(), connection["id"].clone());
            rows.push(Value::Object(rail));
        }
    }
    if rows.is_empty() { String::new() } else { list(RAILS, &rows.into()) }
}

/// Returns the elements of an array. Any other value has none.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Formats a value for a table cell. The table escapes it.
pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => {
            format!("{:.3}", number.as_f64().unwrap_or_default())
        }
        Value::Array(all) if all.is_empty() => "none".into(),
        Value::Array(all) => all.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

/// Renders an array of objects as a table. A column that is null in every row is left out.
fn list(columns: Columns, rows: &Value) -> String {
    let rows = items(rows);
    let at = |row: &Value, pointer| row.pointer(pointer).cloned().unwrap_or_default();
    let columns: Vec<_> =
        columns.iter().filter(|(_, it)| rows.iter().any(|row| !at(row, it).is_null())).collect();
    let mut table = Table::new(columns.iter().map(|(heading, _)| heading));
    rows.iter()
        .for_each(|row| table.add(columns.iter().map(|(_, pointer)| cell(&at(row, pointer)))));
    if rows.is_empty() { "none\n".into() } else { table.to_string() }
}

/// Renders any reply as one line for each value, with its dotted path.
fn key_value_lines(reply: &Value) -> String {
    fn walk(path: String, value: &Value, table: &mut Table) {
        let mut walk_child = |key: &dyn std::fmt::Display, value| {
            walk(
                if path.is_empty() { key.to_string() } else { format!("{path}.{key}") },
                value,
                table,
            );
        };
        match value {
            Value::Object(fields) => fields.iter().for_each(|(key, value)| walk_child(key, value)),
            Value::Array(all) if all.iter().any(Value::is_object) => {
                all.iter().enumerate().for_each(|(n, value)| walk_child(&n, value));
            }
            _ if path.is_empty() => table.add([cell(value)]),
            _ => table.add([path, cell(value)]),
        }
    }
    let mut table = Table::default();
    walk(String::new(), reply, &mut table);
    table.to_string()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn without_prefix(section: &str) -> &str {
    section.trim_start_matches("AsyncMessenger::")
}

/// Renders `perf dump`. Sections of one kind, such as the workers, are columns of one table.
/// Message types are too many for that, so each type that has traffic is a row.
fn counters(sections: &Map<String, Value>) -> String {
    let format_counter = |value: &Value| match (value["avgcount"].as_f64(), value["sum"].as_f64()) {
        (Some(count), Some(sum)) if value["avgtime"].is_null() => {
            format!("{:.1}", sum / count.max(1.0))
        }
        (Some(count), Some(sum)) => format!("{:.1} µs", sum * 1e6 / count.max(1.0)),
        _ => cell(value),
    };
    let sections: Vec<_> = sections.iter().collect();
    let group = |group: &[(&String, &Value)]| {
        let names = || fields(group[0].1).map(|(name, _)| name.clone());
        let line = |first: &str, rest: &mut dyn Iterator<Item = String>| {
            [vec![first.to_owned()], rest.collect()].concat()
        };
        let mut table = Table::default();
        if without_prefix(group[0].0).starts_with("Type-") {
            table.add(line("type", &mut names()));
            for (name, counts) in
                group.iter().filter(|(_, it)| fields(it).any(|(_, count)| count != 0))
            {
                table.add(line(
                    &without_prefix(name)["Type-".len()..],
                    &mut fields(counts).map(|(_, it)| format_counter(it)),
                ));
            }
        } else {
            table.add(line("", &mut group.iter().map(|(name, _)| without_prefix(name).to_owned())));
            names().for_each(|name| {
                table.add(line(&name, &mut group.iter().map(|(_, it)| format_counter(&it[&name]))))
            });
        }
        table.to_string()
    };
    let kind = |name: &str| name.split('-').next().map(str::to_owned);
    let are_alike = |a: &(&String, &Value), b: &(&String, &Value)| {
        kind(a.0) == kind(b.0) && fields(a.1).map(|it| it.0).eq(fields(b.1).map(|it| it.0))
    };
    sections.chunk_by(are_alike).map(group).collect::<Vec<_>>().join("\n")
}

/// Renders `perf schema`, with one entry for all the sections of a kind.
fn schema(sections: &Map<String, Value>) -> String {
    let (mut table, mut seen) =
        (Table::new(["section", "counter", "type", "description"]), Vec::new());
    for (section, counters) in sections {
        let kind = section.split_once('-').map_or(section.clone(), |(kind, _)| format!("{kind}-*"));
        for (name, properties) in fields(counters).filter(|_| !seen.contains(&kind)) {
            table.add([
                without_prefix(&kind),
                name,
                &cell(&properties["metric_type"]),
                &cell(&properties["description"]),
            ]);
        }
        seen.push(kind);
    }
    table.to_string()
}

/// Renders `perf histogram dump`, with a row for each bucket that is not empty.
fn histograms(sections: &Map<String, Value>) -> String {
    let mut table = Table::new(["section", "histogram", "unit", "from", "to", "count"]);
    for (section, (name, histogram)) in
        sections.iter().flat_map(|(name, all)| fields(all).map(move |it| (name, it)))
    {
        let axis = &histogram["axes"][0];
        for (range, count) in items(&axis["ranges"])
            .iter()
            .zip(items(&histogram["values"]))
            .filter(|(_, it)| *it != 0)
        {
            let figures = [&axis["name"], &range["min"], &range["max"], count].map(cell);
            table
                .add([without_prefix(section).to_owned(), name.clone()].into_iter().chain(figures));
        }
    }
    table.to_string()
}
