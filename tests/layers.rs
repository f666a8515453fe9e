//! Each layer uses only those below it in the list of `docs/architecture.md`.

use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A module's path from the crate's root, or the path of something in one.
type Name = Vec<String>;

/// The layers, highest first. An indented one is a part of the one before it.
fn layers() -> Vec<Name> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let mut layers: Vec<Name> = Vec::new();
    for line in page.split("```").nth(1).unwrap().trim().lines() {
        let whole = layers.last().filter(|_| line.starts_with(' ')).map(|layer| layer[0].as_str());
        let parts = whole.into_iter().chain(line.split_whitespace().next());
        layers.push(parts.map(String::from).collect());
    }
    layers
}

/// The place in the list of the innermost layer that holds `name`.
fn depth(layers: &[Name], name: &[String]) -> Option<usize> {
    layers.iter().rposition(|layer| name.starts_with(layer))
}

/// The name and text of each module of the library under `path`.
fn modules(path: &Path, mut name: Name) -> Vec<(Name, String)> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        let inner = |entry: &Path| entry.file_stem().unwrap().to_string_lossy().into_owned();
        return entries
            .flat_map(|entry| modules(&entry, [name.clone(), vec![inner(&entry)]].concat()))
            .collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") || name[0] == "bin" {
        return Vec::new();
    }
    name.pop_if(|last| last == "mod" || last == "lib");
    vec![(name, fs::read_to_string(path).unwrap())]
}

/// Everything that the code of `module` names through `crate::` or `super::`.
fn named_in(module: &[String], text: &str) -> Vec<Name> {
    let code: Vec<&str> = text.lines().filter_map(|line| line.split("//").next()).collect();
    let code = code.join(" ").replace("::", ":");
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut names = Vec::new();
    // What a word would continue: a path before `::`, or else that before the innermost `::{`.
    let (mut open, mut groups): (Option<Name>, Vec<Name>) = (None, Vec::new());
    for piece in code.split_inclusive(|c| !in_word(c)) {
        let (word, mark) = piece.split_at(piece.find(|c| !in_word(c)).unwrap_or(piece.len()));
        let before = open.take();
        let name = match (word, before.clone().or(groups.last().cloned())) {
            ("", _) => None,
            ("crate", _) => Some(Vec::new()),
            ("super", from) => {
                from.as_deref().unwrap_or(module).split_last().map(|(_, outer)| outer.to_vec())
            }
            (_, from) => from.map(|from| [from, vec![word.into()]].concat()),
        };
        match mark {
            ":" => open = name,
            // `pub(super)` uses nothing.
            _ if word == "super" => {}
            _ => names.extend(name),
        }
        match mark {
            "{" => groups.extend(before.filter(|_| word.is_empty())),
            "}" => drop(groups.pop()),
            _ => {}
        }
    }
    names
}

#[test]
fn no_layer_names_one_above_it() {
    let layers = layers();
    let mut faults = Vec::new();
    for (module, text) in modules(&Path::new(ROOT).join("src"), Name::new()) {
        // The root, and a layer that has parts, only declare what is in them.
        if layers.iter().any(|layer| layer.len() > module.len() && layer.starts_with(&module)) {
            continue;
        }
        let own = depth(&layers, &module)
            .filter(|&own| layers.get(own + 1).is_none_or(|next| !next.starts_with(&layers[own])))
            .unwrap_or_else(|| panic!("{} is in no layer of the list", module.join("::")));
        for name in named_in(&module, &text) {
            if depth(&layers, &name).is_some_and(|other| other < own) {
                faults.push(format!("{} uses {}", module.join("::"), name.join("::")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn names_are_found_through_groups_and_super_but_not_in_comments() {
    let module = ["soft", "link", "udp"].map(String::from);
    let text = "use crate::{cm, soft::{port::Port, route}}; // crate::abi\n\
                pub(super) fn f() { super::super::manager::g(std::mem::take) }";
    let names: Vec<String> = named_in(&module, text).iter().map(|name| name.join("::")).collect();
    assert_eq!(names, ["cm", "soft::port::Port", "soft::route", "soft::manager::g"]);
}
