//! Checks the structure of the product's crates: no import cycles between files, no use of a later
//! layer, and no I/O in the protocol core. `make lint` runs it.
//!
//! Usage: `osd-net-layers [WORKSPACE [CRATE]]`. The default is every crate of the current directory.
//!
//! Each file is a node of a graph. Each path or private `use` is an edge to the file that defines
//! the item, and re-exports are followed to find that file. `mod x;`, the import of a module and
//! `#[cfg(test)]` code make no edge. A `pub use` is no part of a cycle, but it must respect the
//! order of the layers.
//!
//! The check reads syntax and knows no types. So it does not see which file's `impl` block a method
//! call goes to, or what a function outside a pure layer does when that layer calls it.

mod checks;
mod graph;
mod parse;
mod purity;
mod resolve;
mod rules;
mod source;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use crate::rules::{CRATES, Rules};

fn main() -> anyhow::Result<ExitCode> {
    let workspace = std::env::args_os().nth(1).map_or(".".into(), PathBuf::from);
    let only = std::env::args().nth(2);
    let is_chosen = |rules: &&Rules| only.as_ref().is_none_or(|it| it == rules.folder);
    ensure!(CRATES.iter().any(|it| is_chosen(&it)), "CRATE must be a folder in rules.rs");
    let mut count = 0;
    for rules in CRATES.iter().filter(is_chosen) {
        for violation in checks::check_crate(&workspace, rules)? {
            writeln!(std::io::stdout(), "{violation}")?;
            count += 1;
        }
    }
    if count == 0 {
        return Ok(ExitCode::SUCCESS);
    }
    writeln!(std::io::stdout(), "Violations of the crates' structure: {count}")?;
    Ok(ExitCode::FAILURE)
}
