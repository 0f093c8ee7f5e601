//! The forward pass, in the order in which it runs. It serves prefill and decode alike.

use std::ops::Range;

use super::state::{Memory, State};
use super::workspace::{Branch, Workspace};
use super::{Experts, FeedForward, Glu, Mixer, Model};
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
        cpu.embed(&self.embeddings, self.scales.embedding, tokens, position, x)?;
        for (index, (layer, memory)) in self.layers.iter().zip(&mut state.layers).enumerate() {
            // After the last mixer, nothing needs the other tokens.
            let kept = if index + 1 < self.layers.len() { tokens.len() } else { outputs };
            if let FeedForward::Experts(experts) = &layer.feed_forward
                && experts.router.early
                && kept > 0
            {
                route(cpu, experts, x.view().slice(tokens.len() - kept..tokens.len()), branch)?;
            }

            cpu.norm(x.view(), layer.mixer_norm, normed);
            mix(cpu, &layer.mixer, memory, normed.view(), branch)?;
            cpu.add(x, self.scales.residual, &branch.out);

            x.keep_last(kept);
            if kept > 0 {
                cpu.norm(x.view(), layer.feed_forward_norm, normed);
                feed_forward(cpu, &layer.feed_forward, normed.view(), branch)?;
                cpu.add(x, self.scales.residual, &branch.out);
            }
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
    if !experts.router.early {
        route(cpu, experts, x, branch)?;
    }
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

fn glu(cpu: &mut Cpu, glu: &Glu, x: View<'_>, branch: &mut Branch) -> Result<()> {
    let Branch { projected: [gates, ..], mixed, out } = branch;
    cpu.project(x, [(&glu.gate, gates), (&glu.up, mixed)])?;
    cpu.gate(glu.activation, gates, mixed);
    cpu.project(mixed.view(), [(&glu.down, out)])
}
