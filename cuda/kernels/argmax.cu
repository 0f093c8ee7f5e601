// Greedy sampling.

#include "math.cuh"
#include "warp.cuh"

ARGUMENTS Argmax {
    const float* values;
    // For each row, the first index of its largest value, or all ones if a value is not finite.
    uint32_t* out;
    int len, unused;
};

// A block for each row.
extern "C" __global__ void __launch_bounds__(1024) argmax(const Argmax job) {
    __shared__ unsigned long long warps_best[32];
    await_inputs();
    const float* values = job.values + (size_t)blockIdx.x * job.len;
    unsigned long long best = 0;
    bool damaged = false;
#pragma unroll 8
    for (int index = threadIdx.x; index < job.len; index += 1024) {
        float value = __ldg(values + index);
        damaged |= !isfinite(value);
        best = max(best, (unsigned long long)sort_key(value) << 32 | ~(uint32_t)index);
    }
    best = max_lanes(best);
    if (lane() == 0) warps_best[warp()] = best;
    damaged = __syncthreads_or(damaged);
    best = max_lanes(warps_best[lane()]);
    if (threadIdx.x == 0) job.out[blockIdx.x] = damaged ? ~0u : ~(uint32_t)best;
}
