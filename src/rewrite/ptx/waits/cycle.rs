//! What depends on what within one loop.

use std::collections::HashSet;

use crate::rewrite::ptx::flow::Flow;
use crate::rewrite::ptx::instruction::Instruction;

/// The data-flow passes repeat until nothing changes, so a size limit keeps rewriting linear.
const MAX_INSTRUCTIONS: usize = 400;
/// Shared memory as one register, which a loop writes and reads back.
pub const SHARED: &str = "[shared]";

pub struct LoopStep<'a> {
    pub block: usize,
    pub statement: usize,
    pub instruction: Instruction<'a>,
    pub writes: Vec<String>,
    pub reads: Vec<String>,
    polls: bool,
}

impl LoopStep<'_> {
    pub fn is_on_an_mbarrier(&self) -> bool {
        self.instruction.is_mbarrier_wait()
    }

    fn reads_any(&self, names: &HashSet<&String>) -> bool {
        self.reads.iter().any(|name| names.contains(name))
    }

    fn writes_any(&self, names: &HashSet<&String>) -> bool {
        self.writes.iter().any(|name| names.contains(name))
    }

    fn can_differ(&self, varying: &HashSet<&String>) -> bool {
        let constant = self.instruction.has("param") || self.instruction.has("const");
        self.polls || (self.instruction.name() == "ld" && !constant) || self.reads_any(varying)
    }
}

pub struct Cycle<'a> {
    pub flow: &'a Flow<'a>,
    pub blocks: &'a [usize],
    /// In the order of the text.
    pub steps: Vec<LoopStep<'a>>,
}

impl<'a> Cycle<'a> {
    /// `None` if it is too long for a wait.
    pub fn new(flow: &'a Flow<'a>, blocks: &'a [usize]) -> Option<Cycle<'a>> {
        let all = || blocks.iter().flat_map(|&at| flow.instructions(at).map(move |it| (at, it)));
        if all().nth(MAX_INSTRUCTIONS).is_some() {
            return None;
        }
        let stores = all().any(|(_, (_, instruction))| instruction.is_shared("st"));
        let steps = all().map(|(block, (statement, instruction))| {
            let (mut writes, mut reads) = instruction.writes_and_reads();
            let reads_back = stores && instruction.is_shared("ld");
            if instruction.is_shared("st") {
                writes.push(SHARED.into());
            } else if reads_back {
                reads.push(SHARED.into());
            }
            let polls = flow.polls(instruction) && !reads_back;
            LoopStep { block, statement, instruction, writes, reads, polls }
        });
        Some(Cycle { flow, blocks, steps: steps.collect() })
    }

    pub fn polls(&self) -> impl Iterator<Item = &LoopStep<'a>> {
        self.steps.iter().filter(|step| step.polls)
    }

    pub fn stores(&self) -> impl Iterator<Item = &LoopStep<'a>> {
        self.steps.iter().filter(|step| step.instruction.is_shared("st"))
    }

    /// The registers that can differ from one turn of the cycle to the next.
    fn varying(&self) -> HashSet<&String> {
        let mut varying: HashSet<&String> =
            self.steps.iter().flat_map(|step| &step.writes).collect();
        loop {
            let differing = self.steps.iter().filter(|step| step.can_differ(&varying));
            let still: HashSet<&String> = differing.flat_map(|step| &step.writes).collect();
            if still.len() == varying.len() {
                return varying;
            }
            varying = still;
        }
    }

    /// Whether every poll keeps its address, parity and compare value, and every store its address.
    pub fn asks_one_question(&self) -> bool {
        let is_guard = |poll: &LoopStep, name: &str| {
            poll.instruction.guard.is_some_and(|guard| guard.trim_start_matches('!') == name)
        };
        let asked = self
            .polls()
            .flat_map(|poll| poll.reads.iter().filter(move |name| !is_guard(poll, name)));
        // An address is a store's first operand.
        let stored_to = self.stores().filter_map(|store| store.reads.first());
        let varying = self.varying();
        !asked.chain(stored_to).any(|name| varying.contains(name))
    }

    /// Whether a turn of this cycle changes what the wait that is nested in it waits for.
    pub fn moves_on(&self, wait: &[usize]) -> bool {
        let (inside, outside): (Vec<&LoopStep>, Vec<&LoopStep>) =
            self.steps.iter().partition(|step| wait.contains(&step.block));
        let polls = inside.iter().filter(|step| step.polls);
        let branches = polls.flat_map(|poll| self.branches_on(poll));
        let branches = branches.filter(|branch| wait.contains(&branch.block));
        let mut deciding: HashSet<&String> = branches.flat_map(|branch| &branch.reads).collect();
        let mut known = 0;
        while known < deciding.len() {
            known = deciding.len();
            for step in inside.iter().rev() {
                if step.writes_any(&deciding) {
                    deciding.extend(&step.reads);
                }
            }
        }
        let varying = self.varying();
        outside.iter().any(|step| step.writes_any(&deciding) && step.can_differ(&varying))
    }

    /// The registers that depend on what `poll` saw.
    pub fn answers<'s>(&'s self, poll: &'s LoopStep) -> HashSet<&'s String> {
        let mut answers: HashSet<&String> = poll.writes.iter().collect();
        let mut known = 0;
        while known < answers.len() {
            known = answers.len();
            for step in &self.steps {
                if step.reads_any(&answers) {
                    answers.extend(&step.writes);
                }
            }
        }
        answers
    }

    /// The branches that depend on what `poll` saw.
    pub fn branches_on<'s>(&'s self, poll: &'s LoopStep) -> impl Iterator<Item = &'s LoopStep<'a>> {
        let answers = self.answers(poll);
        (self.steps.iter())
            .filter(move |step| step.instruction.name() == "bra" && step.reads_any(&answers))
    }

    pub fn leaves(&self, branch: &LoopStep) -> bool {
        self.flow.successors(branch.block).any(|next| !self.blocks.contains(&next))
    }

    pub fn leaves_when_taken(&self, branch: &LoopStep) -> bool {
        self.flow.blocks[branch.block].targets.iter().any(|to| !self.blocks.contains(to))
    }

    /// The step that last wrote `name` before `user`, in this turn or the one before.
    pub fn writer(&self, name: &str, user: &LoopStep) -> Option<&LoopStep<'a>> {
        let at = self.steps.partition_point(|step| step.statement < user.statement);
        let (before, after) = self.steps.split_at(at);
        after.iter().chain(before).rfind(|step| step.writes.iter().any(|it| it == name))
    }
}
