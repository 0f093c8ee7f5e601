// A matrix times a batch, or each expert's matrix times its own tokens. Every output has the bits
// that matvec.cu gives it.
//
// Quantized weights use the int8 tensor cores. A warp takes 16 rows straight from their planes into
// A fragments, and a block shares 64 tokens' chunks through two stages of shared memory.
//
// There is a kernel for each kind of factors. Its formats differ only in how they unpack a chunk,
// and share the products with 64 tokens, which are most of the code.

#include "matmul.cuh"

// In chunks.
constexpr int READ_AHEAD = 2;

union Staging {
    Encoded stages[2][BLOCK_TOKENS];
    Results results;
};

template <class Factors>
DEVICE void multiply_rows(const Matmul& job, const uint8_t* weights, Staging& staging, const TokenBlock& tokens, Totals& totals) {
    int chunks = chunks_in(job.columns), chunk_bytes = job.chunk_bytes;
    tokens.stage(job, 0, staging.stages[0]);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++) {
        // If this were kept from one chunk to the next, some of the kernels would spill registers.
        Strip strip(weights + opaque(chunk * chunk_bytes), job.rows, chunks * chunk_bytes, blockIdx.y * (blockDim.x / 32) + opaque(warp()));
        if (chunk + READ_AHEAD < chunks) strip.prefetch_chunk(READ_AHEAD, chunk_bytes);
        Fragments<Factors> fragments;
        with_layout<Factors>(job.format, [&](auto layout) {
            Packed<decltype(layout), CACHED> packed[2] = {strip.upper, strip.lower()};
            // After this barrier the grid and one stage are full, and nobody reads the other any more.
            finish_copies();
            __syncthreads();
            if (chunk + 1 < chunks) tokens.stage(job, chunk + 1, staging.stages[(chunk + 1) % 2]);
            packed[0].unpack(fragments, 0, grid_at(0));
            packed[1].unpack(fragments, 1, grid_at(0));
        });
        add_chunk(fragments, staging.stages[chunk % 2], tokens.padded, totals);
    }
}

template <class Factors> DEVICE void matmul(const Matmul& job) {
    __shared__ Staging staging;
    for_each_token_block(job, staging.results, [&](const uint8_t* weights, const TokenBlock& tokens, Totals& totals) {
        multiply_rows<Factors>(job, weights, staging, tokens, totals);
    });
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
    await_inputs();
    const Share& share = block_share(job);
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
