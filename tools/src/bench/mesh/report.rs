//! The outcome of a mesh, and its form in JSON.

use std::time::Duration;

use serde_json::{Value, json};

use super::paths::{Judged, PathId, Paths};
use super::protocol::Transport;
use super::suspects::{Subject, Suspect};
use crate::probe::{Fault, Latency, mib};

const SCHEMA: u32 = 1;

pub(super) struct Report {
    /// The hosts, as they were written in `--hosts`.
    pub(super) hosts: Vec<String>,
    pub(super) seconds: Duration,
    pub(super) paths: Paths,
    pub(super) all_to_one: Vec<AllToOne>,
    pub(super) suspects: Vec<Suspect>,
    pub(super) why_no_rdma: Option<String>,
    pub(super) was_interrupted: bool,
}

/// A round in which many hosts sent to one.
pub(super) struct AllToOne {
    pub(super) transport: Transport,
    pub(super) to: usize,
    pub(super) senders: usize,
    pub(super) bytes_per_sec: f64,
    pub(super) retransmits: Option<u64>,
    pub(super) fault: Option<Fault>,
}

impl Report {
    /// Returns the transports that have a path.
    pub(super) fn transports(&self) -> impl Iterator<Item = Transport> {
        Transport::ALL
            .into_iter()
            .filter(|transport| self.paths.keys().any(|id| id.transport == *transport))
    }

    pub(super) fn name(&self, subject: Subject) -> String {
        match subject {
            Subject::Host(host) => self.hosts[host].clone(),
            Subject::Path { from, to } => format!("{} → {}", self.hosts[from], self.hosts[to]),
        }
    }

    /// Describes a suspect, without its name.
    pub(super) fn describe(&self, Suspect { transport, fault, .. }: &Suspect) -> String {
        let over = transport.map(|it| format!(" over {}", it.name())).unwrap_or_default();
        format!("{}{over} ({})", fault.verdict, fault.detail)
    }

    pub(super) fn describe_all_to_one(&self, transport: Transport) -> Option<String> {
        let round = self.all_to_one.iter().find(|it| it.transport == transport)?;
        let retransmits = round.retransmits.map(|count| format!(", {count} retransmitted"));
        Some(format!(
            "{} hosts to {} at once: {} MiB/s{}, {}.",
            round.senders,
            self.hosts[round.to],
            mib(round.bytes_per_sec),
            retransmits.unwrap_or_default(),
            Fault::verdict_of(round.fault.as_ref())
        ))
    }

    /// Returns the sentence that stands in place of the suspects if there are none.
    pub(super) fn all_clear(&self) -> String {
        let scope = if self.was_interrupted {
            "that were measured before the run was stopped "
        } else {
            ""
        };
        format!("No suspects: all {} paths {scope}are ok.", self.paths.len())
    }

    pub(super) fn to_json(&self) -> Value {
        let suspect = |Suspect { subject, fault, .. }: &Suspect| match *subject {
            Subject::Host(host) => json!({ "host": self.hosts[host], "verdict": fault.verdict }),
            Subject::Path { from, to } => {
                json!({ "from": self.hosts[from], "to": self.hosts[to], "verdict": fault.verdict })
            }
        };
        let all_to_one = |round: &AllToOne| {
            json!({
                "to": self.hosts[round.to],
                "transport": round.transport,
                "senders": round.senders,
                "bytes_per_sec": round.bytes_per_sec.round(),
                "retransmits": round.retransmits,
                "verdict": Fault::verdict_of(round.fault.as_ref()),
                "detail": round.fault.as_ref().map(|it| &it.detail),
            })
        };
        json!({
            "schema": SCHEMA,
            "paths": self.paths.iter().map(|(id, path)| self.path_to_json(*id, path)).collect::<Value>(),
            "all_to_one": self.all_to_one.iter().map(all_to_one).collect::<Value>(),
            "suspects": self.suspects.iter().map(suspect).collect::<Value>(),
            "interrupted": self.was_interrupted,
        })
    }

    fn path_to_json(&self, id: PathId, Judged { sample, fault, attempts, .. }: &Judged) -> Value {
        json!({
            "from": self.hosts[id.from],
            "to": self.hosts[id.to],
            "transport": id.transport,
            "bytes_per_sec": sample.map_or(0.0, |it| it.bytes_per_sec.round()),
            "latency_us": Latency::to_json(sample.map(|it| it.latency)),
            "retransmits": sample.and_then(|it| it.retransmits),
            "loss": sample.map(|it| it.loss.share()),
            "flows": sample.map(|it| it.flows.to_json()),
            "attempts": attempts,
            "verdict": Fault::verdict_of(fault.as_ref()),
            "detail": fault.as_ref().map(|it| &it.detail),
        })
    }
}
