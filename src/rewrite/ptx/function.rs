//! Decides where one function gets its sites and fuses.

use std::collections::{HashMap, HashSet};

use super::flow::Flow;
use super::instruction::{Instruction, InstructionRole};
use super::lines::{Chain, LineTable, SourcePlace};
use super::snippets::recording::{Recorder, holds, is_first_try};
use super::snippets::{self, SlotFrom};
use super::statement::{Statement, is_name_byte};
use super::waits::{self, Escape, Poll, Wait};
use crate::abi::SiteId;
use crate::abi::table::{Density, Fuse, SiteInfo};
use crate::case::Site;
use crate::trace::EventKind;

/// Text to put into the PTX at a byte offset.
pub type Insertion = (usize, String);

/// The lines and opcodes that have had a site since the last synchronisation.
type Covered = HashSet<(Option<SourcePlace>, String)>;

pub struct Instrumenter<'a, 'b> {
    name: &'a str,
    flow: Flow<'a>,
    slot: SlotFrom<'b>,
    density: Density,
    lines: &'b mut LineTable<'a>,
    /// The module's sites; site `id` is at `id - 1`.
    sites: &'b mut Vec<SiteInfo>,
    ids: HashMap<(SourcePlace, String), SiteId>,
    ordinals: HashMap<(Option<Chain>, String), u32>,
    /// Registers that inline assembly declared without a `%`.
    bare_registers: HashSet<&'a str>,
    insertions: Vec<Insertion>,
    recorder: Option<Recorder<'b>>,
}

