// Attention on the half-precision tensor cores, for decode and prefill alike.
//
// A block takes a tile of 16 queries that share a key head. Positions are cut into pieces at
// multiples of 128; each piece has its own softmax, and the pieces are merged in ascending order.
// So the result is the same whether one block takes all the pieces, as in prefill, or many blocks
// share them and the last to finish merges them, as in decode.

#include "heads.cuh"

constexpr int PIECE = 128, QUERIES = 16, WARPS = 8;
// A warp's fragments: 2 of keys for the scores, and up to 4 of dimensions for the result.
constexpr int KEY_FRAGMENTS = PIECE / 8 / WARPS, VALUE_FRAGMENTS = LARGEST_HEAD / 8 / WARPS;

// A warp for each token and key head.
extern "C" __global__ void __launch_bounds__(32) append_kv(const Attend job) {
    int token = blockIdx.x;
    const Span* span = job.spans;
    while (token >= span->first + span->tokens) span++;
    append_token(job, *span, token, blockIdx.y);
}

// A softmax over some positions: the largest score, and the sum of the weights relative to it.
struct alignas(8) Partial { float largest, sum; };

// Takes a piece into a running softmax, and then into each weighted sum of values.
struct Merge {
    float old = 1.0f, fresh = 0.0f;

    DEVICE Merge(Partial& all, Partial piece) {
        if (piece.largest == NEGATIVE_INFINITY) return;
        float largest = fmaxf(all.largest, piece.largest);
        old = softmax_weight(all.largest - largest);
        fresh = softmax_weight(piece.largest - largest);
        all = {largest, fmaf(all.sum, old, piece.sum * fresh)};
    }

    DEVICE void operator()(float& total, float mixed) const { total = fmaf(total, old, mixed * fresh); }
};

// This block's queries. They run through a span by token, then by head within the group.
struct Tile {
    Span span;
    int group, first, count;

    DEVICE Tile(const Attend& job) : group(job.query_heads / job.kv_heads), first(blockIdx.x * QUERIES) {
        for (const Span* next = job.spans;; next++) {
            span = *next;
            count = span.tokens * group - first;
            if (count > 0) break;
            first -= (span.tokens * group + QUERIES - 1) & ~(QUERIES - 1);
        }
        count = min(count, QUERIES);
    }

    DEVICE int token(int query) const { return span.first + (first + query) / group; }
    // One past the last position that a query sees.
    DEVICE int end(int query) const { return span.position + (first + query) / group + 1; }
    // Its place among all the batch's query heads.
    DEVICE size_t index(const Attend& job, int query) const {
        return (size_t)token(query) * job.query_heads + blockIdx.y * group + (first + query) % group;
    }
};

// The rows' padding spreads each access over all banks.
struct Shared {
    alignas(16) uint16_t queries[QUERIES][LARGEST_HEAD + 32];
    alignas(16) uint16_t weights[QUERIES][PIECE + 32];
    alignas(16) float scores[QUERIES][PIECE + 8];
    Partial pieces[QUERIES];
};

// c[n] += a b[n], where a lane has 8 of each 32 halves. The order within the 32 is not the
// instruction's own, but it is the same on both sides.
template <int STRIDE, int N, int STEPS>
DEVICE void multiply(FragmentC<float> (&c)[N], const uint16_t (&a)[QUERIES][STRIDE], const uint4 (&b)[N][STEPS], int steps) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if (step >= steps) break;
        uint4 upper = *(const uint4*)&a[lane() / 4][32 * step + lane() % 4 * 8];
        uint4 lower = *(const uint4*)&a[lane() / 4 + 8][32 * step + lane() % 4 * 8];
#pragma unroll
        for (int n = 0; n < N; n++) {
            mma_halves(c[n], {upper.x, lower.x}, {upper.y, lower.y}, b[n][step].x, b[n][step].y);
            mma_halves(c[n], {upper.z, lower.z}, {upper.w, lower.w}, b[n][step].z, b[n][step].w);
        }
    }
}

