// What matmul.cu shares with its variants: all but the way in which weights and tokens arrive.
#pragma once

#include "fragments.cuh"
#include "routing.cuh"

constexpr int BLOCK_TOKENS = 64, MOST_WARPS = 8;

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

    Share() = default;

    DEVICE Share(const Matmul& job) : weights(job.weights), picks(nullptr), tokens(job.tokens), sharing(1) {
        if (!job.counts) return;
        int expert = blockIdx.z, slot = job.experts.slot(expert);
        weights += max(slot, 0) * job.experts.slot_bytes;
        picks = job.picks + (size_t)expert * job.tokens;
        tokens = slot < 0 ? 0 : job.counts[expert];
        sharing = job.experts.sharing;
    }

    DEVICE int output_row(int token) const { return picks ? __ldg(picks + token) : token; }
    DEVICE int input_row(int token) const { return picks ? __ldg(picks + token) / sharing : token; }
};

// The same in shared memory. In registers it would make some of the kernels spill. The whole block calls this.
DEVICE const Share& block_share(const Matmul& job) {
    __shared__ Share share;
    if (threadIdx.x == 0) share = Share(job);
    __syncthreads();
    return share;
}

// The tokens that a block takes at a time. The last is repeated up to a multiple of 8.
struct TokenBlock {
    const int* input_rows;
    int padded;

    // Starts to copy one chunk of each.
    DEVICE void stage(const Matmul& job, int chunk, Encoded* to) const {
        const Encoded* input = (const Encoded*)job.input + chunk;
#pragma unroll 1
        for (int index = threadIdx.x; index < padded * ENCODED_PIECES; index += blockDim.x) {
            const Encoded* from = input + (size_t)input_rows[index / ENCODED_PIECES] * chunks_in(job.columns);
            start_copy((uint4*)to + index, (const uint4*)from + index % ENCODED_PIECES);
        }
    }
};

// A warp's outputs: a fragment for every eight tokens.
using Totals = FragmentC<float>[BLOCK_TOKENS / 8];
// A block's. The padding spreads a fragment over all banks.
using Results = float[BLOCK_TOKENS][MOST_WARPS * WARP_ROWS + 4];

template <class Factors> DEVICE void add_chunk(const Fragments<Factors>& weights, const Encoded* staged, int tokens, Totals& totals) {
#pragma unroll
    for (int eighth = 0; eighth < BLOCK_TOKENS / 8; eighth++) {
        // These two mean the same. Each is the one with which its kernels spill no register.
        if (8 * eighth >= tokens && !Factors::LARGE) break;
        if (8 * eighth >= tokens) continue;
        auto token_at = [&](int token) -> const Encoded& { return staged[8 * eighth + token]; };
        multiply_chunk(weights, token_at, [&](int span, int i, float product) {
            float scale = token_at(fragment_column() + i % 2).scales[scale_index<Factors>(span)];
            totals[eighth].at[i] = fmaf(product, scale, totals[eighth].at[i]);
        });
    }
}

// A whole kernel, but for `multiply(weights, tokens, totals)`, which has `results` to itself while it runs.
// Tokens run along x, so that the blocks that read the same weights run together.
template <class Multiply> DEVICE void for_each_token_block(const Matmul& job, Results& results, Multiply multiply) {
    __shared__ int input_rows[BLOCK_TOKENS];
    await_inputs();
    const Share& share = block_share(job);
    if (blockIdx.x * BLOCK_TOKENS >= share.tokens) return;
    job.grid.start();
#pragma unroll 1
    for (int first = blockIdx.x * BLOCK_TOKENS; first < share.tokens; first += gridDim.x * BLOCK_TOKENS) {
        int tokens = min(share.tokens - first, BLOCK_TOKENS), padded = (tokens + 7) & ~7;
        if (threadIdx.x < padded) input_rows[threadIdx.x] = share.input_row(first + min((int)threadIdx.x, tokens - 1));
        __syncthreads();
        Totals totals = {};
        multiply(share.weights, TokenBlock{input_rows, padded}, totals);

        // Through shared memory, so that neighbouring lanes write neighbouring rows.
        __syncthreads();
#pragma unroll
        for (int index = 0; index < BLOCK_TOKENS / 2; index++) {
            int token = index / 4 * 8 + fragment_column() + index % 2;
            results[token][warp() * WARP_ROWS + fragment_row(index / 2 % 2)] = totals[index / 4].at[index % 4];
        }
        __syncthreads();
        int block_rows = blockDim.x / 2, within = threadIdx.x % block_rows, row = blockIdx.y * block_rows + within;
        if (row >= job.rows) continue;
#pragma unroll 1
        for (int token = threadIdx.x / block_rows; token < tokens; token += 2)
            job.write(share.output_row(first + token), row, results[token][within]);
    }
}
