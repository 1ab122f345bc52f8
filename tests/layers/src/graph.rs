//! The graph of which file uses which, and its cycles.

use std::collections::{BTreeMap, BTreeSet};

use crate::resolve::{Target, resolve};
use crate::source::{Crate, FileId, ReferenceKind};

/// The first place where one file uses another.
pub(crate) struct Edge {
    pub(crate) line: usize,
    pub(crate) item: String,
}

pub(crate) struct Graph {
    /// The key is the file that uses an item, and then the file that defines the item.
    pub(crate) edges: BTreeMap<(FileId, FileId), Edge>,
}

impl Graph {
    /// Builds the graph from the references of the given kinds.
    pub(crate) fn new(source: &Crate, kinds: &[ReferenceKind]) -> Self {
        let mut edges = BTreeMap::new();
        for reference in source.references.iter().filter(|it| kinds.contains(&it.kind)) {
            let from = source.file_of(reference);
            if let Target::Item { file, name } = resolve(source, reference.module, &reference.path)
                && file != from
            {
                edges.entry((from, file)).or_insert(Edge { line: reference.line, item: name });
            }
        }
        Self { edges }
    }

    /// Returns each largest set of files that all reach one another.
    pub(crate) fn cycles(&self) -> BTreeSet<BTreeSet<FileId>> {
        let reachable: BTreeMap<_, _> =
            self.edges.keys().map(|&(from, _)| (from, self.reachable_from(from))).collect();
        let leads_back = |from, to| reachable.get(from).is_some_and(|files| files.contains(to));
        reachable
            .iter()
            .map(|(start, files)| files.iter().filter(|file| leads_back(*file, start)).copied())
            .map(BTreeSet::from_iter)
            .filter(|cycle| !cycle.is_empty())
            .collect()
    }

    /// The result holds `start` only if `start` is in a cycle.
    fn reachable_from(&self, start: FileId) -> BTreeSet<FileId> {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(from) = pending.pop() {
            let used = self.edges.range((from, 0)..(from + 1, 0)).map(|(&(_, to), _)| to);
            pending.extend(used.filter(|to| reached.insert(*to)));
        }
        reached
    }
}
