// Prepares a batch for matmul.cu.

#include "activations.cuh"

// Each output may be null.
ARGUMENTS Encode {
    Source source;
    Encoded* small;
    Encoded* large;
    float* floats;
};

// A block for each row.
extern "C" __global__ void __launch_bounds__(SOURCE_THREADS) encode(const Encode job) {
    await_inputs();
    int row = blockIdx.x, columns = job.source.columns, chunks = chunks_in(columns);
    float scale = job.source.scale(row);
    for (int chunk = warp(); chunk < chunks; chunk += SOURCE_WARPS) {
        int column = chunk * CHUNK + 8 * lane();
        Eight x = column < columns ? job.source.load(row, column, scale) : Eight{};
        if (job.small) encode_chunk<4>(x, column >= columns, job.small[(size_t)row * chunks + chunk]);
        if (job.large) encode_chunk<32>(x, false, job.large[(size_t)row * chunks + chunk]);
        if (job.floats && column < columns) {
            float4* out = (float4*)(job.floats + (size_t)row * columns + column);
            out[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
            out[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
        }
    }
}
