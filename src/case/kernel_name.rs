//! What to call a kernel, given its symbol.

use std::collections::{BTreeMap, HashMap, HashSet};

use cpp_demangle::{DemangleOptions, Symbol};

const SHORT_CHARS: usize = 80;
const DISTINCT_CHARS: usize = 70;
/// What tells a kernel from its namesakes leaves at least this much room for the name itself.
const NAME_CHARS: usize = 24;
/// A functor often wraps the one that does the arithmetic, so two are shown.
const TELLING_NAMES: usize = 2;
/// Words of a demangled symbol that name nothing of the program's own.
const KEYWORDS: &str = "bool char const decltype double false float int lambda long operator \
                        short signed true unsigned void volatile";

/// A C++ symbol as its source spells it. Any other is left as it is.
pub fn demangled(symbol: &str) -> String {
    demangled_with(symbol, DemangleOptions::new().no_params())
}

fn demangled_with(symbol: &str, options: DemangleOptions) -> String {
    let parsed = Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    let name = parsed.and_then(|name| name.demangle_with_options(&options.no_return_type()).ok());
    name.unwrap_or(symbol.into())
}

/// Without template arguments, which can run to pages.
pub fn short_name(symbol: &str) -> String {
    whole_name(symbol).chars().take(SHORT_CHARS).collect()
}

/// CUTLASS launches every kernel through a template such as `device_kernel<Operator>`, so there the
/// operator is the name. One that only wraps another, as a guard on the architecture does, is passed.
fn whole_name(symbol: &str) -> String {
    let text = demangled(symbol).replace("(anonymous namespace)::", "");
    let is_launcher = |name: &str| {
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit());
        matches!(name, "cutlass::device_kernel" | "cutlass::Kernel")
    };
    let mut chosen = text.as_str();
    if is_launcher(without_arguments(chosen)) {
        chosen = only_argument(chosen).unwrap_or(chosen);
        let is_wrapped = |inner: &&str| inner.contains('<') && only_argument(inner).is_none();
        chosen = only_argument(chosen).filter(is_wrapped).unwrap_or(chosen);
    }
    without_arguments(chosen).into()
}

fn without_arguments(name: &str) -> &str {
    name.split('<').next().unwrap_or_default()
}

/// The `B<C, D>` of `A<B<C, D>>`.
fn only_argument(name: &str) -> Option<&str> {
    let arguments = name.split_once('<')?.1.rsplit_once('>')?.0;
    let mut depth = 0;
    let has_more = arguments.chars().any(|c| {
        depth += i32::from("<({".contains(c)) - i32::from(">)}".contains(c));
        c == ',' && depth == 0
    });
    (!has_more).then_some(arguments.trim())
}

/// A name for each symbol: its short name, and where another symbol has that too, the words that
/// tell them apart. Only equal symbols get equal names.
pub fn distinct_names(symbols: &[&str]) -> Vec<String> {
    let mut namesakes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let mut seen = HashSet::new();
    for &symbol in symbols.iter().filter(|&symbol| seen.insert(symbol)) {
        namesakes.entry(short_name(symbol)).or_default().push(symbol);
    }
    let (mut names, mut taken) = (HashMap::new(), HashSet::new());
    for (short, group) in namesakes {
        let told = if group.len() == 1 { vec![short] } else { told_apart(&group) };
        for (symbol, name) in group.into_iter().zip(told) {
            // What differs may have been cut, or be only the file of an anonymous namespace.
            let numbered = (2..).map(|number| format!("{name} #{number}"));
            let free = std::iter::once(name.clone()).chain(numbered).find(|it| !taken.contains(it));
            taken.extend(free.clone());
            names.insert(symbol, free.unwrap_or(name));
        }
    }
    symbols.iter().map(|symbol| names[symbol].clone()).collect()
}

struct Word {
    text: String,
    /// It names a class or a function, and is no number, built-in type or type of a parameter.
    is_name: bool,
}

/// One of several kernels that have the same short name.
struct Namesake {
    name: String,
    brackets: [char; 2],
    words: Vec<Word>,
    shown: Vec<String>,
}

