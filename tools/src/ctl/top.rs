//! `osd-netctl top`, which samples a daemon at intervals and shows the rates between two samples.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::client::{Refused, request};
use super::render::{cell, items, ops};
use super::screen::Screen;
use crate::table::{Table, printable};

/// The first view appears after at most this long, whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// A stock daemon gives all of its requests, of which this many are shown.
const OLDEST_OPS: usize = 10;

/// The daemon's dumps at one moment. One that the daemon does not have is null.
struct Sample {
    at: Instant,
    threads: Value,
    messengers: Value,
    counters: Value,
    ops: Value,
}

/// Shows views until `count` is reached, `q` is pressed or a signal arrives. With `count`, or
/// without a terminal, the views are printed one after the other.
pub(super) async fn run(
    socket: &Path,
    interval: Duration,
    count: Option<u64>,
) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(crate::cli::stop_signal()?);
    let (mut before, mut pause) = (Sample::take(socket).await?, FIRST_INTERVAL.min(interval));
    let mut screen = if count.is_none() { Screen::open() } else { None };
    for _ in 0..count.unwrap_or(u64::MAX) {
        let sample = async {
            tokio::time::sleep(std::mem::replace(&mut pause, interval)).await;
            Sample::take(socket).await
        };
        let quit = async {
            screen.as_mut()?.quit().await;
            Some(())
        };
        let now = tokio::select! {
            sample = sample => sample?,
            Some(()) = quit => break,
            () = &mut stop => break,
        };
        let delta =
            Delta { seconds: (now.at - before.at).as_secs_f64(), before: &before, now: &now };
        let title = printable(&format!(
            "osd-netctl top: {}, every {interval:?}; q quits",
            socket.display()
        ));
        let view = [format!("{title}\n{}\n", delta.totals())]
            .into_iter()
            .chain(delta.tables())
            .collect::<Vec<_>>()
            .join("\n");
        match &screen {
            Some(screen) => screen.show(&view)?,
            None => writeln!(std::io::stdout(), "{view}")?,
        }
        before = now;
    }
    Ok(())
}

impl Sample {
    async fn take(socket: &Path) -> anyhow::Result<Self> {
        let optional = async |command| match request(socket, command).await {
            Err(error) if error.is::<Refused>() => Ok(Value::Null),
            reply => reply,
        };
        let ops = match optional("dump_oldest_ops").await? {
            Value::Null => optional("dump_ops_in_flight").await?,
            oldest => oldest,
        };
        let messengers = optional("messenger dump").await?["messengers"].clone();
        Ok(Self {
            at: Instant::now(),
            threads: optional("dump_threads").await?["threads"].clone(),
            counters: request(socket, "perf dump").await?,
            // A stock daemon gives only the names of its messengers.
            messengers: if messengers[0].is_string() { Value::Null } else { messengers },
            ops,
        })
    }

    /// Returns each connection with the label of its messenger.
    fn connections(&self) -> impl Iterator<Item = (&Value, &Value)> {
        items(&self.messengers).iter().flat_map(|messenger| {
            items(&messenger["connections"]).iter().map(|it| (&messenger["label"], it))
        })
    }

    /// Sums a counter over all the sections of `perf dump`.
    fn total(&self, counter: &str) -> f64 {
        self.counters
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, it)| it[counter].as_f64())
            .sum()
    }
}

struct Delta<'a> {
    before: &'a Sample,
    now: &'a Sample,
    seconds: f64,
}

