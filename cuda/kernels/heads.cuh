// Queries and keys on their way into attention, and the cache that keeps keys and values.
#pragma once

#include "math.cuh"
#include "warp.cuh"

constexpr int LARGEST_HEAD = 256;

struct Attend {
    // In a gated head, the query is followed by its gate.
    const float* queries;
    const float* keys;
    const float* values;
    float* out;
    // Null if the heads have no norms.
    const float* query_norm;
    const float* key_norm;
    // For each token, `rotated` cosines and then as many signed sines.
    const float* rotations;
    const Span* spans;
    uint16_t* cache;
    // Where blocks that share a query leave their pieces, and count themselves.
    float* partials;
    unsigned* arrivals;
    float scale, epsilon;
    int query_heads, kv_heads, size;
    // The positions that the cache holds, as a ring, and that a token sees.
    int capacity, window;
    int rotated, adjacent_pairs, gated;
    // Whether `attend` does the work of `append_kv` too. Each span must then be one token and one tile.
    int appends, unused;

    DEVICE int padded_size() const { return (size + 31) & ~31; }
};

// One key head's halves, which start as zeros. Either way, a B fragment is 16 bytes in each lane.
struct Cache {
    // By position, then dimension.
    uint16_t* keys;
    // By run of 32 positions, then dimension, then position.
    uint16_t* values;

    DEVICE Cache(const Attend& job, int sequence, int head) {
        size_t len = (size_t)job.capacity * job.padded_size();
        keys = job.cache + 2 * len * (sequence * job.kv_heads + head);
        values = keys + len;
    }
};

// A warp normalizes and rotates one head, and writes it as halves.
DEVICE void prepare_head(const Attend& job, const float* raw, const float* norm, int token, uint16_t* out) {
    float scale = 1.0f;
    if (norm) {
        float squares = 0.0f;
#pragma unroll
        for (int first = 0; first < LARGEST_HEAD; first += 32) {
            float value = first + lane() < job.size ? __ldg(raw + first + lane()) : 0.0f;
            squares = fmaf(value, value, squares);
        }
        scale = inverse_rms(sum_lanes(squares), job.size, job.epsilon);
    }
    auto normed = [&](int at) { return norm ? __ldg(raw + at) * scale * __ldg(norm + at) : __ldg(raw + at); };
    const float* table = job.rotations + (size_t)token * 2 * job.rotated;
    int pairs = job.rotated / 2;
#pragma unroll 4
    for (int at = lane(); at < job.padded_size(); at += 32) {
        float value = at < job.size ? normed(at) : 0.0f;
        if (at < job.rotated) {
            int partner = job.adjacent_pairs ? at ^ 1 : at < pairs ? at + pairs : at - pairs;
            value = fmaf(value, __ldg(table + at), normed(partner) * __ldg(table + job.rotated + at));
        }
        out[at] = to_finite_half(value);
    }
}

// A warp adds one token of a span to one head's cache.
DEVICE void append_token(const Attend& job, const Span& span, int token, int head) {
    Cache cache(job, span.sequence, head);
    size_t slot = (span.position + token - span.first) % job.capacity;
    size_t source = ((size_t)token * job.kv_heads + head) * job.size;
#pragma unroll 4
    for (int at = lane(); at < job.size; at += 32)
        cache.values[(slot / 32 * job.padded_size() + at) * 32 + slot % 32] = to_finite_half(__ldg(job.values + source + at));
    prepare_head(job, job.keys + source, job.key_norm, token, cache.keys + slot * job.padded_size());
}
