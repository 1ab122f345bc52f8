//! The sections of an open RDMA device: the dispatcher's counters, and each port's from sysfs.

use std::path::{Path, PathBuf};

use osd_net_rdma::{DeviceStatus, Stat};
use serde_json::json;

use super::section::{Reading, Section, Value};

/// Each driver has its own names for its counters. A name belongs to the first group that has a part of it.
const LOSS_GROUPS: [(&str, &[&str]); 3] = [
    ("receiver_not_ready", &["rnr", "out_of_buffer"]),
    ("congestion", &["cnp", "ecn", "txwait", "xmit_wait"]),
    ("retransmissions", &["retr", "resend", "timeout", "seq", "dup", "oos_drop", "send_err"]),
];

fn ports_folder(device: &str) -> PathBuf {
    Path::new("/sys/class/infiniband").join(device).join("ports")
}

/// Returns each port's own counters of lost packets and of congestion, by port, group and name.
pub(crate) fn loss_counters(device: &str) -> serde_json::Value {
    let folder = ports_folder(device);
    let of_port =
        |number: String| (number.clone(), group_counters(port_counters(&folder.join(number))));
    sorted_file_names(&folder).into_iter().map(of_port).collect()
}

/// Returns how often a port has had to send again. It leaves out what the port has received twice or
/// out of sequence, which is the other direction's loss.
pub(crate) fn port_retransmissions(device: &str, port: u8) -> Option<u64> {
    let groups = group_counters(port_counters(&ports_folder(device).join(port.to_string())));
    let is_own = |name: &str| !["dup", "out_of_seq", "oos"].iter().any(|part| name.contains(part));
    let counters = groups["retransmissions"].as_object()?.iter().filter(|(name, _)| is_own(name));
    counters.filter_map(|(_, count)| count.as_u64()).reduce(u64::saturating_add)
}

fn group_counters(counters: Vec<Reading>) -> serde_json::Value {
    let mut groups: serde_json::Value =
        LOSS_GROUPS.iter().map(|(group, _)| (*group, json!({}))).collect();
    for Reading { name, value, .. } in counters {
        let has_part = |parts: &[&str]| parts.iter().any(|part| name.to_lowercase().contains(part));
        if let (Some((group, _)), Value::Total(count)) =
            (LOSS_GROUPS.iter().find(|it| has_part(it.1)), value)
        {
            groups[group][&*name] = count.into();
        }
    }
    groups
}

pub(super) fn sections(device: &DeviceStatus) -> Vec<Section> {
    let gauge = |name, help, value: usize| Reading::new(name, help, Value::Gauge(value as u64));
    let mut readings = vec![
        gauge("queue_pairs", "Reliable queue pairs.", device.queue_pairs),
        gauge("pinned_bytes", "Registered memory.", device.pinned_bytes),
        gauge(
            "bulk_in_use_bytes",
            "Registered memory that payloads hold.",
            device.bulk_bytes_in_use,
        ),
    ];
    readings.extend(
        Stat::ALL
            .iter()
            .map(|stat| Reading::new(stat.name(), stat.help(), Value::Total(device.stat(*stat)))),
    );
    let (name, labels) = (&device.name, vec![("device", device.name.clone())]);

    let folder = ports_folder(name);
    let port = |number: String| Section {
        name: format!("AsyncMessenger::RDMAPort-{name}-{number}"),
        metric_prefix: "osd_net_rdma_port",
        readings: port_counters(&folder.join(&number)),
        labels: [&labels[..], &[("port", number)]].concat(),
    };
    let ports: Vec<_> = sorted_file_names(&folder).into_iter().map(port).collect();
    let dispatcher = Section {
        name: format!("AsyncMessenger::RDMADispatcher-{name}"),
        metric_prefix: "osd_net_rdma",
        labels,
        readings,
    };
    std::iter::once(dispatcher).chain(ports).collect()
}

fn port_counters(port: &Path) -> Vec<Reading> {
    let in_folder = |folder| {
        let folder = port.join(folder);
        // `lifespan` is a setting, not a counter. A counter that the device lacks is unreadable.
        sorted_file_names(&folder).into_iter().filter(|name| name != "lifespan").filter_map(
            move |name| {
                let count =
                    std::fs::read_to_string(folder.join(&name)).ok()?.trim().parse().ok()?;
                Some(Reading::new(
                    name,
                    "The port's own count, for all of its users.",
                    Value::Total(count),
                ))
            },
        )
    };
    ["counters", "hw_counters"].into_iter().flat_map(in_folder).collect()
}

fn sorted_file_names(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_gives_every_counter_that_can_be_read() {
        let port = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("counters/multicast_rcv_packets", "7\n"),
            ("counters/symbol_error", "N/A (no PMA)\n"),
            ("counters/unicast_xmit_packets", "9\n"),
            ("hw_counters/lifespan", "10\n"),
            ("hw_counters/out_of_buffer", "1\n"),
        ] {
            let path = port.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        }
        let names: Vec<_> = port_counters(port.path()).into_iter().map(|it| it.name).collect();
        assert_eq!(names, ["multicast_rcv_packets", "unicast_xmit_packets", "out_of_buffer"]);
    }

    #[test]
    fn each_drivers_counters_fall_into_their_groups() {
        let names = "rnr_nak_retry_err local_ack_timeout_err np_cnp_sent rx_write_requests tcpRetransSegs RxECNMrkd";
        let counters = names.split(' ').map(|name| Reading::new(name, "", Value::Total(1)));
        let expected = json!({
            "receiver_not_ready": { "rnr_nak_retry_err": 1 },
            "congestion": { "np_cnp_sent": 1, "RxECNMrkd": 1 },
            "retransmissions": { "local_ack_timeout_err": 1, "tcpRetransSegs": 1 },
        });
        assert_eq!(group_counters(counters.collect()), expected);
    }
}
