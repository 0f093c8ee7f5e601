// The weight formats, as they lie on the GPU.
//
// A quantized matrix is cut into tiles of 8 rows, and a tile into chunks of 256 columns. A chunk is
// a series of planes, each with 16 bytes for every row: first the codes, then the factors. So a
// lane that takes a row of a chunk loads 128 bits at a time, and word `lane` of a plane is that
// lane's part of an `mma` fragment. A chunk is as large as the file's blocks that it holds.
//
// A chunk's row has 16 runs of 16 codes. Word t of each plane serves codes 4t to 4t + 3 of a run.
#pragma once

#include "warp.cuh"

constexpr int TILE_ROWS = 8, CHUNK = 256, RUNS = 16, PLANE_BYTES = 16 * TILE_ROWS;

enum Format : int { F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, Q4_K, Q5_K, Q6_K, IQ4_XS };

DEVICE bool is_float(Format format) { return format <= BF16; }
// Whether activations have one scale for a whole chunk, rather than one for every 32.
__host__ DEVICE constexpr bool is_large(Format format) { return format >= Q4_K; }
DEVICE int chunks_in(int columns) { return (columns + CHUNK - 1) / CHUNK; }

enum Coding {
    LIFTED,   // from zero up, with a minimum
    CENTRED,  // two's complement in the top bits of a byte; `d` takes out the shift
    LEVELS,   // indices into a table
};

template <Format FORMAT_, int BITS_, Coding CODING_, int BLOCK_BYTES_> struct Layout {
    static constexpr Format FORMAT = FORMAT_;
    static constexpr Coding CODING = CODING_;
    static constexpr int BITS = BITS_, BLOCK_BYTES = BLOCK_BYTES_;
    static constexpr bool LARGE = is_large(FORMAT), HAS_MIN = CODING == LIFTED;
    static constexpr int CODE_PLANES = 2 * BITS;
    static constexpr int CHUNK_BYTES = TILE_ROWS * BLOCK_BYTES * (LARGE ? 1 : 8);
    // The runs that share a scale.
    static constexpr int GROUP_RUNS = FORMAT == Q6_K ? 1 : 2;

    // Planes 0 to 7 hold four bits of each code, and the later ones its other `EXTRA` bits.
    static constexpr int EXTRA = BITS == 8 ? 0 : BITS - 4;
    // Where those two parts belong in a code's byte.
    static constexpr int NIBBLE_AT = CODING == CENTRED ? 4 : 0, EXTRA_AT = CODING == CENTRED ? 4 - EXTRA : 4;
    static constexpr uint32_t NIBBLE_MASK = 0x0f0f0f0fu << NIBBLE_AT;
    static constexpr uint32_t EXTRA_MASK = 0x01010101u * ((1 << EXTRA) - 1) << EXTRA_AT;

    static DEVICE uint32_t move_bits(uint32_t word, int from, int to) {
        return from > to ? word >> (from - to) : word << (to - from);
    }

    // Four codes of a run, as signed bytes, from one word of each plane.
    static DEVICE uint32_t codes(const uint32_t (&words)[CODE_PLANES], int run) {
        if constexpr (BITS == 8) {
            return words[run];
        } else if constexpr (CODING == LEVELS) {
            uint32_t indices = words[run / 2] >> (run % 2 * 16);
            uint32_t low = __byte_perm(0xbfad9881, 0xf6eaddcf, indices & 0x7777);
            uint32_t high = __byte_perm(0x26190d01, 0x71594535, indices & 0x7777);
            return __byte_perm(low, high, 0x3210 | (indices & 0x8888) >> 1);
        } else {
            uint32_t bytes = move_bits(words[run / 2], run % 2 * 4, NIBBLE_AT) & NIBBLE_MASK;
            if constexpr (EXTRA > 0)
                bytes |= move_bits(words[8 + run * EXTRA / 8], run * EXTRA % 8, EXTRA_AT) & EXTRA_MASK;
            return bytes;
        }
    }

    // The inverse: adds four of the file's codes, one in each byte, to words that start as zeros.
    static DEVICE void pack(uint32_t (&words)[CODE_PLANES], int run, uint32_t bytes) {
        if constexpr (BITS == 8) {
            words[run] = bytes;
        } else if constexpr (CODING == LEVELS) {
            words[run / 2] |= __byte_perm(bytes | bytes >> 4, 0, 0x4420) << (run % 2 * 16);
        } else {
            if constexpr (CODING == CENTRED) bytes = bytes << (8 - BITS) ^ 0x80808080;
            words[run / 2] |= move_bits(bytes & NIBBLE_MASK, NIBBLE_AT, run % 2 * 4);
            if constexpr (EXTRA > 0)
                words[8 + run * EXTRA / 8] |= move_bits(bytes & EXTRA_MASK, EXTRA_AT, run * EXTRA % 8);
        }
    }
};

