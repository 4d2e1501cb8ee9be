//! The source keeps to the layers that docs/architecture.md lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree, Visibility};

type Name = Vec<String>;

/// The paths that one file names, and those that it passes on.
#[derive(Default)]
struct Paths {
    used: Vec<Name>,
    exported: Vec<Name>,
}

fn leaves(tree: &UseTree, before: Name) -> Vec<Name> {
    let with = |word: &syn::Ident| [before.clone(), vec![word.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, with(&path.ident)),
        UseTree::Name(leaf) => vec![with(&leaf.ident)],
        UseTree::Rename(leaf) => vec![with(&leaf.ident)],
        UseTree::Glob(_) => vec![before],
        UseTree::Group(group) => group
            .items
            .iter()
            .flat_map(|item| leaves(item, before.clone()))
            .collect(),
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        let list = match item.vis {
            Visibility::Inherited => &mut self.used,
            _ => &mut self.exported,
        };
        list.extend(leaves(&item.tree, Vec::new()));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.used.push(
                path.segments
                    .iter()
                    .map(|it| it.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    // The only modules inside a file are its tests.
    fn visit_item_mod(&mut self, _: &ItemMod) {}
}

fn read(dir: &Path, module: Name, all: &mut BTreeMap<Name, Paths>) {
    let name = module.last().map_or("lib", String::as_str);
    let (file, dir) = match dir.join(name) {
        folder if folder.is_dir() => (folder.join("mod.rs"), folder),
        _ => (dir.join(format!("{name}.rs")), dir.to_owned()),
    };
    let file = syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap();
    for item in &file.items {
        if let Item::Mod(child) = item
            && !child.attrs.iter().any(|it| it.path().is_ident("cfg"))
        {
            read(
                &dir,
                [module.clone(), vec![child.ident.to_string()]].concat(),
                all,
            );
        }
    }
    all.entry(module).or_default().visit_file(&file);
}

/// The file that defines what `path` names in `module`. `None` for another crate's.
fn home(all: &BTreeMap<Name, Paths>, module: &Name, path: &[String]) -> Option<Name> {
    let mut place = module.clone();
    for word in path {
        let child = [place.clone(), vec![word.clone()]].concat();
        let mut exported = all[&place].exported.iter();
        match word.as_str() {
            "crate" => place.clear(),
            "super" => drop(place.pop()),
            _ if all.contains_key(&child) => place = child,
            _ if place == *module => return None,
            _ => match exported.find(|it| it.last() == Some(word)) {
                Some(source) => return home(all, &place, source),
                None => break,
            },
        }
    }
    Some(place)
}

fn imports() -> BTreeMap<Name, BTreeSet<Name>> {
    let mut all = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        Vec::new(),
        &mut all,
    );
    let of = |(module, paths): (&Name, &Paths)| {
        let homes = paths
            .used
            .iter()
            .filter_map(|path| home(&all, module, path));
        (module.clone(), homes.filter(|it| it != module).collect())
    };
    all.iter().map(of).collect()
}

#[test]
fn a_folder_uses_only_those_below_it_in_the_docs() {
    let rows = include_str!("../../docs/architecture.md").lines();
    let layers: Vec<&str> = rows
        .skip_while(|row| !row.starts_with("| `src/`"))
        .skip(2)
        .map_while(|row| row.strip_prefix("| `")?.split('`').next())
        .collect();
    let place = |file: &Name| {
        let listed = layers.iter().position(|layer| *layer == file[0]);
        listed.unwrap_or_else(|| panic!("{} is not in the docs", file[0]))
    };
    let imports = imports();
    assert!(imports.values().flatten().count() > 1000);
    for (file, used) in &imports {
        for other in used {
            assert!(place(file) <= place(other), "{file:?} uses {other:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    let mut left = imports();
    while let Some(leaf) = left
        .iter()
        .find(|(_, used)| used.iter().all(|it| !left.contains_key(it)))
    {
        left.remove(&leaf.0.clone());
    }
    assert!(
        left.is_empty(),
        "these are in a cycle, or use one: {:?}",
        left.keys()
    );
}

/// The string literals of a file, but for those in its tests and its comments.
fn literals(source: &str) -> Vec<&str> {
    let source = source.split("#[cfg(test)]").next().unwrap();
    let tokens = regex::Regex::new(r#"(?s)//[^\n]*|'(?:[^'\\]|\\.)'|"(?:[^"\\]|\\.)*""#).unwrap();
    let all = tokens.find_iter(source).map(|it| it.as_str());
    all.filter(|it| it.starts_with('"')).collect()
}

#[test]
fn only_the_engine_the_simulator_and_the_readers_of_other_tools_files_know_an_engine() {
    // `bench` takes the arguments of `vllm bench serve`, and `auto-tune` the variables of vLLM's script.
    let exempt = [
        "engine",
        "sim",
        "config/import",
        "cli/bench",
        "cli/auto_tune",
    ];
    let flags = [
        include_str!("../../src/engine/vllm/flags.txt"),
        include_str!("../../src/engine/sglang/flags.txt"),
    ];
    let flags = flags.into_iter().flat_map(str::split_whitespace);
    // These are also keys of ours, or plain words.
    let flags = flags.filter(|flag| flag.contains('-') && !["api-key"].contains(flag));
    let contract = servetune::engine::DEFAULT.contract();
    let routes = [
        contract.health,
        contract.version,
        contract.metrics,
        contract.tokenize,
        contract.reset_cache,
    ];
    let phrases = servetune::engine::vllm::log::phrases()
        .into_iter()
        .filter(|it| it.len() > 15);
    let words: Vec<String> = flags.chain(phrases).map(regex::escape).collect();
    let pattern = format!(
        r#"\b({})\b|"({})|VLLM_|SGLANG_|(vllm|sglang):\w"#,
        words.join("|"),
        routes.join("|")
    );
    let (spelling, mut found) = (regex::Regex::new(&pattern).unwrap(), Vec::new());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (module, used) in imports() {
        let name = module.join("/");
        if name.is_empty()
            || exempt
                .iter()
                .any(|it| name == *it || name.starts_with(&format!("{it}/")))
        {
            continue;
        }
        let file = std::fs::read_to_string(root.join(format!("{name}.rs")));
        let source = file
            .or_else(|_| std::fs::read_to_string(root.join(&name).join("mod.rs")))
            .unwrap();
        let spelled = literals(&source)
            .into_iter()
            .filter_map(|it| spelling.find(it));
        found.extend(spelled.map(|it| format!("{name}: {}", it.as_str())));
        let direct = used.iter().filter(|it| {
            it.len() > 1 && it[0] == "engine" && ["vllm", "sglang"].contains(&&*it[1])
        });
        found.extend(direct.map(|it| format!("{name}: {it:?}")));
    }
    assert!(found.is_empty(), "{found:#?}");
}
