//! The files that `--save` writes. Every release must read the files of all earlier releases.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::report::{Report, SCHEMA};

#[derive(Serialize, Deserialize)]
pub(in crate::bench) struct SavedResults {
    schema: u32,
    /// The release of osd-net that made the runs.
    #[serde(default)]
    version: String,
    /// When the results were made, in seconds since the Unix epoch.
    #[serde(default)]
    time: u64,
    #[serde(default)]
    host: String,
    #[serde(default)]
    kernel: String,
    pub(in crate::bench) runs: Vec<Report>,
}

impl SavedResults {
    pub(in crate::bench) fn new(runs: Vec<Report>) -> Self {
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
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, holds something else, or has a newer schema.
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let name = path.display();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let invalid = |why: &dyn std::fmt::Display| {
            anyhow!("{name} is no result of `bench-osd --save`: {why}")
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let value: Value = serde_json::from_slice(text).map_err(|error| invalid(&error))?;
        let saved = match value["schema"].as_u64() {
            None => return Err(invalid(&"it has no schema")),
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
        saved.map_err(|error| invalid(&error))
    }

    /// Says where the runs were made, as the end of a sentence.
    pub(super) fn origin(&self) -> String {
        format!("from {} (Linux {}), by bench-osd {}.", self.host, self.kernel, self.version)
    }

    pub(in crate::bench) fn to_json(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }
}

/// An output file. It is checked before the run, so that a bad path wastes no measurement. It is
/// replaced atomically afterwards, so that a failed run leaves the old file intact.
pub(in crate::bench) struct OutputFile {
    path: PathBuf,
    /// The file that is renamed to `path`. A device or a pipe has none, and is written in place.
    temporary: Option<NamedTempFile>,
}

impl OutputFile {
    pub(in crate::bench) fn new(path: &Path) -> anyhow::Result<Self> {
        let context = || format!("cannot write {}", path.display());
        let path =
            path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(context)?;
        if path.is_dir() {
            bail!("{}: it is a folder", context());
        }
        let mut builder = tempfile::Builder::new();
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let folder = path.parent().filter(|_| path.is_file() || !path.exists());
        let temporary = folder
            .map(|it| builder.tempfile_in(it).map_err(|error| std::io::Error::from(error.kind())));
        Ok(Self { temporary: temporary.transpose().with_context(context)?, path })
    }

    pub(in crate::bench) fn write(self, text: &str) -> anyhow::Result<()> {
        let written = match self.temporary {
            Some(mut temporary) => temporary
                .write_all(text.as_bytes())
                .and_then(|()| temporary.persist(&self.path).map(drop).map_err(Into::into)),
            None => std::fs::write(&self.path, text),
        };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
