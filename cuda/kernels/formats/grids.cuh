// The IQ1, IQ2 and IQ3 formats, whose indices choose entries of a grid. The host supplies the grids.
//
// A run is two *octets* of eight weights: lanes t = 0 and 1 of a fragment take the first, which is
// *side* 0, and the others the second. In place of `codes`, these formats have `look_up`. An index
// has exactly the bits that its grid needs, so no bytes of a block can lead outside the grid.
#pragma once

#include "codings.cuh"
#include "factors.cuh"

// A grid in shared memory, where scattered loads cost least. A word for each entry follows it. In
// IQ1 and IQ2 that has a nibble for each weight of an octet, which picks its level. In IQ3 it is the
// four magnitudes of half an octet.
struct Grid {
    // A byte for each level of IQ1 or IQ2.
    uint32_t levels, unused[3];

    // Byte `which` of `lows` and of `highs` make up the index.
    DEVICE uint32_t entry(uint32_t lows, uint32_t highs, int which) const {
        // The sign of the high byte is zero, and fills the other two.
        return ((const uint32_t*)(this + 1))[permute(lows, highs, 0xcc40 + which * 0x1111)];
    }
};

extern __shared__ uint4 shared_grids[];

DEVICE const Grid& grid_at(int piece) { return *(const Grid*)(shared_grids + piece); }

// A grid that a block copies, in pieces of 16 bytes, to where `grid_at(at)` finds it.
ARGUMENTS GridCopy {
    const uint4* from;
    int at, pieces;

    DEVICE void start() const {
#pragma unroll 1
        for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) start_copy(shared_grids + at + piece, from + piece);
    }
};

// Signs take eight words. Word 2j + side serves that side of runs 4j to 4j + 3, and its bit 4i + k is
// the sign of weight i in the kth of them. So a shift and a mask make selectors of an octet's signs.
template <class SignsOf> DEVICE uint32_t stored_signs(int index, SignsOf signs_of) {
    uint32_t word = 0;
#pragma unroll 1
    for (int k = 0; k < 4; k++) {
        uint32_t pairs = spread<2>(signs_of(index / 2 * 8 + 2 * k + index % 2));
        word |= ((pairs | pairs << 3) & 0x11111111) << k;
    }
    return word;
}

// Where the file has seven signs, the eighth is their parity, and a word's top nibble holds something else.
enum SignBits { SEVEN_SIGNS, EIGHT_SIGNS };

// Bit 2 of nibble i is set if weight i of the octet is negative.
template <SignBits BITS> DEVICE uint32_t sign_selectors(const uint32_t* signs, int run, int side) {
    uint32_t word = side ? signs[run / 4 * 2 + 1] : signs[run / 4 * 2];
    if constexpr (BITS == SEVEN_SIGNS) {
        // The top nibble is part of this sum too, and so cancels itself.
        uint32_t sum = word ^ word << 16;
        sum ^= sum << 8;
        word ^= (sum ^ sum << 4) & 0xf0000000;
    }
    return move_bits(word, run % 4, 2) & 0x44444444;
}

// Twice each byte's low four bits, and one.
DEVICE uint32_t odd_scales(uint32_t bytes) { return (bytes << 1 & in_each_byte(30)) | in_each_byte(1); }

// From a nibble for each group.
template <class Factors> DEVICE Factors with_nibble_scales(float d, const uint32_t* nibbles) {
    Factors factors = {d};
#pragma unroll
    for (int i = 0; i < Factors::WORDS; i++) factors.scales[i] = odd_scales(nibbles_of(nibbles[i / 2], i % 2));
    return factors;
}

// IQ2_XXS and IQ3_XXS give each group a word of 28 signs and a scale, `stride` bytes after the last.
// The scale of group i goes in the top nibble of word i.
DEVICE uint32_t stored_signs_and_scale(const uint8_t* first, int stride, int index) {
    auto signs_of = [&](int octet) { return word_at(first + octet / 4 * stride) >> (octet % 4 * 7) & 127; };
    return stored_signs(index, signs_of) | (word_at(first + index * stride) & 0xf0000000);
}

DEVICE Large with_scales_above_signs(float d, const uint32_t* signs) {
    auto scales = [](const uint32_t* four) {
        return odd_scales(permute(permute(four[0], four[1], 0x73), permute(four[2], four[3], 0x73), 0x5410) >> 4);
    };
    return {d, 0.0f, {scales(signs), scales(signs + 4)}};
}

// Byte i of the result has nibbles i and i + 4.
DEVICE uint32_t interleave_nibbles(uint32_t word) { return nibbles_of(word, 0) | nibbles_of(word, 1) << 4; }

// IQ1 and IQ2. Two lanes need each index, so all of a row is in its rest. That starts with the low
// bytes of the 32 indices, in order.
struct OctetIndices {
    static constexpr bool HAS_GRID = true;
    static constexpr int CODE_PLANES = 0;

