// The formats whose blocks have 32 or 64 weights. The rest of a row is its blocks' factors.
#pragma once

#include "codings.cuh"
#include "factors.cuh"

// A block that ends with 16 bytes of nibbles. Any fifth bits come just before them.
template <int BITS, int BYTES, class Coding> struct NibbleBlock : Layout<32, BYTES, Coding> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) {
        const uint8_t* nibbles = block + BYTES - 16;
        uint32_t codes = nibbles_at(nibbles + 4 * t, run);
        if constexpr (BITS == 5) codes |= spread<1>(half_at(nibbles - 4 + 2 * run) >> (4 * t) & 15) << 4;
        return codes;
    }

    // Each block's `d`, and then each block's `m`.
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return blocks.halves(index % 4, index / 4 * 2); }
};

template <class Unshift> DEVICE Small eight_halves(const uint32_t* rest, Unshift unshift) {
    Small factors;
#pragma unroll
    for (int span = 0; span < 8; span++) factors.d[span] = unshift(half_of(rest, span));
    return factors;
}

template <int BITS, int BYTES> struct CentredBlock : NibbleBlock<BITS, BYTES, Integers<BITS, CENTRED>> {
    static DEVICE Small factors(const uint32_t* rest) {
        return eight_halves(rest, [](float d) { return Integers<BITS, CENTRED>::unshifted(d); });
    }
};

template <int BITS, int BYTES> struct LiftedBlock : NibbleBlock<BITS, BYTES, Integers<BITS, LIFTED>> {
    static DEVICE SmallMins factors(const uint32_t* rest) {
        SmallMins factors;
#pragma unroll
        for (int span = 0; span < 8; span++) factors.d[span] = half_of(rest, span), factors.m[span] = half_of(rest + 4, span);
        return factors;
    }
};

using Q4_0 = CentredBlock<4, 18>;
using Q4_1 = LiftedBlock<4, 20>;
using Q5_0 = CentredBlock<5, 22>;
using Q5_1 = LiftedBlock<5, 24>;

struct Q8_0 : Layout<32, 34, Integers<8, CENTRED>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return word_at(block + 2 + 16 * run + 4 * t); }
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return blocks.halves(index, 0); }
    static DEVICE Small factors(const uint32_t* rest) { return eight_halves(rest, [](float d) { return d; }); }
};

struct IQ4_NL : NibbleBlock<4, 18, Iq4Levels> {
    static DEVICE Small factors(const uint32_t* rest) { return Q8_0::factors(rest); }
};

struct Q2_0 : Layout<64, 18, FourLevels<0x020100ff>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return spread<2>(byte_at(block + 2 + 4 * run + t)); }
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return blocks.halves(index, 0); }

    static DEVICE Small factors(const uint32_t* rest) {
        Small factors;
#pragma unroll
        for (int span = 0; span < 8; span++) factors.d[span] = half_of(rest, span / 2);
        return factors;
    }
};

// Its blocks have an odd size, so they are read a byte at a time.
struct MXFP4 : Layout<32, 17, Fp4Levels> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) {
        uint32_t bytes = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) bytes |= byte_at(block + 1 + 4 * t + i) << (8 * i);
        return bytes >> (4 * run) & in_each_byte(15);
    }

    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        uint32_t exponents = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) exponents |= blocks.byte(4 * index + i, 0) << (8 * i);
        return exponents;
    }

    static DEVICE Small factors(const uint32_t* rest) {
        Small factors;
#pragma unroll
        for (int span = 0; span < 8; span++) {
            // This is 2 to the power of `exponent - 128`, of which the two least are denormal.
            uint32_t exponent = rest[span / 4] >> (span % 4 * 8) & 255;
            factors.d[span] = __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
        }
        return factors;
    }
};

struct NVFP4 : Layout<64, 36, Fp4Levels> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return nibbles_at(block + 4 + 8 * run + t % 2 * 4, t / 2); }

    // The NaN 0x7f becomes zero and the sign is dropped, so that `factors` has no special cases.
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        uint32_t bytes = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t byte = blocks.byte(index, i);
            bytes |= (byte == 0x7f ? 0 : byte & 0x7f) << (8 * i);
        }
        return bytes;
    }

    static DEVICE SmallRuns factors(const uint32_t* rest) {
        SmallRuns factors;
#pragma unroll
        for (int span = 0; span < 16; span++) {
            // In a half's place, an E4M3 number's bits give a 256th of it, denormal or not. The codes are doubled.
            uint32_t halves = move_bits(rest[span / 4], span % 2 * 8, 7) & 0x3f803f80;
            factors.d[span] = half_of(&halves, span / 2 % 2) * 128.0f;
        }
        return factors;
    }
};
