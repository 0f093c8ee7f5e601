// The indexer of sparse attention: pooling each block's keys, and choosing each token's blocks.
// And the compressor, whose pooling is learned.
// A block of positions is called a *pool* here, to tell it from a block of threads.

#include "heads.cuh"

constexpr int INDEX_WARPS = 8, LARGEST_INDEX_HEAD = 512, MOST_INDEX_QUERIES = 8192;

ARGUMENTS Index {
    // The pooled keys are rotated to the first position of their pool, so they have tables of their own.
    Heads query_heads, key_heads;
    const float* queries;
    const float* keys;
    const float* query_norm;
    const float* key_norm;
    // For each token, a weight for each head, or null.
    const float* weights;
    const Span* spans;
    // For each sequence, the sum of the keys of its unfinished pool. They are `sequence_len` apart.
    float* sums;
    size_t sequence_len;
    // For each sequence, `capacity` pooled keys.
    uint16_t* pooled;
    // For each block of threads, room for `capacity` scores.
    uint32_t* scores;
    int* out;
    int heads, top_pools, capacity, tokens;
};

// A block for each span, and a warp for each pool that it touches.
extern "C" __global__ void __launch_bounds__(32 * INDEX_WARPS, 1) pool_keys(const Index job) {
    __shared__ float carried[LARGEST_INDEX_HEAD], means[INDEX_WARPS][LARGEST_INDEX_HEAD];
    await_inputs();
    Span span = job.spans[blockIdx.x];
    int size = job.key_heads.size, end = span.position + span.tokens;
    float* sum = job.sums + span.sequence * job.sequence_len;
    for (int at = threadIdx.x; at < size; at += blockDim.x) carried[at] = sum[at];
    __syncthreads();

    int first_pool = span.position / BLOCK_POSITIONS, last_pool = (end - 1) / BLOCK_POSITIONS;
    float* mean = means[warp()];
#pragma unroll 1
    for (int pool = first_pool + warp(); pool <= last_pool; pool += INDEX_WARPS) {
        int pool_end = (pool + 1) * BLOCK_POSITIONS, to_token = span.first - span.position;
        int first = max(pool_end - BLOCK_POSITIONS, span.position) + to_token, last = min(pool_end, end) - 1 + to_token;
        for (int at = lane(); at < size; at += 32) {
            float total = pool == first_pool ? carried[at] : 0.0f;
            for (int token = first; token <= last; token++) total += __ldg(job.keys + (size_t)token * size + at);
            if (pool == last_pool) sum[at] = pool_end == end ? 0.0f : total;
            mean[at] = total * (1.0f / BLOCK_POSITIONS);
        }
        __syncwarp();
        if (pool_end > end) break;
        uint16_t* out = job.pooled + ((size_t)span.sequence * job.capacity + pool) * size;
        job.key_heads.prepare([&](int at) { return mean[at]; }, job.key_norm, last, [&](int at, float x) {
            if (at < size) out[at] = to_finite_half(x);
        });
        __syncwarp();
    }
}

// The weighted sum over heads of the ReLU of each query's product with one pooled key, as a sort key.
DEVICE uint32_t score_pool(const Index& job, size_t token, const float* queries, const uint16_t* key) {
    float score = 0.0f;
#pragma unroll 1
    for (int head = 0; head < job.heads; head++, queries += job.query_heads.size) {
        float product = 0.0f;
#pragma unroll 2
        for (int at = 0; at < job.query_heads.size; at += 8) {
            uint4 halves = __ldg((const uint4*)(key + at));
#pragma unroll
            for (int i = 0; i < 8; i++) product = fmaf(queries[at + i], from_half(word_of(halves, i / 2) >> (i % 2 * 16)), product);
        }
        if (product > 0.0f) score += job.weights ? product * __ldg(job.weights + token * job.heads + head) : product;
    }
    return score == score ? sort_key(score) : 0;
}

// How many of the scores are at least `least`. The whole block calls it.
DEVICE int count_scores(const uint32_t* scores, int pools, uint32_t least) {
    __shared__ int counts[INDEX_WARPS];
    int count = 0;
    for (int pool = threadIdx.x; pool < pools; pool += blockDim.x) count += scores[pool] >= least;
    count = sum_lanes(count);
    if (lane() == 0) counts[warp()] = count;
    __syncthreads();
    count = sum_lanes(lane() < INDEX_WARPS ? counts[lane()] : 0);
    __syncthreads();
    return count;
}

