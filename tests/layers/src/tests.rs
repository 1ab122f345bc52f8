//! Runs the checks on small crates in temporary folders.

use crate::checks::check_crate;
use crate::rules::Rules;

const RULES: Rules = Rules { folder: "x", layers: &["low", "pure", "high"], pure: &["pure"] };

/// Checks a crate with three empty layers, after `files` are written over them.
fn check(files: &[(&str, &str)]) -> Vec<String> {
    let workspace = tempfile::tempdir().unwrap();
    let empty = [
        ("lib.rs", "mod low; mod pure; mod high;"),
        ("low/mod.rs", ""),
        ("pure.rs", ""),
        ("high.rs", ""),
    ];
    for (path, text) in empty.iter().chain(files) {
        let path = workspace.path().join("x/src").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    check_crate(workspace.path(), &RULES).unwrap()
}

#[track_caller]
fn assert_one_violation(files: &[(&str, &str)], expected: &[&str]) {
    let violations = check(files);
    assert_eq!(violations.len(), 1, "{files:?}: {violations:#?}");
    for part in expected {
        assert!(violations[0].contains(part), "{part:?} is not in {:?}", violations[0]);
    }
}

#[test]
fn a_clean_crate_passes() {
    let violations = check(&[
        ("lib.rs", "mod low; mod pure; mod high; pub use high::*; pub use low::A;"),
        ("low/mod.rs", "mod a; mod b; pub use a::A; pub(crate) use b::{B, b};"),
        ("low/a.rs", "pub struct A; #[cfg(test)] mod tests { use crate::low::B; }"),
        ("low/b.rs", "use super::A; pub struct B(A); pub fn b() {}"),
        (
            "pure.rs",
            "use std::{net::SocketAddr, time::Instant};
             enum Scope { Connection }
             fn age(now: Instant, then: Instant, elapsed: u8) { f!(now - then, Scope::Connection) }
             #[cfg(test)] fn now() -> Instant { Instant::now() }",
        ),
        ("high.rs", "use crate::low::{self, B}; pub fn run() { low::b(); tokio::spawn(B) }"),
    ]);
    assert_eq!(violations, [""; 0]);
}

#[test]
fn a_cycle_is_found_however_the_path_is_written() {
    for a in [
        "use super::b::B;",
        "use super::{b::B as Other};",
        "use super::Renamed;",
        "use crate::B;",
        "use super::b; fn f() { b::B::new() }",
        "use super::*; fn f(_: Vec<B>) {}",
        "fn f() { use crate::low::b::B; }",
        "fn f() { assert!(matches!(x, (super::b::B, _))) }",
        "fn f() { crate::exported!() }",
        "fn f() { super::b() }",
        "use super::b::Generated;",
        "macro_rules! m { () => { $crate::low::B } }",
        "pub use super::b::B; fn f(_: B) {}",
        "mod inline { impl super::super::B {} }",
    ] {
        let b = "use super::a::A; pub struct B; pub fn b() {} generate!();
                 #[macro_export] macro_rules! exported { () => {} }";
        assert_one_violation(
            &[
                ("lib.rs", "mod low; pub use low::*;"),
                ("low/mod.rs", "mod a; mod b; pub use b::{b, B, B as Renamed};"),
                ("low/a.rs", &format!("pub struct A;\n{a}")),
                ("low/b.rs", b),
            ],
            &[
                "x/src/low/a.rs:2: import cycle between 2 files",
                "low/b.rs:1 uses `A` of x/src/low/a.rs, which uses it in turn",
                "Move",
            ],
        );
    }
}

#[test]
fn a_cycle_through_a_parent_lists_only_its_own_files() {
    let files = [
        ("low/mod.rs", "mod a; mod b; mod c; pub struct Parent(a::A, c::C);"),
        ("low/a.rs", "pub struct A(super::b::B);"),
        ("low/b.rs", "pub struct B(super::Parent);"),
        ("low/c.rs", "pub struct C;"),
    ];
    assert_one_violation(&files, &["between 3 files"]);
    assert!(!check(&files)[0].contains("c.rs"));
}

#[test]
fn a_child_that_only_adds_methods_is_no_cycle() {
    let parent = "mod a; pub use a::helper; pub struct P; fn f(p: P, helper: u8) { p.g(helper) }";
    let child = "use super::*; impl P { fn g(&self, _: u8) {} } pub fn helper() {}";
    assert_eq!(check(&[("low/mod.rs", parent), ("low/a.rs", child)]), [""; 0]);
}

#[test]
fn a_use_of_a_later_layer_is_found_through_a_re_export() {
    assert_one_violation(
        &[
            ("lib.rs", "mod low; mod high; pub use high::High;"),
            ("low/mod.rs", "\n\nuse crate::High;"),
            ("high.rs", "pub struct High;"),
        ],
        &["x/src/low/mod.rs:3: `low` uses `High` of x/src/high.rs", "Move the item into `low`"],
    );
}

#[test]
fn a_re_export_must_come_from_an_earlier_layer() {
    let files = [("low/mod.rs", "pub use crate::high::A;"), ("high.rs", "pub struct A;")];
    assert_one_violation(&files, &["`low` uses `A` of x/src/high.rs"]);
    let files = [("low/mod.rs", "pub struct A;"), ("high.rs", "pub use crate::low::A;")];
    assert_eq!(check(&files), [""; 0]);
}

#[test]
fn a_use_of_an_item_of_lib_rs_is_found() {
    let files = [("lib.rs", "mod high; struct Top;"), ("high.rs", "use crate::Top;")];
    assert_one_violation(&files, &["`lib.rs` is a later layer"]);
}

#[test]
fn a_layer_that_is_not_in_the_table_is_reported_once() {
    assert_one_violation(
        &[("lib.rs", "mod extra;"), ("extra.rs", "mod a;"), ("extra/a.rs", "")],
        &["x/src/extra.rs:1: `extra` is not a layer of x", "rules.rs"],
    );
}

#[test]
fn each_impurity_is_found_in_a_pure_layer_only() {
    let low = ("low/mod.rs", "pub struct Connection; pub use std::sync::RwLock as Shared;");
    for (code, what) in [
        ("use tokio::sync::Notify;", "tokio"),
        ("use tokio::io::*;", "tokio"),
        ("fn f() { tokio::select! {} }", "tokio"),
        ("use std::time::Instant; fn f() { Instant::now(); }", "a clock"),
        ("use std::time::SystemTime as T; fn f() { x.unwrap_or_else(T::now); }", "a clock"),
        ("fn f() { start.elapsed(); }", "a clock"),
        ("fn f() { debug!(age = ?self.start.elapsed()); }", "a clock"),
        ("struct S(std::sync::Mutex<u8>);", "a lock"),
        ("use crate::low::Shared;", "a lock"),
        ("use parking_lot::Once;", "a lock"),
        ("struct S(dashmap::DashMap<u8, u8>);", "a lock"),
        ("use std::net::{SocketAddr, TcpStream};", "a socket"),
        ("use std::thread; fn f() { thread::sleep(x) }", "threads"),
        ("thread_local! { static X: u8 = 0 }", "threads"),
        ("fn f(_: &crate::low::Connection) {}", "`Connection`"),
    ] {
        let expected = format!("x/src/pure.rs:1: `pure` must not use {what}. ");
        assert_one_violation(&[low, ("pure.rs", code)], &[&expected]);
        assert_eq!(check(&[low, ("high.rs", code)]), [""; 0]);
    }
}
