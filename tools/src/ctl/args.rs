//! The command line of `osd-netctl`. The doc comments on fields are its `--help`.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, Command, Parser};
use osd_net::EntityAddr;

use crate::cli;
use crate::output::FormatFlags;

/// Looks inside a daemon through its admin socket, and checks this host and the paths to OSDs.
#[derive(Parser)]
#[command(name = "osd-netctl", version, after_help = COMMANDS)]
pub(super) struct Args {
    /// `top`, `doctor`, `qualify`, `survey` or an admin command. A daemon may come first, as with
    /// `ceph daemon`: `osd.3 peers`, or the path of its socket
    #[arg(required = true, value_name = "COMMAND", value_parser = CommandWordParser, hide_possible_values = true)]
    pub(super) words: Vec<String>,
    /// The daemon's admin socket. The default is admin_socket, as -c and --name give it
    #[arg(short, long, value_name = "PATH", env = "OSD_NET_SOCKET")]
    pub(super) socket: Option<PathBuf>,
    #[command(flatten)]
    pub(super) format: FormatFlags,
    /// For doctor and qualify: test the path to the OSD at this public address
    #[arg(long)]
    pub(super) addr: Option<EntityAddr>,
    /// For qualify: the file for the report [default: osd-net-qualify.json]
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// For top: the time between two views
    #[arg(long, value_name = "S", default_value = "1", value_parser = cli::seconds)]
    pub(super) interval: Duration,
    /// For top: print this many views one after the other, and exit
    #[arg(long, value_name = "N")]
    pub(super) count: Option<u64>,
    /// For survey: end after this long, even if some OSDs never answer
    #[arg(long, value_name = "S", default_value = "60", value_parser = cli::seconds)]
    pub(super) timeout: Duration,
}

const COMMANDS: &str = "Commands:
  top             Show threads and connections, live
  doctor          Check devices, ports, GIDs, MTUs, memlock and permissions
  qualify         Try each verb, transfers and faults against osd-netd on another host
  survey          Measure the path to every OSD of a Ceph cluster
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
        let words = "top doctor qualify survey help version peers peer add rm dump_osd_network dump_threads messenger perf \
                     dump schema reset histogram all rdma status config show get set log filter stats";
        Some(Box::new(words.split(' ').map(PossibleValue::new)))
    }
}

/// A command that runs in this program, and not in a daemon.
struct OwnCommand {
    name: &'static str,
    about: &'static str,
    usage: &'static str,
    flags: &'static [&'static str],
}

const OWN_COMMANDS: [OwnCommand; 4] = [
    OwnCommand {
        name: "top",
        about: "Shows a daemon's threads and connections, live.",
        usage: "osd-netctl [osd.N] top [OPTIONS]",
        flags: &["socket", "interval", "count"],
    },
    OwnCommand {
        name: "doctor",
        about: "Checks this host's RDMA devices, and with --addr the path to an OSD.",
        usage: "osd-netctl doctor [OPTIONS]",
        flags: &["addr", "json", "format"],
    },
    OwnCommand {
        name: "qualify",
        about: "Tries each verb, transfers and faults against osd-netd on another host.",
        usage: "osd-netctl qualify --addr <ADDR> [OPTIONS]",
        flags: &["addr", "report", "json", "format"],
    },
    OwnCommand {
        name: "survey",
        about: "Measures the path from this host to every OSD of a Ceph cluster. It writes nothing, and \
                needs only a key with mon 'allow r' and osd 'allow r'.",
        usage: "osd-netctl survey [OPTIONS]",
        flags: &["timeout", "json", "format"],
    },
];

/// The options that users set for a survey. It accepts the others too.
const SURVEY_OPTIONS: [&str; 6] =
    ["keyring", "mon_host", "ms_client_mode", "ms_type", "no_mon_config", "debug_ms"];

impl cli::Program for Args {
    /// Any words can be a command, so the parser has no subcommands that could have a help of their own.
    fn adjust(program: Command) -> Command {
        let named =
            std::env::args_os().find_map(|word| OWN_COMMANDS.iter().find(|it| word == it.name));
        let Some(command) = named else { return program };
        let connects = command.name != "top";
        let is_about_connecting = |option: &str| match command.name {
            "survey" => SURVEY_OPTIONS.contains(&option),
            _ => cli::is_option(option),
        };
        let applies = |id: &str| match id {
            "conf" | "name" => true,
            "admin_socket" => !connects,
            _ => {
                command.flags.contains(&id)
                    || connects && (id == cli::CLIENT_ID || is_about_connecting(id))
            }
        };
        let program =
            program.about(command.about).override_usage(command.usage).after_help(None::<&str>);
        program
            .mut_args(|flag| if applies(flag.get_id().as_str()) { flag } else { flag.hide(true) })
    }
}