    // `highs` has the other bits of the four indices of this pair of runs, one in each byte.
    static DEVICE uint32_t entry(const Grid& grid, const uint32_t* rest, uint32_t highs, int run, int t) {
        return grid.entry(rest[run / 2], highs, run % 2 * 2 + t / 2);
    }

    // The signs are in words 8 to 15.
    template <SignBits BITS> static DEVICE uint32_t iq2_codes(const Grid& grid, const uint32_t* rest, uint32_t highs, int run, int t) {
        uint32_t selectors = entry(grid, rest, highs, run, t) | sign_selectors<BITS>(rest + 8, run, t / 2);
        return permute(grid.levels, negate_bytes(grid.levels), selectors >> (t % 2 * 16));
    }

    // Words 8 to 11 have a nibble for each octet, whose low three bits are the top of its index.
    static DEVICE uint32_t iq1_nibbles(const uint32_t* rest, int run) { return rest[8 + run / 4] >> (run / 2 % 2 * 4); }

    // A code is eight times its level, and one more or one less.
    static DEVICE uint32_t iq1_codes(const Grid& grid, const uint32_t* rest, bool down, int run, int t) {
        uint32_t eights = grid.levels << 3 & in_each_byte(0xf8);
        uint32_t below = ((eights ^ in_each_byte(128)) - in_each_byte(1)) ^ in_each_byte(128);
        uint32_t selectors = entry(grid, rest, iq1_nibbles(rest, run) & in_each_byte(7), run, t);
        return permute(down ? below : eights | in_each_byte(1), 0, selectors >> (t % 2 * 16));
    }
};

// The rest: indices, signs with the scales above them, and `d`.
struct IQ2_XXS : Layout<256, 66, OctetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        if (index < 8) return word_at(blocks.first + 2 + 8 * index);
        return index < 16 ? stored_signs_and_scale(blocks.first + 6, 8, index - 8) : half_at(blocks.first);
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t*, const uint32_t* rest, int run, int t) {
        return iq2_codes<SEVEN_SIGNS>(grid, rest, 0, run, t);
    }

    static DEVICE Large factors(const uint32_t* rest) { return with_scales_above_signs(from_half(rest[16]) * 0.125f, rest + 8); }
};

// The rest: indices, signs with the indices' ninth bits above them, two words of scales, and `d`.
struct IQ2_XS : Layout<256, 74, OctetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        const uint8_t* octets = blocks.first + 2;
        if (index >= 16) return index < 18 ? word_at(octets + 4 * index) : half_at(blocks.first);
        uint32_t first = word_at(octets + index % 8 * 8), second = word_at(octets + index % 8 * 8 + 4);
        if (index < 8) return permute(first, second, 0x6420);
        // The multiplication gathers a bit from each byte in the top nibble.
        uint32_t ninths = (permute(first, second, 0x7531) & in_each_byte(1)) * 0x10204080 & 0xf0000000;
        return stored_signs(index - 8, [&](int octet) { return half_at(octets + 2 * octet) >> 9; }) | ninths;
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t*, const uint32_t* rest, int run, int t) {
        return iq2_codes<SEVEN_SIGNS>(grid, rest, spread<1>(rest[8 + run / 2] >> 28), run, t);
    }

    static DEVICE LargeRuns factors(const uint32_t* rest) { return with_nibble_scales<LargeRuns>(from_half(rest[18]) * 0.125f, rest + 16); }
};

// The rest: indices, signs, two words of the indices' top bits, two of scales, and `d`.
struct IQ2_S : Layout<256, 82, OctetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        if (index == 20) return half_at(blocks.first);
        if (index / 8 == 1) return stored_signs(index - 8, [&](int octet) { return byte_at(blocks.first + 34 + octet); });
        uint32_t word = word_at(blocks.first + 2 + 4 * index), highs = 0;
        if (index < 8 || index >= 18) return word;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) highs |= spread<2>(word >> (8 * pair) & 255) << (2 * pair);
        return highs;
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t*, const uint32_t* rest, int run, int t) {
        return iq2_codes<EIGHT_SIGNS>(grid, rest, rest[16 + run / 8] >> (run / 2 % 4 * 2) & in_each_byte(3), run, t);
    }

    static DEVICE LargeRuns factors(const uint32_t* rest) { return with_nibble_scales<LargeRuns>(from_half(rest[20]) * 0.125f, rest + 18); }
};

