//! The corpus: a folder for each finding, shared by threads and processes. `docs/corpus.md` has the
//! format. Reading takes no lock and creates nothing; every write goes through a [`Writer`].

mod format;
mod join;
mod migrate;
mod prune;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::error::BadInput;
use crate::finding::Finding;
use format::ATTACHMENTS;
pub use format::FINDING_FILE;
use writer::Writer;

#[derive(Clone, Debug)]
pub struct Corpus {
    root: PathBuf,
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
#[derive(Clone, Debug, Default)]
pub struct Scan {
    pub findings: Vec<Stored>,
    pub skipped: Vec<SkippedFolder>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Merged {
    /// The ids that were new here.
    pub added: Vec<String>,
    /// The ids that both corpora had.
    pub joined: Vec<String>,
    pub skipped: Vec<SkippedFolder>,
}

impl Corpus {
    pub fn at(root: &Path) -> Corpus {
        Corpus { root: root.into() }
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

    /// Where a finding of this id usually is. [`Stored::folder`] says where one really is.
    pub fn folder(&self, id: &str) -> PathBuf {
        self.root.join(id)
    }

    pub fn scan(&self) -> Result<Scan> {
        let unreadable =
            |error| BadInput(format!("cannot read the corpus {}: {error}", self.root.display()));
        let mut entries = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Scan::default()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
        }
        .map_err(unreadable)?;
        entries.sort_by_key(fs::DirEntry::file_name);

        let mut scan = Scan::default();
        for entry in entries {
            let folder = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(b".") || !folder.is_dir() {
                continue;
            }
            match read_unless_linked(&folder) {
                Ok(finding) => scan.findings.push(Stored { folder, finding }),
                // A writer has just moved it.
                Err(_) if !folder.exists() => {}
                Err(error) => {
                    scan.skipped.push(SkippedFolder { folder, reason: format!("{error:#}") })
                }
            }
        }
        Ok(scan)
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

        let Scan { findings, skipped } = self.scan()?;
        let names = |stored: &Stored| [stored.finding.id(), folder_name(&stored.folder)];
        let exact = (findings.iter().find(|stored| folder_name(&stored.folder) == wanted))
            .or_else(|| findings.iter().find(|stored| stored.finding.id() == wanted));
        let matches: Vec<&Stored> = (findings.iter())
            .filter(|stored| names(stored).iter().any(|name| name.starts_with(&wanted)))
            .collect();
        let damaged = skipped.iter().find(|skip| folder_name(&skip.folder).starts_with(&wanted));
        let problem = match (exact, matches.as_slice(), damaged) {
            (Some(stored), ..) | (_, &[stored], _) => return Ok(stored.clone()),
            (_, [], Some(SkippedFolder { folder, reason })) => {
                format!("{}: {reason}", folder.display())
            }
            (_, [], None) => format!(
                "`{name}` is no finding of the corpus {}, and no finding's folder: \
                 `stressd corpus list` shows the ids",
                self.root.display()
            ),
            (_, several, _) => {
                let names: Vec<String> =
                    several.iter().map(|stored| folder_name(&stored.folder)).collect();
                format!("`{name}` could be any of {}", names.join(", "))
            }
        };
        bail!(BadInput(problem))
    }

    /// Stores a finding, or counts its sightings into the stored one of the same id.
    pub fn add(&self, finding: &Finding) -> Result<Stored> {
        let writer = Writer::creating(&self.root)?;
        let Some(mut stored) = self.locate(&finding.id())? else {
            return writer.create(finding.clone(), None);
        };
        for sighting in &finding.sightings {
            stored.finding.count_hits(sighting.clone());
        }
        writer.save(&stored)?;
        Ok(stored)
    }

    /// Takes in another corpus, or one finding's folder. Doing so again changes nothing.
    pub fn merge(&self, other: &Path) -> Result<Merged> {
        if !other.is_dir() {
            bail!(BadInput(format!("cannot merge {}: there is no such folder", other.display())));
        }
        let Scan { findings, skipped } = match other.join(FINDING_FILE).exists() {
            true => Scan { findings: vec![open(other)?], skipped: Vec::new() },
            false => Corpus::at(other).scan()?,
        };
        let mut merged = Merged { skipped, ..Merged::default() };
        for theirs in findings {
            // Locked for one finding at a time, so that a long merge does not hold up a run.
            let writer = Writer::creating(&self.root)?;
            let id = theirs.finding.id();
            if let Some(ours) = self.locate(&id)? {
                join::join(&writer, ours, theirs, Finding::merge_hits)?;
                merged.joined.push(id);
            } else {
                writer.create(theirs.finding, Some(&theirs.folder))?;
                merged.added.push(id);
            }
        }
        Ok(merged)
    }

    /// Folders may have been renamed, so only their content says which finding they hold.
    pub fn locate(&self, id: &str) -> Result<Option<Stored>> {
        let folder = self.folder(id);
        match read_unless_linked(&folder) {
            Ok(finding) if finding.id() == id => Ok(Some(Stored { folder, finding })),
            _ => Ok(self.scan()?.findings.into_iter().find(|stored| stored.finding.id() == id)),
        }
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
            let joined = join::join(&writer, existing, stored, Finding::count_hits)?;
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
    Writer::creating(root)?.create(finding.clone(), Some(folder))
}

/// Puts a [`copy`] that was worked on in the place of the finding in `folder`, unless that has come
/// further. The hits that were counted there meanwhile stay, and so does a mute.
pub fn renew(folder: &Path, mut copy: Stored) -> Result<Stored> {
    let is_ahead = |stored: &Finding| stored.progress() > copy.finding.progress();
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
    let Stored { folder, finding: old } = open(&moved.folder)?;
    old.sightings.into_iter().for_each(|sighting| copy.finding.merge_hits(sighting));
    let renewed = Stored { folder, finding: Finding { muted: old.muted, ..copy.finding } };
    writer.save_with_attachments(&renewed, &copy.folder)?;
    Ok(renewed)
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
