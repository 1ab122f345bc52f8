//! Gives the fuzz target access to the mesh's parsers, and to all that a peer's result flows into.

use std::time::Duration;

use super::paths::{Attempt, Measurements, PathId};
use super::protocol::{Body, Envelope, Status, Transport};
use super::report::Report;
use super::{html, suspects, text};
use crate::bench::hosts;

const HOSTS: usize = 3;

/// Reads each line of the input as `--hosts` and as a peer's message, and reports on the results among
/// them. Returns the report as text and as HTML.
pub fn read_mesh_input(bytes: &[u8]) -> [String; 2] {
    let mut measurements = Measurements::default();
    for line in bytes.split(|byte| *byte == b'\n') {
        for entry in hosts::split(&String::from_utf8_lossy(line)).unwrap_or_default() {
            let _ = hosts::parse_entry(entry);
        }
        if let Some(Envelope { from, to, body, .. }) =
            Envelope::decode(line).filter(|it| it.is_within(HOSTS))
            && let Body::Status(Status { outcome: Some(outcome), has_rdma, .. }) = body
        {
            let transport = Transport::ALL[usize::from(has_rdma)];
            measurements.add(
                PathId { transport, from, to },
                Attempt { outcome, allowance: 1.0, link_rate: None },
            );
        }
    }
    let paths = measurements.judge();
    let report = Report {
        hosts: (0..HOSTS).map(|host| host.to_string()).collect(),
        seconds: Duration::from_secs(1),
        suspects: suspects::find(&paths, &[const { None }; HOSTS]),
        paths,
        all_to_one: Vec::new(),
        why_no_rdma: None,
        was_interrupted: false,
    };
    report.to_json();
    [text::render(&report), html::render(&report)]
}
