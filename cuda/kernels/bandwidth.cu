// The ceiling that benchmarks set decode against: a kernel that only reads.

#include "ptx.cuh"

constexpr int READ_THREADS = 512, READS_IN_FLIGHT = 8;

ARGUMENTS ReadAll {
    const uint4* from;
    // It is written only if the words have certain bits, which keeps the compiler from dropping the loads.
    uint32_t* sink;
    size_t pieces;
};

extern "C" __global__ void __launch_bounds__(READ_THREADS) read_all(const ReadAll job) {
    await_inputs();
    size_t first = (size_t)blockIdx.x * READ_THREADS * READS_IN_FLIGHT + threadIdx.x;
    uint4 loaded[READS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < READS_IN_FLIGHT; i++) loaded[i] = load_once(job.from + min(first + i * READ_THREADS, job.pieces - 1));
    uint32_t bits = 0;
#pragma unroll
    for (uint4 words : loaded) bits |= words.x ^ words.y ^ words.z ^ words.w;
    if (bits == 1) *job.sink = bits;
}
