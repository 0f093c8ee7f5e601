// A matrix times a batch, or each expert's matrix times its own tokens. Every output has the bits
// that matvec.cu gives it.
//
// Quantized weights use the int8 tensor cores. A warp takes 16 rows straight from their planes into
// A fragments, and a block shares 64 tokens' chunks through two stages of shared memory.
//
// There is a kernel for each kind of factors. Its formats differ only in how they unpack a chunk,
// and share the products with 64 tokens, which are most of the code.

#include "activations.cuh"
#include "routing.cuh"

constexpr int BLOCK_TOKENS = 64, WARP_ROWS = 16, MOST_WARPS = 8;
// In chunks.
constexpr int READ_AHEAD = 2;

ARGUMENTS Matmul {
    const uint8_t* weights;
    Affine affine;
    // Rows of `Encoded`, or of floats for float weights.
    const void* input;
    float* out;
    // If not null, the blocks with each z serve one expert: see `Group`.
    const int* counts;
    const int* picks;
    ExpertSlots experts;
    GridCopy grid;
    Format format;
    Effect effect;
    float scale;
    int rows, columns, tokens, chunk_bytes, out_width;

    DEVICE void write(int output_row, int row, float product) const {
        apply(effect, scale, affine(product, blockIdx.z, rows, row), out + (size_t)output_row * out_width + row);
    }
};

// The matrix and the tokens that this block works on.
struct Share {
    const uint8_t* weights;
    const int* picks;
    int tokens, sharing;

    DEVICE Share(const Matmul& job) : weights(job.weights), picks(nullptr), tokens(job.tokens), sharing(1) {
        if (!job.counts) return;
        int expert = blockIdx.z, slot = job.experts.slot(expert);
        weights += max(slot, 0) * job.experts.slot_bytes;
        picks = job.picks + (size_t)expert * job.tokens;
        tokens = slot < 0 ? 0 : job.counts[expert];
        sharing = job.experts.sharing;
    }

    DEVICE int output_row(int token) const { return picks ? picks[token] : token; }
    DEVICE int input_row(int token) const { return picks ? picks[token] / sharing : token; }
};

struct Staging {
    union {
        Encoded stages[2][BLOCK_TOKENS];
        // The padding spreads a fragment over all banks.
        float results[BLOCK_TOKENS][MOST_WARPS * WARP_ROWS + 4];
    };
    int input_rows[BLOCK_TOKENS];
};

// Copies one chunk of each of `tokens`, which is a multiple of 8.
DEVICE void stage_chunk(const Matmul& job, Staging& staging, int tokens, int chunk) {
    constexpr int PIECES = sizeof(Encoded) / 16;
    const Encoded* input = (const Encoded*)job.input + chunk;
#pragma unroll 1
    for (int index = threadIdx.x; index < tokens * PIECES; index += blockDim.x) {
        const Encoded* from = input + (size_t)staging.input_rows[index / PIECES] * chunks_in(job.columns);
        start_copy((uint4*)staging.stages[chunk % 2] + index, (const uint4*)from + index % PIECES);
    }
}

// A warp's 16 rows of one chunk, unpacked. Narrow codes have their scales in them, and are negated.
template <class Factors> struct Fragments {
    FragmentA a[RUNS];
    // Of the lane's upper row, and of its lower.
    Factors factors[2];
};

// What a lane needs of one tile's chunk.
template <class L> struct Packed {
    CodeWords<L> words;
    Rest<L::REST_BYTES> rest;

    DEVICE Packed(const uint8_t* chunk) {
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) words[plane] = __ldg((const uint32_t*)chunk + 32 * plane + lane());
        rest.template load<false>(chunk + L::CODE_PLANES * PLANE_BYTES, lane() / 4);
    }

    // `half` is 0 for the upper tile, and 1 for the lower.
    DEVICE void unpack(Fragments<FactorsOf<L>>& fragments, int half) const {
        auto& factors = fragments.factors[half] = L::factors(rest.words);
        if constexpr (FactorsOf<L>::NARROW) factors.d *= 1 << L::SHIFT;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            uint32_t& codes = half == 0 ? fragments.a[run].upper : fragments.a[run].lower;
            if constexpr (L::HAS_GRID) codes = L::look_up(grid_at(0), words, rest.words, run, threadIdx.x % 4);
            else if constexpr (FactorsOf<L>::NARROW) codes = L::negated_products(words, run, factors.scale(run));
            else codes = L::codes(words, run);
        }
    }
};