// Lists the `top` best pools in ascending order. Ties go to the earlier. The whole block calls it.
DEVICE void list_best(const uint32_t* scores, int pools, int top, int* out) {
    // A radix select finds the lowest score that is taken, one bit at a time.
    uint32_t lowest = 0;
#pragma unroll 1
    for (uint32_t bit = 1u << 31; bit > 0; bit /= 2)
        if (count_scores(scores, pools, lowest | bit) >= top) lowest |= bit;
    int ties = top - count_scores(scores, pools, lowest + 1);
    if (warp() != 0) return;
    unsigned earlier_lanes = (1u << lane()) - 1;
#pragma unroll 1
    for (int first = 0; first < pools; first += 32) {
        int pool = first + lane();
        bool is_above = pool < pools && scores[pool] > lowest, is_tied = pool < pools && scores[pool] == lowest;
        unsigned tied = __ballot_sync(ALL_LANES, is_tied);
        bool is_taken = is_above || (is_tied && __popc(tied & earlier_lanes) < ties);
        unsigned taken = __ballot_sync(ALL_LANES, is_taken);
        if (is_taken) out[__popc(taken & earlier_lanes)] = pool;
        out += __popc(taken), ties -= __popc(tied);
    }
}

// A block takes one token at a time.
extern "C" __global__ void __launch_bounds__(32 * INDEX_WARPS, 2) choose_blocks(const Index job) {
    __shared__ float queries[MOST_INDEX_QUERIES];
    await_inputs();
    int size = job.query_heads.size, top = job.top_pools;
    uint32_t* scores = job.scores + (size_t)blockIdx.x * job.capacity;
#pragma unroll 1
    for (int token = blockIdx.x; token < job.tokens; token += gridDim.x) {
        const Span& span = span_of(job.spans, token);
        int position = span.position + token - span.first, own = position / BLOCK_POSITIONS, whole = (position + 1) / BLOCK_POSITIONS;
        int* out = job.out + (size_t)token * (top + 1);
        if (whole <= top) {
            for (int index = threadIdx.x; index <= top; index += blockDim.x) out[index] = min(index, own);
            continue;
        }
#pragma unroll 1
        for (int head = warp(); head < job.heads; head += INDEX_WARPS) {
            auto raw = head_at(job.queries + ((size_t)token * job.heads + head) * size);
            job.query_heads.prepare(raw, job.query_norm, token, [&](int at, float x) {
                if (at < size) queries[head * size + at] = x;
            });
        }
        __syncthreads();
        const uint16_t* keys = job.pooled + (size_t)span.sequence * job.capacity * size;
        for (int pool = threadIdx.x; pool < whole; pool += blockDim.x) scores[pool] = score_pool(job, token, queries, keys + (size_t)pool * size);
        __syncthreads();
        list_best(scores, whole, top, out);
        if (threadIdx.x == 0) out[top] = own;
        __syncthreads();
    }
}

ARGUMENTS Compress {
    // For each token, `series` runs of `size`. The biases have as many for each position in a pool.
    const float* values;
    const float* gates;
    const float* biases;
    float* out;
    const Span* spans;
    // Within a sequence, a `Pooled` for each channel of each series, and then one for the pool before.
    float* states;
    size_t sequence_len;
    int size, series, ratio, unused;
};

// A softmax over some positions in one channel, with its weighted sum of values.
struct Pooled {
    float largest, sum, total;

    DEVICE Pooled with(Pooled other) const {
        float smaller = exponential(-fabsf(other.largest - largest));
        if (other.largest > largest) return {other.largest, sum * smaller + other.sum, total * smaller + other.total};
        return {largest, sum + other.sum * smaller, total + other.total * smaller};
    }
};

// A thread for each channel, in x, of each span, in y. A token that does not finish a pool gets zeros.
extern "C" __global__ void __launch_bounds__(128) compress(const Compress job) {
    await_inputs();
    int channel = blockIdx.x * 128 + threadIdx.x, width = job.series * job.size;
    if (channel >= job.size) return;
    Span span = job.spans[blockIdx.y];
    Pooled* state = (Pooled*)(job.states + span.sequence * job.sequence_len) + channel;
#pragma unroll 1
    for (int offset = 0; offset < span.tokens; offset++) {
        size_t token = span.first + offset;
        int position = span.position + offset, place = position % job.ratio;
#pragma unroll 1
        for (int first = 0; first < width; first += job.size) {
            size_t at = token * width + first + channel;
            Pooled own = {job.gates[at] + job.biases[place * width + first + channel], 1.0f, job.values[at]};
            state[first] = place == 0 ? own : state[first].with(own);
        }
        float result = 0.0f;
        if (place == job.ratio - 1) {
            // With two series, a pool is its own second and the first of the one before.
            Pooled all = state[width - job.size];
            if (job.series > 1 && position >= job.ratio) all = all.with(state[width]);
            state[width] = state[0];
            result = all.total / all.sum;
        }
        job.out[token * job.size + channel] = result;
    }
}
