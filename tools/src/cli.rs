//! What the three programs share: Ceph's options as flags, value parsers, signals and exit codes.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, Parser};
use clap_complete::Shell;
use osd_net::{Config, Network};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::output::print_note;

/// The environment variables with which Ceph's programs choose a cluster, a key and options.
pub(crate) const CEPH_VARIABLES: [&str; 3] = ["CEPH_ARGS", "CEPH_CONF", "CEPH_KEYRING"];

/// The id of the flag `--id` in a program that is a client.
pub(crate) const CLIENT_ID: &str = "client_id";

/// A usage error. The program exits with code 2.
#[derive(Debug)]
pub(crate) struct Usage(pub(crate) String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// The Ceph options on a command line: the file that `-c` names, and each option given as a flag.
pub(crate) struct Options {
    pub(crate) file: Option<PathBuf>,
    pub(crate) flags: Vec<(&'static str, String)>,
}

impl Options {
    /// Builds the configuration of a program that uses no cluster, as the entity `name` or the one that
    /// `--name` gives. Flags override the file. Unless `--cluster` names a cluster after all, Ceph's
    /// variables are not read, and a note says so.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, or an option has an invalid value.
    pub(crate) fn config(&self, name: &str) -> Result<Config, Usage> {
        if let Some(variable) = set_ceph_variable().filter(|_| !self.has("cluster")) {
            print_note(format_args!(
                "{variable} is not read, since no cluster is used: pass flags instead"
            ));
        }
        self.config_from_flags(name)
    }

    /// Builds the configuration as [`config`](Self::config) does, without its note.
    pub(crate) fn config_from_flags(&self, name: &str) -> Result<Config, Usage> {
        if self.has("cluster") {
            return self.cluster_config(Some(name));
        }
        let name = self.flags.iter().find(|it| it.0 == "name").map_or(name, |it| &it.1);
        let build = || {
            let mut config = Config::new().with("name", name)?;
            self.file.iter().try_for_each(|file| config.read_file(file, name))?;
            self.flags.iter().try_fold(config, |config, (name, value)| config.with(name, value))
        };
        build().map_err(|error| Usage(error.to_string()))
    }

    /// Builds the configuration of a program that uses a cluster. Like Ceph's own, that also reads
    /// `CEPH_CONF`, `CEPH_ARGS` and `CEPH_KEYRING`, and has a default file.
    pub(crate) fn cluster_config(&self, name: Option<&str>) -> Result<Config, Usage> {
        let given = self.flags.iter().map(|(name, value)| (*name, value.as_str()));
        let flags: Vec<_> = name.map(|name| ("name", name)).into_iter().chain(given).collect();
        Config::load_with_flags(self.file.as_deref(), &flags)
            .map_err(|error| Usage(error.to_string()))
    }

    fn has(&self, option: &str) -> bool {
        self.flags.iter().any(|(name, _)| *name == option)
    }
}

/// Returns the first of [`CEPH_VARIABLES`] that has a value.
pub(crate) fn set_ceph_variable() -> Option<&'static str> {
    CEPH_VARIABLES.into_iter().find(|name| std::env::var_os(name).is_some_and(|it| !it.is_empty()))
}

/// The arguments of one program.
pub(crate) trait Program: Parser {
    /// Changes the command once it has Ceph's options, so that `--help` lists only what applies.
    fn adjust(command: Command) -> Command {
        command
    }

    /// Refuses what the parser alone cannot.
    fn check(_: &ArgMatches) -> Result<(), Usage> {
        Ok(())
    }
}

/// Returns whether a flag is one of Ceph's options.
pub(crate) fn is_option(id: &str) -> bool {
    Config::options().iter().any(|option| option.name == id)
}

/// Hides from each subcommand's `--help` the global flags for which `is_listed(subcommand, flag)` is false.
pub(crate) fn hide_inherited_flags(
    mut program: Command,
    is_listed: impl Fn(&str, &str) -> bool,
) -> Command {
    let global: Vec<Arg> =
        program.get_arguments().filter(|it| it.is_global_set()).cloned().collect();
    // A subcommand inherits each global flag, unless it has a copy of its own, which can be hidden.
    for command in program.get_subcommands_mut() {
        let hidden =
            global.iter().filter(|flag| !is_listed(command.get_name(), flag.get_id().as_str()));
        let hidden: Vec<_> = hidden.map(|flag| flag.clone().hide(true)).collect();
        *command = std::mem::take(command).args(hidden);
    }
    program
}

/// Parses the command line and runs `job`. An error is printed as one line, and gives exit code 2
/// if it is a [`Usage`] and 1 otherwise.
pub(crate) fn main<A: Program>(
    job: impl AsyncFnOnce(A, Options) -> anyhow::Result<()>,
) -> ExitCode {
    let command = command::<A>();
    let program = command.get_name().to_owned();
    let outcome = parse(command).and_then(|parsed| {
        let Some((args, options)) = parsed else { return Ok(()) };
        // The runtime uses only the main thread, so that tokio starts no threads of its own.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(job(args, options))
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // The reader closed standard output, as `head` does. That needs no message.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe)
        && error.chain().len() == 1
    {
        return ExitCode::FAILURE;
    }
    let _ = writeln!(
        std::io::stderr(),
        "{program}: {}",
        crate::table::printable(&format!("{error:#}"))
    );
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// Returns the program's whole command line.
pub(crate) fn command<A: Program>() -> Command {
    A::adjust(with_options(A::command()))
}

/// Adds `-c`, a flag for each Ceph option, `--completions` and `--manual`.
fn with_options(command: Command) -> Command {
    let file = Arg::new("conf")
        .short('c')
        .long("conf")
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .help("Read options from this ceph.conf");
    let flags = Config::options().iter().map(|option| {
        let default = match option.default {
            "" => String::new(),
            default => format!(" [default: {default}]"),
        };
        let is_common =
            ["ms_type", "public_addr", "admin_socket", "keyring", "name"].contains(&option.name);
        let short = [("name", 'n'), ("keyring", 'k'), ("keyfile", 'K'), ("mon_host", 'm')]
            .into_iter()
            .find(|it| it.0 == option.name);
        let flag = Arg::new(option.name)
            .short(short.map(|it| it.1))
            .long(option.name.replace('_', "-"))
            .alias(option.name)
            .value_name(option.placeholder)
            .allow_negative_numbers(true)
            .help(format!("{}{default}", option.help))
            .help_heading("Ceph options (--help lists all)")
            .hide_short_help(!is_common);
        if option.placeholder == "BOOL" {
            flag.num_args(0..=1).default_missing_value("true")
        } else {
            flag
        }
    });
    let completions = Arg::new("completions")
        .long("completions")
        .value_name("SHELL")
        .value_parser(clap::value_parser!(Shell))
        .exclusive(true)
        .help("Print a shell's completions");
    let manual = Arg::new("manual")
        .long("manual")
        .action(ArgAction::SetTrue)
        .exclusive(true)
        .help("Print the manual page");
    // A daemon has an `--id` of its own.
    let client_id = command.get_arguments().all(|arg| arg.get_id() != "id").then(|| {
        Arg::new(CLIENT_ID)
            .long("id")
            .alias("user")
            .value_name("ID")
            .conflicts_with("name")
            .help("Short for --name client.ID")
    });
    let global = |arg: Arg| arg.global(true);
    command
        .args_override_self(true)
        .args([global(file), completions, manual])
        .args(client_id.into_iter().chain(flags).map(global))
}

/// Parses the arguments. Returns `None` after printing completions or the manual page.
fn parse<A: Program>(mut command: Command) -> anyhow::Result<Option<(A, Options)>> {
    let matches = command.try_get_matches_from_mut(std::env::args_os()).map_err(usage)?;
    let mut description = Vec::new();
    if let Some(shell) = matches.get_one::<Shell>("completions") {
        let name = command.get_name().to_owned();
        clap_complete::generate(*shell, &mut command, name, &mut description);
    } else if matches.get_flag("manual") {
        clap_mangen::Man::new(command).section("8").render(&mut description)?;
    } else {
        A::check(&matches)?;
        return Ok(Some((A::from_arg_matches(&matches).map_err(usage)?, options(&matches))));
    }
    std::io::stdout().write_all(&description)?;
    Ok(None)
}

/// Shortens clap's error to one line. For `--help` and `--version` it prints and exits instead.
fn usage(error: clap::Error) -> Usage {
    if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        error.exit();
    }
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    let what = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    Usage(match error.get(ContextKind::SuggestedArg) {
        Some(similar) => format!("{what}; did you mean {similar}?"),
        None => format!("{what}; see --help"),
    })
}

fn options(matches: &ArgMatches) -> Options {
    let given = |name| Some((name, matches.get_one::<String>(name)?.clone()));
    let client_id = matches.try_get_one::<String>(CLIENT_ID).ok().flatten();
    let name = client_id.map(|id| ("name", format!("client.{id}")));
    Options {
        file: matches.get_one("conf").cloned(),
        flags: Config::options()
            .iter()
            .filter_map(|option| given(option.name))
            .chain(name)
            .collect(),
    }
}

/// Parses a size in bytes, with an optional unit.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    osd_net::parse_size(text).ok_or("expected a size such as 4096, 4K or 4MiB")
}

/// These bounds keep a `Duration` made from a number valid.
const POSITIVE: std::ops::RangeInclusive<f64> = 0.001..=1e9;

/// Parses a positive number.
pub(crate) fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| POSITIVE.contains(number))
        .ok_or("expected a number from 0.001 to 1e9")
}