// Adds one chunk's products with eight tokens to `total`.
template <class Factors> DEVICE void multiply_chunk(const Fragments<Factors>& weights, const Encoded* tokens, FragmentC<float>& total) {
    constexpr int STEP_RUNS = Factors::NARROW ? 2 : Factors::GROUP_RUNS;
    const auto& a = weights.a;
    const Encoded* own = tokens + lane() % 4 * 2;
    Sums sums[2] = {own[0].sums(), own[1].sums()};
    auto fold = [&](int span, const FragmentC<int>& dots) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float product = weights.factors[i / 2].product(span, Factors::NARROW ? -dots.at[i] : dots.at[i], sums[i % 2]);
            total.at[i] = fmaf(product, own[i % 2].scales[scale_index<Factors>(span)], total.at[i]);
        }
    };
    FragmentC<int> scaled = {};
#pragma unroll
    for (int first = 0; first < RUNS; first += 4) {
        uint32_t b[4];
        load_fragments(b, &tokens[lane() % 8].runs[first + lane() / 8]);
#pragma unroll
        for (int run = first; run < first + 4; run += STEP_RUNS) {
            FragmentC<int> dots = {};
            if constexpr (STEP_RUNS == 1) mma_bytes(dots, a[run], b[run % 4]);
            else mma_bytes(Factors::NARROW ? scaled : dots, a[run], a[run + 1], b[run % 4], b[run % 4 + 1]);
            if constexpr (!Factors::LARGE) {
                fold(run / STEP_RUNS, dots);
            } else if constexpr (!Factors::NARROW) {
#pragma unroll
                for (int i = 0; i < 4; i++) scaled.at[i] += weights.factors[i / 2].scale(run / STEP_RUNS) * dots.at[i];
            }
        }
    }
    if constexpr (Factors::LARGE) fold(0, scaled);
}

template <class Factors>
DEVICE void multiply_rows(const Matmul& job, const uint8_t* weights, Staging& staging, int tokens,
                          FragmentC<float> (&totals)[BLOCK_TOKENS / 8]) {
    int chunks = chunks_in(job.columns), chunk_bytes = job.chunk_bytes, tile_bytes = chunks * chunk_bytes;
    // A warp past the end repeats the last tile, since it must still reach the barriers.
    int tile = 2 * (blockIdx.y * (blockDim.x / 32) + warp()), last_tile = (job.rows - 1) / TILE_ROWS;
    const uint8_t* upper = weights + (size_t)min(tile, last_tile) * tile_bytes;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++, upper += chunk_bytes) {
        const uint8_t* lower = upper + (tile < last_tile ? tile_bytes : 0);
        if (chunk + READ_AHEAD < chunks) {
            prefetch(upper, READ_AHEAD * chunk_bytes, (READ_AHEAD + 1) * chunk_bytes);
            prefetch(lower, READ_AHEAD * chunk_bytes, (READ_AHEAD + 1) * chunk_bytes);
        }
        Fragments<Factors> fragments;
        with_layout<Factors>(job.format, [&](auto layout) {
            Packed<decltype(layout)> packed[2] = {upper, lower};
            // After this barrier the grid and one stage are full, and nobody reads the other any more.
            finish_copies();
            __syncthreads();
            if (chunk + 1 < chunks) stage_chunk(job, staging, tokens, chunk + 1);
            packed[0].unpack(fragments, 0);
            packed[1].unpack(fragments, 1);
        });
#pragma unroll
        for (int eighth = 0; eighth < BLOCK_TOKENS / 8; eighth++)
            if (8 * eighth < tokens) multiply_chunk(fragments, staging.stages[chunk % 2] + 8 * eighth, totals[eighth]);
    }
}

