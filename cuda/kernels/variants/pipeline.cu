// matmul.cu with a deeper pipeline of copies, and the same bits.
//
// The weights too arrive by `cp.async`, in up to four stages, so no warp waits for a load of its own.
// The price is shared memory: a multiprocessor holds one block, where matmul.cu has two.

#include "../matmul.cuh"

// Shared memory holds any grid, and then the stages. Each has the tokens' chunk, and then each warp's two tiles'.
ARGUMENTS Pipeline {
    Matmul matmul;
    // From 2 to 4.
    int stages, stage_pieces;

    DEVICE uint4* stage(int index) const { return shared_grids + matmul.grid.pieces + index * stage_pieces; }

    DEVICE uint4* own_weights(int index) const {
        return stage(index) + BLOCK_TOKENS * ENCODED_PIECES + warp() * 2 * (matmul.chunk_bytes / 16);
    }
};

// Every call makes one group of copies, even past the last chunk, so that the waits can count them.
DEVICE void start_stage(const Pipeline& job, const Strip& strip, const TokenBlock& tokens, int chunk, int stage) {
    if (chunk < chunks_in(job.matmul.columns)) {
        int pieces = job.matmul.chunk_bytes / 16;
        tokens.stage(job.matmul, chunk, (Encoded*)job.stage(stage));
#pragma unroll 1
        for (int piece = lane(); piece < pieces; piece += 32) {
            start_copy(job.own_weights(stage) + piece, (const uint4*)strip.upper + chunk * pieces + piece);
            start_copy(job.own_weights(stage) + pieces + piece, (const uint4*)strip.lower() + chunk * pieces + piece);
        }
    }
    close_copy_group();
}

template <class Factors> DEVICE void multiply_rows(const Pipeline& job, const uint8_t* weights, const TokenBlock& tokens, Totals& totals) {
    int chunks = chunks_in(job.matmul.columns), ahead = job.stages - 1;
    Strip strip(weights, job.matmul.rows, chunks * job.matmul.chunk_bytes, blockIdx.y * (blockDim.x / 32) + warp());
#pragma unroll 1
    for (int chunk = 0; chunk < ahead; chunk++) start_stage(job, strip, tokens, chunk, chunk);
#pragma unroll 1
    for (int chunk = 0, stage = 0, last = ahead; chunk < chunks; chunk++, last = stage, stage = stage == ahead ? 0 : stage + 1) {
        if (ahead == 3) finish_copy_groups_but<2>();
        else if (ahead == 2) finish_copy_groups_but<1>();
        else finish_copy_groups_but<0>();
        // After this barrier this chunk's stage is full, and nobody reads the last one any more.
        __syncthreads();
        start_stage(job, strip, tokens, chunk + ahead, last);
        Fragments<Factors> fragments;
        with_layout<Factors>(job.matmul.format, [&](auto layout) {
            using L = decltype(layout);
            const uint8_t* tiles = (const uint8_t*)job.own_weights(stage);
            Packed<L, STAGED>(tiles).unpack(fragments, 0, grid_at(0));
            Packed<L, STAGED>(tiles + L::CHUNK_BYTES).unpack(fragments, 1, grid_at(0));
        });
        add_chunk(fragments, (const Encoded*)job.stage(stage), tokens.padded, totals);
    }
}

static_assert(sizeof(Results) <= 2 * BLOCK_TOKENS * sizeof(Encoded));

#define PIPELINE(FACTORS) \
    extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) pipeline_##FACTORS(const Pipeline job) { \
        for_each_token_block(job.matmul, *(Results*)job.stage(0), [&](const uint8_t* weights, const TokenBlock& tokens, Totals& totals) { \
            multiply_rows<FACTORS>(job, weights, tokens, totals); \
        }); \
    }

PIPELINE(Small)
PIPELINE(SmallMins)
PIPELINE(SmallRuns)
PIPELINE(Large)
PIPELINE(LargeMins)
PIPELINE(LargeRuns)
PIPELINE(Narrow)
PIPELINE(NarrowMins)
