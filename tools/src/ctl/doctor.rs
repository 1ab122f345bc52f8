//! `osd-netctl doctor` and `osd-netctl qualify`, which print the findings of [`osd_net::doctor`].

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use osd_net::doctor::{Finding, Verdict, examine_host, examine_path};
use osd_net::{Config, EntityAddr, Network};
use serde_json::{Value, json};

use super::survey;
use crate::cli::Options;
use crate::output::Format;
use crate::table::printable;

/// What identifies a card in its folder of sysfs.
const CARD_FILES: [&str; 6] =
    ["node_type", "hca_type", "board_id", "fw_ver", "device/vendor", "device/device"];

/// The seconds that the monitors get to say where an OSD is.
const MOUNT_TIMEOUT: &str = "10";

/// Returns the options to use, and the address of `--osd` or `--addr`.
///
/// An OSD of a cluster needs a ticket from the monitors, and answers only to its address with the nonce. So an address
/// is looked for in the map of the cluster that `survey` would use, unless a flag gives a key without any monitor.
pub(super) async fn locate(
    config: Config,
    options: &Options,
    osd: Option<u32>,
    addr: Option<EntityAddr>,
) -> anyhow::Result<(Config, Option<EntityAddr>)> {
    let connect = async |config: Config| {
        survey::connect(&config.with("client_mount_timeout", MOUNT_TIMEOUT)?).await
    };
    if let Some(id) = osd {
        let (network, monitor) = connect(config).await?;
        let map = monitor.osd_map();
        let info = map
            .osd(id)
            .with_context(|| format!("the cluster has no osd.{id}: see `ceph osd tree`"))?;
        let addrs = info
            .addrs
            .filter(|_| info.up)
            .with_context(|| format!("osd.{id} is down in the OSD map"))?;
        return Ok((network.config().clone(), Some(addrs.public)));
    }
    let is_set = |config: &Config, name| config.get(name).is_some_and(|it| !it.is_empty());
    let is_standalone = !is_set(&config, "mon_host") && is_set(&config, "keyring");
    let of_cluster =
        options.cluster_config(None).ok().filter(|it| is_set(it, "mon_host") && !is_standalone);
    // If the monitors cannot be asked, the checks say so themselves.
    if let (Some(wanted), Some(of_cluster)) = (addr, of_cluster)
        && let Ok((network, monitor)) = connect(of_cluster).await
    {
        let map = monitor.osd_map();
        let listed = map
            .osds()
            .filter(|(_, it)| it.up)
            .filter_map(|(_, it)| it.addrs)
            .flat_map(|it| [it.public, it.cluster]);
        if let Some(found) = listed.into_iter().find(|it| it.socket() == wanted.socket()) {
            return Ok((
                network.config().clone(),
                Some(if wanted.nonce() == 0 { found } else { wanted }),
            ));
        }
    }
    Ok((config, addr))
}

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
