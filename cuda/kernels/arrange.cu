// Turns the file's blocks into the planes of formats/layout.cuh. Rows and columns are padded with zeros.

#include "formats.cuh"

ARGUMENTS Arrange {
    const uint8_t* blocks;
    uint8_t* tiles;
    Format format;
    int rows, columns, unused;
};

// Lane 4r + t writes word t of each of row r's planes.
template <class L> DEVICE void arrange_chunk(const Arrange& job, int tile, int chunk) {
    constexpr int BLOCK_RUNS = RUNS / L::BLOCKS;
    int row = tile * TILE_ROWS + lane() / 4, t = lane() % 4, row_blocks = job.columns / L::BLOCK_LEN;
    int present = row < job.rows ? row_blocks - chunk * L::BLOCKS : 0;
    const uint8_t* blocks = job.blocks + ((size_t)row * row_blocks + chunk * L::BLOCKS) * L::BLOCK_BYTES;
    uint8_t* out = job.tiles + ((size_t)tile * chunks_in(job.columns) + chunk) * L::CHUNK_BYTES;

    if constexpr (L::CODE_PLANES > 0) {
        CodeWords<L> words = {};
#pragma unroll
        for (int block = 0; block < L::BLOCKS; block++) {
            if (block >= present) break;
#pragma unroll
            for (int run = 0; run < BLOCK_RUNS; run++)
                L::pack(words, block * BLOCK_RUNS + run, L::stored_codes(blocks + block * L::BLOCK_BYTES, run, t));
        }
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) ((uint32_t*)out)[32 * plane + lane()] = words[plane];
    }

    using RowRest = Rest<L::REST_BYTES>;
#pragma unroll 1
    for (int index = t; index < RowRest::WORDS; index += 4) {
        uint32_t word = present > 0 ? L::stored_rest({blocks, present, L::BLOCK_BYTES}, index) : 0;
        RowRest::store(out + L::CODE_PLANES * PLANE_BYTES, lane() / 4, index, word);
    }
}

// A warp for each chunk.
extern "C" __global__ void __launch_bounds__(256, 4) arrange(const Arrange job) {
    await_inputs();
    int chunks = chunks_in(job.columns), index = blockIdx.x * 8 + warp(), tile = index / chunks;
    if (tile * TILE_ROWS >= job.rows) return;
    with_layout(job.format, [&](auto layout) { arrange_chunk<decltype(layout)>(job, tile, index % chunks); });
}
