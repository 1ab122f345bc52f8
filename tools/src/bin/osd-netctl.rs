//! Looks inside a daemon, and checks a host and a path.

fn main() -> std::process::ExitCode {
    osd_net_tools::ctl::main()
}
