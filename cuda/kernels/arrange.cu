// Turns the file's blocks into the planes of formats.cuh. Rows and columns are padded with zeros.

#include "formats.cuh"

struct Arrange {
    const uint8_t* blocks;
    uint8_t* tiles;
    Format format;
    int rows, columns;
};

// Blocks are aligned to two bytes only.
DEVICE uint32_t half_at(const uint8_t* bytes) { return __ldg((const uint16_t*)bytes); }
DEVICE uint32_t word_at(const uint8_t* bytes) { return half_at(bytes) | half_at(bytes + 2) << 16; }
DEVICE uint32_t nibbles_at(const uint8_t* bytes, int which) { return word_at(bytes) >> (4 * which) & 0x0f0f0f0f; }

// Codes `at` to `at + 3` of one of a block's runs, one in each byte.
template <class L> DEVICE uint32_t stored_codes(const uint8_t* block, int run, int at) {
    if constexpr (L::FORMAT == Q8_0) {
        return word_at(block + 2 + 16 * run + at);
    } else if constexpr (!L::LARGE) {
        const uint8_t* nibbles = block + L::BLOCK_BYTES - 16;
        uint32_t codes = nibbles_at(nibbles + at, run);
        // The multiplication spreads four bits over four bytes.
        if constexpr (L::BITS == 5) codes |= ((half_at(nibbles - 4 + 2 * run) >> at & 15) * 0x00204081 & 0x01010101) << 4;
        return codes;
    } else if constexpr (L::FORMAT == IQ4_XS) {
        return nibbles_at(block + 8 + run / 2 * 16 + at, run % 2);
    } else if constexpr (L::FORMAT == Q6_K) {
        uint32_t high = word_at(block + 128 + run / 8 * 32 + run % 2 * 16 + at) >> (run / 2 % 4 * 2);
        return nibbles_at(block + run / 8 * 64 + run % 4 * 16 + at, run / 4 % 2) | (high & 0x03030303) << 4;
    } else {
        uint32_t codes = nibbles_at(block + L::BLOCK_BYTES - 128 + run / 4 * 32 + run % 2 * 16 + at, run / 2 % 2);
        if constexpr (L::BITS == 5) codes |= (word_at(block + 16 + run % 2 * 16 + at) >> (run / 2) & 0x01010101) << 4;
        return codes;
    }
}

template <class L> DEVICE void arrange_chunk(const Arrange& job, int tile, int chunk) {
    constexpr int BLOCKS = L::LARGE ? 1 : 8, BLOCK_RUNS = RUNS / BLOCKS;
    int row = tile * TILE_ROWS + lane() / 4, t = lane() % 4, row_blocks = job.columns / (16 * BLOCK_RUNS);
    int present = row < job.rows ? row_blocks - chunk * BLOCKS : 0;
    const uint8_t* blocks = job.blocks + ((size_t)row * row_blocks + chunk * BLOCKS) * L::BLOCK_BYTES;

    uint32_t words[L::CODE_PLANES] = {};
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
        if (block >= present) break;
#pragma unroll
        for (int run = 0; run < BLOCK_RUNS; run++)
            L::pack(words, block * BLOCK_RUNS + run, stored_codes<L>(blocks + block * L::BLOCK_BYTES, run, 4 * t));
    }
    uint32_t* out = (uint32_t*)(job.tiles + ((size_t)tile * chunks_in(job.columns) + chunk) * L::CHUNK_BYTES);
#pragma unroll
    for (int plane = 0; plane < L::CODE_PLANES; plane++) out[32 * plane + lane()] = words[plane];

    out += 32 * L::CODE_PLANES;
    auto half = [&](int block, int at) { return block < present ? half_at(blocks + block * L::BLOCK_BYTES + at) : 0; };
    auto word = [&](int at) { return present > 0 ? word_at(blocks + at) : 0; };
    if constexpr (L::FORMAT == IQ4_XS) {
        if (t < 2) out[lane() / 4 * 2 + t] = word(4 * t);
    } else if constexpr (L::FORMAT == Q6_K) {
        out[lane()] = word(192 + 4 * t);
        if (t == 0) ((uint16_t*)(out + 32))[lane() / 4] = half(0, 208);
    } else if constexpr (L::LARGE) {
        out[lane()] = word(4 * t);
    } else {
        out[lane()] = half(2 * t, 0) | half(2 * t + 1, 0) << 16;
        if constexpr (L::HAS_MIN) out[32 + lane()] = half(2 * t, 2) | half(2 * t + 1, 2) << 16;
    }
}

// A warp for each chunk.
extern "C" __global__ void __launch_bounds__(256) arrange(const Arrange job) {
    int chunks = chunks_in(job.columns), index = blockIdx.x * 8 + warp(), tile = index / chunks;
    if (tile * TILE_ROWS >= job.rows) return;
    with_layout(job.format, [&](auto layout) { arrange_chunk<decltype(layout)>(job, tile, index % chunks); });
}
