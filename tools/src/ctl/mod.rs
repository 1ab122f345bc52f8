//! `osd-netctl`, which runs admin commands, `top`, `doctor` and `qualify`.

pub(crate) mod client;
mod doctor;
pub(crate) mod render;
mod screen;
mod top;

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, Command, Parser};
use osd_net::EntityAddr;

use crate::cli::{self, Options, Usage};
use crate::logging::Log;

/// Looks inside a daemon through its admin socket, and checks this host and the path to a peer.
#[derive(Parser)]
#[command(name = "osd-netctl", version, after_help = COMMANDS)]
struct Args {
    /// `top`, `doctor`, `qualify`, or an admin command
    #[arg(required = true, value_name = "COMMAND", value_parser = CommandWordParser, hide_possible_values = true)]
    words: Vec<String>,
    /// The daemon's admin socket. The default is admin_socket, as -c and --name give it
    #[arg(short, long, value_name = "PATH", env = "OSD_NET_SOCKET")]
    socket: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// For doctor and qualify: test the path to the OSD at this public address
    #[arg(long)]
    addr: Option<EntityAddr>,
    /// For qualify: the file for the report
    #[arg(long, value_name = "FILE", default_value = "osd-net-qualify.json")]
    report: PathBuf,
    /// For top: the time between two views
    #[arg(long, value_name = "S", default_value = "1", value_parser = cli::seconds)]
    interval: Duration,
    /// For top: print this many views one after the other, and exit
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

const COMMANDS: &str = "Commands:
  top             Show threads and connections, live
  doctor          Check devices, ports, GIDs, MTUs, memlock and permissions
  qualify         Try each verb, transfers and faults against osd-netd on another host
  peers           Show each peer's state
  messenger dump  Show every connection
  dump_threads    List every thread, and flag one that is stuck
  perf dump       Show the counters
  help            List all of the daemon's commands";

/// The parser of a command's words. It accepts any word, since an embedder can add commands. Its
/// list of the built-in words serves only the shell completions.
#[derive(Clone)]
struct CommandWordParser;

impl TypedValueParser for CommandWordParser {
    type Value = String;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        word: &OsStr,
    ) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(command, arg, word)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let words = "top doctor qualify help version peers peer add rm dump_osd_network dump_threads messenger perf \
                     dump schema reset histogram all rdma status config show get set log filter stats";
        Some(Box::new(words.split(' ').map(PossibleValue::new)))
    }
}

/// Runs `osd-netctl` with the process's arguments.
pub fn main() -> ExitCode {
    cli::main(run)
}

async fn run(args: Args, options: Options) -> anyhow::Result<()> {
    let (config, command) = (options.config("client.admin")?, args.words.join(" "));
    let _log = Log::start(&config, tracing::Level::ERROR)?;
    if command == "doctor" {
        return doctor::run(&config, args.addr, args.json).await;
    }
    if command == "qualify" {
        let usage =
            "qualify needs --addr: the address of `osd-netd --ms-type async+rdma` on another host";
        let addr = args.addr.ok_or_else(|| Usage(usage.into()))?;
        return doctor::qualify(&config, addr, &args.report, args.json).await;
    }
    if args.addr.is_some() || args.json && command == "top" {
        return Err(Usage(
            "--addr is only for doctor and qualify, and top has no --json; see --help".into(),
        )
        .into());
    }
    let socket = args.socket.as_deref().or(config.admin_socket());
    let socket =
        socket.ok_or_else(|| Usage("name the daemon's admin socket with --socket PATH".into()))?;
    if command == "top" {
        return top::run(socket, args.interval, args.count).await;
    }
    let reply = client::request(socket, &command).await?;
    let text = if args.json { format!("{reply:#}\n") } else { render::render(&command, &reply) };
    Ok(write!(std::io::stdout(), "{text}")?)
}
