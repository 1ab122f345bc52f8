//! The workers' counts: by worker under Ceph's names, and by message type.

use osd_net_msgr::driver::WorkerView;
use osd_net_msgr::perf::{KINDS, Spread, Stat, Tally, Way};

use super::{Reading, Section, Value};
use crate::Counter;

/// The types that are told apart. The set is fixed, so that a peer cannot make a new series.
const TYPES: &[(usize, &str)] = &[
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

const RECEIVED: &str = "Messages handed to the handler.";
const SENT: &str = "Messages taken for sending, without replays.";

pub(super) fn sections(workers: &[WorkerView]) -> Vec<Section> {
    let unnamed = (0..KINDS).filter(|kind| TYPES.iter().all(|(named, _)| named != kind)).collect();
    let types = TYPES.iter().map(|(kind, name)| (vec![*kind], *name)).chain([(unnamed, "other")]);
    let by_type = types.map(|(kinds, name)| of_type(workers, &kinds, name));
    workers.iter().enumerate().map(of_worker).chain(by_type).collect()
}

fn of_worker((number, worker): (usize, &WorkerView)) -> Section {
    let shard = &worker.shard;
    let messages =
        |way| Value::Total(shard.kinds.iter().map(|it| it[way as usize].count.get()).sum());
    let mut readings = vec![
        Reading::new("msgr_recv_messages", RECEIVED, messages(Way::In)),
        Reading::new("msgr_send_messages", SENT, messages(Way::Out)),
        Reading::new(
            "msgr_active_connections",
            "Connections that the worker has.",
            Value::Level(worker.sessions()),
        ),
        Reading::new(
            "msgr_running_total_time",
            "The time that the worker was not asleep.",
            Value::Time(worker.activity.busy().as_nanos() as u64),
        ),
    ];
    let names = Stat::ALL.iter().map(|it| (it.name(), it.help()));
    let names = names.chain(Counter::ALL.iter().map(|it| (it.name(), it.help())));
    for ((name, help), count) in names.zip(shard.stats.iter().chain(&shard.events)) {
        readings.push(Reading::new(name, help, Value::Total(count.get())));
    }
    for (spread, buckets) in Spread::ALL.iter().zip(&shard.histograms) {
        let buckets = buckets.iter().map(|it| [it.count.get(), it.sum.get()]).collect();
        let value = Value::Histogram { is_time: spread.is_time(), buckets };
        readings.push(Reading::new(spread.name(), spread.help(), value));
    }
    let labels = vec![("worker", number.to_string())];
    Section {
        name: format!("AsyncMessenger::Worker-{number}"),
        family: "osd_net",
        labels,
        readings,
    }
}

fn of_type(workers: &[WorkerView], kinds: &[usize], name: &str) -> Section {
    let total = |way: Way, read: fn(&Tally) -> u64| {
        let of = |it: &WorkerView| {
            kinds.iter().map(|kind| read(&it.shard.kinds[*kind][way as usize])).sum::<u64>()
        };
        Value::Total(workers.iter().map(of).sum())
    };
    let bytes = "The bytes in their three segments.";
    let readings = vec![
        Reading::new("recv_messages", RECEIVED, total(Way::In, |it| it.count.get())),
        Reading::new("recv_bytes", bytes, total(Way::In, |it| it.sum.get())),
        Reading::new("send_messages", SENT, total(Way::Out, |it| it.count.get())),
        Reading::new("send_bytes", bytes, total(Way::Out, |it| it.sum.get())),
    ];
    let labels = vec![("type", name.to_owned())];
    Section {
        name: format!("AsyncMessenger::Type-{name}"),
        family: "osd_net_type",
        labels,
        readings,
    }
}
