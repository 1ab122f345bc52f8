//! `osd-netctl`, which runs admin commands, `top`, `doctor`, `qualify`, `survey` and `watch`.

mod args;
pub(crate) mod client;
mod doctor;
pub(crate) mod render;
mod screen;
mod socket;
mod stock;
mod survey;
mod top;
mod watch;

use std::path::Path;
use std::process::ExitCode;

use anyhow::bail;
use clap::Subcommand;

use self::args::OwnCommand::{Doctor, Qualify, Survey, Top, Watch};
use self::args::{Args, OwnCommand};
use crate::cli::{self, Options, Usage};
use crate::logging::Log;
use crate::output::Format;

/// Runs `osd-netctl` with the process's arguments.
pub fn main() -> ExitCode {
    cli::main(run)
}

async fn run(args: Args, options: Options) -> anyhow::Result<()> {
    let (daemon, words) = socket::split_daemon(&args.words);
    let (command, format) = (words.join(" "), args.format.get(Format::Json));
    // After a daemon's name, the parser takes every word for that daemon's command.
    let own = args.command.or((command == "top").then_some(Top));
    let config = match own {
        Some(Survey | Watch) => options.cluster_config(None),
        Some(Doctor) if args.osd.is_some() => options.cluster_config(None),
        // These fetch tickets from the monitors, if a file, a flag or a variable names any.
        Some(Doctor | Qualify) if cli::set_ceph_variable().is_some() => {
            options.cluster_config(None)
        }
        _ => options.config_from_flags("client.admin"),
    }?;
    let level = if let Some(Watch) = own { tracing::Level::WARN } else { tracing::Level::ERROR };
    let _log = Log::start(&config, level)?;
    let usage = |text: &str| Usage(format!("{text}; see --help"));
    match (own, args.addr) {
        (None, _) if command.is_empty() => {
            bail!(usage("add a command, as in `osd-netctl osd.3 peers`"))
        }
        (None, _) if OwnCommand::has_subcommand(&command) => {
            bail!(usage(&format!(
                "{command} runs on this host, so no daemon's name may come before it"
            )))
        }
        (Some(Qualify), Some(addr)) => {
            let report = args.report.unwrap_or("osd-net-qualify.json".into());
            return doctor::qualify(&config, addr, &report, format).await;
        }
        (Some(Qualify), None) => {
            bail!(usage(
                "qualify needs --addr: the address of `osd-netd --ms-type async+rdma` on another host"
            ))
        }
        (Some(Doctor), addr) => {
            let (config, addr) = doctor::locate(config, &options, args.osd, addr).await?;
            return doctor::run(&config, addr, format).await;
        }
        (Some(Survey), _) => return survey::run(&config, args.timeout, format).await,
        (Some(Watch), _) => return watch::run(&config, args.prometheus_addr).await,
        (Some(Top), _) if format != Format::Plain => bail!(usage("top has no --json")),
        _ => {}
    }
    // A flag overrides the search for a daemon's socket, but a variable that is always set does not.
    let has_no_socket_flag =
        args.socket.as_deref() == std::env::var_os("OSD_NET_SOCKET").as_ref().map(Path::new);
    let socket = match (daemon, args.socket.or(config.admin_socket().map(Into::into))) {
        (Some(daemon), _) if has_no_socket_flag => socket::of_daemon(daemon, options)?,
        (_, Some(socket)) => socket,
        _ if command == "help" => return Ok(cli::command::<Args>().print_help()?),
        _ => bail!(usage(
            "this command would go to a daemon: name it, as in `osd-netctl osd.3 peers`, or its admin socket with --socket PATH"
        )),
    };
    if let Some(Top) = own {
        return top::run(&socket, args.interval, args.count).await;
    }
    let reply = client::request(&socket, &command).await?;
    args.format.get(Format::JsonPretty).print(&reply, || render::render(&command, &reply))
}
