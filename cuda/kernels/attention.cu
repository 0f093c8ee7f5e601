// Flash attention on the half-precision tensor cores, for decode and prefill alike.
//
// A block takes a tile of 16 queries that share a key head. Positions are cut into pieces at
// multiples of 128; each piece has its own softmax, and the pieces are merged in ascending order.
// So the result is the same whether one block takes all the pieces, as in prefill, or many blocks
// share them and the last to finish merges them, as in decode.
//
// A long prompt takes tall tiles, of several bands of 16 queries. The bands share each load of keys and
// values, and each has the arithmetic of a tile of its own, so the bits are the same again.
//
// In sparse attention, a tile has one token, and its positions are counted among those it chose.
// Compressed attention is a kind of that.
//
// An 8-bit cache is expanded to halves in the registers, on its way into the tensor cores.

#include "kv_cache.cuh"

constexpr int PIECE = 128, BAND = 16, WARPS = 8;
// A head is worked on in slices of this many dimensions, which is what the registers hold.
constexpr int SLICE = 256;
// A warp's fragments: 2 of keys for the scores, and 4 of a slice's dimensions for the result.
constexpr int KEY_FRAGMENTS = PIECE / 8 / WARPS, VALUE_FRAGMENTS = SLICE / 8 / WARPS;

// Each kind of attention is a kernel of its own, so that the usual one stays lean.
template <class CacheType, int KEY_SIZE, bool IS_LATENT, bool IS_SPARSE, int TILE_BANDS = 1> struct Kind {
    using Storage = CacheType;
    static constexpr int LARGEST_KEY = KEY_SIZE, VALUE_SLICES = KEY_SIZE / SLICE, BANDS = TILE_BANDS, QUERIES = BANDS * BAND;
    static constexpr bool LATENT = IS_LATENT, SPARSE = IS_SPARSE, Q8 = Storage::IS_Q8;

    // The dimension in one column of one of this warp's fragments of values.
    static DEVICE int dimension(int slice, int fragment, int column) {
        if constexpr (LATENT || Q8) return slice * SLICE + (warp() * 8 + column) * VALUE_FRAGMENTS + fragment;
        else return slice * SLICE + (fragment * WARPS + warp()) * 8 + column;
    }
};

// A warp for each token and key head.
extern "C" __global__ void __launch_bounds__(32) append_kv(const Attend job) {
    await_inputs();
    const Span& span = span_of(job.spans, blockIdx.x);
    if (job.is_q8) append_token(job, Q8Cache(job, span.sequence, blockIdx.y), span, blockIdx.x, blockIdx.y);
    else append_token(job, Cache(job, span.sequence, blockIdx.y), span, blockIdx.x, blockIdx.y);
}

// A softmax over some positions: the largest score, and the sum of the weights relative to it.
struct alignas(8) Partial { float largest, sum; };

// The softmax of a query before it has seen any position.
DEVICE Partial initial_softmax(const Attend& job, size_t index) {
    return job.sinks ? Partial{__ldg(job.sinks + index % job.query_heads), 1.0f} : Partial{NEGATIVE_INFINITY, 0.0f};
}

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
template <class K> struct Tile {
    static constexpr int QUERIES = K::QUERIES;
    Span span;
    // The heads in a group, and the places that each token takes.
    int group, stride;
    int first, count;
    // The pieces that any of them sees, and the end of the last.
    int first_piece, pieces, last_end;

    Tile() = default;

    DEVICE Tile(const Attend& job) : group(job.query_heads / job.kv_heads), first(blockIdx.x * QUERIES) {
        stride = K::SPARSE ? (group + QUERIES - 1) & ~(QUERIES - 1) : group;
        for (const Span* next = job.spans;; next++) {
            span = *next;
            count = span.tokens * stride - first;
            if (count > 0) break;
            first -= (span.tokens * stride + QUERIES - 1) & ~(QUERIES - 1);
        }
        count = min(K::SPARSE ? group - first % stride : count, QUERIES);
        last_end = end(job, count - 1), first_piece = max(end(job, 0) - job.window, 0) / PIECE;
        pieces = (last_end - 1) / PIECE + 1 - first_piece;
    }

    DEVICE int token(int query) const { return span.first + (first + query) / stride; }
    DEVICE int position(int query) const { return span.position + (first + query) / stride; }
    // One past the last position that a query sees.
    DEVICE int end(const Attend& job, int query) const {
        int all = position(query) + 1;
        if (K::LATENT && K::SPARSE && job.entries) return min(all, job.recent) + min(all / job.ratio, job.top_blocks);
        return K::SPARSE ? min(all, job.top_blocks * BLOCK_POSITIONS + all % BLOCK_POSITIONS) : all;
    }
    // Its place among all the batch's query heads.
    DEVICE size_t index(const Attend& job, int query) const {
        return (size_t)token(query) * job.query_heads + blockIdx.y * group + (first + query) % stride;
    }
};

