//! What `shim/nvrtc.c` and `shim/modules.c` say of a module that is to be rewritten.

use std::path::Path;

use crate::rewrite::SourceFile;
use crate::toolkit::user_source;

/// How a module is being given to the driver.
pub struct Load {
    pub is_ptx: bool,
    pub capability: Option<u32>,
    pub registers: Option<u32>,
    pub links: bool,
}

/// Fields that each start with a tag and end with a zero: the `p`tx and, if NVRTC made it, the
/// `l`ibrary, each `o`ption, and the `n`ame and `t`ext of the source and of each header.
pub struct RewriteJob<'a>(pub &'a str);

impl RewriteJob<'_> {
    pub fn fields(&self, tag: char) -> impl Iterator<Item = &str> {
        self.0.split('\0').filter_map(move |field| field.strip_prefix(tag))
    }

    /// NVRTC puts the working folder before the name of a source that is only in memory.
    pub fn source(&self, path: &str) -> SourceFile {
        let in_memory = self.fields('n').zip(self.fields('t'));
        let named = in_memory.filter(|(name, _)| Path::new(path).ends_with(name));
        let on_disk = user_source(Path::new(""), path);
        match named.max_by_key(|(name, _)| name.len()) {
            Some((name, text)) => {
                SourceFile { name: name.into(), text: Some(text.into()), ..on_disk }
            }
            None => on_disk,
        }
    }

    /// Those with which NVRTC, or the driver, would assemble it.
    pub fn ptxas_options(&self, target: &str, load: &Load) -> Vec<String> {
        let mut options = vec![format!("-arch={target}")];
        let (mut registers, mut links, mut lines) = (None, load.links, "-lineinfo");
        let mut given = self.fields('o');
        while let Some(option) = given.next() {
            let (name, value) = option.split_once(['=', ' ']).unzip();
            let mut value = || value.or_else(|| given.next()).unwrap_or_default().trim();
            match name.unwrap_or(option).trim_start_matches('-') {
                "maxrregcount" => registers = value().parse().ok(),
                "fmad" => options.push(format!("--fmad={}", value())),
                "rdc" | "relocatable-device-code" => links |= value() == "true",
                "dc" | "device-c" => links = true,
                "G" | "device-debug" => lines = "-g",
                "ewp" | "extensible-whole-program" => options.push("-ewp".into()),
                "Xptxas" | "ptxas-options" => {
                    options.extend(
                        value().split([',', ' ']).filter(|it| !it.is_empty()).map(Into::into),
                    );
                }
                _ => {}
            }
        }
        options.extend(load.registers.or(registers).map(|most| format!("-maxrregcount={most}")));
        options.extend(links.then(|| "--compile-only".into()));
        options.push(lines.into());
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instrumented_build_is_assembled_as_its_original_was() {
        let cubin = Load { is_ptx: false, capability: Some(90), registers: None, links: false };
        let jit = Load { is_ptx: true, registers: Some(40), ..cubin };
        for (target, load, given, expected) in [
            ("sm_80", &cubin, "o-arch=sm_80\0o-DA=1", "-arch=sm_80 -lineinfo"),
            ("sm_90", &jit, "", "-arch=sm_90 -maxrregcount=40 -lineinfo"),
            ("sm_90a", &jit, "o-G\0o-rdc=true", "-arch=sm_90a -maxrregcount=40 --compile-only -g"),
            (
                "sm_90",
                &cubin,
                "o--maxrregcount\0o64\0o--ptxas-options=-O2,-v\0o--fmad=false\0o-rdc=false",
                "-arch=sm_90 -O2 -v --fmad=false -maxrregcount=64 -lineinfo",
            ),
        ] {
            let options = RewriteJob(given).ptxas_options(target, load);
            assert_eq!(options.join(" "), expected);
        }
    }
}
