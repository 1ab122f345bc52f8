//! `osd-netctl` queries a daemon's admin socket, and checks a host and the path to a peer.

fn main() -> std::process::ExitCode {
    osd_net_tools::ctl::main()
}
