//! `bench-osd` measures an OSD.

fn main() -> std::process::ExitCode {
    osd_net_tools::bench::main()
}
