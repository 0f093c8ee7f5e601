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
    int appends;
    // Whether the cache is a `Q8Cache`. A latent one never is.
    int is_q8;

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
    static constexpr bool IS_Q8 = false;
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

// The dimensions that share a scale in a `Q8Cache`, and what is added to each code to make it unsigned.
constexpr int Q8_BLOCK = 32, Q8_ZERO = 128;

// One KV head's bytes, with the codes and scales of the CPU's q8_0 cache.
struct Q8Cache {
    static constexpr bool IS_Q8 = true;
    // By position, then dimension.
    uint8_t* keys;
    // By run of 4 positions, then dimension, then position. So 16 bytes serve four fragments, in sparse attention too.
    uint8_t* values;
    // Halves, by block of dimensions, then position: the keys' blocks, and then the values'.
    uint16_t* scales;

    DEVICE Q8Cache(const Attend& job, int sequence, int head) {
        size_t len = (size_t)job.capacity * job.heads.padded_size();
        keys = (uint8_t*)(job.cache + (len + 2 * len / Q8_BLOCK) * (sequence * job.kv_heads + head));
        values = keys + len;
        scales = (uint16_t*)(values + len);
    }

    DEVICE uint8_t* key(const Attend& job, size_t slot, int dimension) const { return keys + slot * job.heads.padded_size() + dimension; }

    DEVICE uint8_t* value(const Attend& job, size_t slot, int dimension) const {
        return values + (slot / BLOCK_POSITIONS * job.heads.padded_size() + dimension) * BLOCK_POSITIONS + slot % BLOCK_POSITIONS;
    }

    DEVICE uint16_t* key_scale(const Attend& job, size_t slot, int dimension) const {
        return scales + (size_t)((unsigned)dimension / Q8_BLOCK) * job.capacity + slot;
    }

    DEVICE uint16_t* value_scale(const Attend& job, size_t slot, int dimension) const {
        return key_scale(job, slot, job.heads.padded_size() + dimension);
    }

    // A warp rounds one block, of which each lane has a number.
    static DEVICE void store(float x, uint8_t* code, uint16_t* scale) {
        // With a larger scale than 512, a code times its scale could be too large for a half.
        x = clamp(x, 127.0f * 512);
        // Compared as integers, a NaN is the largest: it reaches the scale, and so the output.
        float largest = __uint_as_float(max_lanes(__float_as_uint(x) & 0x7fffffff));
        *code = Q8_ZERO + __float2int_rn(x * (largest > 1e-30f ? 127.0f / largest : 0.0f));
        if (lane() == 0) *scale = to_half(largest / 127.0f);
    }
};

// A warp adds one token of a span to one head's cache.
DEVICE void append_token(const Attend& job, const Q8Cache& cache, const Span& span, int token, int head) {
    size_t slot = (span.position + token - span.first) % job.capacity, source = ((size_t)token * job.kv_heads + head) * job.heads.size;
    auto value = head_at(job.values + source);
    float scale = job.norms_values ? job.heads.norm_scale(value) : 1.0f;
#pragma unroll 4
    for (int at = lane(); at < job.heads.padded_size(); at += 32)
        cache.store(at < job.heads.size ? value(at) * scale : 0.0f, cache.value(job, slot, at), cache.value_scale(job, slot, at));
    job.heads.prepare(head_at(job.keys + source), job.key_norm, token,
                      [&](int at, float x) { cache.store(x, cache.key(job, slot, at), cache.key_scale(job, slot, at)); });
}

DEVICE void append_token(const Attend& job, const Cache& cache, const Span& span, int token, int head) {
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
