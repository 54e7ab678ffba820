//! What to call a kernel, given its symbol.

/// A C++ symbol as its source spells it. Any other is left as it is.
pub fn demangled(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    parsed.and_then(|name| name.demangle_with_options(&options).ok()).unwrap_or(symbol.into())
}

/// Without template arguments, which can run to pages.
pub fn short_name(symbol: &str) -> String {
    let name = demangled(symbol).replace("(anonymous namespace)::", "");
    name.split('<').next().unwrap_or_default().chars().take(80).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_named_as_in_its_source() {
        assert_eq!(demangled("_ZN2ns4tileILi4EEEvPf"), "ns::tile<4>");
        assert_eq!(short_name("_ZN2ns4tileILi4EEEvPf"), "ns::tile");
        assert_eq!(short_name("_Z8pipelinePKfPfi"), "pipeline");
        assert_eq!([short_name("matmul_kernel"), short_name("f")], ["matmul_kernel", "f"]);
    }
}
