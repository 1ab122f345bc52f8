//! Flags and options. The type of each is the set of sample values that it accepts.

use std::process::Stdio;

use osd_net_tests::lab::succeed;

use crate::facts::Facts;
use crate::programs::Programs;

const NUMBERS: &str = "0 1 63 4096 100000 0.5 64K 64MiB 2m";
const WORDS: &str = "text yes 0,1 127.0.0.1 127.0.0.1:1 v2:[::1]:1/2 1=127.0.0.1:1 \
    00000000-0000-0000-0000-000000000001";
const OPTION_WORDS: &str = "async+posix async+rdma cephx,none crc,secure none force \
    snappy,zlib,zstd,lz4 osd,client,mon osd.1";

/// The heading in `--help` under which the flags are options.
const OPTIONS: &str = "Ceph options";

pub fn observe(programs: &Programs) -> Facts {
    let mut facts = Facts::default();
    for program in ["osd-netd", "bench-osd", "osd-netctl"] {
        read_help(programs, program, &mut facts);
    }
    facts
}

fn read_help(programs: &Programs, program: &str, facts: &mut Facts) {
    let help = succeed(programs.command(program).arg("--help").env("COLUMNS", "100"));
    facts.add(&format!("program {program}"), [""; 0]);
    for (heading, entry) in entries(&help) {
        let name = entry.split(' ').next().unwrap();
        if name.starts_with('-') {
            read_flag(programs, program, heading.starts_with(OPTIONS), &entry, facts);
        } else if heading == "Commands:" && help.contains("[COMMAND]") && name != "help" {
            read_help(programs, &format!("{program} {name}"), facts);
        }
    }
}

/// Each flag or subcommand with its heading, and with its text on one line.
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

fn read_flag(programs: &Programs, program: &str, is_option: bool, entry: &str, facts: &mut Facts) {
    let (usage, text) = entry.split_once("  ").unwrap();
    let (names, value): (Vec<_>, Vec<_>) =
        usage.split_whitespace().partition(|word| word.starts_with('-'));
    let (long, short) = names.split_last().unwrap();
    let subject = format!("flag {program} {long}");
    let between = |start, end: &[char]| text.split_once(start)?.1.split(end).next();
    facts.add(&subject, short.iter().map(|it| it.trim_end_matches(',')));
    facts.add(&subject, between("[env: ", &['=']).map(|name| format!("${name}")));
    facts.add(&subject, value.iter().all(|it| it.starts_with('[')).then_some("alone"));
    let Some(placeholder) = value.first() else { return };

    let exit_code = |line: String| {
        let mut command = programs.command(&line);
        command.stdin(Stdio::null()).output().unwrap().status.code()
    };
    let samples = [NUMBERS, WORDS].into_iter().flat_map(str::split_whitespace);
    if !is_option {
        let listed =
            between("[possible values: ", &[']']).into_iter().flat_map(|it| it.split(", "));
        let described = text.split(" - ").skip(1).filter_map(|it| Some(it.split_once(':')?.0));
        // A bad value is refused before `--help` is seen, and a good one starts nothing.
        let is_taken = |it: &&str| exit_code(format!("{program} {long}={it} --help")) == Some(0);
        facts.add(&subject, samples.chain(listed).chain(described).filter(is_taken));
    } else if program == "osd-netctl" {
        // The programs share their options. With good ones, this fails later, for want of a socket.
        let name = long.trim_start_matches('-').replace('-', "_");
        let is_taken = |it: &&str| {
            exit_code(format!("{program} --{name}={it} --socket /dev/null/none version")) == Some(1)
        };
        let taken = samples.chain(OPTION_WORDS.split_whitespace()).filter(is_taken);
        facts.add(&format!("option {name}"), taken.chain([*placeholder]));
    }
}
