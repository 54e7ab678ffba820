//! Holds the layers of docs/architecture.md: what a module may import, and what it may touch.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use regex::Regex;

/// A module imports only from its own layer and those before it. The first layer is pure.
const LAYERS: [&str; 4] = [
    "abi calibration capture case config device error finding known minimize protocol recipe report rewrite search trace verdict workload",
    "cancel capture_store coredump corpus files heap machine sync telemetry toolkit",
    "supervisor target worker",
    "bench cli daemon findings hunt selftest watch",
];

/// How paths, macros and methods start that do I/O, read a clock or need a runtime.
const IMPURE: &str = "std::env std::fs std::net std::os std::process std::thread \
    std::io::stdin std::io::stdout std::io::stderr std::time::Instant std::time::SystemTime \
    Instant SystemTime print! println! eprint! eprintln! dbg! \
    .canonicalize .exists .is_dir .is_file .read_dir \
    cudarc:: glob:: indicatif:: libloading:: nix:: nvml_wrapper:: tempfile:: which:: \
    tokio:: tokio_stream:: tokio_util::";

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.split(' ').any(|name| name == module))
}

/// What a file says outside its `#[cfg(test)]` items.
#[derive(Default)]
struct Mentions {
    /// Each path in full, with the depth of the inline modules that it stands in.
    paths: Vec<(String, usize)>,
    /// The modules that it declares with `mod name;`.
    children: Vec<String>,
    /// The names that its `use` items bring in, each with its path.
    imports: BTreeMap<String, String>,
}

impl Mentions {
    fn of(source: &str) -> Mentions {
        let mut mentions = Mentions::default();
        mentions.read(source.parse().unwrap(), "", 0);
        mentions
    }

    fn import(&mut self, item: TokenStream) {
        let mut named = Mentions::default();
        named.read(item, "", 0);
        let mut paths = named.paths.iter().map(|(path, _)| path.trim_end_matches("::self"));
        let last_of = |path: &str| path.rsplit("::").next().unwrap().to_string();
        let mut before = "";
        while let Some(path) = paths.next() {
            match last_of(path) == "as" {
                true => self.imports.insert(last_of(paths.next().unwrap()), before.into()),
                false => self.imports.insert(last_of(path), path.into()),
            };
            before = path;
        }
    }

    /// `prefix` is what stands before the braces of a `use` list.
    fn read(&mut self, stream: TokenStream, prefix: &str, depth: usize) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let is = |at: usize, text: &str| {
            tokens.get(at).is_some_and(|token| token.to_string().replace(' ', "") == text)
        };
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            at += 1;
            match token {
                TokenTree::Punct(mark) if mark.as_char() == '#' && is(at, "[cfg(test)]") => {
                    let ends = |end: &usize| is(*end, ";") || braces(tokens.get(*end)).is_some();
                    at = (at..tokens.len()).find(ends).unwrap_or(tokens.len()) + 1;
                }
                TokenTree::Ident(word) if word == "mod" => match braces(tokens.get(at + 1)) {
                    Some(body) => {
                        self.read(body, "", depth + 1);
                        at += 2;
                    }
                    None => self.children.push(tokens[at].to_string()),
                },
                TokenTree::Ident(word) if word == "use" && depth == 0 && !is(at, "<") => {
                    let item = (at..tokens.len()).take_while(|&end| !is(end, ";"));
                    self.import(item.map(|at| tokens[at].clone()).collect());
                }
                TokenTree::Ident(word) => {
                    let is_method = at > 1 && is(at - 2, ".");
                    let mut path = format!("{}{word}", if is_method { "." } else { prefix });
                    while is(at, ":") && is(at + 1, ":") {
                        path += "::";
                        at += 2;
                        if let Some(TokenTree::Ident(segment)) = tokens.get(at) {
                            path += &segment.to_string();
                            at += 1;
                        }
                    }
                    if let Some(list) = braces(tokens.get(at)).filter(|_| path.ends_with("::")) {
                        self.read(list, &path, depth);
                        at += 1;
                    } else {
                        self.paths.push((path + if is(at, "!") { "!" } else { "" }, depth));
                    }
                }
                TokenTree::Group(group) => self.read(group.stream(), "", depth),
                _ => {}
            }
        }
    }
}

