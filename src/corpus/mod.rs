//! The corpus: a folder for each finding, shared by threads and processes. `docs/corpus.md` has the
//! format. Reading takes no lock and creates nothing; every write goes through a [`Writer`].

mod catalog;
mod compare;
mod format;
mod identity;
mod join;
mod merge;
mod migrate;
mod prune;
mod tally;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::cancel::Cancel;
use crate::error::{BadInput, Cancelled};
use crate::finding::Finding;
use crate::verdict::Signature;
pub use catalog::Catalog;
pub use compare::Comparison;
use format::ATTACHMENTS;
pub use format::FINDING_FILE;
use identity::Identity;
pub use tally::CardSetup;
use writer::Writer;
pub use writer::{hurry, open_attachment};

/// Of the findings that an ambiguous name could mean.
const MAX_NAMED: usize = 10;

#[derive(Clone, Debug)]
pub struct Corpus {
    root: PathBuf,
    cancel: Cancel,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub folder: PathBuf,
    pub finding: Finding,
}

/// A folder that holds a damaged finding, or one of a newer format. Nothing ever writes to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SkippedFolder {
    #[serde(serialize_with = "path_as_text")]
    pub folder: PathBuf,
    pub reason: String,
}

/// Both lists are in the order of the folders' names.
#[derive(Clone, Debug)]
pub struct Scan<T = Stored> {
    pub findings: Vec<T>,
    pub skipped: Vec<SkippedFolder>,
}

impl Corpus {
    pub fn at(root: &Path) -> Corpus {
        Corpus { root: root.into(), cancel: Cancel::default() }
    }

    /// One whose long reads, and waits for the lock, end with an error when `cancel` is due.
    pub fn until(self, cancel: &Cancel) -> Corpus {
        Corpus { cancel: cancel.clone(), ..self }
    }

