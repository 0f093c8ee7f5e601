// The plain forms of the operations that products usually fuse: RMSNorm, scaling, adding and gating.
// They share their arithmetic with the fused forms, and so have the same bits.

#include "activations.cuh"

ARGUMENTS Elementwise {
    Source source;
    // If not null, each row is first multiplied by the sigmoid of its number here.
    const float* row_gates;
    float* out;
    Effect effect;
    float scale;
    // So many rows in turn each have their own weights for the norm.
    int norm_groups, unused;
};

// A block takes one row.
extern "C" __global__ void __launch_bounds__(SOURCE_THREADS) elementwise(const Elementwise job) {
    await_inputs();
    int row = blockIdx.x, columns = job.source.columns;
    float norm_scale = job.source.scale(row);
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += SOURCE_THREADS) {
        size_t index = (size_t)row * columns + column;
        float value = job.source.values[index];
        if (job.source.norm) value = value * norm_scale * job.source.norm[row % job.norm_groups * columns + column];
        if (job.row_gates) value *= sigmoid(job.row_gates[row]);
        apply(job.effect, job.scale, value, job.out + index);
    }
}

ARGUMENTS Map {
    const float* values;
    // One number to multiply by. If it is null, the values are soft-capped instead.
    const float* factor;
    float* out;
    size_t len;
    float cap;
    int unused;
};

// A thread for each value.
extern "C" __global__ void __launch_bounds__(256) map(const Map job) {
    await_inputs();
    size_t index = (size_t)blockIdx.x * 256 + threadIdx.x;
    if (index >= job.len) return;
    float value = job.values[index];
    // tanh(x) is 2 sigmoid(2x) - 1.
    job.out[index] = job.factor ? value * *job.factor : fmaf(sigmoid(value * (2.0f / job.cap)), 2.0f * job.cap, -job.cap);
}

ARGUMENTS CopyRows {
    const uint32_t* from;
    uint32_t* to;
    int rows, columns;
};

// A thread copies one column from the top down, so rows may move up within one buffer.
extern "C" __global__ void __launch_bounds__(128) copy_rows(const CopyRows job) {
    await_inputs();
    int column = blockIdx.x * 128 + threadIdx.x;
    if (column >= job.columns) return;
#pragma unroll 1
    for (size_t row = 0; row < job.rows; row++) job.to[row * job.columns + column] = job.from[row * job.columns + column];
}

ARGUMENTS LayerNorm {
    const float* values;
    const float* weights;
    const float* biases;
    float* out;
    float epsilon;
    int columns;
};

// A warp for each row.
extern "C" __global__ void __launch_bounds__(32) layer_norm(const LayerNorm job) {
    await_inputs();
    size_t start = (size_t)blockIdx.x * job.columns;
    const float* row = job.values + start;
    float sum = 0.0f, squares = 0.0f;
    for (int at = lane(); at < job.columns; at += 32) sum += row[at];
    float mean = sum_lanes(sum) / job.columns;
    for (int at = lane(); at < job.columns; at += 32) squares = fmaf(row[at] - mean, row[at] - mean, squares);
    float scale = inverse_rms(sum_lanes(squares), job.columns, job.epsilon);
    for (int at = lane(); at < job.columns; at += 32) job.out[start + at] = (row[at] - mean) * scale * job.weights[at] + job.biases[at];
}