// The rest: indices, the octets' nibbles, and `d`. Each group has a three-bit scale and a bit that
// shifts it down. Bit q of those four is the top bit of the group's nibble in word 8 + q.
struct IQ1_S : Layout<256, 50, OctetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        if (index < 8) return word_at(blocks.first + 2 + 4 * index);
        if (index == 12) return half_at(blocks.first);
        const uint8_t* groups = blocks.first + 34;
        int q = index - 8;
        uint32_t word = spread<3>(half_at(groups + 4 * q) & 0xfff) | spread<3>(half_at(groups + 4 * q + 2) & 0xfff) << 4;
#pragma unroll 1
        for (int group = 0; group < 8; group++) word |= (half_at(groups + 2 * group) >> (12 + q) & 1) << (4 * group + 3);
        return word;
    }

    static DEVICE uint32_t group_nibbles(const uint32_t* rest) {
        uint32_t nibbles = 0;
#pragma unroll
        for (int q = 0; q < 4; q++) nibbles |= rest[8 + q] >> (3 - q) & 0x11111111u << q;
        return nibbles;
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t*, const uint32_t* rest, int run, int t) {
        return iq1_codes(grid, rest, rest[11] & 8u << (run / 2 * 4), run, t);
    }

    static DEVICE Large factors(const uint32_t* rest) {
        uint32_t scales = group_nibbles(rest) & 0x77777777;
        return with_nibble_scales<Large>(from_half(rest[12]) * 0.125f, &scales);
    }
};

// The rest: indices, the octets' nibbles, whose top bits shift them down, and the scales as in the
// file: each half word has four, and above them a quarter of `d`.
struct IQ1_M : Layout<256, 56, OctetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        uint32_t word = word_at(blocks.first + 4 * index);
        return index / 4 == 2 ? interleave_nibbles(word) : word;
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t*, const uint32_t* rest, int run, int t) {
        return iq1_codes(grid, rest, iq1_nibbles(rest, run) & 8u << (run % 2 * 16 + t / 2 * 8), run, t);
    }

    static DEVICE LargeRuns factors(const uint32_t* rest) {
        LargeRuns factors = {from_half(as_selectors(permute(rest[12], rest[13], 0x7531) >> 4 & in_each_byte(15))) * 0.125f};
#pragma unroll
        for (int i = 0; i < 4; i++) factors.scales[i] = odd_scales(spread<3>(rest[12 + i / 2] >> (i % 2 * 16) & 0xfff));
        return factors;
    }
};

// IQ3. An index serves one lane, so the planes of codes hold their low bytes. The rest starts with the signs.
struct QuartetIndices {
    static constexpr bool HAS_GRID = true;
    static constexpr int CODE_PLANES = 4;

    static DEVICE uint32_t stored_codes(const uint8_t* block, int run, int t) { return byte_at(block + 2 + 4 * run + t); }
    static DEVICE void pack(uint32_t* words, int run, uint32_t index) { words[run / 4] |= index << (run % 4 * 8); }

    // `highs` has the ninth bits of the indices in this run's word, one in each byte.
    template <SignBits BITS>
    static DEVICE uint32_t iq3_codes(const Grid& grid, const uint32_t* words, const uint32_t* rest, uint32_t highs, int run, int t) {
        uint32_t magnitudes = grid.entry(words[run / 4], highs, run % 4);
        uint32_t selectors = sign_selectors<BITS>(rest, run, t / 2) | 0x32103210;
        return permute(magnitudes, negate_bytes(magnitudes), selectors >> (t % 2 * 16));
    }
};

// The rest: signs with the scales above them, and `d`.
struct IQ3_XXS : Layout<256, 98, QuartetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        return index < 8 ? stored_signs_and_scale(blocks.first + 66, 4, index) : half_at(blocks.first);
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t* words, const uint32_t* rest, int run, int t) {
        return iq3_codes<SEVEN_SIGNS>(grid, words, rest, 0, run, t);
    }

    static DEVICE Large factors(const uint32_t* rest) { return with_scales_above_signs(from_half(rest[8]) * 0.25f, rest); }
};

// The rest: signs, two words of the indices' ninth bits, one of scales, and `d`.
struct IQ3_S : Layout<256, 110, QuartetIndices> {
    static DEVICE uint32_t stored_rest(Blocks blocks, int index) {
        if (index < 8) return stored_signs(index, [&](int octet) { return byte_at(blocks.first + 74 + octet); });
        if (index < 10) return interleave_nibbles(word_at(blocks.first + 66 + 4 * (index - 8)));
        return index == 10 ? word_at(blocks.first + 106) : half_at(blocks.first);
    }

    static DEVICE uint32_t look_up(const Grid& grid, const uint32_t* words, const uint32_t* rest, int run, int t) {
        return iq3_codes<EIGHT_SIGNS>(grid, words, rest, rest[8 + run / 8] >> (run / 4 % 2 * 4 + t) & in_each_byte(1), run, t);
    }

    static DEVICE Large factors(const uint32_t* rest) { return with_nibble_scales<Large>(from_half(rest[11]), rest + 10); }
};
