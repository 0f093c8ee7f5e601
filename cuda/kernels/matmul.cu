// A matrix times a batch, or each expert's matrix times its own tokens. Every output has the bits
// that matvec.cu gives it.
//
// Quantized weights use the int8 tensor cores. A warp takes 16 rows straight from their planes into
// A fragments, and a block shares 64 tokens' chunks through two stages of shared memory.

#include "activations.cuh"
#include "routing.cuh"

constexpr int BLOCK_TOKENS = 64, WARP_ROWS = 16, MOST_WARPS = 8;
// In chunks.
constexpr int READ_AHEAD = 2;

struct Matmul {
    const uint8_t* weights;
    // Rows of `Encoded`, or of floats for float weights.
    const void* input;
    float* out;
    // If not null, the blocks with each z serve one expert: see `Group`.
    const int* counts;
    const int* picks;
    Bank bank;
    Format format;
    Effect effect;
    float scale;
    int rows, columns, tokens;
};

// The matrix and the tokens that this block works on.
struct Share {
    const uint8_t* weights;
    const int* picks;
    int tokens, sharing;

    DEVICE Share(const Matmul& job) : weights(job.weights), picks(nullptr), tokens(job.tokens), sharing(1) {
        if (!job.counts) return;
        int expert = blockIdx.z, slot = job.bank.slot(expert);
        weights += max(slot, 0) * job.bank.slot_bytes;
        picks = job.picks + (size_t)expert * job.tokens;
        tokens = slot < 0 ? 0 : job.counts[expert];
        sharing = job.bank.sharing;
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

// Adds one chunk's products with eight tokens to `total`.
template <class L>
DEVICE void multiply_chunk(const FragmentA (&a)[RUNS], const Factors<L> (&factors)[2], const Encoded* tokens,
                           FragmentC<float>& total) {
    const Encoded* own = tokens + lane() % 4 * 2;
    uint4 sums[2] = {own[0].sums, own[1].sums};
    auto fold = [&](int block, const FragmentC<int>& dots) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            total.at[i] = fmaf(factors[i / 2].product(block, dots.at[i], sums[i % 2]), own[i % 2].scales[block], total.at[i]);
    };
    FragmentC<int> scaled = {};
#pragma unroll
    for (int first = 0; first < RUNS; first += 4) {
        uint32_t b[4];
        load_fragments(b, &tokens[lane() % 8].runs[first + lane() / 8]);
#pragma unroll
        for (int run = first; run < first + 4; run += L::GROUP_RUNS) {
            FragmentC<int> dots = {};
            if constexpr (L::GROUP_RUNS == 1) mma_bytes(dots, a[run], b[run % 4]);
            else mma_bytes(dots, a[run], a[run + 1], b[run % 4], b[run % 4 + 1]);
            if constexpr (L::LARGE) {
#pragma unroll
                for (int i = 0; i < 4; i++) scaled.at[i] += factors[i / 2].scale(run / L::GROUP_RUNS) * dots.at[i];
            } else {
                fold(run / 2, dots);
            }
        }
    }
    if constexpr (L::LARGE) fold(0, scaled);
}

template <class L>
DEVICE void multiply_rows(const Matmul& job, const uint8_t* weights, Staging& staging, int tokens,
                          FragmentC<float> (&totals)[BLOCK_TOKENS / 8]) {
    int chunks = chunks_in(job.columns), tile_bytes = chunks * L::CHUNK_BYTES;
    // A warp past the end repeats the last tile, since it must still reach the barriers.
    int tile = 2 * (blockIdx.y * (blockDim.x / 32) + warp()), last_tile = (job.rows - 1) / TILE_ROWS;
    const uint8_t* upper = weights + (size_t)min(tile, last_tile) * tile_bytes;
    const uint8_t* lower = weights + (size_t)min(tile + 1, last_tile) * tile_bytes;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++, upper += L::CHUNK_BYTES, lower += L::CHUNK_BYTES) {
        if (chunk + READ_AHEAD < chunks) {
            prefetch(upper, READ_AHEAD * L::CHUNK_BYTES, (READ_AHEAD + 1) * L::CHUNK_BYTES);
            prefetch(lower, READ_AHEAD * L::CHUNK_BYTES, (READ_AHEAD + 1) * L::CHUNK_BYTES);
        }
        uint32_t words[2][L::CODE_PLANES];
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) {
            words[0][plane] = __ldg((const uint32_t*)upper + 32 * plane + lane());
            words[1][plane] = __ldg((const uint32_t*)lower + 32 * plane + lane());
        }
        Factors<L> factors[2] = {{upper, lane() / 4}, {lower, lane() / 4}};
        // After this barrier one stage is full, and nobody reads the other any more.
        finish_copies();
        __syncthreads();
        if (chunk + 1 < chunks) stage_chunk(job, staging, tokens, chunk + 1);

        FragmentA a[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) a[run] = {L::codes(words[0], run), L::codes(words[1], run)};
#pragma unroll
        for (int eighth = 0; eighth < BLOCK_TOKENS / 8; eighth++)
            if (8 * eighth < tokens) multiply_chunk<L>(a, factors, staging.stages[chunk % 2] + 8 * eighth, totals[eighth]);
    }
}

// Tokens run along x, so that the blocks that read the same weights run together.
template <class L> DEVICE void matmul(const Matmul& job) {
    __shared__ Staging staging;
    Share share(job);
#pragma unroll 1
    for (int first = blockIdx.x * BLOCK_TOKENS; first < share.tokens; first += gridDim.x * BLOCK_TOKENS) {
        int tokens = min(share.tokens - first, BLOCK_TOKENS), padded = (tokens + 7) & ~7;
        if (threadIdx.x < padded) staging.input_rows[threadIdx.x] = share.input_row(first + min((int)threadIdx.x, tokens - 1));
        __syncthreads();
        stage_chunk(job, staging, padded, 0);
        FragmentC<float> totals[BLOCK_TOKENS / 8] = {};
        multiply_rows<L>(job, share.weights, staging, padded, totals);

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
#pragma unroll 2
        for (int token = threadIdx.x / block_rows; token < tokens; token += 2)
            apply(job.effect, job.scale, staging.results[token][within],
                  job.out + (size_t)share.output_row(first + token) * job.rows + row);
    }
}

// The blocks that should fit on a multiprocessor. sm_75 has the shared memory for one only, and
// sixteen factors for each row need more registers than two would leave.
constexpr int blocks_for(Format format) { return __CUDA_ARCH__ < 800 || format == Q4_1 || format == Q5_1 ? 1 : 2; }

#define MATMUL(FORMAT, ...) \
    extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, blocks_for(FORMAT)) matmul_##FORMAT(const Matmul job) { \
        matmul<Layout<FORMAT, __VA_ARGS__>>(job); \
    }
FOR_EACH_LAYOUT(MATMUL)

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
        if (token < share.tokens && row < job.rows)
            apply(job.effect, job.scale, result, job.out + (size_t)share.output_row(token) * job.rows + row);
    }
}
