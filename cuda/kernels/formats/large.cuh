// The K formats and IQ4_XS. The rest of a row is its block's scales and factors, as the file has them.
#pragma once

#include "codings.cuh"
#include "factors.cuh"

// Bytes 4t to 4t + 3 of the 32 that hold the two-bit codes of eight runs.
DEVICE uint32_t two_bit_codes(const uint8_t* bytes, int run, int t) {
    return word_at(bytes + run / 8 * 32 + run % 2 * 16 + 4 * t) >> (run / 2 % 4 * 2) & in_each_byte(3);
}

// The same for 32 bytes that hold one bit of each code.
DEVICE uint32_t one_bit_codes(const uint8_t* bytes, int run, int t) {
    return word_at(bytes + run % 2 * 16 + 4 * t) >> (run / 2) & in_each_byte(1);
}

struct Q2_K : Layout<256, 84, Integers<2, LIFTED>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return two_bit_codes(block + 16, run, t); }
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return word_at(blocks.first + (index < 4 ? 4 * index : 80)); }

    static DEVICE NarrowMins factors(const uint32_t* rest) {
        NarrowMins factors = {half_of(rest, 8), -half_of(rest, 9)};
#pragma unroll
        for (int i = 0; i < 4; i++) factors.scales[i] = rest[i] & in_each_byte(15);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            auto mins = [&](uint32_t selectors) { return permute(rest[2 * i], rest[2 * i + 1], selectors) >> 4 & in_each_byte(15); };
            factors.mins[i] = mins(0x7531);
            factors.mins[2 + i] = subtract_bytes(mins(0x6420), mins(0x7531));
        }
        return factors;
    }
};

struct Q3_K : Layout<256, 110, Integers<3, CENTRED>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) {
        return two_bit_codes(block + 32, run, t) | one_bit_codes(block, run, t) << 2;
    }

    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        return index < 3 ? word_at(blocks.first + 96 + 4 * index) : half_at(blocks.first + 108);
    }

    static DEVICE Narrow factors(const uint32_t* rest) {
        Narrow factors = {unshifted(from_half(rest[3]))};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t low = rest[i % 2] >> (i / 2 * 4) & in_each_byte(15), high = move_bits(rest[2], 2 * i, 4) & in_each_byte(0x30);
            factors.scales[i] = subtract_bytes(low | high, in_each_byte(32));
        }
        return factors;
    }
};

template <int BITS, int BYTES> struct LiftedKBlock : Layout<256, BYTES, Integers<BITS, LIFTED>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) {
        uint32_t codes = nibbles_at(block + BYTES - 128 + run / 4 * 32 + run % 2 * 16 + 4 * t, run / 2 % 2);
        if constexpr (BITS == 5) codes |= one_bit_codes(block + 16, run, t) << 4;
        return codes;
    }

    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return word_at(blocks.first + 4 * index); }

    static DEVICE LargeMins factors(const uint32_t* rest) {
        // The last four six-bit numbers of a kind have their top bits above the first four.
        auto last = [&](int kind) { return (rest[3] >> (4 * kind) & in_each_byte(15)) | (rest[1 + kind] >> 2 & in_each_byte(0x30)); };
        return {half_of(rest, 0), -half_of(rest, 1), {rest[1] & in_each_byte(63), last(0)}, {rest[2] & in_each_byte(63), last(1)}};
    }
};

using Q4_K = LiftedKBlock<4, 144>;
using Q5_K = LiftedKBlock<5, 176>;

struct Q6_K : Layout<256, 210, Integers<6, CENTRED>> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) {
        return nibbles_at(block + run / 8 * 64 + run % 4 * 16 + 4 * t, run / 4 % 2) | two_bit_codes(block + 128, run, t) << 4;
    }

    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        return index < 4 ? word_at(blocks.first + 192 + 4 * index) : half_at(blocks.first + 208);
    }

    static DEVICE LargeRuns factors(const uint32_t* rest) {
        return {unshifted(from_half(rest[4])), 0.0f, {rest[0], rest[1], rest[2], rest[3]}};
    }
};

struct IQ4_XS : Layout<256, 136, Iq4Levels> {
    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return nibbles_at(block + 8 + run / 2 * 16 + 4 * t, run % 2); }
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) { return word_at(blocks.first + 4 * index); }

    static DEVICE Large factors(const uint32_t* rest) {
        auto scales = [&](int half) {
            return subtract_bytes(nibbles_of(rest[1], half) | spread<2>(rest[0] >> (16 + 8 * half) & 255) << 4, in_each_byte(32));
        };
        return {from_half(rest[0]), 0.0f, {scales(0), scales(1)}};
    }
};
