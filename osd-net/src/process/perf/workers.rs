//! The sections that come from the workers: one for each worker, with Ceph's counter names, one for
//! each message type, and one for the memory budget.

use osd_net_msgr::perf::{AvgCount, Direction, Histogram, MESSAGE_TYPES, Stat, counted_elsewhere};
use osd_net_msgr::runtime::{BudgetView, WorkerView};

use super::section::{Bucket, Reading, Section, Value};
use crate::Counter;

/// The message types that get a section of their own. The set is fixed, so that a peer cannot
/// create a new metric series by sending a new type.
const NAMED_TYPES: &[(usize, &str)] = &[
    (2, "ping"),
    (4, "mon_map"),
    (15, "mon_subscribe"),
    (17, "auth"),
    (18, "auth_reply"),
    (41, "osd_map"),
    (42, "osd_op"),
    (43, "osd_op_reply"),
    (44, "watch_notify"),
    (50, "mon_command"),
    (51, "mon_command_ack"),
    (70, "osd_ping"),
    (71, "osd_boot"),
    (72, "osd_failure"),
    (79, "osd_beacon"),
    (105, "pg_push"),
    (106, "pg_pull"),
    (107, "pg_push_reply"),
    (108, "ec_write"),
    (109, "ec_write_reply"),
    (110, "ec_read"),
    (111, "ec_read_reply"),
    (112, "osd_repop"),
    (113, "osd_repop_reply"),
];

const RECEIVED_HELP: &str = "Messages handed to the handler.";
const SENT_HELP: &str = "Messages taken for sending, without replays.";

pub(super) fn sections(workers: &[(String, WorkerView)]) -> Vec<Section> {
    let unnamed = (0..MESSAGE_TYPES)
        .filter(|kind| NAMED_TYPES.iter().all(|(named, _)| named != kind))
        .collect();
    let types =
        NAMED_TYPES.iter().map(|(kind, name)| (vec![*kind], *name)).chain([(unnamed, "other")]);
    let by_type = types.map(|(kinds, name)| type_section(workers, &kinds, name));
    workers.iter().enumerate().map(worker_section).chain(by_type).collect()
}

/// The first worker's section also has what was counted on threads that are no workers.
pub(super) fn worker_section((index, (name, worker)): (usize, &(String, WorkerView))) -> Section {
    let shard = &worker.shard;
    let messages = |direction| {
        Value::Total(shard.by_type.iter().map(|kind| kind[direction as usize].count.get()).sum())
    };
    let mut readings = vec![
        Reading::new("msgr_recv_messages", RECEIVED_HELP, messages(Direction::In)),
        Reading::new("msgr_send_messages", SENT_HELP, messages(Direction::Out)),
        Reading::new(
            "msgr_active_connections",
            "Connections that the worker has.",
            Value::Gauge(worker.sessions()),
        ),
        Reading::new(
            "msgr_running_total_time",
            "The time that the worker was not asleep.",
            Value::Time(worker.activity.busy().as_nanos() as u64),
        ),
    ];
    for (stat, count) in Stat::ALL.iter().zip(&shard.stats) {
        let total = count.get() + if index == 0 { counted_elsewhere(*stat) } else { 0 };
        readings.push(Reading::new(stat.name(), stat.help(), Value::Total(total)));
    }
    for (counter, count) in Counter::ALL.iter().zip(&shard.events) {
        readings.push(Reading::new(counter.name(), counter.help(), Value::Total(count.get())));
    }
    for (histogram, buckets) in Histogram::ALL.iter().zip(&shard.histograms) {
        let buckets = buckets
            .iter()
            .map(|bucket| Bucket { count: bucket.count.get(), sum: bucket.sum.get() })
            .collect();
        let value = Value::Histogram { is_time: histogram.is_time(), buckets };
        readings.push(Reading::new(histogram.name(), histogram.help(), value));
    }
    let labels = vec![("worker", name.clone())];
    Section {
        name: format!("AsyncMessenger::Worker-{name}"),
        metric_prefix: "osd_net",
        labels,
        readings,
    }
}

fn type_section(workers: &[(String, WorkerView)], kinds: &[usize], name: &str) -> Section {
    let total = |direction: Direction, read: fn(&AvgCount) -> u64| {
        let of_one = |(_, worker): &(String, WorkerView)| {
            kinds
                .iter()
                .map(|kind| read(&worker.shard.by_type[*kind][direction as usize]))
                .sum::<u64>()
        };
        Value::Total(workers.iter().map(of_one).sum())
    };
    let bytes = "The bytes in their three segments.";
    let readings = vec![
        Reading::new("recv_messages", RECEIVED_HELP, total(Direction::In, |it| it.count.get())),
        Reading::new("recv_bytes", bytes, total(Direction::In, |it| it.sum.get())),
        Reading::new("send_messages", SENT_HELP, total(Direction::Out, |it| it.count.get())),
        Reading::new("send_bytes", bytes, total(Direction::Out, |it| it.sum.get())),
    ];
    let labels = vec![("type", name.to_owned())];
    Section {
        name: format!("AsyncMessenger::Type-{name}"),
        metric_prefix: "osd_net_type",
        labels,
        readings,
    }
}

pub(super) fn memory_section(budget: &BudgetView) -> Section {
    let gauge = |name, help, bytes: usize| Reading::new(name, help, Value::Gauge(bytes as u64));
    Section {
        name: "AsyncMessenger::Memory".into(),
        metric_prefix: "osd_net_memory",
        labels: Vec::new(),
        readings: vec![
            gauge("budget_bytes", "The value of ms_memory_budget.", budget.limit()),
            gauge(
                "droppable_bytes",
                "Memory held or reserved for unfinished frames, and for replies to lossy clients.",
                budget.droppable(),
            ),
            gauge(
                "queued_bytes",
                "Memory in send queues, and in all other replies.",
                budget.queued(),
            ),
        ],
    }
}
