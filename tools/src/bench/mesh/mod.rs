//! `bench-osd mesh`, which measures every path between some hosts, and names the ones at fault.
//!
//! Each host runs a follower, which measures the paths that start there. The first host that is alive
//! also leads: it orders the measurements in rounds, and judges them.
//!
//! | Module | Job |
//! | --- | --- |
//! | `args` | Reads the flags. |
//! | `protocol`, `links` | Carry orders and results between any two hosts. |
//! | `node`, `card` | Set up this host's messengers, and find its card's speed. |
//! | `follower`, `measure` | Carry out the leader's orders. |
//! | `leader`, `dispatcher`, `rounds` | Decide what is measured when, and collect the results. |
//! | `paths`, `suspects` | Give each path its verdict, and explain the verdicts. |
//! | `report`, `text`, `html` | Show the outcome. |

mod args;
mod card;
mod dispatcher;
mod follower;
pub(super) mod fuzzing;
mod html;
mod leader;
mod links;
mod measure;
mod node;
mod paths;
mod protocol;
mod report;
mod rounds;
mod suspects;
mod text;

use anyhow::{bail, ensure};
use osd_net::Config;

pub(super) use self::args::Mesh;
use self::dispatcher::Dispatcher;
use self::follower::Follower;
use self::node::Node;
use self::report::Report;
use super::results::OutputFile;
use super::stop::StopFlag;
use crate::logging::Log;
use crate::output::{Format, print_note};

/// Takes part in a mesh until it ends. Every host fails if the leader has found a fault.
pub(super) async fn run(args: &Mesh, config: &Config, format: Format) -> anyhow::Result<()> {
    let (_log, stop) = (Log::start(config, tracing::Level::ERROR)?, &StopFlag::new()?);
    crate::cli::raise_file_limit();
    let page = args.report.as_deref().map(OutputFile::new).transpose()?;
    let (node, orders, mut statuses) = tokio::select! {
        started = Node::start(args, config) => started?,
        () = stop.wait() => bail!("interrupted"),
    };
    let follower = Follower::new(&node);
    let lead = async {
        loop {
            tokio::select! {
                () = follower.wait_for_turn_to_lead() => {}
                () = stop.wait() => return None,
            }
            let dispatcher = Dispatcher::new(&node, &mut statuses);
            tokio::select! {
                report = leader::lead(&node, dispatcher, stop) => return Some(report),
                () = follower.wait_for_earlier_leader() => {}
            }
        }
    };
    let outcome = tokio::select! {
        report = lead => match report {
            Some(report) => publish(&report, format, page),
            None => Err(anyhow::anyhow!("interrupted")),
        },
        outcome = follower.follow(orders) => outcome,
    };
    node.links.close().await;
    outcome
}

fn publish(report: &Report, format: Format, page: Option<OutputFile>) -> anyhow::Result<()> {
    // Both outputs are tried before an error is returned, so that one failure loses no other output.
    let printed = format.print(&report.to_json(), || text::render(report));
    page.map(|file| file.write(&html::render(report))).transpose()?;
    printed?;
    if let Some(why) = &report.why_no_rdma {
        print_note(format_args!("bench-osd: RDMA was not measured: {why}"));
    }
    ensure!(!report.was_interrupted, "interrupted, so some paths were not measured");
    match report.suspects.len() {
        0 => Ok(()),
        1 => bail!("there is 1 suspect"),
        count => bail!("there are {count} suspects"),
    }
}
