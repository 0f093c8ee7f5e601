//! A program as one device runs it: that device's steps, and a buffer for each value.
//!
//! A step is one operation, or several neighbours fused. Values that are never live at the same
//! time share a buffer, so a model of any depth needs only a handful.

use std::collections::BTreeMap;
use std::ops::Range;

use super::list::Program;
use super::value::Value;

/// A device's unit of work.
pub trait Step {
    fn access(&self) -> Access;
}

/// The values that a step touches.
#[derive(Default)]
pub struct Access {
    pub reads: Vec<Value>,
    /// These never share a buffer with anything else that the step touches.
    pub writes: Vec<Value>,
    /// An input, and the output that the step computes in place of it. The step touches only the
    /// output, and may count on finding the input's numbers there.
    pub update: Option<(Value, Value)>,
}

pub struct Scheduled<S> {
    /// The step's [`Access::update`], if the input is still needed and so must be copied first.
    pub copy: Option<(Value, Value)>,
    pub step: S,
}

/// The steps for each of a [`Program`]'s three runs of operations.
pub struct Schedule<S> {
    pub all_tokens: Vec<Scheduled<S>>,
    /// The values that are live after those steps. All their rows but the outputs' are then dropped.
    pub carried: Vec<Value>,
    pub outputs_only: Vec<Scheduled<S>>,
    pub head: Vec<Scheduled<S>>,
    pub layout: Layout,
}

/// Where each value is.
#[derive(Clone)]
pub struct Layout {
    buffer_of: Vec<usize>,
    buffers: Vec<BufferShape>,
    pub hidden: Value,
    pub logits: Value,
}

/// The widest value that a buffer holds before the head, and the widest in it.
#[derive(Clone, Copy, Default)]
struct BufferShape {
    trunk_width: usize,
    head_width: usize,
}

impl Layout {
    /// The floats in each buffer.
    pub fn buffer_lens(&self, batch: usize, logit_rows: usize) -> impl Iterator<Item = usize> {
        let len = move |shape: &BufferShape| {
            (batch * shape.trunk_width).max(logit_rows * shape.head_width)
        };
        self.buffers.iter().map(len)
    }

    pub fn buffer_of(&self, value: Value) -> usize {
        self.buffer_of[value.id]
    }

    /// The floats of its buffer that `value` takes while steps run on some `rows`. Only the head
    /// starts at a later row, and only the hidden state keeps the rows before that.
    pub fn floats(&self, value: Value, rows: &Range<usize>) -> Range<usize> {
        let first = if value == self.hidden { rows.start } else { 0 };
        first * value.width..(first + rows.len()) * value.width
    }
}

/// A value, and those that are computed in place of it one after another.
struct LiveRange {
    values: Vec<Value>,
    /// The first and the last step that touch them.
    first: usize,
    last: usize,
}

impl<S: Step> Schedule<S> {
    /// `lower` is given the indices of some operations. It appends the steps for the first of
    /// them, or for a few if it can fuse those, and returns how many it took.
    pub fn new(program: &Program, lower: impl FnMut(Range<usize>, &mut Vec<S>) -> usize) -> Self {
        Self::build(program, lower, true)
    }

    /// The same, with a buffer for each value and nothing computed in place.
    #[cfg(test)]
    pub fn without_sharing(
        program: &Program,
        lower: impl FnMut(Range<usize>, &mut Vec<S>) -> usize,
    ) -> Self {
        Self::build(program, lower, false)
    }

