//! The control-flow graph of one function's body.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use petgraph::graph::{DiGraph, NodeIndex};

use super::instruction::Instruction;
use super::statement::{Statement, StatementKind};

pub struct Block {
    /// Indexes into the body.
    pub statements: Range<usize>,
    /// Where its closing branch can go.
    pub targets: Vec<usize>,
    pub falls_through: bool,
}

pub struct Flow<'a> {
    pub body: &'a [Statement<'a>],
    /// Block 0 is empty, so that every loop is entered from some block.
    pub blocks: Vec<Block>,
    /// For each statement, its pair of braces; 0 is the function's own.
    scope_of: Vec<usize>,
    parent_scope: Vec<Option<usize>>,
    /// Labels repeat in different braces, so they are keyed by scope. The value is a statement.
    labels: HashMap<(usize, &'a str), usize>,
    predecessors: Vec<Vec<usize>>,
    /// For each register, whether all that write it move a 0 into it.
    is_zero: OnceCell<HashMap<String, bool>>,
}

impl<'a> Flow<'a> {
    pub fn of(body: &'a [Statement<'a>]) -> Flow<'a> {
        let mut flow = Flow {
            body,
            blocks: Vec::new(),
            scope_of: Vec::new(),
            parent_scope: vec![None],
            labels: HashMap::new(),
            predecessors: Vec::new(),
            is_zero: OnceCell::new(),
        };
        let mut scope = 0;
        let mut starts = vec![0, 0];
        for (index, statement) in body.iter().enumerate() {
            match statement.kind {
                StatementKind::Open => {
                    flow.parent_scope.push(Some(scope));
                    scope = flow.parent_scope.len() - 1;
                }
                StatementKind::Close => scope = flow.parent_scope[scope].unwrap_or(0),
                StatementKind::Label => {
                    flow.labels.insert((scope, statement.text), index);
                    starts.push(index);
                }
                _ if flow.instruction(index).is_some_and(ends_block) => starts.push(index + 1),
                _ => {}
            }
            flow.scope_of.push(scope);
        }
        let ends = starts.iter().skip(1).copied().chain([body.len()]);
        let block_at = |statement: usize| starts.partition_point(|&start| start <= statement) - 1;
        flow.blocks = (starts.iter().copied().zip(ends))
            .map(|(start, end)| {
                let last =
                    (start..end).last().and_then(|index| Some((index, flow.instruction(index)?)));
                let last = last.filter(|&(_, instruction)| ends_block(instruction));
                let labels =
                    last.map_or_else(Vec::new, |(index, branch)| flow.branch_labels(index, branch));
                Block {
                    statements: start..end,
                    targets: labels.into_iter().map(block_at).collect(),
                    falls_through: last.is_none_or(|(_, instruction)| instruction.guard.is_some()),
                }
            })
            .collect();
        let mut predecessors = vec![Vec::new(); flow.blocks.len()];
        for block in 0..flow.blocks.len() {
            flow.successors(block).for_each(|next| predecessors[next].push(block));
        }
        Flow { predecessors, ..flow }
    }

    /// As [`Instruction::polls`], and also an atomic that adds a 0 from a register, as Triton's do.
    pub fn polls(&self, instruction: Instruction) -> bool {
        let find_zeros = || {
            let mut is_zero = HashMap::new();
            for writer in (0..self.body.len()).filter_map(|index| self.instruction(index)) {
                let moves_zero = writer.name() == "mov" && writer.operands()[1..] == ["0"];
                for name in writer.writes_and_reads().0 {
                    *is_zero.entry(name).or_insert(true) &= moves_zero;
                }
            }
            is_zero
        };
        let is_zero = |name: String| self.is_zero.get_or_init(find_zeros).get(&name) == Some(&true);
        instruction.polls() || instruction.addend().is_some_and(is_zero)
    }

    /// The first of a cycle's sorted blocks that is entered from outside it.
    pub fn head_of(&self, cycle: &[usize]) -> usize {
        let is_outside = |from: &usize| cycle.binary_search(from).is_err();
        let is_entered = |&block: &usize| self.predecessors[block].iter().any(is_outside);
        cycle.iter().copied().find(is_entered).unwrap_or(cycle[0])
    }

    pub fn instruction(&self, index: usize) -> Option<Instruction<'a>> {
        let statement = &self.body[index];
        (statement.kind == StatementKind::Instruction).then(|| Instruction::parse(statement.text))
    }

    pub fn instructions(&self, block: usize) -> impl Iterator<Item = (usize, Instruction<'a>)> {
        self.blocks[block]
            .statements
            .clone()
            .filter_map(|index| Some((index, self.instruction(index)?)))
    }

    pub fn successors(&self, block: usize) -> impl Iterator<Item = usize> {
        let next = self.blocks[block].falls_through && block + 1 < self.blocks.len();
        self.blocks[block].targets.iter().copied().chain(next.then_some(block + 1))
    }

    /// The label statement that `name` means at statement `from`.
    pub fn resolve(&self, name: &str, from: usize) -> Option<usize> {
        self.scopes_around(from).find_map(|scope| self.labels.get(&(scope, name)).copied())
    }

    /// Whether a label put beside statement `at` could be branched to from statement `from`.
    pub fn is_visible(&self, at: usize, from: usize) -> bool {
        self.scopes_around(from).any(|scope| scope == self.scope_of[at])
    }

    /// The cycles that stay within `blocks`, each as its sorted blocks.
    pub fn cycles(&self, blocks: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
        let mut graph = DiGraph::<usize, ()>::new();
        let nodes: HashMap<usize, NodeIndex> =
            blocks.map(|block| (block, graph.add_node(block))).collect();
        for from in graph.node_indices() {
            for &to in self.successors(graph[from]).filter_map(|next| nodes.get(&next)) {
                graph.add_edge(from, to, ());
            }
        }
        let components = petgraph::algo::kosaraju_scc(&graph).into_iter();
        components
            .filter(|nodes| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]))
            .map(|nodes| {
                let mut blocks: Vec<usize> = nodes.into_iter().map(|node| graph[node]).collect();
                blocks.sort_unstable();
                blocks
            })
            .collect()
    }

    fn scopes_around(&self, statement: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.scope_of[statement]), |&scope| self.parent_scope[scope])
    }

    fn branch_labels(&self, at: usize, branch: Instruction) -> Vec<usize> {
        let label = branch.operands().last().and_then(|name| self.resolve(name, at));
        match (branch.name(), label) {
            ("bra", Some(label)) => vec![label],
            // An indirect branch names the label of its `.branchtargets` list.
            ("brx", Some(list)) => (self.body.get(list + 1).into_iter())
                .flat_map(|targets| Instruction::parse(targets.text).operands())
                .filter_map(|name| self.resolve(&name, at))
                .collect(),
            _ => Vec::new(),
        }
    }
}

fn ends_block(instruction: Instruction) -> bool {
    instruction.leaves_function() || matches!(instruction.name(), "bra" | "brx" | "trap")
}
