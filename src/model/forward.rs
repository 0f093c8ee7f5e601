//! The forward pass, in the order in which it runs. It serves prefill and decode alike.

use std::ops::Range;

use super::state::{Memory, State};
use super::workspace::{Branch, Workspace};
use super::{Experts, FeedForward, Glu, Layer, Mixer, Model};
use crate::device::{Cpu, View};
use crate::error::Result;

impl Model {
    /// Runs `tokens`, the first of which is at `position`. Afterwards [`Model::logits`] can be had
    /// for the last `outputs` of them.
    pub fn forward(
        &self,
        cpu: &mut Cpu,
        Workspace { x, normed, branch, .. }: &mut Workspace,
        state: &mut State,
        (tokens, position): (&[u32], usize),
        outputs: usize,
    ) -> Result<()> {
        // After the last mixer, nothing needs the other tokens.
        let kept =
            |index: usize| if index + 1 < self.layers.len() { tokens.len() } else { outputs };
        cpu.embed(&self.embeddings, self.scales.embedding, tokens, position, x)?;
        for (index, (layer, memory)) in self.layers.iter().zip(&mut state.layers).enumerate() {
            if let Some(experts) = layer.experts().filter(|experts| experts.router.early) {
                route(cpu, experts, x.view().last(kept(index)), branch)?;
            }

            cpu.norm(x.view(), layer.mixer_norm, normed);
            mix(cpu, &layer.mixer, memory, normed.view(), branch)?;
            cpu.add(x, self.scales.residual, &branch.out);
            x.keep_last(kept(index));

            cpu.norm(x.view(), layer.feed_forward_norm, normed);
            if let Some(experts) = layer.experts().filter(|experts| !experts.router.early) {
                route(cpu, experts, normed.view(), branch)?;
            }
            if let Some(next) = self.layers.get(index + 1).filter(|_| cpu.weights.wants_guesses()) {
                guess_route(cpu, next, x.view().last(kept(index + 1)), branch)?;
            }
            feed_forward(cpu, &layer.feed_forward, normed.view(), branch)?;
            cpu.add(x, self.scales.residual, &branch.out);
        }
        Ok(())
    }

    /// Fills `workspace.logits` for some of the last pass's outputs.
    pub fn logits(
        &self,
        cpu: &mut Cpu,
        workspace: &mut Workspace,
        outputs: Range<usize>,
    ) -> Result<()> {
        let Workspace { x, normed, logits, .. } = workspace;
        cpu.norm(x.view().slice(outputs), self.output_norm, normed);
        cpu.project(normed.view(), [(&self.head, logits)])?;
        if self.scales.logit != 1.0 {
            cpu.scale(logits, 1.0 / self.scales.logit);
        }
        Ok(())
    }
}

fn mix(
    cpu: &mut Cpu,
    mixer: &Mixer,
    memory: &mut Memory,
    x: View<'_>,
    branch: &mut Branch,
) -> Result<()> {
    let Branch { projected: [a, b, c, d], mixed, out } = branch;
    match mixer {
        Mixer::Attention(attention) => {
            cpu.project(x, [(&attention.query, a), (&attention.key, b), (&attention.value, c)])?;
            cpu.attend(&attention.heads, &mut memory.cache, [a.view(), b.view(), c.view()], mixed);
            cpu.project(mixed.view(), [(&attention.output, out)])
        }
        Mixer::DeltaNet(net) => {
            cpu.project(x, [(&net.channels, a), (&net.gate, b), (&net.step, c), (&net.rate, d)])?;
            cpu.recur(&net.recurrence, &mut memory.state, a, [b.view(), c.view(), d.view()], mixed);
            cpu.project(mixed.view(), [(&net.output, out)])
        }
    }
}

fn feed_forward(cpu: &mut Cpu, part: &FeedForward, x: View<'_>, branch: &mut Branch) -> Result<()> {
    let experts = match part {
        FeedForward::Dense(dense) => return glu(cpu, dense, x, branch),
        FeedForward::Experts(experts) => experts,
    };
    if let Some((shared, gate)) = &experts.shared {
        glu(cpu, shared, x, branch)?;
        cpu.project(x, [(gate, &mut branch.projected[0])])?;
        cpu.gate_tokens(&branch.projected[0], &mut branch.out);
    }
    cpu.run_experts(&experts.mixture, x, experts.shared.is_some(), &mut branch.out)
}

fn route(cpu: &mut Cpu, experts: &Experts, x: View<'_>, branch: &mut Branch) -> Result<()> {
    let logits = &mut branch.projected[0];
    cpu.project(x, [(&experts.router.matrix, logits)])?;
    cpu.route(&experts.mixture, logits.view());
    Ok(())
}

/// A layer changes `x` only a little, so the next router's answer for this `x` is a good guess
/// at what to read while this layer computes.
fn guess_route(cpu: &mut Cpu, next: &Layer, x: View<'_>, branch: &mut Branch) -> Result<()> {
    let Some(experts) = next.experts() else { return Ok(()) };
    let Branch { projected: [logits, ..], out: normed, .. } = branch;
    let mut x = x;
    if !experts.router.early {
        cpu.norm(x, next.feed_forward_norm, normed);
        x = normed.view();
    }
    cpu.project(x, [(&experts.router.matrix, logits)])?;
    cpu.guess_route(&experts.mixture, logits.view());
    Ok(())
}

fn glu(cpu: &mut Cpu, glu: &Glu, x: View<'_>, branch: &mut Branch) -> Result<()> {
    let Branch { projected: [gates, ..], mixed, out } = branch;
    cpu.project(x, [(&glu.gate, gates), (&glu.up, mixed)])?;
    cpu.gate(glu.activation, gates, mixed);
    cpu.project(mixed.view(), [(&glu.down, out)])
}
