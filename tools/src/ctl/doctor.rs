//! `osd-netctl doctor` and `osd-netctl qualify`, which print the findings of [`osd_net::doctor`].

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use osd_net::doctor::{Finding, Verdict, examine_host, examine_path};
use osd_net::{Config, EntityAddr, Network};
use serde_json::{Value, json};

use crate::output::Format;
use crate::table::printable;

/// What identifies a card in its folder of sysfs.
const CARD_FILES: [&str; 6] =
    ["node_type", "hca_type", "board_id", "fw_ver", "device/vendor", "device/device"];

/// Checks this host, and the path to `addr` if there is one. Fails if any check does.
pub(super) async fn run(
    config: &Config,
    addr: Option<EntityAddr>,
    format: Format,
) -> anyhow::Result<()> {
    print(&examine(config, addr).await?, format)
}

/// Examines this host and the path over RDMA, then qualifies the card, and writes all that it has found to `report`.
pub(super) async fn qualify(
    config: &Config,
    addr: EntityAddr,
    report: &Path,
    format: Format,
) -> anyhow::Result<()> {
    let cannot_write =
        || format!("cannot write {}: name another file with --report", report.display());
    let config = config.clone().with("ms_type", "async+rdma")?;
    let mut findings = examine(&config, Some(addr)).await?;
    let mut file = std::fs::File::create(report).with_context(cannot_write)?;
    // The steps also run if RDMA has failed, since they show which of the card's features is to blame.
    if findings.iter().any(|it| it.check == "authentication" && it.verdict == Verdict::Ok) {
        findings.extend(osd_net::doctor::qualify(&config, addr).await);
    }
    let options =
        Config::options().iter().map(|it| it.name).filter(|name| name.starts_with("ms_async_rdma"));
    let content = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "kernel": rustix::system::uname().release().to_string_lossy(),
        "cards": cards(),
        "options": options.map(|name| (name, config.get(name))).collect::<Value>(),
        "findings": findings.iter().map(to_json).collect::<Value>(),
    });
    writeln!(file, "{content:#}").with_context(cannot_write)?;
    eprintln!("The report is in {}.", report.display());
    print(&findings, format)
}

async fn examine(config: &Config, addr: Option<EntityAddr>) -> anyhow::Result<Vec<Finding>> {
    let mut findings = examine_host(config);
    if let Some(addr) = addr {
        findings.extend(examine_path(&Network::new(config)?, addr).await);
    }
    Ok(findings)
}

fn cards() -> Value {
    let describe = |card: std::fs::DirEntry| {
        let read =
            |file| Some(std::fs::read_to_string(card.path().join(file)).ok()?.trim().to_owned());
        (
            card.file_name().to_string_lossy().into_owned(),
            CARD_FILES.iter().map(|it| (*it, read(*it))).collect::<Value>(),
        )
    };
    std::fs::read_dir("/sys/class/infiniband")
        .into_iter()
        .flatten()
        .flatten()
        .map(describe)
        .collect()
}

/// Prints the findings, and fails if one is a failure.
fn print(findings: &[Finding], format: Format) -> anyhow::Result<()> {
    let value = json!({ "findings": findings.iter().map(to_json).collect::<Value>() });
    format.print(&value, || findings.iter().map(to_text).collect::<String>())?;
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
