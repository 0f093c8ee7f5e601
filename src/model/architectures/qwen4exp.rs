//! `qwen4exp`: Qwen3.8-Flash-Next. It has Qwen3.5's mixers and experts, and three things more.
//!
//! *Hyper-connections* keep several residual streams side by side, in place of one and its norms.
//! An *indexer* makes attention sparse. And one layer adds embeddings of the last few tokens'
//! *n-grams*, from a table that is far too large to keep in memory.

use nibmul_kernels::{Activation, Kernels, KvHead};

use crate::error::{Result, fail};
use crate::model::attention::check_head;
use crate::model::recorder::Recorder;
use crate::program::{DeltaNet, Indexer, NgramHash, QkNorm, Value};

/// The real model has four. Each takes an operation to set up.
const MOST_STREAMS: usize = 64;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let ngrams = look_up_ngrams(p)?;
    let count = p.size("hyper_connection.count")?;
    if count > MOST_STREAMS {
        return p.keys.unsupported("hyper_connection.count", count);
    }
    let streams = (1..count).fold(embeddings, |streams, _| p.ops.join(streams, embeddings));
    let streams = p.layers(streams, |p, streams| layer(p, streams, ngrams))?;

    let x = head_input(p, streams, "output_hc")?;
    p.logits(x)
}

pub(super) fn mtp(p: &mut Recorder<'_>) -> Result<Value> {
    let streams = p.mtp_input(p.size("hyper_connection.count")?.min(MOST_STREAMS))?;
    let streams = layer(p, streams, None)?;
    head_input(p, streams, "nextn.hc_head")
}

fn head_input(p: &mut Recorder<'_>, streams: Value, stem: &str) -> Result<Value> {
    p.ops.start_head(streams);
    let normed = p.grouped_rms_norm(streams, &format!("{stem}_norm"), streams.width / p.width)?;
    let down = p.linear(normed, &format!("{stem}_down"), p.size("hyper_connection.low_rank")?)?;
    mix_streams(p, normed, down, &format!("{stem}_up"))
}

fn layer(p: &mut Recorder<'_>, mut streams: Value, ngrams: Option<Ngrams>) -> Result<Value> {
    if let Some(ngrams) = ngrams.filter(|ngrams| ngrams.layer == p.layer) {
        streams = add_ngrams(p, streams, ngrams)?;
    }
    let mixer = if p.is_recurrent()? { gated_delta_net } else { sparse_attention };
    let streams = hyper_connect(p, streams, "hc_attn", mixer)?;
    hyper_connect(p, streams, "hc_ffn", Recorder::moe_with_gated_shared_expert)
}

/// Runs a `block` on a mix of the streams, and adds its output to each of them by a weight.
fn hyper_connect<'a>(
    p: &mut Recorder<'a>,
    streams: Value,
    stem: &str,
    block: fn(&mut Recorder<'a>, Value) -> Result<Value>,
) -> Result<Value> {
    let (count, rank) = (streams.width / p.width, p.size("hyper_connection.low_rank")?);
    let [norm, down, inject, merged, up] =
        ["norm", "down", "inject", "down_inject", "up"].map(|part| format!("{stem}_{part}"));

    let normed = p.grouped_rms_norm(streams, &norm, count)?;
    let [down, inject] = p.linears(normed, &merged, [(&down, rank), (&inject, count)])?;
    let inject = p.ops.scale(inject, 1.0 / count as f32);
    let x = mix_streams(p, normed, down, &up)?;
    let y = block(p, x)?;
    // Twice a sigmoid is centred on 1, the weight of an ordinary residual connection.
    Ok(p.ops.inject(Some(streams), inject, y, 2.0))
}

/// The mean of the `normed` streams, after a low-rank gate whose first half gave `down`.
fn mix_streams(p: &mut Recorder<'_>, normed: Value, down: Value, up: &str) -> Result<Value> {
    let count = normed.width / p.width;
    let down = p.ops.scale(down, 1.0 / count as f32);
    let down = p.ops.silu(down);
    let gate = p.linear(down, up, normed.width)?;
    let gated = p.ops.gate(Activation::Sigmoid, gate, normed);
    Ok(p.ops.mean(gated, count))
}

fn gated_delta_net(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let net = DeltaNet { gate: Activation::Sigmoid, ..p.delta_net_params()? };
    p.gated_delta_net(x, net)
}

fn sparse_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let params = p.gated_attention_params()?;
    let qkv = p.qkv(x, &params)?;
    // A draft sees every position, since an indexer's state could not take it back.
    let blocks = if p.is_mtp() { None } else { choose_blocks(p, x)? };
    let heads = p.ops.attention(qkv, params, blocks);
    p.linear(heads, "attn_output", p.width)
}

