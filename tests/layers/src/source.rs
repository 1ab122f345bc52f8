//! What the checks know about a crate's source: its files, its modules and the paths in them.

use std::collections::HashMap;
use std::path::PathBuf;

/// An index into [`Crate::files`].
pub(crate) type FileId = usize;

/// An index into [`Crate::modules`].
pub(crate) type ModuleId = usize;

/// The module of `lib.rs`.
pub(crate) const ROOT: ModuleId = 0;

#[derive(Default)]
pub(crate) struct Crate {
    pub(crate) files: Vec<File>,
    pub(crate) modules: Vec<Module>,
    pub(crate) references: Vec<Reference>,
}

pub(crate) struct File {
    /// The path from the root of the workspace.
    pub(crate) path: PathBuf,
    /// The top-level module that holds the file. `lib.rs` has none.
    pub(crate) layer: Option<String>,
}

/// A module, in a file of its own or inline.
#[derive(Default)]
pub(crate) struct Module {
    pub(crate) file: FileId,
    pub(crate) parent: Option<ModuleId>,
    /// A name can have several bindings, as in `mod run;` beside `fn run`.
    pub(crate) names: HashMap<String, Vec<Binding>>,
    /// The paths before the `::*` of each glob import.
    pub(crate) globs: Vec<Vec<String>>,
}

/// What a name in a module stands for.
pub(crate) enum Binding {
    Module(ModuleId),
    /// An item that this file defines.
    Item(FileId),
    /// A `use` of this path.
    Import(Vec<String>),
}

/// One mention of a name in the source.
pub(crate) struct Reference {
    pub(crate) module: ModuleId,
    pub(crate) line: usize,
    pub(crate) path: Vec<String>,
    pub(crate) kind: ReferenceKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReferenceKind {
    /// A path in code, or a private `use`.
    Path,
    /// A `use` with any `pub`.
    ReExport,
    /// A method call. The path is the method's name alone.
    Method,
}

impl Crate {
    /// The file in which `reference` is written.
    pub(crate) fn file_of(&self, reference: &Reference) -> FileId {
        self.modules[reference.module].file
    }
}
