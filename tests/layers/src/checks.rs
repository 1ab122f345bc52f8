//! The three checks, and the text of what they report.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use crate::graph::Graph;
use crate::parse::parse_crate;
use crate::purity::impurity;
use crate::rules::Rules;
use crate::source::{Crate, FileId, ReferenceKind};

const TABLE: &str = "tests/layers/src/rules.rs";

/// Returns a message for each violation in one crate. Each starts with `file:line:`.
///
/// # Errors
///
/// Fails if a file of the crate cannot be read or parsed.
pub(crate) fn check_crate(workspace: &Path, rules: &Rules) -> anyhow::Result<Vec<String>> {
    let source = parse_crate(workspace, rules.folder)?;
    let check = Check { source, rules };
    Ok([check.cycles(), check.unlisted_layers(), check.uses_of_later_layers(), check.impurities()]
        .concat())
}

struct Check<'a> {
    source: Crate,
    rules: &'a Rules,
}

impl Check<'_> {
    fn path(&self, file: FileId) -> std::path::Display<'_> {
        self.source.files[file].path.display()
    }

    fn layer(&self, file: FileId) -> &str {
        self.source.files[file].layer.as_deref().unwrap_or("lib.rs")
    }

    /// The position of a file's layer in the table, or `None` if the layer is not listed.
    fn rank(&self, file: FileId) -> Option<usize> {
        match &self.source.files[file].layer {
            Some(layer) => self.rules.layers.iter().position(|listed| listed == layer),
            None => Some(self.rules.layers.len()),
        }
    }

    fn cycles(&self) -> Vec<String> {
        let graph = Graph::new(&self.source, &[ReferenceKind::Path]);
        let describe = |files: &BTreeSet<FileId>| {
            let is_mutual = |(from, to)| graph.edges.contains_key(&(to, from));
            let mut edges: Vec<_> = graph.edges.iter().collect();
            edges.retain(|((from, to), _)| files.contains(from) && files.contains(to));
            // Two files that use each other are the place to start on a large cycle.
            edges.sort_by_key(|(pair, _)| !is_mutual(**pair));
            let mut text = String::new();
            for (&(from, to), edge) in edges {
                let place = format!("{}:{}", self.path(from), edge.line);
                if text.is_empty() {
                    text = format!(
                        "{place}: import cycle between {} files. Move what they share into a file \
                         that uses none of them, or pass it in as an argument.",
                        files.len()
                    );
                }
                _ = write!(text, "\n    {place} uses `{}` of {}", edge.item, self.path(to));
                text.extend(is_mutual((from, to)).then_some(", which uses it in turn"));
            }
            text
        };
        graph.cycles().iter().map(describe).collect()
    }

    fn unlisted_layers(&self) -> Vec<String> {
        let mut reported = BTreeSet::new();
        (0..self.source.files.len())
            .filter(|&file| self.rank(file).is_none() && reported.insert(self.layer(file)))
            .map(|file| {
                format!(
                    "{}:1: `{}` is not a layer of {}. Move it into a layer, or add it to {TABLE}.",
                    self.path(file),
                    self.layer(file),
                    self.rules.folder
                )
            })
            .collect()
    }

    fn uses_of_later_layers(&self) -> Vec<String> {
        let is_later = |from, to| self.rank(from).zip(self.rank(to)).is_some_and(|(a, b)| a < b);
        let graph = Graph::new(&self.source, &[ReferenceKind::Path, ReferenceKind::ReExport]);
        graph
            .edges
            .iter()
            .filter(|((from, to), _)| is_later(*from, *to))
            .map(|(&(from, to), edge)| {
                let (user, owner) = (self.layer(from), self.layer(to));
                format!(
                    "{}:{}: `{user}` uses `{}` of {}, but `{owner}` is a later layer. Move the \
                     item into `{user}`, or this code into `{owner}`. The order is in {TABLE}.",
                    self.path(from),
                    edge.line,
                    edge.item,
                    self.path(to)
                )
            })
            .collect()
    }

    fn impurities(&self) -> Vec<String> {
        let mut found = BTreeSet::new();
        for reference in &self.source.references {
            let file = self.source.file_of(reference);
            if self.rules.pure.contains(&self.layer(file)) {
                found
                    .extend(impurity(&self.source, reference).map(|it| (file, reference.line, it)));
            }
        }
        found
            .into_iter()
            .map(|(file, line, impurity)| {
                let (path, layer) = (self.path(file), self.layer(file));
                format!("{path}:{line}: `{layer}` must not use {}. {}", impurity.what, impurity.fix)
            })
            .collect()
    }
}
