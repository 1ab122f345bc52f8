//! Reads a crate from its `lib.rs` down, and records each module's names and references.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, Item, UseTree, Visibility};

use crate::source::{Binding, Crate, File, Module, ModuleId, ROOT, Reference, ReferenceKind};

/// Parses the library in `workspace/folder`, without its `#[cfg(test)]` code.
///
/// # Errors
///
/// Fails if a module's file cannot be read, or is not valid Rust.
pub(crate) fn parse_crate(workspace: &Path, folder: &str) -> anyhow::Result<Crate> {
    let mut parser = Parser { workspace, source: Crate::default() };
    let src = Path::new(folder).join("src");
    parser.parse_file(File { path: src.join("lib.rs"), layer: None }, None, &src)?;
    Ok(parser.source)
}

struct Parser<'a> {
    workspace: &'a Path,
    source: Crate,
}

impl Parser<'_> {
    /// Adds `file` as a new module, whose submodules have their files in `dir`.
    fn parse_file(
        &mut self,
        file: File,
        parent: Option<ModuleId>,
        dir: &Path,
    ) -> anyhow::Result<ModuleId> {
        let path = self.workspace.join(&file.path);
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let syntax = syn::parse_file(&text).map_err(|error| {
            anyhow!("{}:{}: {error}", path.display(), error.span().start().line)
        })?;
        self.source.files.push(file);
        let module = Module { file: self.source.files.len() - 1, parent, ..Module::default() };
        self.parse_module(module, &syntax.items, dir)
    }

    fn parse_module(
        &mut self,
        module: Module,
        items: &[Item],
        dir: &Path,
    ) -> anyhow::Result<ModuleId> {
        let (id, file) = (self.source.modules.len(), module.file);
        self.source.modules.push(module);
        for item in items.iter().filter(|item| !is_test_only(attributes(item))) {
            let mut visitor =
                Visitor { source: &mut self.source, module: id, locals: HashSet::new() };
            let Item::Mod(child) = item else {
                visitor.define(item);
                visitor.visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let dir = dir.join(&name);
            let child = match &child.content {
                Some((_, items)) => {
                    let inline = Module { file, parent: Some(id), ..Module::default() };
                    self.parse_module(inline, items, &dir)?
                }
                None => {
                    let layer = self.source.files[file].layer.clone().or(Some(name.clone()));
                    self.parse_file(File { path: self.file_for(&dir), layer }, Some(id), &dir)?
                }
            };
            bind(&mut self.source, id, name, Binding::Module(child));
        }
        Ok(id)
    }

    /// Chooses between `dir.rs` and `dir/mod.rs`.
    fn file_for(&self, dir: &Path) -> PathBuf {
        let beside = dir.with_extension("rs");
        if self.workspace.join(&beside).exists() { beside } else { dir.join("mod.rs") }
    }
}

fn bind(source: &mut Crate, module: ModuleId, name: String, binding: Binding) {
    source.modules[module].names.entry(name).or_default().push(binding);
}

/// Walks one item of a module.
struct Visitor<'a> {
    source: &'a mut Crate,
    module: ModuleId,
    /// The variables seen so far in this function, which hide items of the same name.
    locals: HashSet<String>,
}

