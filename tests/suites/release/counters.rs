//! Observes the counters of a running daemon, in `perf schema` and in Prometheus.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use osd_net_tests::daemon::Daemon;
use serde_json::Value;

use crate::surface::Surface;

pub(crate) fn observe(daemon: &Daemon, prometheus: SocketAddr, surface: &mut Surface) {
    for (section, counters) in daemon.admin("perf schema").as_object().unwrap() {
        // The kernel chooses the names of a port's counters, so we cannot promise to keep them.
        if section.contains("RDMAPort") {
            surface.add(&format!("counters {section}"), [""; 0]);
            continue;
        }
        for (name, schema) in counters.as_object().unwrap() {
            let property = |key| match &schema[key] {
                Value::String(text) => format!("{key}={text}"),
                other => format!("{key}={other}"),
            };
            let properties = ["type", "metric_type", "value_type", "units"].map(property);
            surface.add(&format!("counter {section} {name}"), properties);
        }
    }
    for line in scrape(prometheus).lines() {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' ')) {
            surface.add(&format!("metric {name}"), [kind]);
        } else if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#'))
        {
            let labels = labels.split(',').filter_map(|it| Some(it.split_once('=')?.0));
            surface.add(&format!("metric {name}"), labels.map(|label| format!("{{{label}}}")));
        }
    }
}

fn scrape(addr: SocketAddr) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(addr).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: osd\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}