fn braces(token: Option<&TokenTree>) -> Option<TokenStream> {
    match token? {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group.stream()),
        _ => None,
    }
}

/// Where a path leads from the crate's root, if it is written in `module` within so many inline ones.
fn from_root<'a>(module: &'a str, path: &'a str, depth: usize) -> Option<Vec<&'a str>> {
    if let Some(rest) = path.strip_prefix("crate::") {
        return Some(rest.split("::").collect());
    }
    let ups = path.split("::").take_while(|&part| part == "super").count();
    let kept = module.split('/').count().checked_sub(ups.checked_sub(depth)?)?;
    (ups > depth).then(|| module.split('/').take(kept).chain(path.split("::").skip(ups)).collect())
}

/// The paths that `module`, such as `verdict/rate`, must not use.
fn breaches(module: &str, mentions: &Mentions) -> Vec<String> {
    let top = module.split('/').next().unwrap();
    let layer = layer_of(top).unwrap_or_else(|| panic!("give {top} a layer in tests/layers.rs"));
    let breaks = |path: &str, depth: usize| {
        let imported = from_root(module, path, depth).and_then(|path| layer_of(path.first()?));
        let impure = IMPURE.split(' ').any(|start| {
            let rest = path.strip_prefix(start);
            rest.is_some_and(|rest| {
                start.ends_with("::") || rest.is_empty() || rest.starts_with("::")
            })
        });
        imported > Some(layer) || (layer == 0 && impure)
    };
    let broken = mentions.paths.iter().filter(|(path, depth)| breaks(path, *depth));
    broken.map(|(path, _)| format!("{module} uses {path}")).collect()
}

fn source_of(module: &str) -> String {
    let base = Path::new("src").join(module);
    let source = fs::read_to_string(base.with_extension("rs"));
    source.or_else(|_| fs::read_to_string(base.join("mod.rs"))).expect(module)
}

fn all_modules() -> Vec<(String, Mentions)> {
    let (mut left, mut all) = (Mentions::of(&source_of("main")).children, Vec::new());
    assert!(left.contains(&"verdict".into()));
    while let Some(module) = left.pop() {
        let mentions = Mentions::of(&source_of(&module));
        left.extend(mentions.children.iter().map(|child| format!("{module}/{child}")));
        all.push((module, mentions));
    }
    all
}

/// Where the item of a path is written, since `use super::Item` may name a sibling's.
fn past_reexports<'a>(modules: &'a [(String, Mentions)], path: Vec<&'a str>) -> Vec<&'a str> {
    let step = |at: usize| {
        let (module, mentions) = modules.iter().find(|(name, _)| *name == path[..at].join("/"))?;
        let is_child = |name: &str| mentions.children.iter().any(|child| child == name);
        let import = mentions.imports.get(path[at]).filter(|_| !is_child(path[at]))?;
        let import = import.trim_start_matches("self::");
        let start = match is_child(import.split("::").next()?) {
            true => module.split('/').chain(import.split("::")).collect(),
            false => from_root(module, import, 0)?,
        };
        Some([&start, &path[at + 1..]].concat())
    };
    match (1..path.len()).find_map(step) {
        Some(nearer) => past_reexports(modules, nearer),
        None => path,
    }
}

/// The two modules of one parent that an import leads from and to.
fn siblings(module: &str, to: Vec<&str>) -> Option<[String; 2]> {
    let from = Vec::from_iter(module.split('/'));
    let parted_at = from.iter().zip(&to).position(|(from, to)| from != to)?;
    Some([from, to].map(|path| path[..=parted_at].join("/")))
}

/// The sets of modules of one parent that import each other, directly or not.
fn cycles(modules: &[(String, Mentions)]) -> Vec<Vec<String>> {
    let imports = Vec::from_iter(modules.iter().flat_map(|(module, mentions)| {
        let paths = mentions.paths.iter();
        let paths = paths.filter_map(|(path, depth)| from_root(module, path, *depth));
        let paths = paths.flat_map(|path| [past_reexports(modules, path.clone()), path]);
        paths.filter_map(|to| siblings(module, to))
    }));
    let graph = DiGraphMap::<_, ()>::from_edges(imports.iter().map(|[from, to]| (&**from, &**to)));
    let sets = tarjan_scc(&graph).into_iter().filter(|set| set.len() > 1);
    sets.map(|set| set.into_iter().map(String::from).collect()).collect()
}