// Zeroes all but `count` halves. An earlier sequence may have left a NaN there, which no weight of 0 would hide.
DEVICE uint4 first_halves(uint4 words, int count) {
    auto mask = [&](int word) { return count > 2 * word + 1 ? ~0u : count > 2 * word ? 0xffffu : 0u; };
    return {words.x & mask(0), words.y & mask(1), words.z & mask(2), words.w & mask(3)};
}

// Eight codes of a `Q8Cache`, each times its own scale. Under a byte of 0x64, a byte is the half 1024 + itself.
DEVICE uint4 expand(uint2 codes, uint4 scales) {
    auto pair = [](uint32_t four, uint32_t selectors, uint32_t two_scales) {
        return scaled_differences(permute(four, 0x64, selectors), (0x6400 + Q8_ZERO) * 0x10001, two_scales);
    };
    return {pair(codes.x, 0x4140, scales.x), pair(codes.x, 0x4342, scales.y), pair(codes.y, 0x4140, scales.z), pair(codes.y, 0x4342, scales.w)};
}

// A lane's part of some keys or values, as it was loaded. `at` gives its 8 of one step's 32 halves in fragment `n`.
template <int N, int STEPS> struct LoadedHalves {
    uint4 halves[N][STEPS];

    DEVICE uint4 at(int n, int step) const { return halves[n][step]; }
};

struct LoadedQ8Keys {
    uint2 codes[KEY_FRAGMENTS][SLICE / 32];
    uint32_t scales[KEY_FRAGMENTS][SLICE / 32];

    DEVICE uint4 at(int n, int step) const {
        uint32_t twice = scales[n][step] * 0x10001;
        return expand(codes[n][step], {twice, twice, twice, twice});
    }
};

struct LoadedQ8Values {
    // A step has two runs of four positions, and each run a word of codes for each fragment.
    uint4 codes[PIECE / 32][2];
    uint2 scales[PIECE / 32][2];
    // The piece's filled positions, from the lane's first on.
    int filled;

    DEVICE uint4 at(int n, int step) const {
        uint2 low = scales[step][0], high = scales[step][1];
        return expand({word_of(codes[step][0], n), word_of(codes[step][1], n)}, first_halves({low.x, low.y, high.x, high.y}, filled - 32 * step));
    }
};

