//! Takes other corpora into this one.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;

use super::identity::Identity;
use super::tally::TALLY_FILE;
use super::writer::Writer;
use super::{Corpus, FINDING_FILE, SkippedFolder, Stored, holding, join, open, read_listed};
use crate::error::BadInput;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Merged {
    /// The ids that were new here.
    pub added: Vec<String>,
    /// The ids that both corpora had.
    pub joined: Vec<String>,
    pub skipped: Vec<SkippedFolder>,
}

impl Merged {
    fn skip_tallies(&mut self, corpus: &Corpus, error: &anyhow::Error) {
        let (folder, reason) = (corpus.root.join(TALLY_FILE), error.root_cause().to_string());
        self.skipped.push(SkippedFolder { folder, reason });
    }
}

/// The folders that held each id when the merge began.
struct Places(HashMap<String, Vec<PathBuf>>);

impl Corpus {
    /// Each of `others` is a corpus, or one finding's folder. Merging it again changes nothing.
    pub fn merge(&self, others: &[impl AsRef<Path>]) -> Result<Merged> {
        let others = || others.iter().map(AsRef::as_ref);
        if let Some(other) = others().find(|other| !other.is_dir()) {
            bail!(BadInput(format!("cannot merge {}: there is no such folder", other.display())));
        }
        let (mut merged, mut places) = (Merged::default(), Places::of(self)?);
        let mut tallies = Vec::new();
        for other in others() {
            if other.join(FINDING_FILE).exists() {
                self.take_in(open(other)?, &mut places, &mut merged)?;
                continue;
            }
            let other = Corpus::at(other);
            match other.tallies() {
                Ok(theirs) => tallies.extend(theirs),
                Err(error) => merged.skip_tallies(&other, &error),
            }
            for theirs in other.folders()?.into_iter().filter_map(read_listed) {
                self.go_on()?;
                match theirs {
                    Ok(theirs) => self.take_in(theirs, &mut places, &mut merged)?,
                    Err(skipped) => merged.skipped.push(skipped),
                }
            }
        }
        match self.tallies() {
            _ if tallies.is_empty() => {}
            Ok(_) => self.merge_tallies(tallies)?,
            Err(error) => merged.skip_tallies(self, &error),
        }
        Ok(merged)
    }

    fn take_in(&self, theirs: Stored, places: &mut Places, merged: &mut Merged) -> Result<()> {
        // Locked for one finding at a time, so that a long merge does not hold up a run.
        let writer = Writer::creating(self)?;
        let id = theirs.finding.id();
        if let Some(ours) = places.locate(self, &id)? {
            join::join(&writer, ours, theirs, join::Arrival::Merged)?;
            merged.joined.push(id);
        } else {
            writer.create(theirs.finding, Some(&theirs.folder))?;
            merged.added.push(id);
        }
        Ok(())
    }
}

impl Places {
    fn of(corpus: &Corpus) -> Result<Places> {
        let mut places: HashMap<String, Vec<PathBuf>> = HashMap::new();
        for folder in corpus.folders()? {
            if let Some(identity) = Identity::of(&folder) {
                places.entry(identity.id()).or_default().push(folder);
            }
        }
        Ok(Places(places))
    }

    /// What any writer has stored since then is named by its id, so it needs no new look at them all.
    fn locate(&mut self, corpus: &Corpus, id: &str) -> Result<Option<Stored>> {
        if self.0.get(id).is_some_and(|folders| !folders.iter().all(|folder| folder.exists())) {
            *self = Places::of(corpus)?;
        }
        let earlier = self.0.get(id).into_iter().flatten().cloned();
        Ok(corpus.named_by(id).chain(earlier).find_map(|folder| holding(folder, id)))
    }
}