#[test]
fn every_module_keeps_to_its_layer() {
    let modules = all_modules();
    let broken: Vec<_> = modules.iter().flat_map(|(name, it)| breaches(name, it)).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn no_modules_import_each_other() {
    assert_eq!(cycles(&all_modules()), [[""; 0]; 0]);
    let ring = [
        ("a", "use crate::b::X;"),
        ("b/inner", "use super::super::c;"),
        ("c", "use crate::{a, d};"),
    ];
    let ring = ring.map(|(name, source)| (name.into(), Mentions::of(source)));
    assert!(matches!(&cycles(&ring)[..], [set] if set.len() == 3));
    let within = [("a/b/inner", "use crate::a::c::X;"), ("a/c", "use super::{b, Y};")];
    let within = within.map(|(name, source)| (name.into(), Mentions::of(source)));
    assert!(matches!(&cycles(&within)[..], [set] if set.contains(&"a/b".into())));
    let by_the_parent = [
        ("a", "mod b; mod c; pub use b::{X, Y as Z}; use self::c::W;"),
        ("a/b", "use super::W;"),
        ("a/c", "use crate::a::Z;"),
    ];
    let by_the_parent = by_the_parent.map(|(name, source)| (name.into(), Mentions::of(source)));
    assert!(matches!(&cycles(&by_the_parent)[..], [set] if set.contains(&"a/c".into())));
}

#[test]
fn only_the_worker_and_the_heaps_setting_have_unsafe_code() {
    fn has_unsafe(stream: TokenStream) -> bool {
        stream.into_iter().any(|token| match token {
            TokenTree::Ident(word) => word == "unsafe",
            TokenTree::Group(group) => has_unsafe(group.stream()),
            _ => false,
        })
    }
    assert!(has_unsafe("fn f() { unsafe {} }".parse().unwrap()));
    for file in glob::glob("src/**/*.rs").unwrap().map(Result::unwrap) {
        let stream = fs::read_to_string(&file).unwrap().parse().unwrap();
        let may = file.starts_with("src/worker") || file == Path::new("src/heap.rs");
        assert!(may || !has_unsafe(stream), "{}", file.display());
    }
}

#[test]
fn breaches_are_seen_however_they_are_written() {
    for (module, source, expected) in [
        ("rewrite", "use crate::{case::Site, toolkit::{Tool}};", 1),
        ("rewrite/site", "fn f() { super::super::cli::run(); super::cli(); }", 1),
        ("rewrite", "mod inner { use super::cli; use super::super::worker; }", 1),
        ("rewrite", "use std::{fmt, fs, time::{Duration, Instant}};", 2),
        ("rewrite", r#"fn f() { println!("{}", path.exists()); tokio::spawn(x); }"#, 3),
        ("rewrite", r#"/* std::fs */ const A: &str = concat!("tokio::", env!("X"));"#, 0),
        ("rewrite", "#[cfg(test)] mod tests { use std::fs; } use std::env;", 1),
        ("toolkit", "use std::fs; use crate::error; use crate::supervisor;", 1),
        ("cli", "use crate::worker;", 0),
    ] {
        assert_eq!(breaches(module, &Mentions::of(source)).len(), expected, "{source}");
    }
}

#[test]
fn one_name_of_a_public_type_means_one_type() {
    let declaration = Regex::new(r"(?m)^pub (?:struct|enum|trait|type) (\w+)").unwrap();
    let mut homes: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for file in glob::glob("src/**/*.rs").unwrap().map(Result::unwrap) {
        for found in declaration.captures_iter(&fs::read_to_string(&file).unwrap()) {
            homes.entry(found[1].into()).or_default().push(file.clone());
        }
    }
    assert!(homes.contains_key("Finding"));
    homes.retain(|_, files| files.len() > 1);
    assert!(homes.is_empty(), "{homes:#?}");
}
