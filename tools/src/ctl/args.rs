//! The command line of `osd-netctl`. The doc comments on fields are its `--help`.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser, Subcommand};
use osd_net::EntityAddr;

use super::socket::split_daemon;
use crate::cli::{self, Usage};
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
    /// For doctor and qualify: test the path to the OSD at this address
    #[arg(global = true, long)]
    pub(super) addr: Option<EntityAddr>,
    /// For doctor: test the path to this OSD of a Ceph cluster
    #[arg(global = true, long, value_name = "N", conflicts_with = "addr", value_parser = osd_id)]
    pub(super) osd: Option<u32>,
    /// For watch: serve metrics over HTTP at this address, to anyone who reaches it
    #[arg(global = true, long, value_name = "IP:PORT")]
    pub(super) prometheus_addr: Option<SocketAddr>,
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

fn osd_id(text: &str) -> Result<u32, &'static str> {
    text.strip_prefix("osd.")
        .unwrap_or(text)
        .parse()
        .map_err(|_| "expected an OSD, as in 3 or osd.3")
}

const DAEMON_COMMANDS: &str = "A daemon's commands:
  peers               Show each peer's state
  dump_ops_in_flight  Show each request, and what it waits for
  messenger dump      Show every connection
  dump_threads        List every thread, and flag one that is stuck
  perf dump           Show the counters
  help                List all of the daemon's commands";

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
                     dump schema reset histogram all rdma status config show get set log filter stats \
                     dump_ops_in_flight dump_blocked_ops dump_historic_ops dump_historic_slow_ops";
        Some(Box::new(words.split(' ').map(PossibleValue::new)))
    }
}

/// The commands that run in this program, and not in a daemon.
#[derive(Clone, Copy, Subcommand)]
pub(super) enum OwnCommand {
    /// Show a daemon's threads, oldest requests and connections, live
    #[command(override_usage = "osd-netctl [osd.N] top [OPTIONS]")]
    Top,
    /// Check devices, ports, GIDs, MTUs, memlock and permissions, and with --osd or --addr the path to an OSD
    Doctor,
    /// Try each verb, transfers and faults against osd-netd on another host
    #[command(override_usage = "osd-netctl qualify --addr <ADDR> [OPTIONS]")]
    Qualify,
    /// Measure the path to every OSD of a Ceph cluster. It writes nothing, and needs only a key with mon
    /// 'allow r' and osd 'allow r'
    Survey,
    /// Survey a cluster with a small load until stopped. It logs each change of a verdict, and serves metrics
    Watch,
}

/// These options choose a ceph.conf and its sections, which every command reads.
const OF_ALL: [&str; 5] = ["conf", "name", cli::CLIENT_ID, "cluster", "no_config_file"];

/// Returns whether a flag has an effect on a command. Any name but our own commands' is that of a daemon's.
fn takes(command: &str, flag: &str) -> bool {
    let is_of_daemon =
        ["osd_", "ms_bind_", "public_", "admin_socket"].iter().any(|start| flag.starts_with(start));
    match (command, flag) {
        _ if OF_ALL.contains(&flag) => true,
        ("top" | "watch", "json" | "format") => flag == "format" && command == "top",
        (_, "json" | "format") | ("top", "interval" | "count") | ("qualify", "report") => true,
        ("doctor", "addr" | "osd")
        | ("qualify", "addr")
        | ("survey", "timeout")
        | ("watch", "prometheus_addr") => true,
        // These two are run with all of a daemon's options, to see what the daemon would.
        ("doctor" | "qualify", _) => cli::is_option(flag),
        ("survey" | "watch", _) => cli::is_option(flag) && !is_of_daemon,
        _ => ["socket", "admin_socket"].contains(&flag),
    }
}

/// Returns whether a command's `--help` lists a flag, which leaves out the options that it seldom needs.
fn is_listed(command: &str, flag: &str) -> bool {
    let of_survey =
        ["name", "keyring", "mon_host", "ms_client_mode", "ms_type", "no_mon_config", "debug_ms"];
    takes(command, flag)
        && match command {
            "top" => {
                ["conf", "name", "socket", "admin_socket", "interval", "count"].contains(&flag)
            }
            "survey" | "watch" => !cli::is_option(flag) || of_survey.contains(&flag),
            _ => flag != "admin_socket",
        }
}

impl cli::Program for Args {
    fn adjust(program: Command) -> Command {
        cli::hide_inherited_flags(program, is_listed)
    }

    fn check(matches: &ArgMatches) -> Result<(), Usage> {
        let words: Vec<String> = matches.get_many("words").into_iter().flatten().cloned().collect();
        let command = matches
            .subcommand_name()
            .map_or_else(|| split_daemon(&words).1.join(" "), String::from);
        let all = cli::command::<Self>();
        let flags =
            all.get_arguments().filter_map(|arg| Some((arg.get_id().as_str(), arg.get_long()?)));
        let mut given =
            flags.filter(|(id, _)| matches.value_source(id) == Some(ValueSource::CommandLine));
        let Some((id, flag)) = given.find(|(id, _)| !takes(&command, id)) else { return Ok(()) };
        let mut takers: Vec<_> =
            all.get_subcommands().map(Command::get_name).filter(|it| takes(it, id)).collect();
        takers.extend(takes("", id).then_some("a daemon's commands"));
        let takers = match &takers[..] {
            [others @ .., last] if !others.is_empty() => {
                format!("{} and {last}", others.join(", "))
            }
            _ => takers.concat(),
        };
        Err(Usage(format!(
            "--{flag} is only for {takers}, and would have no effect here; see --help"
        )))
    }
}