fn told_apart(symbols: &[&str]) -> Vec<String> {
    let names: Vec<String> = symbols.iter().map(|symbol| whole_name(symbol)).collect();
    let differ_past_the_cut = names.iter().any(|name| *name != names[0]);
    let namesake = |(symbol, name): (&&str, String)| {
        let text = demangled_with(symbol, DemangleOptions::new());
        let brackets = if demangled(symbol).contains('<') { ['<', '>'] } else { ['(', ')'] };
        let parts = text.split(|c: char| !c.is_alphanumeric()).filter(|part| !part.is_empty());
        let words = match differ_past_the_cut {
            true => parts.map(|part| Word { text: part.into(), is_name: false }).collect(),
            false => words(&text),
        };
        Namesake { name, brackets, words, shown: Vec::new() }
    };
    let mut group: Vec<Namesake> = symbols.iter().zip(names).map(namesake).collect();
    show_telling_names(&mut group);
    show_differences(group.iter_mut().collect());
    let spell = |Namesake { name, brackets: [open, close], shown, .. }: Namesake| {
        let end = match differ_past_the_cut {
            _ if shown.is_empty() => String::new(),
            true => format!("…{}", shown.join("…")),
            false => format!("{open}{}{close}", shown.join(", ")),
        };
        let end = elided(&end, DISTINCT_CHARS - name.chars().count().min(NAME_CHARS));
        let room = DISTINCT_CHARS - end.chars().count();
        match name.chars().count() <= room {
            true => name + &end,
            false if differ_past_the_cut => name.chars().take(room).chain(end.chars()).collect(),
            false => elided(name.rsplit("::").next().unwrap_or_default(), room) + &end,
        }
    };
    group.into_iter().map(spell).collect()
}

/// The words of a demangled symbol, without its namespaces.
fn words(text: &str) -> Vec<Word> {
    let text = text.replace("(anonymous namespace)::", "");
    let in_word = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let (mut words, mut parentheses) = (Vec::new(), 0);
    for piece in text.split_inclusive(|c| !in_word(c)) {
        let word = piece.trim_end_matches(|c| !in_word(c));
        if !word.is_empty() && !piece.ends_with(':') {
            let is_name = parentheses == 0
                && word.starts_with(|c: char| c.is_alphabetic() || c == '_')
                && !KEYWORDS.split_whitespace().any(|keyword| keyword == word);
            words.push(Word { text: word.into(), is_name });
        }
        parentheses += i32::from(piece.ends_with('(')) - i32::from(piece.ends_with(')'));
    }
    words
}

/// The first names that not all of the group have. They say more than the first difference would,
/// which may be the width of a vector.
fn show_telling_names(group: &mut [Namesake]) {
    let mut holders: HashMap<String, usize> = HashMap::new();
    for namesake in &*group {
        let own: HashSet<&String> = namesake.words.iter().map(|word| &word.text).collect();
        own.into_iter().for_each(|text| *holders.entry(text.clone()).or_default() += 1);
    }
    let size = group.len();
    for Namesake { words, shown, .. } in group {
        let mut seen = HashSet::new();
        let telling = words.iter().filter(|word| word.is_name && holders[&word.text] < size);
        let once = telling.map(|word| word.text.clone()).filter(|text| seen.insert(text.clone()));
        shown.extend(once.take(TELLING_NAMES));
    }
}

/// Those that still look alike each show their word at the first place where they differ.
fn show_differences(group: Vec<&mut Namesake>) {
    let mut alike: BTreeMap<Vec<String>, Vec<&mut Namesake>> = BTreeMap::new();
    group.into_iter().for_each(|it| alike.entry(it.shown.clone()).or_default().push(it));
    for mut group in alike.into_values() {
        let longest = group.iter().map(|it| it.words.len()).max().unwrap_or(0);
        let text = |it: &Namesake, at: usize| it.words.get(at).map(|word| word.text.clone());
        let differs = |&at: &usize| group.iter().any(|it| text(it, at) != text(group[0], at));
        if let Some(at) = (0..longest).find(differs) {
            group.iter_mut().for_each(|it| it.shown.extend(text(it, at)));
            show_differences(group);
        }
    }
}

/// At most `most` characters: its start and its end.
fn elided(text: &str, most: usize) -> String {
    let chars: Vec<char> = text.chars().collect();
    if chars.len() <= most {
        return text.into();
    }
    let (start, end) = (&chars[..most / 2], &chars[chars.len() - (most - 1) / 2..]);
    start.iter().chain(&['…']).chain(end).collect()
}