// `keys` are the piece's, of which the first `filled` may be visible.
DEVICE void score_piece(const Attend& job, Shared& shared, const uint16_t* keys, int filled) {
    int size = job.padded_size(), first_key = warp() * KEY_FRAGMENTS * 8;
    if (first_key >= filled) return;
    uint4 b[KEY_FRAGMENTS][LARGEST_HEAD / 32];
#pragma unroll
    for (int n = 0; n < KEY_FRAGMENTS; n++) {
        const uint4* key = (const uint4*)(keys + (first_key + 8 * n + lane() / 4) * size) + lane() % 4;
#pragma unroll
        for (int step = 0; step < LARGEST_HEAD / 32; step++) b[n][step] = 32 * step < size ? key[4 * step] : uint4{};
    }
    FragmentC<float> c[KEY_FRAGMENTS] = {};
    multiply(c, shared.queries, b, size / 32);
#pragma unroll
    for (int i = 0; i < 2 * KEY_FRAGMENTS; i++)
        *(float2*)&shared.scores[lane() / 4 + i % 2 * 8][first_key + i / 2 * 8 + lane() % 4 * 2] =
            {c[i / 2].at[i % 2 * 2], c[i / 2].at[i % 2 * 2 + 1]};
}

// A warp turns one query's scores into weights. It sees the piece's positions `start` to `end`.
DEVICE void weigh_piece(const Attend& job, Shared& shared, int query, int start, int end) {
    float scores[PIECE / 32], largest = NEGATIVE_INFINITY, sum = 0.0f;
    auto sees = [&](int i) { return 32 * i + lane() >= start && 32 * i + lane() < end; };
#pragma unroll
    for (int i = 0; i < PIECE / 32; i++) {
        scores[i] = sees(i) ? job.scale * shared.scores[query][32 * i + lane()] : NEGATIVE_INFINITY;
        largest = fmaxf(largest, scores[i]);
    }
    largest = max_lanes(largest);
#pragma unroll
    for (int i = 0; i < PIECE / 32; i++) {
        uint16_t weight = to_half(sees(i) ? softmax_weight(scores[i] - largest) : 0.0f);
        shared.weights[query][32 * i + lane()] = weight;
        sum += from_half(weight);
    }
    sum = sum_lanes(sum);
    if (lane() == 0) shared.pieces[query] = {largest, sum};
}

DEVICE void write_result(const Attend& job, size_t index, int dimension, float total, float sum) {
    float value = total * (1.0f / sum);
    if (job.gated) value *= sigmoid(__ldg(job.queries + (2 * index + 1) * job.size + dimension));
    job.out[index * job.size + dimension] = value;
}

// A piece's weighted values, followed by its `Partial`.
DEVICE float* partial_of(const Attend& job, size_t index, int piece) {
    return job.partials + (index * (job.capacity / PIECE + 1) + piece) * (job.size + 4);
}

DEVICE void merge_partials(const Attend& job, const Tile& tile, int pieces) {
#pragma unroll 1
    for (int task = threadIdx.x; task < tile.count * (job.size / 4); task += blockDim.x) {
        size_t index = tile.index(job, task / (job.size / 4));
        int dimension = task % (job.size / 4) * 4;
        Partial all = {NEGATIVE_INFINITY, 0.0f};
        float total[4] = {};
        // The loads of a whole batch are in flight together.
        constexpr int BATCH = 8;
#pragma unroll 1
        for (int first = 0; first < pieces; first += BATCH) {
            float4 mixed[BATCH];
            float2 softmax[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const float* partial = partial_of(job, index, min(first + i, pieces - 1));
                mixed[i] = __ldcg((const float4*)(partial + dimension));
                softmax[i] = __ldcg((const float2*)(partial + job.size));
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i >= pieces) break;
                Merge merge(all, {softmax[i].x, softmax[i].y});
                merge(total[0], mixed[i].x), merge(total[1], mixed[i].y);
                merge(total[2], mixed[i].z), merge(total[3], mixed[i].w);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) write_result(job, index, dimension + i, total[i], all.sum);
    }
}

