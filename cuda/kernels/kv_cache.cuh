// The arguments of attention, and the cache that keeps its keys and values.
#pragma once

#include "heads.cuh"

ARGUMENTS Attend {
    Heads heads;
    // In a gated head, the query is followed by its gate.
    const float* queries;
    const float* keys;
    // Null in latent attention, where a value is the end of its key.
    const float* values;
    float* out;
    // Null if the heads have no norms.
    const float* query_norm;
    const float* key_norm;
    // One more score for each head, whose value is zero, or null.
    const float* sinks;
    // In sparse attention, each token's `top_blocks` blocks and then its own.
    const int* blocks;
    const Span* spans;
    uint16_t* cache;
    // In compressed attention, a token that finishes `ratio` positions adds its entry to its sequence's
    // `entry_capacity`. It sees its `recent` positions, and then its blocks of entries, or all.
    const float* new_entries;
    uint16_t* entries;
    // Where blocks that share a query leave their pieces, and count themselves.
    float* partials;
    unsigned* arrivals;
    float scale;
    // A query is multiplied by 1 + temperature * ln(1 + position / temperature_period).
    float temperature;
    int temperature_period;
    int query_heads, kv_heads, value_size;
    // The positions that the cache holds, as a ring, and that a token sees.
    int capacity, window;
    int ratio, entry_capacity, recent, most_pieces;
    int top_blocks, gated, latent, norms_values;
    // Whether `attend` does the work of `append_kv` too. Each span must then be one token and one tile.
    int appends, unused;

    // A warp normalizes, rotates and scales query head number `index` of the batch. See `Heads::prepare` for `store`.
    template <class Store> DEVICE void prepare_query(size_t index, int token, int position, Store store) const {
        float factor = 1.0f;
        if (temperature != 0.0f) factor += temperature * logf(1 + position / temperature_period);
        heads.prepare(head_at(queries + index * heads.size * (gated ? 2 : 1)), query_norm, token, [&](int at, float x) { store(at, x * factor); });
    }

    // `total` is a weighted sum of values, and `sum` that of the weights.
    DEVICE void write_result(size_t index, int dimension, float total, float sum) const {
        float value = total * (1.0f / sum);
        if (gated) value *= sigmoid(__ldg(queries + (2 * index + 1) * heads.size + dimension));
        out[index * value_size + dimension] = value;
    }
};

// One KV head's halves. In keys and values alike, a B fragment is 16 bytes in each lane.
struct Cache {
    // By position, then dimension.
    uint16_t* keys;
    // By run of 32 positions, then dimension, then position. A latent cache has none.
    uint16_t* values;
    // By entry, then dimension.
    uint16_t* entries;

    DEVICE Cache(const Attend& job, int sequence, int head) {
        size_t len = (size_t)job.capacity * job.heads.padded_size();
        keys = job.cache + (job.latent ? 1 : 2) * len * (sequence * job.kv_heads + head);
        values = keys + len;
        entries = job.entries + (size_t)sequence * job.entry_capacity * job.heads.size;
    }

    DEVICE uint16_t* value(const Attend& job, size_t slot, int dimension) const {
        return values + (slot / 32 * job.heads.padded_size() + dimension) * 32 + slot % 32;
    }
};

// A warp adds one token of a span to one head's cache.
DEVICE void append_token(const Attend& job, const Span& span, int token, int head) {
    Cache cache(job, span.sequence, head);
    int position = span.position + token - span.first;
    size_t slot = position % job.capacity, source = ((size_t)token * job.kv_heads + head) * job.heads.size;
    if (job.entries && (position + 1) % job.ratio == 0) {
        uint16_t* entry = cache.entries + (size_t)(position / job.ratio) * job.heads.size;
        for (int at = lane(); at < job.heads.size; at += 32) entry[at] = to_finite_half(__ldg(job.new_entries + source + at));
    }
    if (!job.latent) {
        auto value = head_at(job.values + source);
        float scale = job.norms_values ? job.heads.norm_scale(value) : 1.0f;
#pragma unroll 4
        for (int at = lane(); at < job.heads.size; at += 32) *cache.value(job, slot, at) = to_finite_half(value(at) * scale);
    }
    uint16_t* key = cache.keys + slot * job.heads.padded_size();
    job.heads.prepare(head_at(job.keys + source), job.key_norm, token, [&](int at, float x) { key[at] = to_finite_half(x); });
}
