//! The folders in which CUDA's tools may lie, and how each kind of installation lays them out.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The name under which a folder from `fetch-cuda --into` is found without being configured.
const CARRIED: &str = "stressd-cuda";

/// What the search reads of the machine, as data.
#[derive(Clone, Debug)]
pub struct SearchRoots {
    pub variables: BTreeMap<OsString, OsString>,
    /// Where `/usr` is.
    pub usr: PathBuf,
    /// stressd's own binary.
    pub program: Option<PathBuf>,
}

impl SearchRoots {
    pub fn current() -> SearchRoots {
        SearchRoots {
            variables: env::vars_os().collect(),
            usr: "/usr".into(),
            program: env::current_exe().ok(),
        }
    }

    /// The absolute folders that a variable lists.
    pub fn folders(&self, variable: &str) -> Vec<PathBuf> {
        let value = self.variables.get(&OsString::from(variable));
        value.into_iter().flat_map(env::split_paths).filter(|path| path.is_absolute()).collect()
    }

    /// stressd's cache folders, the one to write to first.
    pub fn caches(&self) -> Vec<PathBuf> {
        let in_home = self.folders("HOME").into_iter().map(|home| home.join(".cache"));
        let of_user = self.folders("XDG_CACHE_HOME").into_iter().chain(in_home).next();
        let of_service = self.folders("CACHE_DIRECTORY").into_iter().take(1);
        of_service.chain(of_user.map(|cache| cache.join("stressd"))).collect()
    }

    /// Every installation that may exist, the most deliberate choice first.
    pub fn places(&self) -> Vec<Installation> {
        let mut roots = [self.folders("CUDA_HOME"), self.folders("CUDA_PATH")].concat();
        roots.extend(self.program.iter().map(|program| program.with_file_name(CARRIED)));
        roots.push(self.usr.with_file_name("opt").join(CARRIED));
        roots.extend(self.caches());
        roots.extend(self.on_path("nvcc").and_then(|nvcc| prefix_of(&nvcc.canonicalize().ok()?)));
        let local = self.usr.join("local");
        roots.push(local.join("cuda"));
        roots.extend(entries(&local, "cuda-").into_iter().rev());
        roots.push(self.usr.clone());
        roots.extend(
            ["CONDA_PREFIX", "VIRTUAL_ENV", "PYTHONPATH"]
                .iter()
                .flat_map(|name| self.folders(name)),
        );
        // A virtualenv's python3 is a link to the system's, so this one is not resolved.
        roots.extend(self.on_path("python3").and_then(|python| prefix_of(&python)));
        roots.extend(self.folders("HOME").iter().map(|home| home.join(".local")));
        roots.push(local);
        roots.extend(self.on_path("cuda-gdb").and_then(|gdb| prefix_of(&gdb)));
        roots.iter().flat_map(|root| Installation::under(root)).collect()
    }

    fn on_path(&self, program: &str) -> Option<PathBuf> {
        self.folders("PATH").iter().map(|folder| folder.join(program)).find(|path| path.is_file())
    }
}

fn prefix_of(program: &Path) -> Option<PathBuf> {
    program.ancestors().nth(2).map(Path::to_path_buf)
}

/// One installation: its programs and libraries belong together.
#[derive(Clone, Debug)]
pub struct Installation {
    bin: PathBuf,
    libs: Vec<PathBuf>,
}

impl Installation {
    /// `root` may be a toolkit, a prefix such as `/usr` or a virtualenv, a folder of wheels, or
    /// one that `fetch-cuda` has filled.
    pub fn under(root: &Path) -> Vec<Installation> {
        let fetched = ["cuda-13", "cuda-12", "cuda-gdb", "sanitizer"].map(|name| root.join(name));
        let fetched = fetched.iter().flat_map(|root| Installation::installed_at(root));
        Installation::installed_at(root).into_iter().chain(fetched).collect()
    }

    fn installed_at(root: &Path) -> Vec<Installation> {
        let mut sites = vec![root.to_path_buf()];
        for python in entries(&root.join("lib"), "python3") {
            sites.extend(["site-packages", "dist-packages"].map(|name| python.join(name)));
        }
        let mut places = vec![Installation::prefix(root)];
        for nvidia in sites.iter().map(|site| site.join("nvidia")).filter(|path| path.is_dir()) {
            places.push(Installation::prefix(&nvidia.join("cu13")));
            // Each of CUDA 12's wheels has a folder of its own.
            let libs = ["cuda_nvrtc/lib", "cublas/lib", "cuda_runtime/lib"];
            let libs = libs.map(|lib| nvidia.join(lib)).into();
            places.push(Installation { bin: nvidia.join("cuda_nvcc/bin"), libs });
        }
        places
    }

    fn prefix(root: &Path) -> Installation {
        let debian = format!("lib/{}-linux-gnu", env::consts::ARCH);
        Installation {
            bin: root.join("bin"),
            libs: ["lib64", "lib", &debian].map(|lib| root.join(lib)).into(),
        }
    }

    pub fn program(&self, name: &str) -> Option<PathBuf> {
        Some(self.bin.join(name)).filter(|path| path.is_file())
    }

    /// A toolkit keeps it with compute-sanitizer, and Debian keeps that among its libraries.
    pub fn sanitizer_api(&self) -> Option<PathBuf> {
        let homes = self.libs.iter().map(PathBuf::as_path).chain(self.bin.parent());
        let folders = homes.flat_map(|home| [home.into(), home.join("compute-sanitizer")]);
        folders.map(|folder| folder.join("libsanitizer-public.so")).find(|path| path.is_file())
    }

    pub fn library(&self, name: &str, major: u32) -> Option<PathBuf> {
        let file = format!("lib{name}.so.{major}");
        self.libs.iter().map(|lib| lib.join(&file)).find(|path| path.is_file())
    }
}

/// A toolkit spells a library's version in the name of the real file. A wheel has no links, and
/// spells it in the name of its metadata folder.
pub fn library_version(library: &Path, wheel: &str, major: u32) -> String {
    let of_file = || Some(name_of(&library.canonicalize().ok()?)?.split_once(".so.")?.1.to_owned());
    let of_wheel = || {
        entries(library.ancestors().nth(4)?, wheel).iter().rev().find_map(|folder| {
            let (_, version) = name_of(folder)?.strip_suffix(".dist-info")?.split_once('-')?;
            version.starts_with(&format!("{major}.")).then(|| version.to_owned())
        })
    };
    let full = of_file().filter(|version| version.contains('.')).or_else(of_wheel);
    full.unwrap_or_else(|| major.to_string())
}

/// The numbers in a version or a name, for comparing: 12.10 is newer than 12.9.
pub fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// What `folder` holds whose name starts so, the oldest version first.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<PathBuf> =
        all.filter(|path| name_of(path).is_some_and(|name| name.starts_with(start))).collect();
    found.sort_by_key(|path| name_of(path).map(numbers));
    found
}

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}
