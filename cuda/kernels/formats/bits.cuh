// Moving small fields about within a word.
#pragma once

#include "../ptx.cuh"

__host__ DEVICE constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

DEVICE uint32_t move_bits(uint32_t word, int from, int to) { return from > to ? word >> (from - to) : word << (to - from); }

// Gives each of the four lowest fields of `BITS` bits a byte of its own. No bit above them may be set.
template <int BITS> DEVICE uint32_t spread(uint32_t fields) {
    // Single bits lie far enough apart that the sum carries nothing.
    if constexpr (BITS == 1) return fields * 0x00204081 & in_each_byte(1);
    uint32_t pairs = (fields | fields << (16 - 2 * BITS)) & 0x00010001 * ((1 << 2 * BITS) - 1);
    return (pairs | pairs << (8 - BITS)) & in_each_byte((1 << BITS) - 1);
}

// Nibbles `4 * half` to `4 * half + 3`, one in each byte.
DEVICE uint32_t nibbles_of(uint32_t word, int half) {
    return permute(word, word >> 4, half == 0 ? 0x5140 : 0x7362) & in_each_byte(15);
}

// Signed differences of bytes that are below 128.
DEVICE uint32_t subtract_bytes(uint32_t a, uint32_t b) { return ((a | in_each_byte(128)) - b) ^ in_each_byte(128); }

// No byte may be zero, but for the last.
DEVICE uint32_t negate_bytes(uint32_t bytes) { return 0x01010100 - bytes; }