/// Runs the indexer. A layer whose ratio is 0 has dense attention instead.
fn choose_blocks(p: &mut Recorder<'_>, x: Value) -> Result<Option<Value>> {
    let (heads, head_size) =
        (p.size("attention.indexer.head_count")?, p.size("attention.indexer.key_length")?);
    let budget = p.size("attention.indexer.top_k")?;
    p.keys.expect("attention.compress_ratios", &[0.0, Indexer::BLOCK as f32])?;
    if p.optional_size("attention.compress_ratios")?.is_none() {
        return Ok(None);
    }
    if heads > KvHead::MAX_QUERIES {
        return p.keys.unsupported("attention.indexer.head_count", heads);
    }
    if !budget.is_multiple_of(Indexer::BLOCK) {
        return p.keys.unsupported("attention.indexer.top_k", budget);
    }
    let rope = p.rope;
    check_head(head_size, KvHead::MAX_SIZE, Some(&rope))?;
    let query = p.vector("indexer.q_norm.weight", &[head_size])?;
    let key = p.vector("indexer.k_norm.weight", &[head_size])?;
    let (norm, rope) = (Some(QkNorm { query, key, values: false, epsilon: p.epsilon }), Some(rope));
    let indexer = Indexer { heads, head_size, top_blocks: budget / Indexer::BLOCK, norm, rope };

    let queries = p.linear(x, "indexer.q_proj", heads * head_size)?;
    let key = p.linear(x, "indexer.k_proj", head_size)?;
    Ok(Some(p.ops.indexer([queries, key], None, indexer)))
}

/// The embeddings of each token's n-grams, the longest n, and the layer that adds them.
#[derive(Clone, Copy)]
struct Ngrams {
    embeddings: Value,
    longest: usize,
    layer: usize,
}

/// Each stream takes the n-grams' value as far as it agrees with their key, and a convolution of that.
fn add_ngrams(p: &mut Recorder<'_>, streams: Value, ngrams: Ngrams) -> Result<Value> {
    const TAPS: usize = Kernels::CONVOLUTION_TAPS;
    let count = streams.width / p.width;
    p.keys.expect("ple.conv_kernel", &[TAPS as f32])?;

    let key = p.linear(ngrams.embeddings, "ple_key", streams.width)?;
    let value = p.linear(ngrams.embeddings, "ple_value", p.width)?;
    let key = p.grouped_rms_norm(key, "ple_norm_key", count)?;
    let query = p.grouped_rms_norm(streams, "ple_norm_query", count)?;
    let agreement = p.ops.similarity(query, key, count);
    let gated = p.ops.inject(None, agreement, value, 1.0);

    let normed = p.grouped_rms_norm(gated, "ple_norm_conv", count)?;
    let convolved = p.convolution(normed, "ple_conv1d", &[streams.width], ngrams.longest)?;
    let y = p.ops.add(gated, convolved, 1.0);
    Ok(p.ops.add(streams, y, 1.0))
}

fn look_up_ngrams(p: &mut Recorder<'_>) -> Result<Option<Ngrams>> {
    let layer = match p.keys.integers("ple.layers")?[..] {
        [] => return Ok(None),
        [layer] if layer < p.layer_count as u64 => layer as usize,
        ref layers => return p.keys.unsupported("ple.layers", layers),
    };
    let table =
        p.table("per_layer_token_embd.weight", p.size("embedding_length_per_layer_input")?)?;
    let longest = p.size("ple.ngram_size")?;
    let head_count = (longest - 1) * p.size("ple.heads_per_ngram")?;
    let multipliers = p.keys.integers("ple.layer_multipliers")?;
    let (starts, lens) =
        (p.keys.integers("ple.head_offsets")?, p.keys.integers("ple.head_vocab_sizes")?);
    let heads: Vec<_> =
        starts.iter().zip(lens).map(|(&start, len)| start..start.saturating_add(len)).collect();
    if longest < 2 || multipliers.len() != longest || heads.len() != head_count {
        let keys = p.keys.name("ple");
        fail!(InvalidModel, "the model's {keys}.* keys disagree on the number of n-grams or heads");
    }
    if heads.iter().any(|rows| rows.is_empty() || rows.end > table.rows as u64) {
        let key = p.keys.name("ple.head_vocab_sizes");
        fail!(
            InvalidModel,
            "the model's {key} does not fit the tensor per_layer_token_embd.weight"
        );
    }
    let separator = p.keys.require("ple.eos_token_id")?;
    let embeddings = p.ops.lookup(table, Some(NgramHash { multipliers, heads, separator }), 1.0);
    Ok(Some(Ngrams { embeddings, longest, layer }))
}
