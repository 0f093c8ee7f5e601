// The norm, and rounding activations to bytes. Decode does both inside its products and a batch in
// a kernel of its own, with this code and this many threads, so they get the same bits.
#pragma once

#include "formats.cuh"
#include "math.cuh"

// With more, a thread of matvec.cu would have too few registers for a row of Q8_0.
constexpr int SOURCE_THREADS = 384, SOURCE_WARPS = SOURCE_THREADS / 32;

// 256 activations. Its size is an odd multiple of 16, so that neighbours share no bank.
struct alignas(16) Encoded {
    uint4 runs[RUNS];
    union {
        // For every 32 codes. A large encoding has only the first.
        float scales[8];
        struct {
            float unused[4];
            uint4 first_sums;
        } large;
    };
    uint4 pair_sums;

    DEVICE Sums sums() const { return {pair_sums, large.first_sums}; }
};

// It is copied in pieces of 16 bytes.
constexpr int ENCODED_PIECES = sizeof(Encoded) / 16;

// Rows of floats, and the weights of the norm that they are to pass through, if any.
ARGUMENTS Source {
    const float* values;
    const float* norm;
    float epsilon;
    int columns;

    // The norm's factor for one row. The whole block calls it.
    DEVICE float scale(int row) const {
        __shared__ float squares[SOURCE_WARPS];
        if (!norm) return 1.0f;
        float sum = 0.0f;
#pragma unroll 2
        for (int column = 8 * threadIdx.x; column < columns; column += 8 * SOURCE_THREADS) {
            Eight x = Eight::load(values + (size_t)row * columns + column);
            sum = x.dot(x, sum);
        }
        sum = sum_lanes(sum);
        if (lane() == 0) squares[warp()] = sum;
        __syncthreads();
        sum = sum_lanes(lane() < SOURCE_WARPS ? squares[lane()] : 0.0f);
        __syncthreads();
        return inverse_rms(sum, columns, epsilon);
    }

    DEVICE Eight load(int row, int column, float scale) const {
        Eight x = Eight::load(values + (size_t)row * columns + column);
        if (norm) {
            Eight weights = Eight::load(norm + column);
#pragma unroll
            for (int i = 0; i < 8; i++) x.at[i] = x.at[i] * scale * weights.at[i];
        }
        return x;
    }
};

// A warp encodes a chunk, with one scale for every `LANES` lanes. A lane past the row's end has `padding`.
template <int LANES> DEVICE void encode_chunk(const Eight& x, bool padding, Encoded& out) {
    // Compared as integers, a NaN is the largest: it reaches the scale, and so the output.
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) bits = max(bits, __float_as_uint(x.at[i]) & 0x7fffffff);
    float largest = __uint_as_float(max_lanes<LANES>(bits));
    float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
    uint32_t words[2] = {};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int code = __float2int_rn(x.at[i] * inverse);
        words[i / 4] |= (uint32_t)(code & 255) << (i % 4 * 8);
        sum += code;
    }
    int run_sum = sum_lanes<2>(sum), pair_sum = run_sum + __shfl_xor_sync(ALL_LANES, run_sum, 2);
    ((uint2*)out.runs)[lane()] = {words[0], words[1]};
    // Padding then adds -0 to a total, which leaves even a total of -0 as it is.
    if (lane() % LANES == 0) out.scales[lane() / 4] = padding ? -0.0f : largest / 127.0f;
    if (lane() % 4 == 0) {
        ((int16_t*)&out.pair_sums)[lane() / 4] = pair_sum;
        if constexpr (LANES == 32) ((int16_t*)&out.large.first_sums)[lane() / 4] = run_sum;
    }
}
