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
    // For every 32 codes. The scales of a large encoding are all the same.
    float scales[8];
    uint4 sums;
};

// Rows of floats, and the weights of the norm that they are to pass through, if any.
struct Source {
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

// A warp encodes a chunk, with one scale for every `LANES` lanes.
template <int LANES> DEVICE void encode_chunk(const Eight& x, Encoded& out) {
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
    sum = sum_lanes<4>(sum);
    ((uint2*)out.runs)[lane()] = {words[0], words[1]};
    if (lane() % 4 == 0) {
        out.scales[lane() / 4] = largest / 127.0f;
        ((int16_t*)&out.sums)[lane() / 4] = sum;
    }
}
