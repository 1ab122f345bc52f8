//! What a user of `ceph`, `rados bench` and fio expects of the programs.

use std::path::Path;

use osd_net_tests::daemon::{Daemon, bench, command, fails};
use osd_net_tests::lab::{finish, succeed};
use serde_json::{Value, json};

fn output(program: &str, flags: &str) -> String {
    succeed(&mut command(program, flags))
}

#[test]
fn json_has_one_line_and_json_pretty_has_many() {
    let daemon = Daemon::start("");
    let admin = format!("--socket {} version", daemon.socket.display());
    for (program, flags) in
        [("bench-osd", "--ops 10"), ("osd-netctl", &admin), ("osd-netctl", "doctor")]
    {
        for (format, is_one_line) in [("--format json", true), ("-f json-pretty", false)] {
            let text = output(program, &format!("{flags} {format}"));
            assert!(serde_json::from_str::<Value>(&text).unwrap().is_object());
            assert_eq!(text.lines().count() == 1, is_one_line, "{flags} {format}");
        }
        fails(program, &format!("{flags} --format xml"), 2, "json-pretty");
    }
}

#[test]
fn a_daemon_is_named_as_for_ceph_daemon() {
    let (daemon, folder) = (Daemon::start("-i 3"), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(&daemon.socket, folder.path().join("osd.3.asok")).unwrap();
    let conf = folder.path().join("ceph.conf");
    std::fs::write(
        &conf,
        format!("[osd]\nadmin socket = {}/$name.asok\n", folder.path().display()),
    )
    .unwrap();
    let (expected, with_conf) = (daemon.ctl("peers"), format!("-c {}", conf.display()));
    for words in ["osd.3", "daemon osd.3", daemon.socket.to_str().unwrap()] {
        assert_eq!(output("osd-netctl", &format!("{words} peers {with_conf}")), expected);
    }
    assert_eq!(succeed(command("osd-netctl", "osd.3 peers").env("CEPH_CONF", &conf)), expected);
    fails(
        "osd-netctl",
        &format!("osd.4000 peers {with_conf}"),
        1,
        "osd.4000.asok or /run/osd-net/4000/asok",
    );
    assert_eq!(daemon.ctl("osd.4000 peers"), expected);
    assert!(output("osd-netctl", "help").contains("Usage:"));
    fails("osd-netctl", "survey --report page.html", 2, "only for qualify");
    fails("osd-netctl", "osd.3", 2, "add a command");
    fails("osd-netctl", "osd.3 doctor", 2, "runs on this host");
}

#[test]
fn the_flags_of_rados_bench_and_fio_work() {
    for flags in ["-b 8K -t 4 --seconds 0.1", "--bs 8k --iodepth 4 --runtime 100ms"] {
        let report = bench(flags);
        assert_eq!([&report["size"], &report["depth"]], [8192, 4]);
    }
}

#[test]
fn a_long_run_logs_the_figures_of_each_interval() {
    let log = |flags| String::from_utf8(finish(&mut command("bench-osd", flags)).stderr).unwrap();
    for flags in ["--seconds 3.5 --rate 100", "--ops 100 --rate 100 --interval 0.2"] {
        let text = log(flags);
        assert!(text.lines().count() > 1, "{text}");
        assert!(
            text.lines().all(|it| it.contains(" ops/s ") && it.ends_with(" 0 errors")),
            "{text}"
        );
    }
    assert_eq!(log("--seconds 3.5 --rate 100 --interval 0") + &log("--seconds 1.2 --rate 100"), "");
}

#[test]
fn compare_fails_past_its_threshold() {
    let (folder, mut run) = (tempfile::tempdir().unwrap(), bench("--ops 10"));
    (run["ops_per_sec"], run["latency_us"]["p99"]) = (json!(1000.0), json!(100.0));
    let save = |name: &str, runs: &[&Value]| {
        let path = folder.path().join(name);
        std::fs::write(&path, json!({ "schema": 1, "runs": runs }).to_string()).unwrap();
        path
    };
    let changed = |pointer: &str, value: Value| {
        let mut run = run.clone();
        *run.pointer_mut(pointer).unwrap() = value;
        run
    };
    let other = changed("/depth", json!(1));
    let before = save("before", &[&run, &other]);
    let compare =
        |after: &Path, flags| format!("compare {} {} {flags}", before.display(), after.display());

    let slower = save("slower", &[&changed("/ops_per_sec", json!(900.0)), &other]);
    for flags in ["", "--threshold 11", "--threshold 5% --figures p99_us"] {
        output("bench-osd", &compare(&slower, flags));
    }
    let table = fails(
        "bench-osd",
        &compare(&slower, "--threshold 5"),
        1,
        "ops/s went from 1000.0 to 900.0",
    );
    assert!(table.contains("-10.0%  worse"), "{table}");
    let later = save("later", &[&changed("/latency_us/p99", json!(120.0)), &other]);
    fails("bench-osd", &compare(&later, "--threshold 5 --figures ops_per_sec,p99_us"), 1, "p99");
    let failing = save("failing", &[&changed("/errors", json!(2)), &other]);
    fails("bench-osd", &compare(&failing, "--threshold 50"), 1, "errors");
    let [single, deeper] =
        [("single", &other), ("deeper", &run)].map(|(name, run)| save(name, &[run]));
    fails(
        "bench-osd",
        &format!("compare {} {} --threshold 50", single.display(), deeper.display()),
        1,
        "differ",
    );
    let missing =
        finish(&mut command("bench-osd", &compare(&save("short", &[&run]), "--threshold 50")));
    assert_eq!(missing.status.code(), Some(1));
}

#[test]
fn help_lists_only_the_flags_that_apply() {
    for (program, name, listed, unlisted) in [
        (
            "bench-osd",
            "compare",
            "--threshold --format",
            "--addr --seconds --verify --conf --ms-type",
        ),
        (
            "bench-osd",
            "mesh",
            "--hosts --seconds --report --keyring",
            "--addr --ops --save --mon-host",
        ),
        ("bench-osd", "sweep", "--sizes --addr --seconds", "--hosts --threshold"),
        ("osd-netctl", "survey", "--conf --timeout --keyring --json", "--socket --addr --interval"),
        ("osd-netctl", "top", "--socket --interval", "--json --addr --ms-type"),
        ("osd-netctl", "doctor", "--addr --ms-type", "--socket --count --report"),
    ] {
        let help = output(program, &format!("{name} --help"));
        let entries = help
            .lines()
            .filter(|line| line.trim_start().starts_with('-') && !line.starts_with("       "));
        let flags: Vec<_> = entries.flat_map(|line| line.split_whitespace().take(2)).collect();
        assert!(listed.split(' ').all(|flag| flags.contains(&flag)), "{help}");
        assert!(!unlisted.split(' ').any(|flag| flags.contains(&flag)), "{help}");
    }
}

#[test]
fn no_program_is_silent_about_a_cluster_that_it_cannot_use() {
    let said = |program: &str, flags: &str, args: &str| {
        let output = finish(command(program, flags).env("CEPH_ARGS", args));
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let join = "--join --volatile-ok --osd-uuid 0f0e0d0c-0b0a-4908-8706-050403020100";
    for (program, flags) in [
        ("bench-osd", "--osd 0 --pool p"),
        ("osd-netd", join),
        ("osd-netctl", "survey"),
        ("osd-netctl", "doctor"),
        ("osd-netctl", "osd.0 peers"),
    ] {
        let on_command_line = format!("{flags} --cluster absent");
        for (code, text) in
            [said(program, flags, "--cluster absent"), said(program, &on_command_line, "")]
        {
            assert!(
                code == Some(2) && text.contains("\"absent\" has no ceph.conf"),
                "{flags}: {text}"
            );
        }
    }
    let (code, text) = said("bench-osd", "--ops 5", "--ms-client-mode secure");
    assert_eq!((code, text.matches("CEPH_ARGS is not read").count()), (Some(0), 1), "{text}");
}
