//! The source files that a user's PTX names, and which of them are a library's.

use std::path::Path;

use crate::files;
use crate::rewrite::SourceFile;

pub const MAX_SOURCE_BYTES: u64 = 16 << 20;

const SYSTEM: [&str; 4] = ["/usr/include/", "/usr/lib/", "/usr/local/include/", "/usr/local/cuda"];
/// Python's packages, then CUTLASS and CCCL as they lie when installed or checked out.
const LIBRARY_FOLDERS: [&str; 12] = [
    "/site-packages/",
    "/dist-packages/",
    "/include/cutlass/",
    "/include/cute/",
    "/include/cccl/",
    "/include/cub/",
    "/include/thrust/",
    "/cub/cub/",
    "/thrust/thrust/",
    "/libcudacxx/include/",
    "/cuda/std/",
    "/cuda/__",
];

/// Looks up the path of a `.file` directive. A relative one starts in `folder`.
pub fn user_source(folder: &Path, path: &str) -> SourceFile {
    let file = folder.join(path);
    SourceFile {
        name: path.into(),
        // It may be a pipe, which would block for ever.
        text: file.is_file().then(|| files::read_source(&file, MAX_SOURCE_BYTES).ok()).flatten(),
        library: is_library(&file),
    }
}

/// A report looks through a library's lines for the user's own.
pub fn is_library(file: &Path) -> bool {
    let file = file.canonicalize().unwrap_or_else(|_| file.into());
    let path = file.to_string_lossy();
    SYSTEM.iter().any(|start| path.starts_with(start))
        || LIBRARY_FOLDERS.iter().any(|folder| path.contains(folder))
        || file.ancestors().skip(1).any(|folder| folder.join("cuda_runtime_api.h").is_file())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_librarys_headers_are_a_librarys() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("toolkit/include")).unwrap();
        fs::write(root.path().join("toolkit/include/cuda_runtime_api.h"), "").unwrap();
        for (path, library) in [
            ("toolkit/include/cooperative_groups/details/sync.h", true),
            ("/usr/include/c++/12/atomic", true),
            ("/usr/local/cuda-12.4/include/cuda/barrier", true),
            ("third_party/cutlass/include/cutlass/arch/barrier.h", true),
            ("third_party/cutlass/include/cute/arch/copy_sm90_tma.hpp", true),
            ("_deps/cccl-src/cub/cub/block/block_scan.cuh", true),
            (".venv/lib/python3.12/site-packages/triton/language/standard.py", true),
            ("include/pipeline.cuh", false),
            ("include/cuda/pipeline.cuh", false),
            ("cutlass/examples/48_hopper/gemm.cu", false),
            ("/usr/src/app/kernel.cu", false),
            ("my-packages/train.py", false),
        ] {
            assert_eq!(user_source(root.path(), path).library, library, "{path}");
        }
    }
}
