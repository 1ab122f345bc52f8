//! Prints results on standard output, in the format that the flags select, and notes on standard error.

use std::fmt::{self, Display};
use std::io::Write;

use clap::ValueEnum;
use serde::Serialize;

use crate::table::printable;

// A doc comment here would become the program's description in `--help`.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct FormatFlags {
    /// Print JSON
    #[arg(long, global = true, conflicts_with = "format")]
    json: bool,
    /// The format of the results, as with `ceph`
    #[arg(short, long, global = true, value_enum)]
    format: Option<Format>,
}

impl FormatFlags {
    /// Returns the format. `--json` stands for `json`, which differs between commands.
    pub(crate) fn get(self, json: Format) -> Format {
        self.format.unwrap_or(if self.json { json } else { Format::Plain })
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Plain,
    Json,
    JsonPretty,
}

impl Format {
    /// Prints `value` as JSON, or else the `plain` text, which ends with its own line break.
    pub(crate) fn print<T: Display>(
        self,
        value: &impl Serialize,
        plain: impl FnOnce() -> T,
    ) -> anyhow::Result<()> {
        let text = match self {
            Self::Plain => plain().to_string(),
            Self::Json => serde_json::to_string(value)? + "\n",
            Self::JsonPretty => serde_json::to_string_pretty(value)? + "\n",
        };
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }
}

/// Prints a line on standard error, so that it stays out of the results.
pub(crate) fn print_note(line: fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&line.to_string()));
}
