// The operations that cut each row into groups: moving columns, and mixing residual streams.
// Unless a kernel says otherwise, x is the row, and y and the thread are a column of the output.

#include "heads.cuh"

constexpr int GROUP_THREADS = 128;

DEVICE int own_column() { return blockIdx.y * GROUP_THREADS + threadIdx.x; }

// `len` columns, from `start` on, of rows that are `width` wide.
ARGUMENTS Columns {
    const float* values;
    int width, start, len, unused;

    DEVICE float at(size_t row, int column) const { return values[row * width + start + column]; }
};

// Each group counts as a row here.
ARGUMENTS Concat {
    Columns first, second;
    float* out;
};

extern "C" __global__ void __launch_bounds__(GROUP_THREADS) concat(const Concat job) {
    await_inputs();
    int column = own_column(), width = job.first.len + job.second.len;
    if (column >= width) return;
    job.out[(size_t)blockIdx.x * width + column] =
        column < job.first.len ? job.first.at(blockIdx.x, column) : job.second.at(blockIdx.x, column - job.first.len);
}

ARGUMENTS Rotate {
    Heads heads;
    const float* values;
    float* out;
};

// A block for each row, in x, and each head, in y. Here it is a head's last dimensions that turn.
extern "C" __global__ void __launch_bounds__(GROUP_THREADS) rotate(const Rotate job) {
    await_inputs();
    size_t start = ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * job.heads.size;
    int kept = job.heads.size - job.heads.rotated;
    auto turning = head_at(job.values + start + kept);
    for (int at = threadIdx.x; at < job.heads.size; at += GROUP_THREADS)
        job.out[start + at] = at < kept ? job.values[start + at] : job.heads.turn(turning, blockIdx.x, at - kept);
}

ARGUMENTS Streams {
    // Each row has `groups` of `width`.
    const float* streams;
    const float* other;
    const float* gates;
    float* out;
    float scale;
    int groups, width, unused;

    DEVICE size_t at(int group, int column) const { return ((size_t)blockIdx.x * groups + group) * width + column; }
};

extern "C" __global__ void __launch_bounds__(GROUP_THREADS) mean_of_streams(const Streams job) {
    await_inputs();
    int column = own_column();
    if (column >= job.width) return;
    float sum = job.streams[job.at(0, column)];
    for (int group = 1; group < job.groups; group++) sum += job.streams[job.at(group, column)];
    job.out[(size_t)blockIdx.x * job.width + column] = sum * (1.0f / job.groups);
}

// Adds `other` to each stream by its gate. With no streams, it adds to zeros.
extern "C" __global__ void __launch_bounds__(GROUP_THREADS) inject(const Streams job) {
    await_inputs();
    int column = own_column();
    if (column >= job.width) return;
    float value = job.other[(size_t)blockIdx.x * job.width + column];
    for (int group = 0; group < job.groups; group++) {
        float weight = job.scale * sigmoid(job.gates[(size_t)blockIdx.x * job.groups + group]);
        size_t at = job.at(group, column);
        job.out[at] = fmaf(value, weight, job.streams ? job.streams[at] : 0.0f);
    }
}

// A warp for each row, in x, and each group, in y.
extern "C" __global__ void __launch_bounds__(32) similarity(const Streams job) {
    await_inputs();
    float product = 0.0f;
#pragma unroll 4
    for (int column = lane(); column < job.width; column += 32)
        product = fmaf(job.streams[job.at(blockIdx.y, column)], job.other[job.at(blockIdx.y, column)], product);
    product = sum_lanes(product) / sqrtf((float)job.width);
    // The published model keeps the root's argument away from 0, where it is steepest.
    float root = sqrtf(fabsf(product) < 1e-6f ? 1e-6f : fabsf(product));
    if (lane() == 0) job.out[(size_t)blockIdx.x * job.groups + blockIdx.y] = product == 0.0f ? product : copysignf(root, product);
}
