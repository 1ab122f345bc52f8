//! `osd-netctl top`: what changed between two looks at a daemon.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::client::ask;
use super::render::{cell, items};
use super::screen::Screen;
use crate::table::{Table, printable};

/// The first view comes this soon, whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

struct Look {
    at: Instant,
    threads: Value,
    messengers: Value,
    counters: Value,
}

pub async fn run(socket: &Path, interval: Duration, count: Option<u64>) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(crate::cli::stop_signal()?);
    let (mut before, mut pause) = (Look::at(socket).await?, FIRST_INTERVAL.min(interval));
    let mut screen = if count.is_none() { Screen::open() } else { None };
    for _ in 0..count.unwrap_or(u64::MAX) {
        let look = async {
            tokio::time::sleep(std::mem::replace(&mut pause, interval)).await;
            Look::at(socket).await
        };
        let quit = async {
            screen.as_mut()?.quit().await;
            Some(())
        };
        let now = tokio::select! {
            look = look => look?,
            Some(()) = quit => break,
            () = &mut stop => break,
        };
        let change =
            Change { seconds: (now.at - before.at).as_secs_f64(), before: &before, now: &now };
        let title = printable(&format!(
            "osd-netctl top: {}, every {interval:?}; q quits",
            socket.display()
        ));
        let view = format!(
            "{title}\n{}\n\n{}\n{}",
            change.totals(),
            change.threads(),
            change.connections()
        );
        match &screen {
            Some(screen) => screen.show(&view)?,
            None => writeln!(std::io::stdout(), "{view}")?,
        }
        before = now;
    }
    Ok(())
}

impl Look {
    async fn at(socket: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            at: Instant::now(),
            threads: ask(socket, "dump_threads").await?["threads"].take(),
            counters: ask(socket, "perf dump").await?,
            messengers: ask(socket, "messenger dump").await?["messengers"].take(),
        })
    }

    fn connections(&self) -> impl Iterator<Item = (&Value, &Value)> {
        items(&self.messengers)
            .iter()
            .flat_map(|of| items(&of["connections"]).iter().map(|it| (&of["label"], it)))
    }

    fn total(&self, counter: &str) -> f64 {
        self.counters
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, it)| it[counter].as_f64())
            .sum()
    }
}

struct Change<'a> {
    before: &'a Look,
    now: &'a Look,
    seconds: f64,
}

impl Change<'_> {
    /// How fast the sum of some fields grows.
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
        let [up, down] = ["up", "down"].map(|state| self.now.total(state) + 0.0);
        format!(
            "in {messages_in:.0} msg/s, {mib_in:.1} MiB/s   out {messages_out:.0} msg/s, {mib_out:.1} MiB/s\n\
             connections {}   peers {up} up, {down} down   reconnects {reconnects:.0}/s   throttle waits {throttled:.0}/s",
            self.now.connections().count()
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
            let percent =
                |keys| whole(self.rate(thread, before, keys).map(|it| it.min(1.0) * 100.0));
            table.add([
                cell(&thread["name"]),
                cell(&thread["activity"]),
                whole(thread["activity_seconds"].as_f64().map(|it| it * 1e3)),
                percent(&["busy_seconds"]),
                percent(&["user_seconds", "system_seconds"]),
                cell(&thread["cpu"]),
                whole(self.rate(thread, before, &["voluntary_switches", "involuntary_switches"])),
                if thread["stuck"] == true { "STUCK".into() } else { String::new() },
            ]);
        }
        table
    }

    /// The busiest first.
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
            let [ins, outs] =
                ["received_messages", "sent_messages"].map(|key| whole(rate(it, &[key])));
            let tcp = &it["tcp_info"];
            let start = [label, &it["peer"], &it["state"], &it["transport"]].map(cell);
            let end =
                [&it["queued_messages"], &tcp["tcpi_rtt"], &tcp["tcpi_total_retrans"], &it["addr"]]
                    .map(cell);
            table.add(start.into_iter().chain([ins, outs]).chain(end));
        }
        table
    }
}

fn whole(number: Option<f64>) -> String {
    number.map_or("-".into(), |it| format!("{it:.0}"))
}