// x is the tile, y the key head, and z shares out the pieces.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) attend(const Attend job) {
    __shared__ Shared shared;
    Tile tile(job);
    int size = job.padded_size(), end = tile.end(tile.count - 1);
    int first_piece = max(tile.end(0) - job.window, 0) / PIECE, pieces = (end - 1) / PIECE + 1 - first_piece;
    int blocks = min(pieces, (int)gridDim.z);
    if (blockIdx.z >= blocks) return;

    if (job.appends && warp() == WARPS - 1 && (pieces - 1) % blocks == blockIdx.z)
        append_token(job, tile.span, tile.span.first, blockIdx.y);
#pragma unroll 1
    for (int query = warp(); query < QUERIES; query += WARPS) {
        if (query < tile.count) {
            const float* raw = job.queries + tile.index(job, query) * job.size * (job.gated ? 2 : 1);
            prepare_head(job, raw, job.query_norm, tile.token(query), shared.queries[query]);
        } else {
            ((uint4*)shared.queries[query])[lane()] = {};
            ((uint2*)shared.weights[query])[lane()] = {};
        }
    }
    __syncthreads();

    Cache cache(job, tile.span.sequence, blockIdx.y);
    Partial all[2] = {{NEGATIVE_INFINITY, 0.0f}, {NEGATIVE_INFINITY, 0.0f}};
    FragmentC<float> totals[VALUE_FRAGMENTS] = {};
    auto dimension_of = [](int n) { return 8 * (n * WARPS + warp()); };
#pragma unroll 1
    for (int piece = blockIdx.z; piece < pieces; piece += blocks) {
        int start = (first_piece + piece) * PIECE, filled = min(end - start, PIECE);
        size_t offset = (size_t)(start % job.capacity) * size;
        score_piece(job, shared, cache.keys + offset, filled);

        // The values travel during the softmax.
        uint4 b[VALUE_FRAGMENTS][PIECE / 32];
#pragma unroll
        for (int n = 0; n < VALUE_FRAGMENTS; n++) {
#pragma unroll
            for (int step = 0; step < PIECE / 32; step++) {
                const uint4* values = (const uint4*)(cache.values + offset + (step * size + dimension_of(n)) * 32);
                b[n][step] = dimension_of(n) < job.size && 32 * step < filled ? values[lane()] : uint4{};
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int query = warp(); query < tile.count; query += WARPS)
            weigh_piece(job, shared, query, tile.end(query) - job.window - start, tile.end(query) - start);
        __syncthreads();
        FragmentC<float> mixed[VALUE_FRAGMENTS] = {};
        multiply(mixed, shared.weights, b, (filled + 31) / 32);

#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = lane() / 4 + 8 * half;
            if (query >= tile.count) continue;
            if (blocks == 1) {
                Merge merge(all[half], shared.pieces[query]);
#pragma unroll
                for (int i = 0; i < 2 * VALUE_FRAGMENTS; i++)
                    merge(totals[i / 2].at[2 * half + i % 2], mixed[i / 2].at[2 * half + i % 2]);
                continue;
            }
            float* partial = partial_of(job, tile.index(job, query), piece);
            if (warp() == 0 && lane() % 4 == 0) *(Partial*)(partial + job.size) = shared.pieces[query];
#pragma unroll
            for (int n = 0; n < VALUE_FRAGMENTS; n++)
                if (dimension_of(n) < job.size)
                    *(float2*)(partial + dimension_of(n) + lane() % 4 * 2) = {mixed[n].at[2 * half], mixed[n].at[2 * half + 1]};
        }
    }

    if (blocks > 1) {
        if (arrives_last(job.arrivals + blockIdx.x * gridDim.y + blockIdx.y, blocks)) merge_partials(job, tile, pieces);
        return;
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int query = lane() / 4 + 8 * half;
        if (query >= tile.count) continue;
        size_t index = tile.index(job, query);
#pragma unroll
        for (int i = 0; i < 2 * VALUE_FRAGMENTS; i++)
            if (dimension_of(i / 2) < job.size)
                write_result(job, index, dimension_of(i / 2) + lane() % 4 * 2 + i % 2, totals[i / 2].at[2 * half + i % 2], all[half].sum);
    }
}
