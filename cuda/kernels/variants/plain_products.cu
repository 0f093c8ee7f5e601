// The plain form of every product, with the bits of the fast ones: nothing is staged, split or
// on the tensor cores. x shares out the rows, y the tokens, and z is the expert.

#include "../matmul.cuh"
#include "../matvec.cuh"

constexpr int PLAIN_ROWS = 32;

// A thread for each output.
extern "C" __global__ void __launch_bounds__(PLAIN_ROWS) plain_matmul(const Matmul job) {
    await_inputs();
    // With a `Share` in registers, nvcc 12.1 drops the expert's offset from the weights' addresses.
    const Share& share = block_share(job);
    int row = blockIdx.x * PLAIN_ROWS + threadIdx.x, chunks = chunks_in(job.columns);
    if (row >= job.rows) return;
    const uint8_t* tile = share.weights + (size_t)(row / TILE_ROWS) * chunks * job.chunk_bytes;
#pragma unroll 1
    for (int token = blockIdx.y; token < share.tokens; token += gridDim.y) {
        const Encoded* x = (const Encoded*)job.input + (size_t)share.input_row(token) * chunks;
        float total = 0.0f;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++)
            with_layout(job.format, [&](auto layout) {
                using Factors = FactorsOf<decltype(layout)>;
                ChunkRow<decltype(layout)> weights;
                weights.load(tile + chunk * job.chunk_bytes, row % TILE_ROWS, *(const Grid*)job.grid.from);
                float products[Factors::SPANS];
                weights.multiply(x[chunk], products);
#pragma unroll
                for (int span = 0; span < Factors::SPANS; span++) total = fmaf(products[span], x[chunk].scales[scale_index<Factors>(span)], total);
            });
        job.write(share.output_row(token), row, total);
    }
}

// A warp for each output, since the order of a sum of floats is that of a warp's lanes.
extern "C" __global__ void __launch_bounds__(32) plain_matmul_floats(const Matmul job) {
    await_inputs();
    Share share(job);
    size_t row = blockIdx.x;
#pragma unroll 1
    for (int token = blockIdx.y; token < share.tokens; token += gridDim.y) {
        const float* x = (const float*)job.input + (size_t)share.input_row(token) * job.columns;
        float sum = 0.0f;
#pragma unroll 1
        for (int column = 8 * lane(); column < job.columns; column += CHUNK)
            with_float_layout(job.format, [&](auto layout) { sum = layout.load(share.weights, row * job.columns + column).dot(Eight::load(x + column), sum); });
        sum = sum_lanes(sum);
        if (lane() == 0) job.write(share.output_row(token), row, sum);
    }
}
