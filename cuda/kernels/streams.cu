// Manifold-constrained hyper-connections (mHC): the weights that mix four residual streams, and the mixing.
//
// A token's weights are four to collapse the streams, four to add a block's output to them, and a
// matrix from each old stream to each new one. The head has only the first four.

#include "math.cuh"
#include "warp.cuh"

constexpr int STREAMS = 4, REMIX_THREADS = 128;

ARGUMENTS StreamWeights {
    const float* logits;
    // A scale for each of the three kinds of weight, and a bias for each weight.
    const float* scales;
    const float* biases;
    float* out;
    float epsilon;
    int width, iterations, unused;
};

// A warp for each token. Each of its halves holds the whole matrix, one number in each lane.
extern "C" __global__ void __launch_bounds__(32) stream_weights(const StreamWeights job) {
    await_inputs();
    size_t start = (size_t)blockIdx.x * job.width;
    auto logit = [&](int at) { return job.logits[start + at] * job.scales[min(at / STREAMS, 2)] + job.biases[at]; };
    if (lane() < min(job.width, 2 * STREAMS)) {
        float gate = sigmoid(logit(lane()));
        job.out[start + lane()] = lane() < STREAMS ? gate + job.epsilon : 2.0f * gate;
    }
    if (job.width == STREAMS) return;

    int at = 2 * STREAMS + lane() % (STREAMS * STREAMS);
    float cell = logit(at);
    cell = exponential(cell - max_lanes<STREAMS>(cell));
    cell = cell / sum_lanes<STREAMS>(cell) + job.epsilon;
    // Sinkhorn's iteration makes the rows and the columns sum to 1 by turns.
#pragma unroll 1
    for (int iteration = 0; iteration < job.iterations; iteration++) {
        if (iteration > 0) cell /= sum_lanes<STREAMS>(cell) + job.epsilon;
        float pair = cell + __shfl_xor_sync(ALL_LANES, cell, STREAMS);
        cell /= pair + __shfl_xor_sync(ALL_LANES, pair, 2 * STREAMS) + job.epsilon;
    }
    if (lane() < STREAMS * STREAMS) job.out[start + at] = cell;
}

ARGUMENTS Remix {
    const float* streams;
    const float* weights;
    // A block's output. If it is null, the streams collapse into one.
    const float* block;
    float* out;
    int width, weights_width;
};

// x is the token, and y and the thread are a column.
extern "C" __global__ void __launch_bounds__(REMIX_THREADS) remix(const Remix job) {
    await_inputs();
    size_t token = blockIdx.x;
    int column = blockIdx.y * REMIX_THREADS + threadIdx.x;
    if (column >= job.width) return;
    const float* weights = job.weights + token * job.weights_width;
    auto at = [&](int stream) { return (token * STREAMS + stream) * job.width + column; };
    auto add_streams = [&](float sum, const float* first, int step) {
#pragma unroll
        for (int old = 0; old < STREAMS; old++) sum = fmaf(__ldg(job.streams + at(old)), __ldg(first + old * step), sum);
        return sum;
    };
    if (!job.block) {
        job.out[token * job.width + column] = add_streams(0.0f, weights, 1);
        return;
    }
    float value = job.block[token * job.width + column];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++)
        job.out[at(stream)] = add_streams(value * __ldg(weights + STREAMS + stream), weights + 2 * STREAMS + stream, STREAMS);
}
