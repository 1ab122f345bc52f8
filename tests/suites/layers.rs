//! Checks that each part of a crate uses only the parts before it. The compiler lets the modules of one crate
//! use each other freely.

use std::path::{Path, PathBuf};

/// Each folder, its module's path, and its parts in their order.
const LAYERS: [(&str, &str, &str); 5] = [
    ("msgr/src", "crate", "perf types wire auth proto fairness transport runtime messenger"),
    ("rdma/src", "crate", "memory verbs device transport dispatcher stack"),
    ("osd-net/src", "crate", "rados process cluster client osd doctor testing internals"),
    (
        "osd-net/src/osd",
        "crate::osd",
        "health refusal ops pgs store heartbeat peers questions handle requests peering epochs membership commands \
         dispatch listening network builder",
    ),
    (
        "tools/src",
        "crate",
        "table output logging cli content prometheus probe daemon ctl bench bin",
    ),
];

fn files_below(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_below(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Returns a file's code, without its comments and its unit tests.
fn code_of(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| !line.ends_with("mod tests {"));
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// Returns the name after each `prefix` that begins a path. A group such as `{a, b::c}` gives `a` and `b`.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let starts = code.match_indices(prefix).filter(|(at, _)| !code[..*at].ends_with("::"));
    let group_or_path = |rest: &'a str| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    };
    let paths = starts.flat_map(|(at, _)| group_or_path(&code[at + prefix.len()..]));
    paths.filter_map(|path| words(path).next()).collect()
}

#[test]
fn a_group_and_a_plain_path_give_their_first_names() {
    assert_eq!(
        names_after("use super::{a, b::C}; super::d::e(); x::super::f", "super::"),
        ["a", "b", "d"]
    );
}

#[test]
fn no_part_uses_a_later_one() {
    let mut faults = Vec::new();
    for (folder, module, parts) in LAYERS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
        let (roots, files): (Vec<_>, _) = files_below(&folder)
            .into_iter()
            .partition(|file| ["lib.rs", "mod.rs"].iter().any(|root| *file == folder.join(root)));
        let (root, parts) = (code_of(&roots[0]), Vec::from_iter(words(parts)));
        let rank = |name: &str| parts.iter().position(|part| *part == name);
        // A name that the root exports belongs to the part that it comes from.
        let rank_of_export = |name: &str| {
            let statement =
                root.split(';').find(|it| it.contains("use ") && words(it).any(|it| it == name))?;
            words(statement.split("use ").last()?).find(|it| *it != "self").and_then(rank)
        };
        for file in files {
            let path = file.strip_prefix(&folder).unwrap().with_extension("");
            let part = path.iter().next().unwrap().to_str().unwrap();
            let own_rank = rank(part).unwrap_or_else(|| panic!("add {part} to LAYERS"));
            let (code, depth) =
                (code_of(&file), path.iter().count() - usize::from(path.ends_with("mod")));
            let used =
                [format!("{module}::"), "super::".repeat(depth)].map(|it| names_after(&code, &it));
            let later = used
                .concat()
                .into_iter()
                .filter(|it| rank(it).or(rank_of_export(it)) > Some(own_rank));
            faults.extend(later.map(|name| format!("{} uses `{name}`", file.display())));
        }
    }
    assert!(
        faults.is_empty(),
        "move the item to an earlier part, or its user to a later one: {faults:#?}"
    );
}
