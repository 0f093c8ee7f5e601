// The ways in which planes hold codes. From word t of each plane, `codes` gives codes 4t to 4t + 3
// of a run as signed bytes. `pack` adds four of the file's codes to words that start as zeros.
#pragma once

#include "bits.cuh"

enum Origin {
    LIFTED,   // from zero up, with a minimum
    CENTRED,  // two's complement in the top bits of a byte; `d` takes out the shift
};

// Integers of `BITS` bits. The first planes hold `MAIN` bits of each, and the later ones the others.
template <int BITS, Origin ORIGIN> struct Integers {
    static constexpr bool HAS_GRID = false;
    static constexpr int CODE_PLANES = 2 * BITS, SHIFT = ORIGIN == CENTRED ? 8 - BITS : 0;
    static constexpr int MAIN = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, EXTRA = BITS - MAIN;
    // The main bits are at the byte's end, where some runs need no shift.
    static constexpr int MAIN_AT = ORIGIN == CENTRED ? EXTRA : 0, EXTRA_AT = ORIGIN == CENTRED ? 0 : MAIN;
    // The file's code for zero. Only Q8_0's codes are signed there.
    static constexpr uint32_t ZERO = in_each_byte(ORIGIN == CENTRED && BITS < 8 ? 1 << (BITS - 1) : 0);

    template <int WIDTH> static DEVICE uint32_t take(const uint32_t* words, int run, int to) {
        return move_bits(words[run * WIDTH / 8], run * WIDTH % 8, to) & in_each_byte((1 << WIDTH) - 1) << to;
    }

    template <int WIDTH> static DEVICE void put(uint32_t* words, int run, uint32_t bytes) {
        words[run * WIDTH / 8] |= (bytes & in_each_byte((1 << WIDTH) - 1)) << (run * WIDTH % 8);
    }

    static DEVICE uint32_t codes(const uint32_t* words, int run, int shift = SHIFT) {
        uint32_t bytes = take<MAIN>(words, run, shift + MAIN_AT);
        if constexpr (EXTRA > 0) bytes |= take<EXTRA>(words + 2 * MAIN, run, shift + EXTRA_AT);
        return bytes;
    }

    static DEVICE void pack(uint32_t* words, int run, uint32_t bytes) {
        put<MAIN>(words, run, (bytes ^ ZERO) >> MAIN_AT);
        if constexpr (EXTRA > 0) put<EXTRA>(words + 2 * MAIN, run, (bytes ^ ZERO) >> EXTRA_AT);
    }

    // Minus `scale` times each code, with no shift: Q3_K's -4 times -32 fits a byte only when negated.
    // Raised by 128, each result is within its own byte, so one multiplication serves all four.
    static DEVICE uint32_t negated_products(const uint32_t* words, int run, int scale) {
        return ((ZERO - (codes(words, run, 0) ^ ZERO)) * scale + in_each_byte(128)) ^ in_each_byte(128);
    }

    static DEVICE float unshifted(float d) { return SHIFT == 0 ? d : d * (1.0f / (1 << SHIFT)); }
};

// The selectors for `permute` that four indices, one in each byte, stand for.
DEVICE uint32_t as_selectors(uint32_t bytes) { return permute(bytes | bytes >> 4, 0, 0x4420); }

// Four-bit indices into the sixteen bytes of four words. The bytes of `A` and `B` must have one sign,
// and those of `C` and `D` the other.
//
// `permute` picks from eight bytes, and gives only the sign if the index's top bit is set. So two of
// them with opposite top bits give one byte and one sign, and the tables allow for that sign.
template <uint32_t A, uint32_t B, uint32_t C, uint32_t D> struct SixteenLevels {
    static constexpr bool HAS_GRID = false;
    static constexpr int CODE_PLANES = 8;
    static constexpr uint32_t FIRST_SIGN = A >> 31 ? ~0u : 0;

    static DEVICE uint32_t codes(const uint32_t* words, int run) {
        uint32_t indices = words[run / 2], opposites = indices ^ 0x88888888;
        return permute(A, C, indices >> (run % 2 * 16)) ^ permute(B ^ FIRST_SIGN, D ^ ~FIRST_SIGN, opposites >> (run % 2 * 16));
    }

    // An index's two top bits change places, so that the top one chooses between levels of one sign.
    static DEVICE void pack(uint32_t* words, int run, uint32_t bytes) {
        bytes ^= ((bytes >> 1 ^ bytes) & in_each_byte(4)) * 3;
        words[run / 2] |= as_selectors(bytes) << (run % 2 * 16);
    }
};

using Iq4Levels = SixteenLevels<0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535>;

// Twice each E2M1 number. Minus zero is packed as zero, since its place must hold a negative byte.
struct Fp4Levels : SixteenLevels<0x03020100, 0x0c080604, 0xfdfeff80, 0xf4f8fafc> {
    static DEVICE void pack(uint32_t* words, int run, uint32_t bytes) {
        uint32_t magnitudes = bytes & in_each_byte(7);
        SixteenLevels::pack(words, run, magnitudes | (bytes & (magnitudes + in_each_byte(7)) & in_each_byte(8)));
    }
};

// Two-bit indices into the bytes of one word. Two runs share each nibble.
template <uint32_t LEVELS> struct FourLevels {
    static constexpr bool HAS_GRID = false;
    static constexpr int CODE_PLANES = 4;

    static DEVICE uint32_t codes(const uint32_t* words, int run) {
        return permute(LEVELS, 0, words[run / 4] >> (run % 2 * 16 + (run & 2)) & 0x3333);
    }

    static DEVICE void pack(uint32_t* words, int run, uint32_t bytes) {
        words[run / 4] |= as_selectors(bytes) << (run % 2 * 16 + (run & 2));
    }
};