// The factors of one row of a chunk. A weight is `d * scale * code + m * min`. A large format has
// one `d` and `m`; a small one has them for each group, and no scales or mins.
template <class L> struct Factors {
    uint4 first, second;

    Factors() = default;

    DEVICE Factors(const uint8_t* chunk, int row) {
        const uint8_t* planes = chunk + L::CODE_PLANES * PLANE_BYTES;
        if constexpr (L::FORMAT == IQ4_XS) {
            uint2 words = __ldg((const uint2*)planes + row);
            first = {words.x, words.y};
        } else {
            first = __ldg((const uint4*)planes + row);
        }
        if constexpr (L::FORMAT == Q6_K) {
            second.x = __ldg((const uint16_t*)(planes + PLANE_BYTES) + row);
        } else if constexpr (L::HAS_MIN && L::LARGE) {
            // Six-bit numbers become bytes: the scales in x and y, and the mins in z and w.
            second.x = first.y & 0x3f3f3f3f;
            second.y = (first.w & 0x0f0f0f0f) | (first.y >> 2 & 0x30303030);
            second.z = first.z & 0x3f3f3f3f;
            second.w = (first.w >> 4 & 0x0f0f0f0f) | (first.z >> 2 & 0x30303030);
        } else if constexpr (L::HAS_MIN) {
            second = __ldg((const uint4*)(planes + PLANE_BYTES) + row);
        }
    }

    static DEVICE float half_of(uint4 halves, int index) {
        return from_half(word_of(halves, index / 2) >> (index % 2 * 16));
    }

    DEVICE int scale(int group) const {
        if constexpr (L::FORMAT == Q6_K) return (int8_t)(word_of(first, group / 4) >> (group % 4 * 8));
        else if constexpr (L::FORMAT == IQ4_XS)
            return (int)((first.y >> (4 * group) & 15) | (first.x >> (16 + 2 * group) & 3) << 4) - 32;
        else return __byte_perm(word_of(second, group / 4), 0, 0x4440 + group % 4);
    }

    DEVICE float d(int group) const {
        float factor = half_of(L::FORMAT == Q6_K ? second : first, group);
        return L::CODING == CENTRED && L::BITS < 8 ? factor * (1.0f / (1 << (8 - L::BITS))) : factor;
    }

    // A block's product, before the activations' scale. `dot` is the exact sum of scale times code
    // times activation, and `sums` holds the activations' sum in each group, in 16 bits.
    DEVICE float product(int block, int dot, uint4 sums) const {
        float scaled = d(block) * (float)dot;
        if constexpr (!L::HAS_MIN) {
            return scaled;
        } else if constexpr (L::LARGE) {
            int mins = __dp2a_lo((int)sums.x, (int)second.z, __dp2a_hi((int)sums.y, (int)second.z, 0));
            mins = __dp2a_lo((int)sums.z, (int)second.w, __dp2a_hi((int)sums.w, (int)second.w, mins));
            return fmaf(-half_of(first, 1), (float)mins, scaled);
        } else {
            int sum = (int16_t)(word_of(sums, block / 2) >> (block % 2 * 16));
            return fmaf(half_of(second, block), (float)sum, scaled);
        }
    }
};

#define FOR_EACH_LAYOUT(USE) \
    USE(Q4_0, 4, CENTRED, 18) \
    USE(Q4_1, 4, LIFTED, 20) \
    USE(Q5_0, 5, CENTRED, 22) \
    USE(Q5_1, 5, LIFTED, 24) \
    USE(Q8_0, 8, CENTRED, 34) \
    USE(IQ4_NL, 4, LEVELS, 18) \
    USE(Q4_K, 4, LIFTED, 144) \
    USE(Q5_K, 5, LIFTED, 176) \
    USE(Q6_K, 6, CENTRED, 210) \
    USE(IQ4_XS, 4, LEVELS, 136)

// Calls `use` with the layout of a quantized format.
template <class Use> DEVICE void with_layout(Format format, Use use) {
#define CASE(FORMAT, ...) if (format == FORMAT) return use(Layout<FORMAT, __VA_ARGS__>{});
    FOR_EACH_LAYOUT(CASE)
#undef CASE
}

// What one lane takes of 256 floats.
struct Eight {
    float at[8];

    static DEVICE Eight load(const float* values) {
        float4 a = ((const float4*)values)[0], b = ((const float4*)values)[1];
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }

    DEVICE float dot(const Eight& other, float sum) const {
#pragma unroll
        for (int i = 0; i < 8; i++) sum = fmaf(at[i], other.at[i], sum);
        return sum;
    }
};

// Float matrices lie as in the file, row after row.
template <Format FORMAT> struct FloatLayout {
    static DEVICE Eight load(const uint8_t* weights, size_t index) {
        if constexpr (FORMAT == F32) {
            return Eight::load((const float*)weights + index);
        } else {
            uint4 words = __ldg((const uint4*)(weights + 2 * index));
            Eight values;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t bits = word_of(words, i / 2) >> (i % 2 * 16);
                values.at[i] = FORMAT == F16 ? from_half(bits) : __uint_as_float(bits << 16);
            }
            return values;
        }
    }
};

template <class Use> DEVICE void with_float_layout(Format format, Use use) {
    if (format == F32) use(FloatLayout<F32>{});
    else if (format == F16) use(FloatLayout<F16>{});
    else use(FloatLayout<BF16>{});
}