// Tokens run along x, so that the blocks that read the same weights run together.
template <class Factors> DEVICE void matmul(const Matmul& job) {
    __shared__ Staging staging;
    Share share(job);
    if (blockIdx.x * BLOCK_TOKENS >= share.tokens) return;
    job.grid.start();
#pragma unroll 1
    for (int first = blockIdx.x * BLOCK_TOKENS; first < share.tokens; first += gridDim.x * BLOCK_TOKENS) {
        int tokens = min(share.tokens - first, BLOCK_TOKENS), padded = (tokens + 7) & ~7;
        if (threadIdx.x < padded) staging.input_rows[threadIdx.x] = share.input_row(first + min((int)threadIdx.x, tokens - 1));
        __syncthreads();
        stage_chunk(job, staging, padded, 0);
        FragmentC<float> totals[BLOCK_TOKENS / 8] = {};
        multiply_rows<Factors>(job, share.weights, staging, padded, totals);

        // Through shared memory, so that neighbouring lanes write neighbouring rows.
        __syncthreads();
#pragma unroll
        for (int index = 0; index < BLOCK_TOKENS / 2; index++) {
            int token = index / 4 * 8 + lane() % 4 * 2 + index % 2, row = lane() / 4 + index / 2 % 2 * 8;
            staging.results[token][warp() * WARP_ROWS + row] = totals[index / 4].at[index % 4];
        }
        __syncthreads();
        int block_rows = blockDim.x / 2, within = threadIdx.x % block_rows, row = blockIdx.y * block_rows + within;
        if (row >= job.rows) continue;
        // Unrolling this would make `matmul_Small` spill registers on sm_80.
#pragma unroll 1
        for (int token = threadIdx.x / block_rows; token < tokens; token += 2)
            job.write(share.output_row(first + token), row, staging.results[token][within]);
    }
}

// `BLOCKS` should fit on a multiprocessor, although sm_75 has the shared memory for one only.
#define MATMUL(FACTORS, BLOCKS) \
    extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, __CUDA_ARCH__ < 800 ? 1 : BLOCKS) \
    matmul_##FACTORS(const Matmul job) { matmul<FACTORS>(job); }

MATMUL(Small, 2)
MATMUL(Large, 2)
MATMUL(LargeMins, 2)
MATMUL(LargeRuns, 2)
MATMUL(Narrow, 2)
MATMUL(NarrowMins, 2)
// Sixteen factors for each row need more registers than two blocks would leave.
MATMUL(SmallMins, 1)
MATMUL(SmallRuns, 1)

constexpr int FLOAT_ROWS = 4, FLOAT_TOKENS = 8;

// Float weights keep float activations, as on the CPU. A warp takes 4 rows and 8 tokens.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 2) matmul_floats(const Matmul job) {
    Share share(job);
    int first_row = (blockIdx.y * (blockDim.x / 32) + warp()) * FLOAT_ROWS;
    if (first_row >= job.rows) return;
#pragma unroll 1
    for (int first = blockIdx.x * FLOAT_TOKENS; first < share.tokens; first += gridDim.x * FLOAT_TOKENS) {
        int input_rows[FLOAT_TOKENS];
#pragma unroll
        for (int token = 0; token < FLOAT_TOKENS; token++) input_rows[token] = share.input_row(min(first + token, share.tokens - 1));
        float sums[FLOAT_TOKENS][FLOAT_ROWS] = {};
#pragma unroll 1
        for (int column = 8 * lane(); column < job.columns; column += CHUNK) {
            Eight weights[FLOAT_ROWS];
            with_float_layout(job.format, [&](auto layout) {
#pragma unroll
                for (int row = 0; row < FLOAT_ROWS; row++)
                    weights[row] = layout.load(share.weights, (size_t)min(first_row + row, job.rows - 1) * job.columns + column);
            });
#pragma unroll
            for (int token = 0; token < FLOAT_TOKENS; token++) {
                Eight x = Eight::load((const float*)job.input + (size_t)input_rows[token] * job.columns + column);
#pragma unroll
                for (int row = 0; row < FLOAT_ROWS; row++) sums[token][row] = weights[row].dot(x, sums[token][row]);
            }
        }
        float result = 0.0f;
#pragma unroll
        for (int index = 0; index < 32; index++) {
            float sum = sum_lanes(sums[index / FLOAT_ROWS][index % FLOAT_ROWS]);
            if (lane() == index) result = sum;
        }
        int token = first + lane() / FLOAT_ROWS, row = first_row + lane() % FLOAT_ROWS;
        if (token < share.tokens && row < job.rows) job.write(share.output_row(token), row, result);
    }
}
