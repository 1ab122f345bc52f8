//! The command line of `osd-netctl`. The doc comments on fields are its `--help`.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, Command, Parser, Subcommand};
use osd_net::EntityAddr;

use crate::cli;
use crate::output::FormatFlags;

/// Looks inside a daemon through its admin socket, and checks this host and the paths to OSDs.
#[derive(Parser)]
#[command(name = "osd-netctl", version, after_help = DAEMON_COMMANDS)]
#[command(subcommand_negates_reqs = true, disable_help_subcommand = true)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Option<OwnCommand>,
    /// A daemon's command. The daemon may come first, as with `ceph daemon`: `osd.3 peers`, or the path of
    /// its socket
    #[arg(required = true, value_name = "DAEMON_COMMAND", value_parser = CommandWordParser, hide_possible_values = true)]
    pub(super) words: Vec<String>,
    /// The daemon's admin socket. The default is admin_socket, as -c and --name give it
    #[arg(global = true, short, long, value_name = "PATH", env = "OSD_NET_SOCKET")]
    pub(super) socket: Option<PathBuf>,
    #[command(flatten)]
    pub(super) format: FormatFlags,
    /// For doctor and qualify: test the path to the OSD at this public address
    #[arg(global = true, long)]
    pub(super) addr: Option<EntityAddr>,
    /// For qualify: the file for the report [default: osd-net-qualify.json]
    #[arg(global = true, long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// For top: the time between two views
    #[arg(global = true, long, value_name = "S", default_value = "1", value_parser = cli::seconds)]
    pub(super) interval: Duration,
    /// For top: print this many views one after the other, and exit
    #[arg(global = true, long, value_name = "N")]
    pub(super) count: Option<u64>,
    /// For survey: end after this long, even if some OSDs never answer
    #[arg(global = true, long, value_name = "S", default_value = "60", value_parser = cli::seconds)]
    pub(super) timeout: Duration,
}

const DAEMON_COMMANDS: &str = "A daemon's commands:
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
        let words = "top help version peers peer add rm dump_osd_network dump_threads messenger perf \
                     dump schema reset histogram all rdma status config show get set log filter stats";
        Some(Box::new(words.split(' ').map(PossibleValue::new)))
    }
}

/// The commands that run in this program, and not in a daemon.
#[derive(Clone, Copy, Subcommand)]
pub(super) enum OwnCommand {
    /// Show a daemon's threads and connections, live
    #[command(override_usage = "osd-netctl [osd.N] top [OPTIONS]")]
    Top,
    /// Check devices, ports, GIDs, MTUs, memlock and permissions, and with --addr the path to an OSD
    Doctor,
    /// Try each verb, transfers and faults against osd-netd on another host
    #[command(override_usage = "osd-netctl qualify --addr <ADDR> [OPTIONS]")]
    Qualify,
    /// Measure the path to every OSD of a Ceph cluster. It writes nothing, and needs only a key with mon
    /// 'allow r' and osd 'allow r'
    Survey,
}

/// Returns whether a command's `--help` lists a flag. A survey accepts the other options too.
fn is_listed(command: &str, flag: &str) -> bool {
    let of_survey = [
        "timeout",
        "keyring",
        "mon_host",
        "ms_client_mode",
        "ms_type",
        "no_mon_config",
        "debug_ms",
    ];
    match (command, flag) {
        (_, "conf" | "name") => true,
        ("top", _) => ["socket", "admin_socket", "interval", "count"].contains(&flag),
        (_, "json" | "format" | cli::CLIENT_ID) | ("qualify", "report") => true,
        ("survey", _) => of_survey.contains(&flag),
        _ => flag == "addr" || (cli::is_option(flag) && flag != "admin_socket"),
    }
}

impl cli::Program for Args {
    fn adjust(program: Command) -> Command {
        cli::hide_inherited_flags(program, is_listed)
    }
}
