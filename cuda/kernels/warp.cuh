// Cooperation between lanes, warps and blocks. Every reduction has one fixed shape.
#pragma once

#include "ptx.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Combines each run of `LANES` lanes. Every lane of a run gets the same bits.
template <int LANES = 32, class T, class Combine> DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <int LANES = 32, class T> DEVICE T sum_lanes(T value) {
    return across_lanes<LANES>(value, [](T a, T b) { return a + b; });
}

template <int LANES = 32, class T> DEVICE T max_lanes(T value) {
    return across_lanes<LANES>(value, [](T a, T b) { return max(a, b); });
}

// True in the last of `blocks` blocks to get here, which may then read what the others wrote, with
// `__ldcg`. No block waits for another. The counter starts and ends at zero.
DEVICE bool arrives_last(unsigned* counter, unsigned blocks) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return last;
}

// Asks for bytes `start` to `end`, sector by sector.
DEVICE void prefetch(const uint8_t* bytes, int start, int end) {
#pragma unroll 1
    for (int at = start + 32 * lane(); at < end; at += 32 * 32) prefetch_to_l2(bytes + at);
}

DEVICE uint32_t word_of(uint4 words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Consecutive tokens of one sequence.
struct Span { int first, tokens, position, sequence; };