/// By the pattern of `--kernel`, if there is one.
pub fn is_wanted(pattern: Option<&regex::Regex>, symbol: &str) -> bool {
    pattern.is_none_or(|name| name.is_match(symbol) || name.is_match(&demangled(symbol)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(expected: &[(&str, &str)]) {
        let (symbols, names): (Vec<&str>, Vec<&str>) = expected.iter().copied().unzip();
        assert_eq!(distinct_names(&symbols), names);
    }

    #[test]
    fn a_kernel_is_named_as_in_its_source() {
        assert_eq!(demangled("_ZN2ns4tileILi4EEEvPf"), "ns::tile<4>");
        assert_eq!(short_name("_ZN2ns4tileILi4EEEvPf"), "ns::tile");
        assert_eq!(short_name("_Z8pipelinePKfPfi"), "pipeline");
        assert_eq!([short_name("matmul_kernel"), short_name("f")], ["matmul_kernel", "f"]);
    }

    #[test]
    fn a_cutlass_kernel_is_named_by_its_operator() {
        for (symbol, name) in [
            (
                "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIfLi3EEEEEvi",
                "cutlass::gemm::kernel::GemmUniversal",
            ),
            (
                "_ZN7cutlass13device_kernelIN5flash9sm90_onlyINS1_7ForwardILi1ELi2EEEEEEEvi",
                "flash::Forward",
            ),
            ("_ZN7cutlass7Kernel2I17simt_sgemm_128x64EEvi", "simt_sgemm_128x64"),
            ("_Z13device_kernelI17simt_sgemm_128x64Evi", "device_kernel"),
        ] {
            assert_eq!(short_name(symbol), name);
        }
    }

    #[test]
    fn namesakes_are_told_apart_by_their_functors() {
        check(&[
            (
                "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEEEEvi",
                "at::native::vectorized_elementwise_kernel<FillFunctor, 4, float>",
            ),
            (
                "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIiEEEEvi",
                "at::native::vectorized_elementwise_kernel<FillFunctor, 4, int>",
            ),
            (
                "_ZN2at6native29vectorized_elementwise_kernelILi8ENS0_11FillFunctorIfEEEEvi",
                "at::native::vectorized_elementwise_kernel<FillFunctor, 8>",
            ),
            (
                "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_13AUnaryFunctorIfNS0_10MulFunctorIfEEEEEEvi",
                "at::native::vectorized_elementwise_kernel<AUnaryFunctor, MulFunctor>",
            ),
            (
                "_ZN2at6native29vectorized_elementwise_kernelILi4EZNS0_33launch_clamp_scalar_on_the_deviceERNS0_4IterEEUlfE_EEvi",
                "vectorized_elementwise_kernel<launch_clamp_scalar_on_the_device>",
            ),
        ]);
    }

    #[test]
    fn only_different_symbols_get_different_names() {
        check(&[
            ("_ZN2ns4tileILi4EEEvPf", "ns::tile<4>"),
            ("matmul_kernel", "matmul_kernel"),
            ("_ZN2ns4tileILi8EEEvPf", "ns::tile<8>"),
            ("_ZN2ns4tileILi4EEEvPf", "ns::tile<4>"),
            ("matmul_kernel", "matmul_kernel"),
            ("_Z4fillPf", "fill(float)"),
            ("_Z4fillPi", "fill(int)"),
            ("_ZN12_GLOBAL__N_14zeroEv", "zero"),
            ("_ZN12_GLOBAL__N_24zeroEv", "zero #2"),
        ]);
    }

    #[test]
    fn long_names_show_where_they_differ() {
        let start = format!("triton_poi_fused{}", "_native_layer_norm".repeat(5));
        let symbols = ["add_7", "add_12", "mul_7"].map(|end| format!("{start}_{end}"));
        let names = distinct_names(&symbols.each_ref().map(String::as_str));
        for (name, end) in names.iter().zip(["…add…7", "…add…12", "…mul"]) {
            assert!(name.starts_with(&start[..60]) && name.ends_with(end), "{name}");
            assert_eq!(name.chars().count(), DISTINCT_CHARS);
        }
    }
}
