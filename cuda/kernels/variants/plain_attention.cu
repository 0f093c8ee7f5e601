// The plain form of every kind of attention: a warp for each token, in x, and query head, in y, takes
// one position at a time into an online softmax. It rounds no query or weight to a half, so its last bits are its own.

#include "../kv_cache.cuh"

constexpr int LARGEST_HEAD = 576;

// The positions that a token sees are numbered from `first` to `end`.
struct Sight {
    const Attend& job;
    // Both view the same memory, and `job.is_q8` says which is right.
    const Cache& cache;
    const Q8Cache& q8;
    int token, positions, recent = job.entries ? min(positions, job.recent) : 0;

    DEVICE int end() const {
        if (job.entries) return recent + min(positions / job.ratio, job.top_blocks);
        return job.blocks ? min(positions, job.top_blocks * BLOCK_POSITIONS + positions % BLOCK_POSITIONS) : positions;
    }

    DEVICE int first() const { return max(end() - job.window, 0); }
    DEVICE unsigned block(int rank) const { return job.blocks[(size_t)token * (job.top_blocks + 1) + rank]; }

    DEVICE size_t slot(int index) const {
        if (job.entries) return (positions - recent + index) % job.capacity;
        if (!job.blocks) return index % job.capacity;
        return min(block(index / BLOCK_POSITIONS), job.capacity / BLOCK_POSITIONS - 1u) * BLOCK_POSITIONS + index % BLOCK_POSITIONS;
    }

    static DEVICE float expand(const uint8_t* code, const uint16_t* scale) { return (*code - Q8_ZERO) * from_half(*scale); }

    DEVICE float key(int index, int dimension) const {
        if (job.is_q8) return expand(q8.key(job, slot(index), dimension), q8.key_scale(job, slot(index), dimension));
        if (!job.entries || index < recent) return from_half(cache.keys[slot(index) * job.heads.padded_size() + dimension]);
        size_t entry = job.blocks ? min(block(index - recent), job.entry_capacity - 1u) : index - recent;
        return from_half(cache.entries[entry * job.heads.size + dimension]);
    }

    DEVICE float value(int index, int dimension) const {
        if (job.is_q8) return expand(q8.value(job, slot(index), dimension), q8.value_scale(job, slot(index), dimension));
        return job.latent ? key(index, job.heads.size - job.value_size + dimension) : from_half(*cache.value(job, slot(index), dimension));
    }
};

extern "C" __global__ void __launch_bounds__(32) plain_attend(const Attend job) {
    // Each lane touches only its own dimensions of these.
    __shared__ float query[LARGEST_HEAD], totals[LARGEST_HEAD];
    await_inputs();
    int token = blockIdx.x, head = blockIdx.y;
    size_t index = (size_t)token * job.query_heads + head;
    const Span& span = span_of(job.spans, token);
    int position = span.position + token - span.first, kv_head = head / (job.query_heads / job.kv_heads);
    Cache cache(job, span.sequence, kv_head);
    Q8Cache q8(job, span.sequence, kv_head);
    Sight sight = {job, cache, q8, token, position + 1};
    job.prepare_query(index, token, position, [&](int at, float x) { query[at] = x, totals[at] = 0.0f; });

    float largest = job.sinks ? job.sinks[head] : NEGATIVE_INFINITY, sum = job.sinks ? 1.0f : 0.0f;
#pragma unroll 1
    for (int seen = sight.first(); seen < sight.end(); seen++) {
        float score = 0.0f;
#pragma unroll 1
        for (int at = lane(); at < job.heads.size; at += 32) score = fmaf(query[at], sight.key(seen, at), score);
        score = sum_lanes(score) * job.scale;
        float next = fmaxf(largest, score), old = softmax_weight(largest - next), weight = softmax_weight(score - next);
        largest = next, sum = fmaf(sum, old, weight);
#pragma unroll 1
        for (int at = lane(); at < job.value_size; at += 32) totals[at] = fmaf(totals[at], old, weight * sight.value(seen, at));
    }
#pragma unroll 1
    for (int at = lane(); at < job.value_size; at += 32) job.write_result(index, at, totals[at], sum);
}
