// F16 and BF16 matrices on the tensor cores, which round the activations to the weights' type.
//
// That gives other bits than matvec.cu's float activations do. So one token takes this kernel too,
// and a token's bits still do not depend on its batch.

#include "../matmul.cuh"

// A lane has 8 of each 32 numbers. That is not the instruction's own order, but it is the same on both sides.
constexpr int CHUNK_STEPS = CHUNK / 32;

union RoundedTokens {
    struct {
        // The padding spreads each access over all banks.
        uint4 chunks[BLOCK_TOKENS][CHUNK / 8 + 4];
        float scales[BLOCK_TOKENS];
    };
    Results results;
};

struct Halves {
    // A power of two that brings the chunk's largest number to about 2^14, since halves end at 65,504.
    static DEVICE float scale(const Eight& x) {
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) bits = max(bits, __float_as_uint(x.at[i]) & 0x7f800000);
        return __uint_as_float(max(max_lanes(bits), 15u << 23) - (14u << 23));
    }

    static DEVICE uint32_t round(float x) { return to_half(x); }
    static DEVICE void mma(FragmentC<float>& c, FragmentA a0, FragmentA a1, uint32_t b0, uint32_t b1) { mma_halves(c, a0, a1, b0, b1); }
};

// A warp for each token rounds one chunk. Past the row's end it has zeros.
template <class Type> DEVICE void round_chunk(const Matmul& job, const TokenBlock& tokens, int first_column, RoundedTokens& rounded) {
    int column = first_column + 8 * lane();
#pragma unroll 4
    for (int token = warp(); token < tokens.padded; token += blockDim.x / 32) {
        const float* row = (const float*)job.input + (size_t)tokens.input_rows[token] * job.columns;
        Eight x = column < job.columns ? Eight::load(row + column) : Eight{};
        float scale = Type::scale(x), inverse = __uint_as_float((254u << 23) - __float_as_uint(scale));
        auto pair = [&](int i) { return Type::round(x.at[i] * inverse) | Type::round(x.at[i + 1] * inverse) << 16; };
        rounded.chunks[token][lane()] = {pair(0), pair(2), pair(4), pair(6)};
        if (lane() == 0) rounded.scales[token] = scale;
    }
}

template <class Type>
DEVICE void multiply_rounded(const Matmul& job, const uint8_t* weights, const TokenBlock& tokens, RoundedTokens& rounded, Totals& totals) {
    int first_row = (blockIdx.y * (blockDim.x / 32) + warp()) * WARP_ROWS;
#pragma unroll 1
    for (int first = 0; first < job.columns; first += CHUNK) {
        // The weights travel while the tokens are rounded.
        uint4 a[2][CHUNK_STEPS];
#pragma unroll
        for (int index = 0; index < 2 * CHUNK_STEPS; index++) {
            int half = index / CHUNK_STEPS, step = index % CHUNK_STEPS, column = first + 32 * step + lane() % 4 * 8;
            size_t row = min(first_row + fragment_row(half), job.rows - 1);
            a[half][step] = column < job.columns ? __ldg((const uint4*)(weights + 2 * (row * job.columns + column))) : uint4{};
        }
        __syncthreads();
        round_chunk<Type>(job, tokens, first, rounded);
        __syncthreads();
#pragma unroll
        for (int eighth = 0; eighth < BLOCK_TOKENS / 8; eighth++) {
            if (8 * eighth >= tokens.padded) continue;
            FragmentC<float> sums = {};
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++) {
                uint4 upper = a[0][step], lower = a[1][step], b = rounded.chunks[8 * eighth + lane() / 4][4 * step + lane() % 4];
                Type::mma(sums, FragmentA{upper.x, lower.x}, FragmentA{upper.y, lower.y}, b.x, b.y);
                Type::mma(sums, FragmentA{upper.z, lower.z}, FragmentA{upper.w, lower.w}, b.z, b.w);
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                totals[eighth].at[i] = fmaf(sums.at[i], rounded.scales[8 * eighth + fragment_column() + i % 2], totals[eighth].at[i]);
        }
    }
}

template <class Type> DEVICE void matmul_rounded(const Matmul& job) {
    __shared__ RoundedTokens rounded;
    for_each_token_block(job, rounded.results, [&](const uint8_t* weights, const TokenBlock& tokens, Totals& totals) {
        multiply_rounded<Type>(job, weights, tokens, rounded, totals);
    });
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) matmul_f16(const Matmul job) { matmul_rounded<Halves>(job); }

// The tensor cores of sm_75 have no BF16.
#if __CUDA_ARCH__ >= 800
struct Bfloats {
    // They have a float's range.
    static DEVICE float scale(const Eight&) { return 1.0f; }
    static DEVICE uint32_t round(float x) { return to_bf16(x); }
    static DEVICE void mma(FragmentC<float>& c, FragmentA a0, FragmentA a1, uint32_t b0, uint32_t b1) { mma_bf16(c, a0, a1, b0, b1); }
};

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) matmul_bf16(const Matmul job) { matmul_rounded<Bfloats>(job); }
#endif