// One piece of the positions that a tile sees, of which the first `filled` may be visible.
template <class K> struct Piece {
    const Attend& job;
    const typename K::Storage& cache;
    int token, position, start, filled;

    // Where the cache has the piece's position number `at`.
    DEVICE size_t slot(int at) const {
        if constexpr (K::SPARSE) {
            const int* blocks = job.blocks + (size_t)token * (job.top_blocks + 1);
            unsigned block = __ldg(blocks + min((start + at) / BLOCK_POSITIONS, job.top_blocks));
            return min(block, job.capacity / BLOCK_POSITIONS - 1u) * BLOCK_POSITIONS + at % BLOCK_POSITIONS;
        } else {
            return start % job.capacity + at;
        }
    }

    DEVICE const uint16_t* key(int at) const {
        if (K::LATENT && K::SPARSE && job.entries) return recent_key_or_entry(start + min(at, filled - 1));
        return cache.keys + slot(at) * job.heads.padded_size();
    }

    DEVICE const uint16_t* recent_key_or_entry(int index) const {
        int entry = index - min(position + 1, job.recent);
        if (entry < 0) return cache.keys + (size_t)((position + 1 + entry) % job.capacity) * job.heads.size;
        if (job.blocks) entry = min((unsigned)__ldg(job.blocks + (size_t)token * (job.top_blocks + 1) + entry), job.entry_capacity - 1u);
        return cache.entries + (size_t)entry * job.heads.size;
    }

    // Loads this lane's part of the warp's keys, in the slice that starts at dimension `first`.
    DEVICE auto load_keys(int first_key, int first) const {
        int size = job.heads.padded_size();
        if constexpr (K::Q8) {
            LoadedQ8Keys b;
#pragma unroll
            for (int n = 0; n < KEY_FRAGMENTS; n++) {
                size_t own = slot(first_key + 8 * n + lane() / 4);
                const uint2* codes = (const uint2*)cache.key(job, own, first) + lane() % 4;
                const uint16_t* scale = cache.key_scale(job, own, first);
#pragma unroll
                for (int step = 0; step < SLICE / 32; step++, scale += job.capacity) {
                    b.codes[n][step] = first + 32 * step < size ? codes[4 * step] : uint2{};
                    b.scales[n][step] = first + 32 * step < size ? *scale : 0;
                }
            }
            return b;
        } else {
            LoadedHalves<KEY_FRAGMENTS, SLICE / 32> b;
#pragma unroll
            for (int n = 0; n < KEY_FRAGMENTS; n++) {
                const uint4* own = (const uint4*)(key(first_key + 8 * n + lane() / 4) + first) + lane() % 4;
#pragma unroll
                for (int step = 0; step < SLICE / 32; step++) b.halves[n][step] = first + 32 * step < size ? own[4 * step] : uint4{};
            }
            return b;
        }
    }

    // Loads this lane's part of a slice of the values: 8 of each 32 positions, in 4 dimensions.
    DEVICE auto load_values(int slice) const {
        if constexpr (K::Q8) return load_q8_values(K::dimension(slice, 0, lane() / 4));
        else return load_half_values(slice);
    }

    DEVICE LoadedQ8Values load_q8_values(int dimension) const {
        LoadedQ8Values b;
        b.filled = filled - lane() % 4 * 8;
#pragma unroll
        for (int run = 0; run < PIECE / 16; run++) {
            int step = run / 2;
            size_t first = slot(32 * step + lane() % 4 * 8 + run % 2 * BLOCK_POSITIONS);
            bool is_needed = dimension < job.value_size && 32 * step < filled;
            b.codes[step][run % 2] = is_needed ? *(const uint4*)cache.value(job, first, dimension) : uint4{};
            b.scales[step][run % 2] = is_needed ? *(const uint2*)cache.value_scale(job, first, dimension) : uint2{};
        }
        return b;
    }

    DEVICE auto load_half_values(int slice) const {
        LoadedHalves<VALUE_FRAGMENTS, PIECE / 32> loaded;
        auto& b = loaded.halves;
#pragma unroll
        for (int step = 0; step < PIECE / 32; step++) {
            int first = 32 * step + lane() % 4 * 8;
            auto dimension = [&](int n) { return K::dimension(slice, n, lane() / 4); };
            auto is_needed = [&](int n) { return dimension(n) < job.value_size && 32 * step < filled; };
            // In a latent cache the lane's dimensions are neighbours, so it transposes them by itself.
            uint2 rows[8] = {};
            if (K::LATENT && is_needed(0)) {
#pragma unroll
                for (int i = 0; i < 8; i++) rows[i] = *(const uint2*)(key(first + i) + job.heads.size - job.value_size + dimension(0));
            }
#pragma unroll
            for (int n = 0; n < VALUE_FRAGMENTS; n++) {
                if constexpr (K::LATENT) b[n][step] = column_of(rows, n);
                else b[n][step] = is_needed(n) ? eight_values(first, dimension(n)) : uint4{};
                b[n][step] = first_halves(b[n][step], filled - first);
            }
        }
        return loaded;
    }

    // One dimension of the values at eight positions.
    DEVICE uint4 eight_values(int first, int dimension) const {
        auto from = [&](int at) { return cache.value(job, slot(at), dimension); };
        if constexpr (K::SPARSE) {
            uint2 low = *(const uint2*)from(first), high = *(const uint2*)from(first + BLOCK_POSITIONS);
            return {low.x, low.y, high.x, high.y};
        } else {
            return *(const uint4*)from(first);
        }
    }

    // Half number `column` of each of eight rows of four.
    static DEVICE uint4 column_of(const uint2 (&rows)[8], int column) {
        auto word = [&](int row) { return column < 2 ? rows[row].x : rows[row].y; };
        auto pair = [&](int row) { return permute(word(row), word(row + 1), column % 2 ? 0x7632 : 0x5410); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};

// The rows' padding spreads each access over all banks.
template <class K> struct Shared {
    alignas(16) uint16_t queries[K::QUERIES][K::LARGEST_KEY + 32];
    alignas(16) uint16_t weights[K::QUERIES][PIECE + 32];
    alignas(16) float scores[K::QUERIES][PIECE + 8];
    Partial pieces[K::QUERIES];
    // In registers, this would make `attend` spill.
    Tile<K> tile;
};

extern __shared__ uint4 tall_tile[];

// A tall tile needs more than a kernel may declare.
template <class K> DEVICE Shared<K>& shared_memory() {
    if constexpr (K::BANDS > 1) {
        return *(Shared<K>*)tall_tile;
    } else {
        __shared__ Shared<K> shared;
        return shared;
    }
}

// c[n] += a b[n], for a band of `a` from column `first` on, where a lane has 8 of each 32 halves. The order
// within the 32 is not the instruction's own, but it is the same on both sides.
template <int STEPS, int STRIDE, int N, class Loaded>
DEVICE void multiply(FragmentC<float> (&c)[N], const uint16_t (*a)[STRIDE], int first, const Loaded& b, int steps) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if (step >= steps) break;
        uint4 upper = *(const uint4*)&a[fragment_row(0)][first + 32 * step + lane() % 4 * 8];
        uint4 lower = *(const uint4*)&a[fragment_row(1)][first + 32 * step + lane() % 4 * 8];
#pragma unroll
        for (int n = 0; n < N; n++) {
            uint4 halves = b.at(n, step);
            mma_halves(c[n], {upper.x, lower.x}, {upper.y, lower.y}, halves.x, halves.y);
            mma_halves(c[n], {upper.z, lower.z}, {upper.w, lower.w}, halves.z, halves.w);
        }
    }
}

