//! Reads a crate's source for the uses of one top-level module by another. What is under
//! `#[cfg(test)]` is left out, and a name that the root re-exports counts as its module's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, ItemMod, ItemUse, UseTree};

/// A path, such as `["crate", "job", "Job"]`.
type Segments = Vec<String>;

#[derive(Default)]
pub(super) struct Crate {
    pub(super) files: BTreeSet<PathBuf>,
    /// The name of each attribute that is used, such as `tokio::test`.
    pub(super) attributes: BTreeSet<String>,
    /// Each top-level module, and each name that the root imports, with the path that it stands for.
    root_names: BTreeMap<String, Segments>,
    /// Each path that is written, after the module in which it is.
    paths: Vec<(Segments, Segments)>,
    /// The module that is being read.
    module: Segments,
    source_directory: PathBuf,
}

impl Crate {
    pub(super) fn read(root: &Path) -> Self {
        let mut read = Self {
            source_directory: root.parent().unwrap().into(),
            ..Self::default()
        };
        read.read_file(root);
        read
    }

    /// Each pair of a user and what it uses, with one module in which that happens.
    pub(super) fn uses_between_modules(&self) -> BTreeMap<(String, String), String> {
        let mut uses = BTreeMap::new();
        for (module, path) in &self.paths {
            if let Some((user, used)) = module.first().zip(self.top_level_module(module, path))
                && user != used
            {
                uses.insert((user.clone(), used.clone()), module.join("::"));
            }
        }
        uses
    }

    /// Where a path leads, if it goes through the crate's root.
    fn top_level_module(&self, module: &[String], path: &[String]) -> Option<&String> {
        let path = path.strip_prefix(&["self".to_owned()]).unwrap_or(path);
        let supers = path
            .iter()
            .take_while(|segment| *segment == "super")
            .count();
        let name = match path.first()?.as_str() {
            "crate" => path.get(1)?,
            _ if supers == module.len() => path.get(supers)?,
            _ => return None,
        };
        assert_ne!(
            name, "*",
            "{module:?} must name what it takes from the root"
        );
        let mut meaning = self.root_names.get(name)?.iter();
        meaning.find(|segment| !["crate", "self"].contains(&segment.as_str()))
    }

    fn read_file(&mut self, path: &Path) {
        let fail = |error: &dyn std::error::Error| -> ! { panic!("{}: {error}", path.display()) };
        let text = fs::read_to_string(path).unwrap_or_else(|error| fail(&error));
        self.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| fail(&error)));
        self.files.insert(path.into());
    }

    fn note(&mut self, path: Segments) {
        self.paths.push((self.module.clone(), path));
    }

    fn note_imports(&mut self, prefix: &[String], tree: &UseTree) {
        let then = |name: &dyn ToString| [prefix, &[name.to_string()]].concat();
        let (path, name) = match tree {
            UseTree::Path(step) => return self.note_imports(&then(&step.ident), &step.tree),
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.note_imports(prefix, tree));
            }
            UseTree::Name(leaf) => (then(&leaf.ident), leaf.ident.to_string()),
            UseTree::Rename(leaf) => (then(&leaf.ident), leaf.rename.to_string()),
            UseTree::Glob(_) => (then(&"*"), "*".to_owned()),
        };
        if self.module.is_empty() {
            assert_ne!(
                name, "*",
                "the root must name what it takes from {prefix:?}"
            );
            self.root_names.entry(name).or_insert(path.clone());
        }
        self.note(path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes
        .iter()
        .filter_map(|attribute| attribute.meta.require_list().ok());
    let mut conditions = lists.filter(|list| list.path.is_ident("cfg"));
    conditions.any(|condition| condition.tokens.to_string() == "test")
}

fn segments(path: &syn::Path) -> Segments {
    path.segments
        .iter()
        .map(|segment| segment.ident.to_string())
        .collect()
}

impl Visit<'_> for Crate {
    fn visit_item(&mut self, item: &Item) {
        let attributes = match item {
            Item::Const(item) => &item.attrs[..],
            Item::Enum(item) => &item.attrs,
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            Item::Macro(item) => &item.attrs,
            Item::Mod(item) => &item.attrs,
            Item::Static(item) => &item.attrs,
            Item::Struct(item) => &item.attrs,
            Item::Trait(item) => &item.attrs,
            Item::Type(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            _ => &[],
        };
        if !is_for_tests(attributes) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let name = item.ident.to_string();
        if self.module.is_empty() {
            self.root_names.insert(name.clone(), vec![name.clone()]);
        }
        self.module.push(name);
        if item.content.is_some() {
            visit::visit_item_mod(self, item);
        } else {
            let place = self.source_directory.join(self.module.join("/"));
            let file = Some(place.with_extension("rs")).filter(|file| file.exists());
            self.read_file(&file.unwrap_or(place.join("mod.rs")));
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_imports(&[], &item.tree);
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        self.attributes
            .insert(segments(attribute.path()).join("::"));
        visit::visit_attribute(self, attribute);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(segments(path));
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes are not parsed, so a path there is names joined by `::`.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut colons) = (Segments::new(), 0);
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
                TokenTree::Ident(name) => {
                    self.note(std::mem::replace(&mut path, vec![name.to_string()]))
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
            colons = 0;
        }
        self.note(path);
    }
}
