// Quantized weights on the int8 tensor cores: 16 rows of a chunk times eight tokens.
#pragma once

#include "activations.cuh"

constexpr int WARP_ROWS = 2 * TILE_ROWS;

// The two tiles that a warp takes. Past the matrix's end it repeats the last tile, since the warp
// must still reach the barriers.
struct Strip {
    const uint8_t* upper;
    unsigned to_lower;

    DEVICE Strip(const uint8_t* weights, int rows, int tile_bytes, int index) {
        int tile = 2 * index, last_tile = (rows - 1) / TILE_ROWS;
        upper = weights + (size_t)min(tile, last_tile) * tile_bytes;
        to_lower = tile < last_tile ? tile_bytes : 0;
    }

    DEVICE const uint8_t* lower() const { return upper + to_lower; }

    DEVICE void prefetch_chunk(int chunk, int chunk_bytes) const {
        prefetch(upper, chunk * chunk_bytes, (chunk + 1) * chunk_bytes);
        prefetch(lower(), chunk * chunk_bytes, (chunk + 1) * chunk_bytes);
    }
};

// A strip's chunk, unpacked. Narrow codes have their scales in them, and are negated.
template <class Factors> struct Fragments {
    FragmentA a[RUNS];
    // Of the lane's upper row, and of its lower.
    Factors factors[2];
};

// What a lane needs of one tile's chunk.
template <class L, Reading READING> struct Packed {
    CodeWords<L> words;
    Rest<L::REST_BYTES> rest;

    DEVICE Packed(const uint8_t* chunk) {
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) words[plane] = read<READING>((const uint32_t*)chunk + 32 * plane + lane());
        rest.template load<READING>(chunk + L::CODE_PLANES * PLANE_BYTES, lane() / 4);
    }

    // `half` is 0 for the upper tile, and 1 for the lower.
    DEVICE void unpack(Fragments<FactorsOf<L>>& fragments, int half, const Grid& grid) const {
        auto& factors = fragments.factors[half] = L::factors(rest.words);
        if constexpr (FactorsOf<L>::NARROW) factors.d *= 1 << L::SHIFT;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            uint32_t& codes = half == 0 ? fragments.a[run].upper : fragments.a[run].lower;
            if constexpr (L::HAS_GRID) codes = L::look_up(grid, words, rest.words, run, threadIdx.x % 4);
            else if constexpr (FactorsOf<L>::NARROW) codes = L::negated_products(words, run, factors.scale(run));
            else codes = L::codes(words, run);
        }
    }
};

// Multiplies by eight tokens' chunks, which `token_at(0)` to `token_at(7)` find in shared memory.
// Span by span, `use(span, i, product)` gets number `i` of a C fragment, before the activations' scale.
template <class Factors, class TokenAt, class Use> DEVICE void multiply_chunk(const Fragments<Factors>& weights, TokenAt token_at, Use use) {
    constexpr int STEP_RUNS = Factors::NARROW ? 2 : Factors::GROUP_RUNS;
    const auto& a = weights.a;
    Sums sums[2] = {token_at(fragment_column()).sums(), token_at(fragment_column() + 1).sums()};
    auto finish = [&](int span, const FragmentC<int>& dots) {
#pragma unroll
        for (int i = 0; i < 4; i++) use(span, i, weights.factors[i / 2].product(span, Factors::NARROW ? -dots.at[i] : dots.at[i], sums[i % 2]));
    };
    FragmentC<int> scaled = {};
#pragma unroll
    for (int first = 0; first < RUNS; first += 4) {
        uint32_t b[4];
        load_fragments(b, &token_at(lane() % 8).runs[first + lane() / 8]);
#pragma unroll
        for (int run = first; run < first + 4; run += STEP_RUNS) {
            FragmentC<int> dots = {};
            if constexpr (STEP_RUNS == 1) mma_bytes(dots, a[run], b[run % 4]);
            else mma_bytes(Factors::NARROW ? scaled : dots, a[run], a[run + 1], b[run % 4], b[run % 4 + 1]);
            if constexpr (!Factors::LARGE) {
                finish(run / STEP_RUNS, dots);
            } else if constexpr (!Factors::NARROW) {
#pragma unroll
                for (int i = 0; i < 4; i++) scaled.at[i] += weights.factors[i / 2].scale(run / STEP_RUNS) * dots.at[i];
            }
        }
    }
    if constexpr (Factors::LARGE) finish(0, scaled);
}
