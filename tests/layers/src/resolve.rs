//! Follows a path through modules, imports and re-exports to what it names.

use crate::source::{Binding, Crate, FileId, ModuleId, ROOT};

/// What a path names.
pub(crate) enum Target {
    Module(ModuleId),
    /// An item of this crate, by the name in its definition. A path to a variant or to an
    /// associated item resolves to the type.
    Item {
        file: FileId,
        name: String,
    },
    /// Anything outside the crate, by its full path with the imports expanded.
    External(Vec<String>),
}

/// Resolves `path` as it is written in `module`.
pub(crate) fn resolve(source: &Crate, module: ModuleId, path: &[String]) -> Target {
    Resolver { source, in_progress: Vec::new() }.resolve(module, path, false)
}

struct Resolver<'a> {
    source: &'a Crate,
    /// The look-ups under way. Glob imports can form a loop, and `use x;` can name itself.
    in_progress: Vec<(ModuleId, String)>,
}

impl Resolver<'_> {
    /// `prefer_module` decides the last segment, if both a module and an item have that name.
    fn resolve(&mut self, module: ModuleId, path: &[String], prefer_module: bool) -> Target {
        let mut current = module;
        for (index, name) in path.iter().enumerate() {
            let rest = &path[index + 1..];
            let found = match name.as_str() {
                "crate" => Some(Target::Module(ROOT)),
                "self" => Some(Target::Module(current)),
                "super" => self.source.modules[current].parent.map(Target::Module),
                _ => self.look_up(current, name, prefer_module || !rest.is_empty()),
            };
            match found {
                Some(Target::Module(next)) => current = next,
                Some(Target::External(start)) => return Target::External([&start, rest].concat()),
                Some(item) => return item,
                None if index == 0 => return Target::External(path.to_vec()),
                // The crate compiles, so a macro in that module must define the name.
                None => {
                    let file = self.source.modules[current].file;
                    return Target::Item { file, name: name.clone() };
                }
            }
        }
        Target::Module(current)
    }

    /// Finds `name` among a module's own names, and failing that in its glob imports.
    fn look_up(&mut self, module: ModuleId, name: &str, prefer_module: bool) -> Option<Target> {
        let key = (module, name.to_owned());
        if self.in_progress.contains(&key) {
            return None;
        }
        self.in_progress.push(key);
        let scope = &self.source.modules[module];
        let bindings = scope.names.get(name).map_or(&[][..], Vec::as_slice);
        let mut targets: Vec<_> = bindings
            .iter()
            .map(|binding| match binding {
                Binding::Module(child) => Target::Module(*child),
                Binding::Item(file) => Target::Item { file: *file, name: name.to_owned() },
                Binding::Import(path) => self.resolve_import(module, path, prefer_module),
            })
            .collect();
        targets.sort_by_key(|target| matches!(target, Target::Module(_)) != prefer_module);
        let found = targets.into_iter().next().or_else(|| {
            scope.globs.iter().find_map(|glob| match self.resolve(module, glob, true) {
                Target::Module(from) => self.look_up(from, name, prefer_module),
                _ => None,
            })
        });
        self.in_progress.pop();
        found
    }

    /// Resolves the path of a `use`. A child module is tried first, because in `use run::run` the
    /// look-up of `run` is already under way.
    fn resolve_import(&mut self, module: ModuleId, path: &[String], prefer_module: bool) -> Target {
        let mut bindings = self.source.modules[module].names.get(&path[0]).into_iter().flatten();
        let child = bindings.find_map(|binding| match binding {
            Binding::Module(child) if path.len() > 1 => Some(*child),
            _ => None,
        });
        match child {
            Some(child) => {
                let inside = [&["self".to_owned()], &path[1..]].concat();
                self.resolve(child, &inside, prefer_module)
            }
            None => self.resolve(module, path, prefer_module),
        }
    }
}
