//! `osd-netd` is an OSD daemon that embeds osd-net.

fn main() -> std::process::ExitCode {
    osd_net_tools::daemon::main()
}