impl Visitor<'_> {
    /// Records the names that `item` defines.
    fn define(&mut self, item: &Item) {
        let names = match item {
            Item::Const(item) => vec![item.ident.clone()],
            Item::Enum(item) => vec![item.ident.clone()],
            Item::Fn(item) => vec![item.sig.ident.clone()],
            Item::Static(item) => vec![item.ident.clone()],
            Item::Struct(item) => vec![item.ident.clone()],
            Item::Trait(item) => vec![item.ident.clone()],
            Item::Type(item) => vec![item.ident.clone()],
            Item::Union(item) => vec![item.ident.clone()],
            Item::Macro(item) => match &item.ident {
                Some(name) => vec![name.clone()],
                None => names_defined_in(item.mac.tokens.clone()),
            },
            _ => Vec::new(),
        };
        let file = self.source.modules[self.module].file;
        let is_exported = attributes(item).iter().any(|attr| attr.path().is_ident("macro_export"));
        let module = if is_exported { ROOT } else { self.module };
        for name in names {
            bind(self.source, module, name.to_string(), Binding::Item(file));
        }
    }

    fn record(&mut self, path: Vec<String>, span: Span, kind: ReferenceKind) {
        let line = span.start().line;
        self.source.references.push(Reference { module: self.module, line, path, kind });
    }

    fn record_path(&mut self, segments: &[&Ident]) {
        let path: Vec<_> = segments.iter().map(ToString::to_string).collect();
        let is_local = matches!(&path[..], [name] if self.locals.contains(name));
        if let Some(last) = segments.last().filter(|_| !is_local) {
            self.record(path, last.span(), ReferenceKind::Path);
        }
    }

    /// Records each leaf of a `use` tree. A `use` in a function counts for its whole module.
    fn import(&mut self, mut path: Vec<String>, tree: &UseTree, kind: ReferenceKind) {
        let (last, alias) = match tree {
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
            UseTree::Path(branch) => {
                path.push(branch.ident.to_string());
                return self.import(path, &branch.tree, kind);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree, kind));
            }
            UseTree::Glob(glob) => {
                self.source.modules[self.module].globs.push(path.clone());
                return self.record(path, glob.star_token.span, kind);
            }
        };
        if last != "self" {
            path.push(last.to_string());
        }
        if let Some(name) = alias.or_else(|| path.last().cloned()) {
            bind(self.source, self.module, name, Binding::Import(path.clone()));
        }
        self.record(path, last.span(), kind);
    }

    /// Finds the paths and method calls in a macro's tokens, which have no fixed grammar.
    fn scan_tokens(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let is_punct = |at: usize, wanted| match tokens.get(at) {
            Some(TokenTree::Punct(punct)) => punct.as_char() == wanted,
            _ => false,
        };
        let is_separator = |at| is_punct(at, ':') && is_punct(at + 1, ':');
        let mut next = 0;
        while let Some(token) = tokens.get(next) {
            let start = next;
            next += 1;
            let first = match token {
                TokenTree::Ident(first) => first,
                TokenTree::Group(group) => {
                    self.scan_tokens(group.stream());
                    continue;
                }
                _ => continue,
            };
            let mut segments = vec![first];
            while is_separator(next)
                && let Some(TokenTree::Ident(segment)) = tokens.get(next + 2)
            {
                segments.push(segment);
                next += 3;
            }
            let follows =
                |distance, wanted| start >= distance && is_punct(start - distance, wanted);
            let is_member = follows(1, '.') && !follows(2, '.');
            let is_called = match tokens.get(next) {
                Some(TokenTree::Group(group)) => group.delimiter() == Delimiter::Parenthesis,
                _ => false,
            };
            let is_macro_variable = follows(1, '$') && first != "crate";
            let is_field_name = is_punct(next, ':') && !is_separator(next);
            if is_member && is_called {
                self.record(vec![first.to_string()], first.span(), ReferenceKind::Method);
            } else if !is_member && !is_macro_variable && !is_field_name {
                self.record_path(&segments);
            }
        }
    }
}

impl<'ast> Visit<'ast> for Visitor<'_> {
    fn visit_item(&mut self, item: &'ast Item) {
        if !is_test_only(attributes(item)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, method: &'ast syn::ImplItemFn) {
        if !is_test_only(&method.attrs) {
            let outer = std::mem::take(&mut self.locals);
            visit::visit_impl_item_fn(self, method);
            self.locals = outer;
        }
    }

    fn visit_field(&mut self, field: &'ast syn::Field) {
        if !is_test_only(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    fn visit_local(&mut self, local: &'ast syn::Local) {
        if !is_test_only(&local.attrs) {
            // The value comes first, because the new variable is not yet in scope there.
            local.init.iter().for_each(|init| self.visit_local_init(init));
            self.visit_pat(&local.pat);
        }
    }

    fn visit_pat_ident(&mut self, pattern: &'ast syn::PatIdent) {
        let name = pattern.ident.to_string();
        if name.starts_with(char::is_uppercase) {
            // By convention this is a constant or a variant, and not a new variable.
            self.record_path(&[&pattern.ident]);
        } else {
            self.locals.insert(name);
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        let kind = match item.vis {
            Visibility::Inherited => ReferenceKind::Path,
            _ => ReferenceKind::ReExport,
        };
        self.import(Vec::new(), &item.tree, kind);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.record_path(&path.segments.iter().map(|segment| &segment.ident).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_expr_method_call(&mut self, call: &'ast syn::ExprMethodCall) {
        self.record(vec![call.method.to_string()], call.method.span(), ReferenceKind::Method);
        visit::visit_expr_method_call(self, call);
    }

    fn visit_macro(&mut self, invocation: &'ast syn::Macro) {
        self.visit_path(&invocation.path);
        self.scan_tokens(invocation.tokens.clone());
    }

    /// An attribute's name, such as `doc` or `error`, is not an item of the crate.
    fn visit_attribute(&mut self, _: &'ast Attribute) {}

    /// The path in `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}
}

/// Finds the items that a macro invocation spells out, as in `table! { pub enum Name {} }`.
fn names_defined_in(tokens: TokenStream) -> Vec<Ident> {
    const KEYWORDS: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];
    let tokens: Vec<_> = tokens.into_iter().collect();
    let defined = |pair: &[TokenTree]| match pair {
        [TokenTree::Ident(keyword), TokenTree::Ident(name)] => {
            KEYWORDS.iter().any(|wanted| keyword == wanted).then(|| name.clone())
        }
        _ => None,
    };
    tokens.windows(2).filter_map(defined).collect()
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Union(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

/// Whether the attributes include `#[cfg(test)]` or `#[cfg(all(test, ...))]`.
fn is_test_only(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attr| attr.meta.require_list().ok());
    lists.filter(|list| list.path.is_ident("cfg")).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        condition == "test" || condition.starts_with("all(test,")
    })
}
