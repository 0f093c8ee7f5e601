//! `glm5-next`: GLM-5.3-Flash. Most layers are Kimi's delta attention (KDA), and the rest are sparse
//! MLA without RoPE. It has DeepSeekMoE, and hyper-connections in place of the residual.

use nibmul_kernels::{Activation, Kernels, KvHead};

use crate::error::{Result, fail};
use crate::model::attention::check_head;
use crate::model::recorder::Recorder;
use crate::program::{Attention, Indexer, Norm, STREAMS, Scan, ScanRule, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    p.clamps_swiglu = true;
    let embeddings = p.embed(1.0)?;
    let (streams, mut blocks) = (p.start_streams(embeddings)?, None);
    let streams = p.layers(streams, |p, streams| layer(p, streams, &mut blocks))?;
    let mean = p.ops.mean(streams, STREAMS);
    p.lm_head(mean)
}

/// The MTP block has a plain residual.
pub(super) fn mtp(p: &mut Recorder<'_>) -> Result<Value> {
    p.clamps_swiglu = true;
    p.mtp_block(|p, residual| {
        let x = p.rms_norm(residual, "attn_norm")?;
        let y = sparse_latent_attention(p, x, &mut None)?;
        let residual = p.add(residual, y);

        let x = p.rms_norm(residual, "ffn_norm")?;
        let y = p.deepseek_moe(x)?;
        Ok(p.add(residual, y))
    })
}

/// `blocks` are the last indexer's choice, which layers without one use again.
fn layer(p: &mut Recorder<'_>, streams: Value, blocks: &mut Option<Value>) -> Result<Value> {
    let streams = p.hyper_connect(streams, "hc_attn", |p, x| {
        let x = p.rms_norm(x, "attn_norm")?;
        match p.optional_size("attention.head_count_kv")? {
            Some(_) => sparse_latent_attention(p, x, blocks),
            None => delta_attention(p, x),
        }
    })?;
    p.hyper_connect(streams, "hc_ffn", |p, x| {
        let x = p.rms_norm(x, "ffn_norm")?;
        p.deepseek_moe(x)
    })
}

fn delta_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let scan = delta_params(p)?;
    let (size, inner) = (scan.key_size, scan.heads * scan.key_size);
    let [q, k, v] =
        p.linears(x, "attn_qkv", ["attn_q", "attn_k", "attn_v"].map(|it| (it, inner)))?;
    let beta = p.linear(x, "ssm_beta", scan.heads)?;
    let [forget, gate] = [p.linear(x, "ssm_f_a", size)?, p.linear(x, "ssm_g_a", size)?];
    let [forget, gate] = [p.linear(forget, "ssm_f_b", inner)?, p.linear(gate, "ssm_g_b", inner)?];

    let q = p.convolution(q, "ssm_conv1d_q", &[1, inner], 1)?;
    let k = p.convolution(k, "ssm_conv1d_k", &[1, inner], 1)?;
    let v = p.convolution(v, "ssm_conv1d_v", &[1, inner], 1)?;
    let heads = p.ops.scan([q, k, v, forget, beta], scan);
    let heads = p.rms_norm_by_head(heads, "ssm_norm", scan.heads)?;
    let heads = p.ops.gate(Activation::Sigmoid, gate, heads);
    p.linear(heads, "attn_output", p.width)
}

fn delta_params(p: &mut Recorder<'_>) -> Result<Scan> {
    let (heads, size) = (p.size("attention.head_count")?, p.size("kda.head_dim")?);
    p.keys.expect("ssm.conv_kernel", &[Kernels::CONVOLUTION_TAPS as f32])?;
    if size > Scan::MAX_SIZE || !size.is_multiple_of(Kernels::DELTA_SIZE_STEP) {
        return p.keys.unsupported("kda.head_dim", size);
    }
    Ok(Scan {
        heads,
        key_heads: heads,
        key_size: size,
        value_size: size,
        // The publisher fixes this epsilon in its code.
        rule: ScanRule::Kda { lower_bound: p.keys.require("kda.gate_lower_bound")?, epsilon: 1e-6 },
        decay_rates: p.vector("ssm_a", &[heads])?,
        decay_biases: p.vector("ssm_dt.bias", &[heads * size])?,
    })
}

/// As in `deepseek2`, the matrices of the keys and values are absorbed, so only latents are cached.
fn sparse_latent_attention(
    p: &mut Recorder<'_>,
    x: Value,
    blocks: &mut Option<Value>,
) -> Result<Value> {
    let (heads, rank) = (p.size("attention.head_count")?, p.size("attention.kv_lora_rank")?);
    let query_size = p.size("attention.key_length_mla")?;
    p.keys.expect("rope.dimension_count", &[0.0])?;
    check_head(rank, KvHead::MAX_SIZE, None)?;
    let scale = p.keys.factor("attention.scale", 1.0 / (query_size as f32).sqrt())?;
    let params = Attention { latent: Some(rank), ..Attention::plain(heads, 1, rank, scale) };

    let latent = p.linear(x, "attn_kv_a_mqa", rank)?;
    let low_rank_q = p.linear(x, "attn_q_a", p.size("attention.q_lora_rank")?)?;
    let latent = p.rms_norm(latent, "attn_kv_a_norm")?;
    let low_rank_q = p.rms_norm(low_rank_q, "attn_q_a_norm")?;
    let q = p.linear(low_rank_q, "attn_q_b", heads * query_size)?;
    let q = p.linear_by_head(q, "attn_k_b", heads, rank)?;

    if p.is_mtp() {
        // A draft sees every position, since an indexer's state could not take it back.
    } else if p.keys.optional_flag("attention.indexer.types", p.layer)? != Some(false) {
        *blocks = Some(choose_blocks(p, x, low_rank_q)?);
    } else if blocks.is_none() {
        fail!(InvalidModel, "the model's layer {} shares an indexer that no layer has", p.layer);
    }
    let mixed = p.ops.latent_attention([q, latent], params, *blocks, None);
    let values =
        p.linear_by_head(mixed, "attn_v_b", heads, p.size("attention.value_length_mla")?)?;
    p.linear(values, "attn_output", p.width)
}

fn choose_blocks(p: &mut Recorder<'_>, x: Value, low_rank_q: Value) -> Result<Value> {
    p.keys.expect("attention.indexer.kpool", &[Indexer::BLOCK as f32])?;
    p.keys.expect("attention.indexer.kpool_select_tail", &[1.0])?;
    let budget = p.size("attention.indexer.top_k")?;
    if !budget.is_multiple_of(Indexer::BLOCK) {
        return p.keys.unsupported("attention.indexer.top_k", budget);
    }
    let indexer = p.lightning_indexer_params(budget / Indexer::BLOCK)?;
    let Indexer { heads, head_size: size, .. } = indexer;

    let queries = p.linear(low_rank_q, "indexer.attn_q_b", heads * size)?;
    let weights = p.linear(x, "indexer.proj", heads)?;
    let key = p.linear(x, "indexer.attn_k", size)?;
    let epsilon = p.keys.factor("attention.layer_norm_epsilon", 1e-6)?;
    let norm = Norm { epsilon, ..p.norm("indexer.k_norm", size)? };
    let biases = p.vector("indexer.k_norm.bias", &[size])?;
    let key = p.ops.layer_norm(key, norm, biases);
    let pooled = p.compress([x, key], "indexer_compressor", Indexer::BLOCK, 1)?;
    Ok(p.ops.indexer([queries, pooled], Some(weights), indexer))
}
