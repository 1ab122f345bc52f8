//! The `osd-netd` that `bench-osd` starts and measures when no target is named.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use osd_net::EntityAddr;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use super::args::Args;
use super::sweep::Sweep;
use crate::cli::{CEPH_VARIABLES, Options};
use crate::ctl::{client, render};

const PROGRAM: &str = "osd-netd";

/// The store counts less than this for an object besides its data.
const OBJECT_OVERHEAD: u64 = 8192;

/// A child process, which is killed on drop.
pub(super) struct LocalDaemon {
    pub(super) addr: EntityAddr,
    child: Child,
    socket: PathBuf,
    _folder: TempDir,
}

impl LocalDaemon {
    /// Starts the daemon on loopback, with a store that fits the workload, and waits until it
    /// serves. The `osd-netd` beside this program is preferred to one on the `PATH`.
    ///
    /// # Errors
    ///
    /// Fails if the daemon cannot be started, or exits. The error is then its last log line.
    pub(super) async fn start(
        args: &Args,
        sweep: Option<&Sweep>,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let folder =
            TempDir::with_prefix("bench-osd.").context("cannot make a folder in TMPDIR")?;
        let flag =
            |wanted| options.flags.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value);
        let socket =
            flag("admin_socket").map_or_else(|| folder.path().join("osd.asok"), PathBuf::from);
        let work = sweep.map_or(args.workload.clone(), |sweep| sweep.largest(&args.workload));
        let objects = u64::from(work.connections) * work.objects.unwrap_or(work.depth.into());
        work.check_object_count(objects)?;
        let overhead = OBJECT_OVERHEAD * work.sizes().len() as u64;

        let sibling = std::env::current_exe().map(|path| path.with_file_name(PROGRAM));
        let mut command =
            Command::new(sibling.ok().filter(|it| it.exists()).unwrap_or(PROGRAM.into()));
        // A cluster's ceph.conf may name the addresses and the socket of a real osd.0.
        command.args(["--exit-with-parent", "--public-addr=127.0.0.1", "--cluster-addr=127.0.0.1"]);
        command.arg("--admin-socket").arg(&socket);
        command.arg(format!("--store-size={}", objects * (work.bytes_per_object(1) + overhead)));
        command.args(args.store.iter().map(|store| format!("--store={store}")));
        command.args(
            args.store_path.iter().flat_map(|path| ["--store-path".as_ref(), path.as_os_str()]),
        );
        command
            .args(args.store_delay.map(|delay| format!("--store-delay={}", delay.as_secs_f64())));
        command.args(args.dispatch.iter().map(|dispatch| format!("--dispatch={dispatch}")));
        command.args(options.file.iter().flat_map(|file| ["-c".as_ref(), file.as_os_str()]));
        command.args(
            options
                .flags
                .iter()
                .filter(|(name, _)| !["name", "key", "keyfile"].contains(name))
                .map(|(name, value)| format!("--{name}={value}")),
        );
        // This program has said already that it does not read Ceph's variables.
        if flag("cluster").is_none() {
            CEPH_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        }
        // A sweep measures both transports, and the RDMA stack serves TCP clients too.
        command
            .args(sweep.filter(|_| cfg!(feature = "rdma")).map(|_| "--ms-public-type=async+rdma"));
        // The daemon gets its own process group, so that Ctrl-C does not stop it before the
        // benchmark has removed its objects.
        command.process_group(0).kill_on_drop(true).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().context("cannot start osd-netd: install it, or pass --addr")?;

        let (Some(output), Some(mut log)) = (child.stdout.take(), child.stderr.take()) else {
            bail!("osd-netd has no output");
        };
        let Some(line) = BufReader::new(output).lines().next_line().await? else {
            let mut why = String::new();
            log.read_to_string(&mut why).await?;
            bail!("{}", why.trim().lines().last().unwrap_or("osd-netd exited without a word"));
        };
        tokio::spawn(async move {
            let mut lines = BufReader::new(log).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                // Skip the warning about a fallback to TCP, since the report gives the reason.
                if !line.contains("TCP") {
                    crate::output::print_note(format_args!("osd-netd: {line}"));
                }
            }
        });
        let addr = line.trim_start_matches("ready ").parse().context("osd-netd gave no address")?;
        Ok(Self { addr, child, socket, _folder: folder })
    }

    pub(super) async fn thread_table(&self) -> anyhow::Result<String> {
        let command = "dump_threads";
        Ok(render::render(command, &client::request(&self.socket, command).await?))
    }

    /// Sends SIGTERM, and fails unless the daemon then exits cleanly.
    pub(super) async fn stop(mut self) -> anyhow::Result<()> {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process(pid, Signal::TERM)?;
        }
        let status = self.child.wait().await?;
        ensure!(status.success(), "the local osd-netd ended with {status}");
        Ok(())
    }
}
