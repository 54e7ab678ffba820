//! Draws, compiles and plans episodes on CPU threads ahead of the GPU, and hands them over in order.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};

use crate::cancel::Cancel;
use crate::case::Case;
use crate::error::Cancelled;
use crate::search::{Episode, Planner, Search};
use crate::toolkit::{Compiled, Compiler};

pub struct Built {
    pub workload: &'static str,
    pub index: u64,
    pub episode: Episode,
    pub planner: Option<Planner>,
    pub build: Option<Arc<Compiled>>,
}

pub struct Feed {
    search: Arc<Search>,
    compiler: Arc<Compiler>,
    /// Also due once the feed is dropped.
    cancel: Cancel,
    threads: usize,
    episodes: std::ops::Range<u64>,
    building: VecDeque<(u64, JoinHandle<Result<Built>>)>,
    retired: HashSet<&'static str>,
}

/// For a setting of 0, one thread for each core that the workers and the supervisor leave.
pub fn compile_threads(configured: u32, gpus: usize) -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    match configured {
        0 => (cores / gpus.max(1)).saturating_sub(2).clamp(2, 10),
        threads => threads as usize,
    }
}

impl Feed {
    pub fn new(
        search: Search,
        episodes: std::ops::Range<u64>,
        compiler: Arc<Compiler>,
        threads: usize,
        cancel: &Cancel,
    ) -> Feed {
        let (building, retired) = Default::default();
        let mut feed = Feed {
            search: search.into(),
            compiler,
            cancel: cancel.child(),
            threads,
            episodes,
            building,
            retired,
        };
        feed.top_up();
        feed
    }

    /// No more episodes of this workload are handed over. Returns whether they were until now.
    pub fn retire(&mut self, workload: &'static str) -> bool {
        self.retired.insert(workload)
    }

    pub fn resume(&mut self, workload: &'static str) {
        self.retired.remove(workload);
        self.top_up();
    }

    fn top_up(&mut self) {
        while self.building.len() < self.threads
            && self.retired.len() < self.search.material.workloads().len()
            && let Some(index) = self.episodes.next()
        {
            if !self.retired.contains(self.search.workload(index).name()) {
                let (search, compiler, cancel) =
                    (self.search.clone(), self.compiler.clone(), self.cancel.clone());
                let building = thread::spawn(move || build(&search, index, &compiler, &cancel));
                self.building.push_back((index, building));
            }
        }
    }

    /// Whether [`Feed::next`] would return at once.
    pub fn is_ready(&self) -> bool {
        let is_wanted = |index| !self.retired.contains(self.search.workload(index).name());
        let next = self.building.iter().find(|(index, it)| is_wanted(*index) || !it.is_finished());
        next.is_none_or(|(_, building)| building.is_finished())
    }

    /// The next episode of each workload, in their order.
    pub fn coming(&self) -> impl Iterator<Item = (u64, &'static str)> {
        let first = self.building.front().map_or(self.episodes.start, |(index, _)| *index);
        let round = (first..self.episodes.end).take(self.search.material.workloads().len());
        let named = round.map(|index| (index, self.search.workload(index).name()));
        named.filter(|(_, workload)| !self.retired.contains(workload))
    }

    /// The cases of a coming episode, with no plans.
    pub fn preview(&self, index: u64) -> Result<Vec<Case>> {
        Ok(self.search.episode(index)?.cases)
    }

    /// `None` at the end of the episodes or of the time.
    pub fn next(&mut self) -> Result<Option<Built>> {
        while let Some((_, building)) = self.building.pop_front() {
            let built = building
                .join()
                .map_err(|_| anyhow!("stressd panicked while it generated cases"))?;
            self.top_up();
            match built {
                Ok(built) if self.retired.contains(built.workload) => {}
                Err(error) if error.is::<Cancelled>() => break,
                built => return built.map(Some),
            }
        }
        Ok(None)
    }
}

impl Drop for Feed {
    /// The compilers are in process groups of their own, and would outlive stressd.
    fn drop(&mut self) {
        self.cancel.signal();
        self.building.drain(..).for_each(|(_, building)| drop(building.join()));
    }
}

fn build(search: &Search, index: u64, compiler: &Compiler, cancel: &Cancel) -> Result<Built> {
    let mut episode = search.episode(index)?;
    let build = episode.source.as_ref().map(|source| compiler.build(source, cancel)).transpose()?;
    let planner = episode
        .plan(&build.iter().flat_map(|build| build.stall_sites()).cloned().collect::<Vec<_>>());
    Ok(Built { workload: search.workload(index).name(), index, episode, planner, build })
}