/// Parses a number of seconds, or of the unit that follows it, as in fio's `--runtime 10m`.
fn parse_time(text: &str) -> Option<f64> {
    let units = [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let with_unit =
        units.iter().find_map(|(unit, factor)| Some((text.strip_suffix(unit)?, *factor)));
    let (number, factor) = with_unit.unwrap_or((text, 1.0));
    Some(number.trim().parse::<f64>().ok()? * factor)
}

/// Parses a positive time.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = parse_time(text).filter(|it| POSITIVE.contains(it));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected a number from 0.001 to 1e9, or a time such as 10m")
}

/// Parses a time as [`seconds`] does, but allows 0.
pub(crate) fn seconds_or_zero(text: &str) -> Result<Duration, &'static str> {
    if parse_time(text) == Some(0.0) { Ok(Duration::ZERO) } else { seconds(text) }
}

/// Parses the time of `--store-delay`.
pub(crate) fn delay(text: &str) -> Result<Duration, &'static str> {
    let seconds = parse_time(text).filter(|it| (0.0..=3600.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("expected a time such as 2ms or 100us, up to 1h")
}

/// Catches SIGTERM and SIGINT from now on. The future completes at the first of them.
pub(crate) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    })
}

/// SIGHUP, which logrotate sends to a Ceph daemon and which follows a closed terminal. A service outlives it.
pub(crate) struct Hangups(Signal);

impl Hangups {
    /// Catches the signal from now on.
    pub(crate) fn catch() -> std::io::Result<Self> {
        signal(SignalKind::hangup()).map(Self)
    }

    /// Reads the network's keyring again at each signal.
    pub(crate) async fn reload_keys(mut self, network: Network) {
        while self.0.recv().await.is_some() {
            network
                .reload_keyring()
                .unwrap_or_else(|error| tracing::warn!("the old keys stay: {error}"));
        }
    }
}

/// Raises the soft limit on open files to the hard limit, since each connection needs a descriptor.
pub(crate) fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
