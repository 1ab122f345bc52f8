//! Reads a program's metrics as Prometheus does.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::lab::{self, shell};

/// Returns the metrics at this address, or `None` if nothing serves them there yet.
pub fn try_scrape(addr: SocketAddr) -> Option<String> {
    let (mut stream, mut reply) = (TcpStream::connect(addr).ok()?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\nHost: osd\r\n\r\n").ok()?;
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    (head.split(' ').nth(1) == Some("200")).then(|| body.into())
}

pub fn scrape(addr: SocketAddr) -> String {
    try_scrape(addr).expect("the program serves its metrics")
}

/// Returns the value of the first series that begins with this text.
pub fn value_of(metrics: &str, series: &str) -> Option<f64> {
    metrics.lines().find(|line| line.starts_with(series))?.rsplit(' ').next()?.parse().ok()
}

/// Has `promtool` check the format and the names.
pub fn check_with_promtool(metrics: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, metrics).unwrap();
    shell(&format!("{} check metrics <{}", lab::file("promtool").display(), file.path().display()));
}
