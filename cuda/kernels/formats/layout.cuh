// How a quantized matrix lies on the GPU.
//
// It is cut into tiles of 8 rows, and a tile into chunks of 256 columns. A chunk is as large as the
// file's blocks that it holds. It is a series of planes, each with 16 bytes for every row, so a lane
// that takes a row of a chunk loads 128 bits at a time.
//
// The planes of codes come first. A chunk's row has 16 runs of 16 codes, and word t of each plane
// serves codes 4t to 4t + 3 of a run. So word `lane` of a plane is that lane's part of an `mma`
// fragment. The *rest* of the row follows: its factors, and whatever else several lanes need.
#pragma once

#include "../warp.cuh"

constexpr int TILE_ROWS = 8, CHUNK = 256, RUNS = 16, PLANE_BYTES = 16 * TILE_ROWS;

DEVICE int chunks_in(int columns) { return (columns + CHUNK - 1) / CHUNK; }

// How weights are read. `ONCE` is for those that no other warp will read, and `STAGED` for a copy in shared memory.
enum Reading { ONCE, CACHED, STAGED };

template <Reading READING, class T> DEVICE T read(const T* address) {
    if constexpr (READING == STAGED) return *address;
    else if constexpr (READING == ONCE && sizeof(T) == 16) return load_once(address);
    else return __ldg(address);
}

// The rest of one row. After its whole planes come narrower ones, of 8, 4 and 2 bytes for each row.
template <int BYTES> struct Rest {
    static_assert(BYTES % 2 == 0);
    static constexpr int WORDS = (BYTES + 3) / 4;
    uint32_t words[WORDS];

    template <Reading READING> DEVICE void load(const uint8_t* planes, int row) {
#pragma unroll
        for (int plane = 0; plane < BYTES / 16; plane++, planes += PLANE_BYTES) {
            uint4 loaded = read<READING>((const uint4*)planes + row);
#pragma unroll
            for (int i = 0; i < 4; i++) words[4 * plane + i] = word_of(loaded, i);
        }
        if constexpr (BYTES & 8) {
            uint2 loaded = read<READING>((const uint2*)planes + row);
            words[BYTES / 16 * 4] = loaded.x;
            words[BYTES / 16 * 4 + 1] = loaded.y;
        }
        if constexpr (BYTES & 4) words[BYTES / 8 * 2] = read<READING>((const uint32_t*)(planes + TILE_ROWS * (BYTES & 8)) + row);
        if constexpr (BYTES & 2) words[BYTES / 4] = read<READING>((const uint16_t*)(planes + TILE_ROWS * (BYTES & 12)) + row);
    }

    static DEVICE void store(uint8_t* planes, int row, int index, uint32_t word) {
        int at = 4 * index, width = at < (BYTES & ~15) ? 16 : at < (BYTES & ~7) ? 8 : at < (BYTES & ~3) ? 4 : 2;
        int within = at & (width - 1);
        uint8_t* place = planes + TILE_ROWS * (at - within) + width * row + within;
        if (width == 2) *(uint16_t*)place = word;
        else *(uint32_t*)place = word;
    }
};

// The base of a format, whose blocks in the file have `LEN` weights in `BYTES` bytes. Its `Coding`
// (see codings.cuh) packs and unpacks the planes of codes. The format itself adds:
//
//   stored_codes(block, run, t)   codes 4t to 4t + 3 of one of a block's runs, one in each byte
//   stored_rest(blocks, index)    a word of the rest, made from a row's `Blocks`
//   factors(rest)                 one of the kinds in factors.cuh, made from the rest's words
template <int LEN, int BYTES, class Coding> struct Layout : Coding {
    static constexpr int BLOCK_LEN = LEN, BLOCK_BYTES = BYTES, BLOCKS = CHUNK / LEN;
    static constexpr int CHUNK_BYTES = TILE_ROWS * BLOCKS * BYTES;
    static constexpr int REST_BYTES = BLOCKS * BYTES - 16 * Coding::CODE_PLANES;
};

// Word t of each plane of codes. C++ has no empty arrays.
template <class L> using CodeWords = uint32_t[L::CODE_PLANES > 0 ? L::CODE_PLANES : 1];

// Most blocks are aligned to two bytes, and none to more.
DEVICE uint32_t byte_at(const uint8_t* bytes) { return __ldg(bytes); }
DEVICE uint32_t half_at(const uint8_t* bytes) { return __ldg((const uint16_t*)bytes); }
DEVICE uint32_t word_at(const uint8_t* bytes) { return half_at(bytes) | half_at(bytes + 2) << 16; }
DEVICE uint32_t nibbles_at(const uint8_t* bytes, int which) { return word_at(bytes) >> (4 * which) & 0x0f0f0f0f; }

// The file's blocks for one row of a chunk. There is at least one, and the row may end before the chunk.
struct Blocks {
    const uint8_t* first;
    int present, block_bytes;

    // Byte `at` of a block, or zero past the row's end.
    DEVICE uint32_t byte(int block, int at) const { return block < present ? byte_at(first + block * block_bytes + at) : 0; }
    DEVICE uint32_t half(int block, int at) const { return block < present ? half_at(first + block * block_bytes + at) : 0; }
    // The halves at `at` of blocks `2 * pair` and `2 * pair + 1`.
    DEVICE uint32_t halves(int pair, int at) const { return half(2 * pair, at) | half(2 * pair + 1, at) << 16; }
};
