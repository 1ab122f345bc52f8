//! Saved results. Every release reads the files of every earlier one.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::report::{Report, SCHEMA};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    schema: u32,
    /// The release of osd-net that ran it.
    #[serde(default)]
    pub version: String,
    /// Seconds since 1970.
    #[serde(default)]
    pub time: u64,
    #[serde(default)]
    pub host: String,
    #[serde(default)]
    pub kernel: String,
    pub runs: Vec<Report>,
}

impl Saved {
    pub fn new(runs: Vec<Report>) -> Self {
        let system = rustix::system::uname();
        Self {
            schema: SCHEMA,
            version: env!("CARGO_PKG_VERSION").into(),
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            host: system.nodename().to_string_lossy().into(),
            kernel: system.release().to_string_lossy().into(),
            runs,
        }
    }

    /// Reads what `--save` wrote, or what `--json` printed.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let name = path.display();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let not_ours = |why: &dyn std::fmt::Display| {
            anyhow!("{name} is no result of `bench-osd --save`: {why}")
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let value: Value = serde_json::from_slice(text).map_err(|error| not_ours(&error))?;
        let saved = match value["schema"].as_u64() {
            None => return Err(not_ours(&"it has no schema")),
            Some(schema) if schema > SCHEMA.into() => {
                bail!(
                    "{name} has schema {schema}, and this release knows {SCHEMA}: upgrade bench-osd"
                )
            }
            Some(_) if value["runs"].is_null() => {
                serde_json::from_value(value).map(|run| Self::new(vec![run]))
            }
            Some(_) => serde_json::from_value(value),
        };
        saved.map_err(|error| not_ours(&error))
    }

    pub fn to_json(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }
}

/// A file that is known to be writable before the run, and is replaced whole after it.
pub struct Output {
    path: PathBuf,
    /// A device or a pipe is written in place.
    draft: Option<NamedTempFile>,
}

impl Output {
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        let cannot = || format!("cannot write {}", path.display());
        let path =
            path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(cannot)?;
        if path.is_dir() {
            bail!("{}: it is a folder", cannot());
        }
        let mut builder = tempfile::Builder::new();
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let folder = path.parent().filter(|_| path.is_file() || !path.exists());
        let draft = folder
            .map(|it| builder.tempfile_in(it).map_err(|error| std::io::Error::from(error.kind())));
        Ok(Self { draft: draft.transpose().with_context(cannot)?, path })
    }

    pub fn write(self, text: &str) -> anyhow::Result<()> {
        let written = match self.draft {
            Some(mut draft) => draft
                .write_all(text.as_bytes())
                .and_then(|()| draft.persist(&self.path).map(drop).map_err(Into::into)),
            None => std::fs::write(&self.path, text),
        };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
