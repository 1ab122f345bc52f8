//! The admin commands that show where requests spend their time. Their names and keys are Ceph's.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use osd_net_msgr::clock;
use serde_json::{Value, json};

use crate::osd::ops::{OpTracker, Record};
use crate::process::config::Config;
use crate::{AdminSocket, Messenger};

/// A dump lists at most this many of the oldest requests, since each takes over a kilobyte. Its count has them all.
const MAX_LISTED: usize = 10_000;

/// One command's view of the requests.
struct Dump<'a> {
    ops: &'a OpTracker,
    public: &'a Weak<dyn Messenger>,
    config: Arc<Config>,
    /// The clients that the operator has asked for, or none for all.
    clients: Vec<&'a str>,
    now: (Instant, SystemTime),
}

pub(in crate::osd) fn register_op_commands(
    admin: &AdminSocket,
    ops: &Arc<OpTracker>,
    public: &Arc<dyn Messenger>,
) {
    let register = |name: &str, help, run: fn(&Dump<'_>) -> Value| {
        let (ops, public) = (Arc::downgrade(ops), Arc::downgrade(public));
        admin.register(&format!("{name} [filterstr...]"), help, move |arguments| {
            let ops = &*ops.upgrade().ok_or("the OSD has shut down")?;
            let clients =
                arguments.get("filterstr").unwrap_or_default().split_whitespace().collect();
            let (config, now) = (ops.config.current(), (clock::now(), clock::system_time()));
            Ok(run(&Dump { ops, public: &public, config, clients, now }))
        });
    };
    register("dump_ops_in_flight", "show the requests in flight, oldest first", |it| {
        it.in_flight(MAX_LISTED)
    });
    register("ops", "the same as dump_ops_in_flight", |it| it.in_flight(MAX_LISTED));
    register("dump_oldest_ops", "show only the ten oldest of them", |it| it.in_flight(10));
    register("dump_blocked_ops", "show those older than osd_op_complaint_time", |it| {
        it.blocked(MAX_LISTED)
    });
    register("dump_blocked_ops_count", "count those", |it| it.blocked(0));
    register("dump_historic_ops", "show the slowest recent requests, oldest first", |it| {
        let mut slowest = it.ops.history(it.now.0).0;
        slowest.sort_by_key(Record::order_of_arrival);
        it.historic(&slowest)
    });
    register("dump_historic_ops_by_duration", "show them, slowest first", |it| {
        it.historic(&it.ops.history(it.now.0).0)
    });
    register(
        "dump_historic_slow_ops",
        "show the latest requests over osd_op_history_slow_op_threshold",
        |it| {
            json!({
                "num to keep": it.config.options.osd_op_history_slow_op_size.0,
                "threshold to keep": seconds(it.config.options.osd_op_history_slow_op_threshold.0),
                "Ops": it.list(&it.ops.history(it.now.0).1, usize::MAX),
            })
        },
    );
}

impl Dump<'_> {
    fn is_wanted(&self, record: &Record) -> bool {
        self.clients.is_empty() || self.clients.iter().any(|client| record.is_from(client))
    }

    fn list(&self, records: &[Record], limit: usize) -> Value {
        records
            .iter()
            .filter(|it| self.is_wanted(it))
            .take(limit)
            .map(|it| it.to_json(self.now))
            .collect()
    }

    /// Returns the requests of at least this age, oldest first, with those that the messenger holds back.
    fn older_than(&self, age: Duration) -> Vec<Record> {
        let is_old = |record: &Record| record.duration(self.now.0) >= age;
        let connections = self.public.upgrade().map(|it| it.connections()).unwrap_or_default();
        let mut records = self.ops.in_flight(is_old);
        records.extend(connections.iter().filter_map(Record::held_on).filter(is_old));
        records.retain(|it| self.is_wanted(it));
        records.sort_by_key(Record::order_of_arrival);
        records
    }

    fn in_flight(&self, limit: usize) -> Value {
        let records = self.older_than(Duration::ZERO);
        json!({ "ops": self.list(&records, limit), "num_ops": records.len() })
    }

    fn blocked(&self, limit: usize) -> Value {
        let complaint_time = self.config.options.osd_op_complaint_time.0;
        let records = self.older_than(complaint_time);
        json!({ "ops": self.list(&records, limit), "complaint_time": seconds(complaint_time), "num_blocked_ops": records.len() })
    }

    fn historic(&self, records: &[Record]) -> Value {
        json!({
            "size": self.config.options.osd_op_history_size.0,
            "duration": seconds(self.config.options.osd_op_history_duration.0),
            "ops": self.list(records, usize::MAX),
        })
    }
}

/// Whole seconds are an integer, as in Ceph's dumps.
fn seconds(time: Duration) -> Value {
    if time.subsec_nanos() == 0 { time.as_secs().into() } else { time.as_secs_f64().into() }
}
