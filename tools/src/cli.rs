//! What the three programs share: Ceph's options as flags, value parsers, signals and exit codes.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, Parser};
use clap_complete::Shell;
use osd_net::{Config, ConfigError};
use tokio::signal::unix::{SignalKind, signal};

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
    /// Builds the configuration of the entity `name`, or of the one that `--name` gives. Flags
    /// override the file.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, or an option has an invalid value.
    pub(crate) fn config(&self, name: &str) -> Result<Config, Usage> {
        let name = self.name_flag().unwrap_or(name);
        let mut config =
            Config::new().with("name", name).map_err(|error| Usage(error.to_string()))?;
        let read = self.file.iter().try_for_each(|file| config.read_file(file, name));
        self.with_flags(read.map(|()| config))
    }

    /// Does the same for a program that uses a cluster. Like Ceph's own, that also reads
    /// `CEPH_CONF` and `CEPH_ARGS`, and has a default file.
    pub(crate) fn cluster_config(&self, name: Option<&str>) -> Result<Config, Usage> {
        self.with_flags(Config::load(self.file.as_deref(), self.name_flag().or(name)))
    }

    fn name_flag(&self) -> Option<&str> {
        Some(&self.flags.iter().find(|(option, _)| *option == "name")?.1)
    }

    fn with_flags(&self, config: Result<Config, ConfigError>) -> Result<Config, Usage> {
        let set = |config: Config, (name, value): &(&str, String)| config.with(name, value);
        config
            .and_then(|config| self.flags.iter().try_fold(config, set))
            .map_err(|error| Usage(error.to_string()))
    }
}

/// Parses the command line and runs `job`. An error is printed as one line, and gives exit code 2
/// if it is a [`Usage`] and 1 otherwise.
pub(crate) fn main<A: Parser>(job: impl AsyncFnOnce(A, Options) -> anyhow::Result<()>) -> ExitCode {
    let command = with_options(A::command());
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
        let flag = Arg::new(option.name)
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
    let global = |arg: Arg| arg.global(true);
    command
        .args_override_self(true)
        .args([global(file), completions, manual])
        .args(flags.map(global))
}

/// Parses the arguments. Returns `None` after printing completions or the manual page.
fn parse<A: Parser>(mut command: Command) -> anyhow::Result<Option<(A, Options)>> {
    let matches = command.try_get_matches_from_mut(std::env::args_os()).map_err(usage)?;
    let mut description = Vec::new();
    if let Some(shell) = matches.get_one::<Shell>("completions") {
        let name = command.get_name().to_owned();
        clap_complete::generate(*shell, &mut command, name, &mut description);
    } else if matches.get_flag("manual") {
        clap_mangen::Man::new(command).section("8").render(&mut description)?;
    } else {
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
    Options {
        file: matches.get_one("conf").cloned(),
        flags: Config::options().iter().filter_map(|option| given(option.name)).collect(),
    }
}

/// Parses a size in bytes, with an optional unit.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    osd_net::parse_size(text).ok_or("expected a size such as 4096, 4K or 4MiB")
}

/// Parses a positive number, within bounds that keep a `Duration` made from it valid.
pub(crate) fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.001..=1e9).contains(number))
        .ok_or("expected a number from 0.001 to 1e9")
}

/// Parses a positive number of seconds.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    positive(text).map(Duration::from_secs_f64)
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

/// Raises the soft limit on open files to the hard limit, since each connection needs a descriptor.
pub(crate) fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
