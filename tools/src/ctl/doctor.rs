//! `osd-netctl doctor`, which prints the findings of [`osd_net::doctor`].

use std::io::Write;

use anyhow::ensure;
use osd_net::doctor::{Finding, Verdict, examine_host, examine_path};
use osd_net::{Config, EntityAddr, Network};
use serde_json::{Value, json};

use crate::table::printable;

/// Checks this host, and the path to `addr` if there is one. Fails if any check does.
pub(super) async fn run(
    config: &Config,
    addr: Option<EntityAddr>,
    json: bool,
) -> anyhow::Result<()> {
    let mut findings = examine_host(config);
    if let Some(addr) = addr {
        findings.extend(examine_path(&Network::new(config)?, addr).await);
    }
    let text = match json {
        true => {
            format!("{}\n", json!({ "findings": findings.iter().map(to_json).collect::<Value>() }))
        }
        false => findings.iter().map(to_text).collect(),
    };
    write!(std::io::stdout(), "{text}")?;
    let mut failed: Vec<_> =
        findings.iter().filter(|it| it.verdict == Verdict::Failure).map(|it| it.check).collect();
    failed.dedup();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

fn to_json(Finding { check, verdict, detail, fix, .. }: &Finding) -> Value {
    json!({ "check": check, "verdict": verdict.to_string(), "detail": detail, "fix": fix })
}

fn to_text(Finding { check, verdict, detail, fix, .. }: &Finding) -> String {
    let fix = fix.as_ref().map(|fix| format!("{:>24} {}\n", "fix:", printable(fix)));
    format!("{verdict:<8} {check:<15} {}\n{}", printable(detail), fix.unwrap_or_default())
}