impl Delta<'_> {
    /// Returns how much the sum of the fields `keys` grew in each second.
    fn rate(&self, now: &Value, before: Option<&Value>, keys: &[&str]) -> Option<f64> {
        let sum = |of: &Value| keys.iter().map(|key| of[key].as_f64()).sum::<Option<f64>>();
        Some((sum(now)? - before.and_then(sum).unwrap_or(0.0)).max(0.0) / self.seconds)
    }

    fn totals(&self) -> String {
        let [messages_in, bytes_in, messages_out, bytes_out, reconnects, throttled] = [
            "recv_messages",
            "recv_bytes",
            "send_messages",
            "send_bytes",
            "reconnects",
            "throttle_waits",
        ]
        .map(|name| format!("msgr_{name}"))
        .map(|name| (self.now.total(&name) - self.before.total(&name)).max(0.0) / self.seconds);
        let [mib_in, mib_out] = [bytes_in, bytes_out].map(|it| it / f64::from(1 << 20));
        // An empty sum is -0.0. Adding 0.0 keeps that from being printed as "-0".
        let [up, down] = ["up", "down"].map(|state| self.now.total(state) + 0.0);
        let traffic = format!(
            "in {messages_in:.0} msg/s, {mib_in:.1} MiB/s   out {messages_out:.0} msg/s, {mib_out:.1} MiB/s"
        );
        if self.now.threads.is_null() {
            let count = self.now.total("msgr_active_connections");
            return format!(
                "{traffic}\nconnections {count}   a stock Ceph daemon does not show its threads, peers or connections here"
            );
        }
        let count = self.now.connections().count();
        format!(
            "{traffic}\nconnections {count}   peers {up} up, {down} down   reconnects {reconnects:.0}/s   throttle waits {throttled:.0}/s"
        )
    }

    /// Returns a table for each dump that the daemon has.
    fn tables(&self) -> impl Iterator<Item = String> {
        let Sample { threads, messengers, ops, .. } = self.now;
        let threads = (!threads.is_null()).then(|| self.threads().to_string());
        let connections = (!messengers.is_null()).then(|| self.connections().to_string());
        [threads, ops["num_ops"].as_u64().map(|count| self.oldest_ops(count)), connections]
            .into_iter()
            .flatten()
    }

    fn oldest_ops(&self, count: u64) -> String {
        let mut oldest = items(&self.now.ops["ops"]).to_vec();
        oldest.sort_by(|a, b| {
            b["age"].as_f64().unwrap_or(0.0).total_cmp(&a["age"].as_f64().unwrap_or(0.0))
        });
        oldest.truncate(OLDEST_OPS);
        format!(
            "requests in flight: {count}\n{}",
            if count == 0 { String::new() } else { ops(&oldest.into()) }
        )
    }

    fn threads(&self) -> Table {
        let mut table = Table::new([
            "thread",
            "activity",
            "for ms",
            "busy %",
            "cpu %",
            "on cpu",
            "switches/s",
            "",
        ]);
        for thread in items(&self.now.threads) {
            let before = items(&self.before.threads).iter().find(|it| it["tid"] == thread["tid"]);
            let percent = |keys| {
                format_integer(self.rate(thread, before, keys).map(|it| it.min(1.0) * 100.0))
            };
            table.add([
                cell(&thread["name"]),
                cell(&thread["activity"]),
                format_integer(thread["activity_seconds"].as_f64().map(|it| it * 1e3)),
                percent(&["busy_seconds"]),
                percent(&["user_seconds", "system_seconds"]),
                cell(&thread["cpu"]),
                format_integer(self.rate(
                    thread,
                    before,
                    &["voluntary_switches", "involuntary_switches"],
                )),
                if thread["stuck"] == true { "STUCK".into() } else { String::new() },
            ]);
        }
        table
    }

    /// Lists the connections, the busiest first.
    fn connections(&self) -> Table {
        let before: HashMap<_, _> =
            self.before.connections().map(|(_, it)| (it["id"].as_u64(), it)).collect();
        let rate = |it: &Value, keys: &[&str]| {
            self.rate(it, before.get(&it["id"].as_u64()).copied(), keys)
        };
        let mut all: Vec<_> = self.now.connections().collect();
        all.sort_by_cached_key(|(_, it)| {
            rate(it, &["received_messages", "sent_messages"]).map(|it| -it as i64)
        });
        let mut table = Table::new([
            "messenger",
            "peer",
            "state",
            "transport",
            "in/s",
            "out/s",
            "queued",
            "rtt µs",
            "retrans",
            "addr",
        ]);
        for (label, it) in all {
            let [received, sent] =
                ["received_messages", "sent_messages"].map(|key| format_integer(rate(it, &[key])));
            let tcp = &it["tcp_info"];
            let start = [label, &it["peer"], &it["state"], &it["transport"]].map(cell);
            let end =
                [&it["queued_messages"], &tcp["tcpi_rtt"], &tcp["tcpi_total_retrans"], &it["addr"]]
                    .map(cell);
            table.add(start.into_iter().chain([received, sent]).chain(end));
        }
        table
    }
}

fn format_integer(number: Option<f64>) -> String {
    number.map_or("-".into(), |it| format!("{it:.0}"))
}
