//! The sections of an open RDMA device: the dispatcher's counters, and each port's from sysfs.

use std::path::Path;

use osd_net_rdma::{DeviceStatus, Stat};

use super::section::{Reading, Section, Value};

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

    let folder = Path::new("/sys/class/infiniband").join(name).join("ports");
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
}