    fn go_on(&self) -> Result<(), Cancelled> {
        if self.cancel.is_due() { Err(Cancelled) } else { Ok(()) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether findings could be stored here. It leaves nothing behind.
    pub fn require_writable(&self) -> Result<()> {
        Ok(crate::files::probe_folder(&self.root).map_err(|error| {
            BadInput(format!("cannot store findings in {}: {error}", self.root.display()))
        })?)
    }

    /// All that may hold a finding, in order.
    pub fn folders(&self) -> Result<Vec<PathBuf>> {
        let unreadable =
            |error| BadInput(format!("cannot read the corpus {}: {error}", self.root.display()));
        let mut entries = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
        }
        .map_err(unreadable)?;
        entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        Ok(entries.iter().map(fs::DirEntry::path).filter(|path| path.is_dir()).collect())
    }

    pub fn scan(&self) -> Result<Scan> {
        self.scan_with(|stored| stored)
    }

    /// Keeps only what `summarise` makes of each, since thousands of findings fill the memory.
    pub fn scan_with<T>(&self, mut summarise: impl FnMut(Stored) -> T) -> Result<Scan<T>> {
        let mut scan = Scan { findings: Vec::new(), skipped: Vec::new() };
        for read in self.folders()?.into_iter().filter_map(read_listed) {
            self.go_on()?;
            match read {
                Ok(stored) => scan.findings.push(summarise(stored)),
                Err(skipped) => scan.skipped.push(skipped),
            }
        }
        Ok(scan)
    }

    /// They differ in the conditions that they need.
    pub fn with_signature(&self, signature: &Signature) -> Result<Vec<Stored>> {
        let mut folders = self.folders()?;
        folders.retain(|folder| Identity::of(folder).is_some_and(|it| it.signature == *signature));
        Ok(folders.into_iter().filter_map(read_listed).flatten().collect())
    }

    /// By id, by a unique prefix of one, or by the path of a folder or its `finding.json`.
    pub fn find(&self, name: &str) -> Result<Stored> {
        let path = Path::new(name);
        if path.is_file() && path.ends_with(FINDING_FILE) {
            let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            return open(parent.unwrap_or(Path::new(".")));
        }
        let wanted = name.trim().to_ascii_lowercase();
        if wanted.is_empty() {
            bail!(BadInput("name a finding by its id or its folder".into()));
        }
        if path.join(FINDING_FILE).exists() || (name.contains('/') && path.is_dir()) {
            return open(path);
        }

        if let Some(stored) = self.in_usual_place(&wanted) {
            return Ok(stored);
        }
        let (mut matches, mut damaged) = (Vec::new(), None);
        for folder in self.folders()? {
            let id = Identity::of(&folder).map(|identity| identity.id());
            if id.into_iter().chain([folder_name(&folder)]).any(|name| name.starts_with(&wanted)) {
                self.go_on()?;
                match read_listed(folder) {
                    Some(Ok(stored)) => matches.push((stored.finding.id(), stored.folder)),
                    Some(Err(skipped)) => damaged = damaged.or(Some(skipped)),
                    None => {}
                }
            }
        }
        let exact = (matches.iter().find(|(_, folder)| folder_name(folder) == wanted))
            .or_else(|| matches.iter().find(|(id, _)| *id == wanted));
        let problem = match (exact, matches.as_slice(), damaged) {
            (Some((_, folder)), ..) | (_, [(_, folder)], _) => return open(folder),
            (_, [], Some(SkippedFolder { folder, reason })) => {
                format!("{}: {reason}", folder.display())
            }
            (_, [], None) => format!(
                "`{name}` is no finding of the corpus {}, and no finding's folder: \
                 `stressd corpus list` shows the ids",
                self.root.display()
            ),
            (_, several, _) => {
                let named = several.iter().take(MAX_NAMED).map(|(_, folder)| folder_name(folder));
                let more = several.len().checked_sub(MAX_NAMED).filter(|&more| more > 0);
                let names = Vec::from_iter(named.chain(more.map(|more| format!("{more} more"))));
                format!("`{name}` could be any of {}", names.join(", "))
            }
        };
        bail!(BadInput(problem))
    }

    /// Stores a finding, or counts its sightings into the stored one of the same id.
    pub fn add(&self, finding: &Finding) -> Result<Stored> {
        let writer = Writer::creating(self)?;
        let Some(mut stored) = self.locate(&finding.id())? else {
            return writer.create(finding.clone(), None);
        };
        for sighting in &finding.sightings {
            stored.finding.count_hits(sighting.clone());
        }
        writer.save(&stored)?;
        Ok(stored)
    }

    /// Folders may have been renamed, so only their content says which finding they hold.
    pub fn locate(&self, id: &str) -> Result<Option<Stored>> {
        if let Some(stored) = self.in_usual_place(id) {
            return Ok(Some(stored));
        }
        let has_id = |folder: &PathBuf| Identity::of(folder).is_some_and(|it| it.id() == id);
        Ok(self.folders()?.into_iter().filter(has_id).find_map(|folder| holding(folder, id)))
    }

    /// It looks at no other finding, and so misses one whose folder the user has renamed.
    pub fn in_usual_place(&self, id: &str) -> Option<Stored> {
        let is_a_name = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        self.named_by(id).take_while(|_| is_a_name).find_map(|folder| holding(folder, id))
    }

    fn named_by(&self, id: &str) -> impl Iterator<Item = PathBuf> {
        writer::numbered(&self.root, id).take_while(|path| !writer::is_free(path))
    }
}

/// Refuses a path that the user wants written if it is, or would be, a file of a stored finding.
pub fn require_no_stored_file(path: &Path) -> Result<(), BadInput> {
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_stored = ATTACHMENTS.into_iter().chain([FINDING_FILE]).any(|name| real.ends_with(name));
    match is_stored && real.with_file_name(FINDING_FILE).exists() {
        true => Err(BadInput(format!(
            "cannot write {}: that is a finding's own file, so choose another name",
            path.display()
        ))),
        false => Ok(()),
    }
}

/// Changes the finding in `folder`, which may be anywhere. If that changes its id and the folder
/// was named by the id, it moves, or joins the finding that has the new id. The result may then
/// hold that finding's better case, so go on from the result and not from a copy.
pub fn update(folder: &Path, change: impl FnOnce(&mut Finding)) -> Result<Stored> {
    let (writer, real) = Writer::around(folder)?;
    let mut stored = open(folder)?;
    let old_id = stored.finding.id();
    change(&mut stored.finding);
    let id = stored.finding.id();
    if id == old_id || !writer::is_named_by(&real, &old_id) {
        writer.save(&stored)?;
        return Ok(stored);
    }
    stored.folder.clone_from(&real);
    match Corpus::at(writer.root()).locate(&id)? {
        Some(existing) => {
            let joined = join::join(&writer, existing, stored, join::Arrival::Renamed)?;
            writer.retire(&real, &joined.folder)?;
            Ok(joined)
        }
        None => {
            writer.save(&stored)?;
            writer.rename(stored)
        }
    }
}

/// A copy of a finding, with its attachments, in a new folder of `root`.
pub fn copy(Stored { folder, finding }: &Stored, root: &Path) -> Result<Stored> {
    Writer::creating(&Corpus::at(root))?.create(finding.clone(), Some(folder))
}

/// Puts a [`copy`] that was worked on in the place of the finding in `folder`, unless that has come
/// further. The hits that were counted there meanwhile stay, and so does a mute.
pub fn renew(folder: &Path, copy: Stored) -> Result<Stored> {
    let is_ahead = |stored: &Finding| !join::Arrival::Reworked.replaces(stored, &copy.finding);
    let moved = update(folder, |finding| {
        if !is_ahead(finding) {
            (finding.signature, finding.needs) =
                (copy.finding.signature.clone(), copy.finding.needs.clone());
        }
    })?;
    // It may have joined a finding that had its new id.
    if is_ahead(&moved.finding) {
        tracing::warn!(
            "{} stays as it was, since this work on it did not get as far",
            moved.finding.id()
        );
        return Ok(moved);
    }
    let (writer, _) = Writer::around(&moved.folder)?;
    join::join(&writer, open(&moved.folder)?, copy, join::Arrival::Reworked)
}

/// Writes one of the known attachments into a finding's folder, whole or not at all.
pub fn attach(folder: &Path, name: &str, content: impl Read) -> Result<()> {
    ensure!(ATTACHMENTS.contains(&name), "a finding has no attachment called `{name}`");
    let (writer, _) = Writer::around(folder)?;
    open(folder)?;
    writer
        .replace(folder, name, content)
        .with_context(|| format!("cannot write {}", folder.join(name).display()))
}

/// `None` if the folder has no regular file of that name.
pub fn read_attachment(folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
    let read = |mut file: fs::File| {
        let mut content = Vec::new();
        file.read_to_end(&mut content).map(|_| content)
    };
    let content =
        format::open_regular(&folder.join(name)).and_then(|file| file.map(read).transpose());
    content.with_context(|| format!("cannot read {name} in {}", folder.display()))
}

/// The attachments that the folder has, but for the reports, which are made from the rest.
pub fn evidence_files(folder: &Path) -> Vec<String> {
    let present =
        |name: &&str| folder.join(name).symlink_metadata().is_ok_and(|file| file.is_file());
    ATTACHMENTS
        .into_iter()
        .filter(|name| !name.starts_with("report."))
        .filter(present)
        .map(Into::into)
        .collect()
}

fn open(folder: &Path) -> Result<Stored> {
    let finding = format::read(folder)
        .map_err(|error| BadInput(format!("{}: {error:#}", folder.display())))?;
    Ok(Stored { folder: folder.into(), finding })
}

/// `None` if a writer has moved the folder since it was listed.
fn read_listed(folder: PathBuf) -> Option<Result<Stored, SkippedFolder>> {
    match read_unless_linked(&folder) {
        Ok(finding) => Some(Ok(Stored { folder, finding })),
        Err(_) if !folder.exists() => None,
        Err(error) => Some(Err(SkippedFolder { folder, reason: format!("{error:#}") })),
    }
}

/// The finding in `folder`, if that opens and still has this id.
pub fn holding(folder: PathBuf, id: &str) -> Option<Stored> {
    read_listed(folder)?.ok().filter(|stored| stored.finding.id() == id)
}

fn read_unless_linked(folder: &Path) -> Result<Finding> {
    ensure!(!folder.is_symlink(), "it is a symbolic link, and those are not followed");
    format::read(folder)
}

fn folder_name(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// Serde refuses a path that is not UTF-8, and a skipped folder may have any name.
fn path_as_text<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
