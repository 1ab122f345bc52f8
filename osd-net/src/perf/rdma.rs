//! Our counts for an open device, and its ports' own from sysfs.

use std::path::Path;

use osd_net_rdma::{DeviceStatus, Stat};

use super::{Reading, Section, Value};

pub(super) fn sections(device: &DeviceStatus) -> Vec<Section> {
    let level = |name, help, value: usize| Reading::new(name, help, Value::Level(value as u64));
    let mut readings = vec![
        level("queue_pairs", "Reliable queue pairs.", device.queue_pairs),
        level("pinned_bytes", "Registered memory.", device.pinned_bytes),
        level(
            "bulk_in_use_bytes",
            "Registered memory that payloads hold.",
            device.bulk_bytes_in_use,
        ),
    ];
    readings.extend(
        Stat::ALL
            .iter()
            .map(|it| Reading::new(it.name(), it.help(), Value::Total(device.stat(*it)))),
    );
    let (name, labels) = (&device.name, vec![("device", device.name.clone())]);

    let folder = Path::new("/sys/class/infiniband").join(name).join("ports");
    let port = |number: String| Section {
        name: format!("AsyncMessenger::RDMAPort-{name}-{number}"),
        family: "osd_net_rdma_port",
        readings: port_counters(&folder.join(&number)),
        labels: [&labels[..], &[("port", number)]].concat(),
    };
    let ports: Vec<_> = names_in(&folder).into_iter().map(port).collect();
    let ours = Section {
        name: format!("AsyncMessenger::RDMADispatcher-{name}"),
        family: "osd_net_rdma",
        labels,
        readings,
    };
    std::iter::once(ours).chain(ports).collect()
}

fn port_counters(port: &Path) -> Vec<Reading> {
    let in_folder = |folder| {
        let folder = port.join(folder);
        // `lifespan` is a setting, and a device refuses to read the counters that it lacks.
        names_in(&folder).into_iter().filter(|name| name != "lifespan").filter_map(move |name| {
            let count = std::fs::read_to_string(folder.join(&name)).ok()?.trim().parse().ok()?;
            Some(Reading::new(
                name,
                "The port's own count, for all of its users.",
                Value::Total(count),
            ))
        })
    };
    ["counters", "hw_counters"].into_iter().flat_map(in_folder).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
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
