//! Observes the flags and options. The type of each is recorded as the sample values that it
//! accepts.

use std::process::{Command, Stdio};

use osd_net_tests::lab::succeed;

use crate::programs::Programs;
use crate::surface::Surface;

const NUMBERS: &str = "0 1 63 4096 100000 0.5 64K 64MiB 2m";
const WORDS: &str = "text yes 0,1 127.0.0.1 127.0.0.1:1 v2:[::1]:1/2 1=127.0.0.1:1 \
    00000000-0000-0000-0000-000000000001";
const OPTION_WORDS: &str = "async+posix async+rdma cephx,none crc,secure none force \
    snappy,zlib,zstd,lz4 osd,client,mon osd.1";

/// The heading in `--help` under which the flags are options.
const OPTIONS: &str = "Ceph options";

pub(crate) fn observe(programs: &Programs) -> Surface {
    let mut surface = Surface::default();
    for program in ["osd-netd", "bench-osd", "osd-netctl"] {
        read_help(programs, program, &mut surface);
    }
    surface
}

/// Observes a program or a subcommand.
fn read_help(programs: &Programs, program: &str, surface: &mut Surface) {
    let help = succeed(programs.command(program).arg("--help").env("COLUMNS", "100"));
    surface.add(&format!("program {program}"), [""; 0]);
    let listed = entries(&help);
    for (heading, entry) in &listed {
        let name = entry.split(' ').next().unwrap();
        if name.starts_with('-') {
            read_flag(programs, program, heading.starts_with(OPTIONS), entry, surface);
        } else if *heading == "Commands:" && help.contains("[COMMAND]") && name != "help" {
            read_help(programs, &format!("{program} {name}"), surface);
        }
    }
}

/// Splits `--help` into its flags and subcommands. Each comes with its heading, and has its text
/// joined into one line.
fn entries(help: &str) -> Vec<(&str, String)> {
    let (mut heading, mut entries) = ("", Vec::<(_, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        match (line.len() - line.trim_start().len(), entries.last_mut()) {
            (0, _) => heading = line,
            (7.., Some((_, entry))) => *entry += &format!(" {}", line.trim()),
            _ => entries.push((heading, format!("{}  ", line.trim()))),
        }
    }
    entries
}

fn read_flag(
    programs: &Programs,
    program: &str,
    is_option: bool,
    entry: &str,
    surface: &mut Surface,
) {
    let (usage, text) = entry.split_once("  ").unwrap();
    let (names, value): (Vec<_>, Vec<_>) =
        usage.split_whitespace().partition(|word| word.starts_with('-'));
    let (long, short) = names.split_last().unwrap();
    let subject = format!("flag {program} {long}");
    let between = |start, end: &[char]| text.split_once(start)?.1.split(end).next();
    surface.add(&subject, short.iter().map(|it| it.trim_end_matches(',')));
    surface.add(&subject, between("[env: ", &['=']).map(|name| format!("${name}")));
    surface.add(&subject, value.iter().all(|it| it.starts_with('[')).then_some("alone"));
    let Some(placeholder) = value.first() else { return };

    let exit_code =
        |command: &mut Command| command.stdin(Stdio::null()).output().unwrap().status.code();
    let samples = [NUMBERS, WORDS].into_iter().flat_map(str::split_whitespace);
    if !is_option {
        let listed =
            between("[possible values: ", &[']']).into_iter().flat_map(|it| it.split(", "));
        let described = text.split(" - ").skip(1).filter_map(|it| Some(it.split_once(':')?.0));
        // A bad value is refused before `--help` is seen. With a good one, `--help` keeps the
        // program from starting.
        let is_accepted = |it: &&str| {
            exit_code(&mut programs.command(&format!("{program} {long}={it} --help"))) == Some(0)
        };
        surface.add(&subject, samples.chain(listed).chain(described).filter(is_accepted));
    } else if program == "osd-netctl" {
        // The programs share their options, so one program is enough. A bad value exits with 2. A
        // good one gets as far as the missing socket, and exits with 1. The option is no flag here,
        // since a flag is refused by a command that it has no effect on.
        let name = long.trim_start_matches('-').replace('-', "_");
        let is_accepted = |it: &&str| {
            let mut command = programs.command("osd-netctl --socket /dev/null/none version");
            exit_code(command.env("CEPH_ARGS", format!("--{name}={it}"))) == Some(1)
        };
        let accepted = samples.chain(OPTION_WORDS.split_whitespace()).filter(is_accepted);
        surface.add(&format!("option {name}"), accepted.chain([*placeholder]));
    }
}