impl<'a, 'b> Instrumenter<'a, 'b> {
    pub fn new(
        name: &'a str,
        body: &'a [Statement<'a>],
        slot: SlotFrom<'b>,
        density: Density,
        lines: &'b mut LineTable<'a>,
        sites: &'b mut Vec<SiteInfo>,
    ) -> Self {
        let declarations = body.iter().filter_map(|statement| statement.text.strip_prefix(".reg"));
        let bare_registers =
            declarations.flat_map(|names| names.split([' ', '\t', ',', '<'])).collect();
        let (flow, (ids, ordinals, insertions)) = (Flow::of(body), Default::default());
        Instrumenter {
            name,
            flow,
            slot,
            density,
            lines,
            sites,
            ids,
            ordinals,
            bare_registers,
            insertions,
            recorder: None,
        }
    }

    /// Numbers the function's sites, and returns their code and that of its fuses.
    pub fn run(mut self, recorder: Option<Recorder<'b>>) -> Vec<Insertion> {
        self.recorder = recorder;
        let waits = waits::find(&self.flow);
        let waiting: HashSet<usize> =
            waits.iter().flat_map(|wait| wait.blocks.iter().copied()).collect();
        let broadcasting = waits.iter().filter(|wait| wait.broadcasts);
        let broadcasting: HashSet<usize> =
            broadcasting.flat_map(|wait| wait.blocks.iter().copied()).collect();
        let looping: HashSet<usize> =
            self.flow.cycles(0..self.flow.blocks.len()).into_iter().flatten().collect();
        let fused: HashSet<usize> =
            waits.iter().flat_map(|wait| &wait.polls).map(|poll| poll.statement).collect();
        let mut poll_sites = HashMap::new();
        let mut issuing_wgmma = false;
        self.lines.begin_function();
        // Unrolled accesses share the site before the first of them, until something syncs. That
        // holds across branches, for the sites that every path into a block has passed.
        let mut covered_on_entry: HashMap<usize, Covered> = HashMap::new();
        for block in 0..self.flow.blocks.len() {
            let loop_heads = self.flow.successors(block).filter(|&next| next <= block);
            covered_on_entry.extend(loop_heads.map(|head| (head, Covered::new())));
        }
        for block in 0..self.flow.blocks.len() {
            let mut covered = covered_on_entry.remove(&block).unwrap_or_default();
            for index in self.flow.blocks[block].statements.clone() {
                self.lines.see(&self.flow.body[index]);
                let Some(instruction) = self.flow.instruction(index) else { continue };
                if fused.contains(&index) {
                    poll_sites.extend(self.site_of(index, instruction).map(|id| (index, id)));
                } else if !waiting.contains(&block) && !issuing_wgmma {
                    let stalled = self.stall(index, instruction, &mut covered);
                    let id = self.record(index, instruction, stalled);
                    let polls = instruction.is_mbarrier_wait()
                        || (looping.contains(&block) && self.flow.polls(instruction));
                    if let Some(id) = id.filter(|_| polls) {
                        self.info(id).fuse.get_or_insert(Fuse::LeftUnfused);
                    }
                } else if broadcasting.contains(&block) && !issuing_wgmma {
                    // A broadcast can race. A trace has the whole loop as one wait.
                    self.stall(index, instruction, &mut covered);
                }
                if instruction.name() == "wgmma" {
                    issuing_wgmma = instruction.has("fence") || instruction.has("mma_async");
                }
            }
            // With no line to go by, two accesses of one opcode may be anything.
            covered.retain(|(line, _)| line.is_some() && !waiting.contains(&block));
            for next in self.flow.successors(block) {
                let shared = covered_on_entry.entry(next).or_insert_with(|| covered.clone());
                shared.retain(|place| covered.contains(place));
            }
        }
        self.fuse_all(&waits, &poll_sites);
        self.insertions
    }

    /// Puts a site before the instruction, if it should have one.
    fn stall(
        &mut self,
        index: usize,
        instruction: Instruction,
        covered: &mut Covered,
    ) -> Option<SiteId> {
        let place = (self.lines.place(), instruction.short_opcode());
        let wanted = match instruction.role() {
            Some(InstructionRole::Sync) if instruction.is_thread_copy() => {
                self.density != Density::FusesOnly && covered.insert(place)
            }
            Some(InstructionRole::Sync) => {
                covered.clear();
                self.density != Density::FusesOnly
            }
            Some(InstructionRole::Access) => self.density == Density::Full && covered.insert(place),
            None => false,
        };
        let id = wanted.then(|| self.site_of(index, instruction))??;
        self.stall_before(index, id);
        Some(id)
    }

    /// Makes a traced build record the instruction. Returns the site that it has after that.
    fn record(
        &mut self,
        index: usize,
        instruction: Instruction,
        stalled: Option<SiteId>,
    ) -> Option<SiteId> {
        let is_wanted =
            |&kind: &EventKind| kind == EventKind::Wait || self.density != Density::FusesOnly;
        let recorded = self.recorder.zip(instruction.recorded_as().filter(is_wanted));
        let Some((recorder, kind)) = recorded else { return stalled };
        let id = stalled.or_else(|| self.site_of(index, instruction))?;
        let is_run = Vec::from_iter(instruction.guard.map(holds));
        let describe = self.describe(instruction);
        self.insert_before(index, recorder.reach(id, kind, describe.as_deref(), &is_run));
        if kind == EventKind::Wait {
            self.insertions.push((self.flow.body[index].span.end, recorder.leave(&is_run)));
        }
        Some(id)
    }

    fn info(&mut self, id: SiteId) -> &mut SiteInfo {
        &mut self.sites[usize::from(id) - 1]
    }

    fn stall_before(&mut self, index: usize, id: SiteId) {
        self.info(id).copies += 1;
        self.insert_before(
            index,
            self.recorder.map_or_else(|| snippets::site(id), |it| it.site(id)),
        );
    }

    fn insert_before(&mut self, index: usize, text: String) {
        self.insertions.push((self.flow.body[index].span.start, text));
    }

    /// `None` once the module has as many sites as a plan can number.
    fn site_of(&mut self, index: usize, instruction: Instruction) -> Option<SiteId> {
        let opcode = instruction.short_opcode();
        let place = self.lines.place();
        let key = place.map(|place| (place, opcode.clone()));
        if let Some(&id) = key.as_ref().and_then(|key| self.ids.get(key)) {
            return Some(id);
        }
        let id = SiteId::try_from(self.sites.len() + 1).ok().filter(|&id| id < SiteId::MAX)?;
        self.ids.extend(key.map(|key| (key, id)));
        let namesakes = self.ordinals.entry((place.map(|place| place.chain), opcode.clone()));
        let ordinal = *namesakes.and_modify(|count| *count += 1).or_insert(0);
        let (frames, compiled_frames) = self.lines.frames(&opcode, self.flow.body[index].in_asm);
        let site = Site {
            function: self.name.into(),
            opcode,
            frames,
            ordinal,
            compiled_frames,
            is_closed: false,
            offset: None,
        };
        let has_parity = instruction.has("parity");
        self.sites.push(SiteInfo { site: site.into(), copies: 0, fuse: None, has_parity });
        Some(id)
    }

    fn fuse_all(&mut self, waits: &[Wait], poll_sites: &HashMap<usize, SiteId>) {
        let polls =
            || waits.iter().flat_map(|wait| wait.polls.iter().map(move |poll| (wait, poll)));
        // The labels go first: one wait may fall out just where the next is entered.
        for (_, poll) in polls() {
            if let Escape::After(branch) = poll.escape {
                self.insertions
                    .push((self.flow.body[branch].span.end, format!("\n{}:\n", exit_label(poll))));
            }
        }
        for wait in waits {
            let first = wait.polls.first().and_then(|poll| poll_sites.get(&poll.statement));
            let stall = first.copied().filter(|_| self.density != Density::FusesOnly);
            for &entry in &wait.entries {
                self.enter_wait(entry, stall);
            }
        }
        for (wait, poll) in polls() {
            if let Some((&id, instruction)) =
                poll_sites.get(&poll.statement).zip(self.flow.instruction(poll.statement))
            {
                self.fuse(id, wait, poll, instruction);
            }
        }
    }

    fn enter_wait(&mut self, entry: usize, stall: Option<SiteId>) {
        // A branch into this wait may stand inside another, whose clock must run on until it is taken.
        let guard = self.flow.instruction(entry).and_then(|branch| branch.guard);
        if let Some(guard) = guard {
            self.insert_before(entry, format!("{{ @{} bra sd_stay;\n\t", negated(guard)));
        }
        if let Some(id) = stall {
            self.stall_before(entry, id);
        }
        self.insert_before(entry, snippets::ENTER_WAIT.into());
        if guard.is_some() {
            self.insert_before(entry, "sd_stay: }\n\t".into());
        }
    }

    fn fuse(&mut self, site: SiteId, wait: &Wait, poll: &Poll, instruction: Instruction) {
        let bra = if wait.uniform { "bra.uni" } else { "bra" };
        let force = match &poll.escape {
            Escape::Answer(code) => Some(code.clone()),
            Escape::ToLabel(label) => Some(format!("{bra} {label};")),
            Escape::After(_) => Some(format!("{bra} {};", exit_label(poll))),
            Escape::Never => None,
        };
        // A site forces only if all its copies do.
        let forces = force.is_some() && self.info(site).fuse != Some(Fuse::RecordsOnly);
        self.info(site).fuse = Some(if forces { Fuse::Forces } else { Fuse::RecordsOnly });
        let describe =
            self.describe(instruction).unwrap_or("mov.u32 sd_e2, 0; mov.b32 sd_b, 0;".into());
        let not_run = instruction.guard.map(negated);
        // An mbarrier wait says at once whether it failed. Of any other poll only the loop's branch
        // does, so its fuse stands before the next try, unless it has to change the answer.
        let span = &self.flow.body[poll.statement].span;
        let succeeded = instruction.is_mbarrier_wait().then(|| instruction.result());
        let follows = succeeded.is_some() || matches!(poll.escape, Escape::Answer(_));
        let offset = if follows { span.end } else { span.start };
        if let Some(recorder) = self.recorder {
            let is_run = instruction.guard.map(holds);
            let begins = Vec::from_iter(is_run.clone().into_iter().chain([is_first_try()]));
            let ends = Vec::from_iter(is_run.into_iter().chain(succeeded.as_deref().map(holds)));
            self.insertions.push((
                span.start,
                recorder.reach(site, EventKind::Wait, Some(&describe), &begins),
            ));
            self.insertions.push((span.end, recorder.leave(&ends)));
        }
        let skip_if = not_run.into_iter().chain(succeeded).collect();
        let fuse = snippets::FuseCode {
            site,
            slot: self.slot,
            uniform: wait.uniform,
            skip_if,
            describe,
            force,
        };
        self.insertions.push((offset, snippets::fuse(&fuse)));
    }

    /// Code that sets `sd_e2` to the instruction's barrier or polled address, and `sd_b` to its parity.
    fn describe(&self, instruction: Instruction) -> Option<String> {
        let operands = instruction.operands();
        let barrier = match instruction.name() {
            "bar" | "barrier" => {
                let number = operands.get(usize::from(instruction.has("red")));
                format!("mov.b32 sd_e2, {};", number.filter(|number| !number.is_empty())?)
            }
            _ => self.address(operands.iter().find(|operand| operand.starts_with('['))?),
        };
        Some(format!("{barrier} mov.b32 sd_b, {};", instruction.parity().unwrap_or("0".into())))
    }

    /// Code that sets `sd_e2` to the low half of an address such as `[%rd1+8]` or `[symbol]`.
    fn address(&self, operand: &str) -> String {
        let inner = operand.trim_matches(['[', ']']);
        let (base, offset) =
            inner.split_at(inner.bytes().take_while(|&byte| is_name_byte(byte)).count());
        let numbered = base.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_register = base.starts_with('%')
            || [base, numbered].iter().any(|name| self.bare_registers.contains(name));
        // `cvt` takes a register of either width.
        let load = match is_register && !numbered.is_empty() {
            true => format!("cvt.u32.u32 sd_e2, {base};"),
            false => format!("mov.u64 sd_at, {base}; cvt.u32.u64 sd_e2, sd_at;"),
        };
        format!("{load} add.s32 sd_e2, sd_e2, 0{offset};")
    }
}

fn exit_label(poll: &Poll) -> String {
    format!("sd_out_{}", poll.statement)
}

fn negated(guard: &str) -> String {
    guard.strip_prefix('!').map_or(format!("!{guard}"), Into::into)
}