    fn build(
        program: &Program,
        mut lower: impl FnMut(Range<usize>, &mut Vec<S>) -> usize,
        shares: bool,
    ) -> Self {
        let mut steps = Vec::new();
        let runs = [&program.all_tokens, &program.outputs_only, &program.head];
        let [cut, head_start, _] = runs.map(|ops| {
            let mut ops = ops.clone();
            while !ops.is_empty() {
                ops.start += lower(ops.clone(), &mut steps);
            }
            steps.len()
        });

        let accesses: Vec<_> = steps.iter().map(S::access).collect();
        let mut uses = first_and_last_uses(&accesses);
        for (&value, (_, last)) in &mut uses {
            if program.is_result(value) || !shares {
                *last = usize::MAX;
            }
        }
        let is_carried = |(first, last): (usize, usize)| first < cut && cut <= last;
        let carried = uses.keys().copied().filter(|value| is_carried(uses[value])).collect();

        let copies = accesses.iter().enumerate().map(|(index, access)| {
            let is_needed = |input| uses[&input].1 > index || access.reads.contains(&input);
            access.update.filter(|&(input, _)| is_needed(input))
        });
        let copies: Vec<_> = copies.collect();
        let ranges = live_ranges(&accesses, &copies, &uses);
        let (buffer_of, buffers) = assign_buffers(ranges, head_start);
        let layout = Layout { buffer_of, buffers, hidden: program.hidden, logits: program.logits };

        let mut steps = copies.into_iter().zip(steps).map(|(copy, step)| Scheduled { copy, step });
        let all_tokens = steps.by_ref().take(cut).collect();
        let outputs_only = steps.by_ref().take(head_start - cut).collect();
        Self { all_tokens, carried, outputs_only, head: steps.collect(), layout }
    }
}

fn first_and_last_uses(accesses: &[Access]) -> BTreeMap<Value, (usize, usize)> {
    let mut uses = BTreeMap::new();
    for (index, Access { reads, writes, update }) in accesses.iter().enumerate() {
        let (input, output) = update.unzip();
        for value in reads.iter().chain(&input) {
            let (_, last) = uses.get_mut(value).expect("an earlier step wrote it");
            *last = index;
        }
        uses.extend(writes.iter().chain(&output).map(|&value| (value, (index, index))));
    }
    uses
}

fn live_ranges(
    accesses: &[Access],
    copies: &[Option<(Value, Value)>],
    uses: &BTreeMap<Value, (usize, usize)>,
) -> Vec<LiveRange> {
    let (mut ranges, mut range_of) = (Vec::<LiveRange>::new(), BTreeMap::new());
    for (access, copy) in accesses.iter().zip(copies) {
        for &value in access.writes.iter().chain(copy.iter().map(|(_, output)| output)) {
            let (first, last) = uses[&value];
            range_of.insert(value, ranges.len());
            ranges.push(LiveRange { values: vec![value], first, last });
        }
        if let (Some((input, output)), None) = (access.update, copy) {
            let index = range_of[&input];
            range_of.insert(output, index);
            ranges[index].values.push(output);
            ranges[index].last = uses[&output].1;
        }
    }
    ranges
}

/// Gives each range the first buffer that is free for all of it. The widest go first, so that
/// they share with one another and the narrow ones fill the gaps.
fn assign_buffers(mut ranges: Vec<LiveRange>, head_start: usize) -> (Vec<usize>, Vec<BufferShape>) {
    ranges.sort_by_key(|range| std::cmp::Reverse(range.values[0].width));
    let ids = ranges.iter().flat_map(|range| &range.values).map(|value| value.id + 1);
    // A value that fusion did away with has no buffer, and indexing with its entry panics.
    let mut buffer_of = vec![usize::MAX; ids.max().unwrap_or(0)];
    let mut shapes = Vec::<BufferShape>::new();
    // For each buffer, the last step of each of its ranges, by the first step.
    let mut taken = Vec::<BTreeMap<usize, usize>>::new();
    for LiveRange { values, first, last } in ranges {
        let is_free = |taken: &BTreeMap<_, usize>| {
            taken.range(..=last).next_back().is_none_or(|(_, &end)| end < first)
        };
        let buffer = taken.iter().position(is_free).unwrap_or(taken.len());
        if buffer == taken.len() {
            taken.push(BTreeMap::new());
            shapes.push(BufferShape::default());
        }
        taken[buffer].insert(first, last);
        let BufferShape { trunk_width, head_width } = &mut shapes[buffer];
        let width = if first < head_start { trunk_width } else { head_width };
        *width = values[0].width.max(*width);
        values.iter().for_each(|value| buffer_of[value.id] = buffer);
    }
    (buffer_of, shapes)
}