template <class K> DEVICE void score_piece(const Attend& job, Shared<K>& shared, const Piece<K>& piece) {
    int size = job.heads.padded_size(), first_key = warp() * KEY_FRAGMENTS * 8;
    if (first_key >= piece.filled) return;
    FragmentC<float> c[K::BANDS][KEY_FRAGMENTS] = {};
#pragma unroll 1
    for (int first = 0; first < K::LARGEST_KEY; first += SLICE) {
        auto b = piece.load_keys(first_key, first);
#pragma unroll
        for (int band = 0; band < K::BANDS; band++) multiply<SLICE / 32>(c[band], shared.queries + band * BAND, first, b, (size - first) / 32);
    }
#pragma unroll
    for (int i = 0; i < 2 * K::BANDS * KEY_FRAGMENTS; i++) {
        int band = i / 2 / KEY_FRAGMENTS, n = i / 2 % KEY_FRAGMENTS, half = i % 2, key = first_key + 8 * n + fragment_column();
        *(float2*)&shared.scores[band * BAND + fragment_row(half)][key] = {c[band][n].at[2 * half], c[band][n].at[2 * half + 1]};
    }
}

// A warp turns one query's scores into weights. It sees the piece's positions `start` to `end`.
template <class K> DEVICE void weigh_piece(const Attend& job, Shared<K>& shared, int query, int start, int end) {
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

// A piece's weighted values, followed by its `Partial`.
DEVICE float* partial_of(const Attend& job, size_t index, int piece) {
    return job.partials + (index * job.most_pieces + piece) * (job.value_size + 4);
}

template <class K> DEVICE void merge_partials(const Attend& job, const Tile<K>& tile, int pieces) {
    int quads = job.value_size / 4;
#pragma unroll 1
    for (int task = threadIdx.x; task < tile.count * quads; task += blockDim.x) {
        size_t index = tile.index(job, task / quads);
        int dimension = task % quads * 4;
        Partial all = initial_softmax(job, index);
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
                softmax[i] = __ldcg((const float2*)(partial + job.value_size));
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
        for (int i = 0; i < 4; i++) job.write_result(index, dimension + i, total[i], all.sum);
    }
}

// Writes the tile's queries as halves. The rows that it does not fill become zeros.
template <class K> DEVICE void prepare_queries(const Attend& job, Shared<K>& shared, const Tile<K>& tile) {
#pragma unroll 1
    for (int query = warp(); query < K::QUERIES; query += WARPS) {
        uint16_t* out = shared.queries[query];
        if (query >= tile.count) {
            for (int at = lane(); at < K::LARGEST_KEY / 8; at += 32) ((uint4*)out)[at] = {};
            ((uint2*)shared.weights[query])[lane()] = {};
            continue;
        }
        job.prepare_query(tile.index(job, query), tile.token(query), tile.position(query), [&](int at, float x) { out[at] = to_finite_half(x); });
    }
}

// x is the tile, y the key head, and z shares out the pieces, unless the tiles are tall.
template <class K> DEVICE void attention(const Attend& job) {
    Shared<K>& shared = shared_memory<K>();
    await_inputs();
    Tile<K> own_tile(job);
    int blocks = K::BANDS > 1 ? 1 : min(own_tile.pieces, (int)gridDim.z);
    if (blockIdx.z >= blocks) return;

    if (K::BANDS == 1 && job.appends && warp() == WARPS - 1 && (own_tile.pieces - 1) % blocks == blockIdx.z)
        append_token(job, typename K::Storage(job, own_tile.span.sequence, blockIdx.y), own_tile.span, own_tile.span.first, blockIdx.y);
    prepare_queries(job, shared, own_tile);
    if (threadIdx.x == 0) shared.tile = own_tile;
    __syncthreads();

    const Tile<K>& tile = shared.tile;
    // A lane has two queries in each band.
    auto query_of = [](int own) { return own / 2 * BAND + fragment_row(own % 2); };
    Partial all[2 * K::BANDS];
#pragma unroll
    for (int own = 0; own < 2 * K::BANDS; own++) all[own] = initial_softmax(job, tile.index(job, query_of(own)));
    FragmentC<float> totals[K::BANDS][K::VALUE_SLICES][VALUE_FRAGMENTS] = {};
    // Calls `use` with each of this lane's results for one query and slice: its fragment, its place there, and its dimension.
    auto for_each_result = [&](int slice, int own, auto use) {
#pragma unroll
        for (int i = 0; i < 2 * VALUE_FRAGMENTS; i++) use(i / 2, own % 2 * 2 + i % 2, K::dimension(slice, i / 2, fragment_column() + i % 2));
    };
#pragma unroll 1
    for (int index = blockIdx.z; index < tile.pieces; index += blocks) {
        int start = (tile.first_piece + index) * PIECE;
        typename K::Storage cache(job, tile.span.sequence, blockIdx.y);
        Piece<K> piece = {job, cache, tile.token(0), tile.position(0), start, min(tile.last_end - start, PIECE)};
        score_piece(job, shared, piece);

        // The first values travel during the softmax.
        auto b = piece.load_values(0);
        __syncthreads();
#pragma unroll 1
        for (int query = warp(); query < tile.count; query += WARPS)
            weigh_piece(job, shared, query, tile.end(job, query) - job.window - start, tile.end(job, query) - start);
        __syncthreads();

#pragma unroll
        for (int task = 0; task < K::VALUE_SLICES * K::BANDS; task++) {
            int slice = task / K::BANDS, band = task % K::BANDS;
            if (slice > 0 && band == 0) b = piece.load_values(slice);
            FragmentC<float> mixed[VALUE_FRAGMENTS] = {};
            multiply<PIECE / 32>(mixed, shared.weights + band * BAND, 0, b, (piece.filled + 31) / 32);
#pragma unroll
            for (int own = 2 * band; own < 2 * band + 2; own++) {
                int query = query_of(own);
                if (query >= tile.count) continue;
                if (blocks == 1) {
                    // Every slice is merged by the same factors, so only the last advances the softmax.
                    Partial merged = all[own];
                    Merge merge(merged, shared.pieces[query]);
                    if (slice == K::VALUE_SLICES - 1) all[own] = merged;
                    for_each_result(slice, own, [&](int n, int at, int) { merge(totals[band][slice][n].at[at], mixed[n].at[at]); });
                    continue;
                }
                float* partial = partial_of(job, tile.index(job, query), index);
                if (slice == 0 && warp() == 0 && lane() % 4 == 0) *(Partial*)(partial + job.value_size) = shared.pieces[query];
                for_each_result(slice, own, [&](int n, int at, int dimension) {
                    if (dimension < job.value_size) partial[dimension] = mixed[n].at[at];
                });
            }
        }
    }

    if (blocks > 1) {
        if (arrives_last(job.arrivals + blockIdx.x * gridDim.y + blockIdx.y, blocks)) merge_partials(job, tile, tile.pieces);
        return;
    }
#pragma unroll
    for (int own = 0; own < 2 * K::BANDS; own++) {
        if (query_of(own) >= tile.count) continue;
        size_t index = tile.index(job, query_of(own));
#pragma unroll
        for (int slice = 0; slice < K::VALUE_SLICES; slice++)
            for_each_result(slice, own, [&](int n, int at, int dimension) {
                if (dimension < job.value_size) job.write_result(index, dimension, totals[own / 2][slice][n].at[at], all[own].sum);
            });
    }
}

#define ATTEND(NAME, BLOCKS, ...) \
    extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) NAME(const Attend job) { attention<Kind<__VA_ARGS__>>(job); }

ATTEND(attend, 2, Cache, 256, false, false)
ATTEND(attend_q8, 2, Q8Cache, 256, false, false)
ATTEND(attend_sparse, 1, Cache, 256, false, true)
ATTEND(attend_sparse_q8, 1, Q8Cache, 256, false, true)
ATTEND(attend_wide, 1, Cache, 512, false, false)
ATTEND(attend_wide_q8, 1, Q8Cache, 512, false, false)
ATTEND(attend_latent, 1, Cache, 576, true, false)
ATTEND(attend_latent_sparse, 1, Cache, 576, true, true)
// The shared memory of sm_75 is too small for these.
#if __CUDA_ARCH__ >= 800
ATTEND(attend_tall, 1, Cache, 256, false, false, 4)
ATTEND(attend_tall_q8, 1, Q8Cache, 256, false, false, 4)
ATTEND(attend_latent_tall, 1, Cache, 576, true, false, 2)
#endif
