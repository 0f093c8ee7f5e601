// What matvec.cu shares with its variants: all but the order in which warps take the weights.
#pragma once

#include "products.cuh"

constexpr int STEP_CHUNKS = 4, MOST_TOKENS = 4;

ARGUMENTS Matvec {
    Source source;
    Product products[MOST_PRODUCTS];
    // If `chosen` is not null, the blocks with each y serve one choice.
    const int* chosen;
    ExpertSlots experts;
    // If it has logits, the last block to finish routes the tokens.
    Route route;
    unsigned* arrivals;
    // The units of all products, the warps that share them, and how far each warp reads ahead.
    int tokens, units, warps, ahead_bytes;
    // Where each encoding starts in shared memory, in chunks, or -1 if nothing needs it.
    int small_at, large_at;
    // The operands' grids, which lie after the encodings.
    GridCopy grids[MOST_GRIDS];
    int grid_count, unused;
};

// The expert that this block serves. A dense matrix counts as expert 0.
struct Choice {
    bool is_here = true;
    int expert = 0, first_token = 0;
    size_t offset = 0;

    DEVICE Choice(const Matvec& job) {
        if (!job.chosen) return;
        wait_for_earlier_launches();
        expert = job.chosen[blockIdx.y];
        int slot = job.experts.slot(expert);
        is_here = slot >= 0;
        offset = slot * job.experts.slot_bytes;
        first_token = blockIdx.y / job.experts.sharing;
    }

    DEVICE const uint8_t* weights(const Operand& operand, int unit) const { return operand.weights + offset + (size_t)unit * operand.unit_bytes; }
};

// One row of a chunk, in registers. Codes from a grid are looked up once for all tokens, and the
// others stay packed.
template <class L> struct ChunkRow {
    using Factors = FactorsOf<L>;
    uint32_t words[4][L::HAS_GRID ? RUNS : L::CODE_PLANES];
    Factors factors;

    // `plane_at(plane)` gives the row's 16 bytes of a plane of codes.
    template <class PlaneAt> DEVICE void take(PlaneAt plane_at, const Rest<L::REST_BYTES>& rest, const Grid& grid) {
        CodeWords<L> packed[4];
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) {
            uint4 loaded = plane_at(plane);
#pragma unroll
            for (int t = 0; t < 4; t++) (L::HAS_GRID ? packed[t][plane] : words[t][plane]) = word_of(loaded, t);
        }
        factors = L::factors(rest.words);
        if constexpr (L::HAS_GRID) {
#pragma unroll
            for (int index = 0; index < 4 * RUNS; index++)
                words[index % 4][index / 4] = L::look_up(grid, packed[index % 4], rest.words, index / 4, index % 4);
        }
    }

    DEVICE void load(const uint8_t* chunk, int row, const Grid& grid) {
        Rest<L::REST_BYTES> rest;
        rest.template load<ONCE>(chunk + L::CODE_PLANES * PLANE_BYTES, row);
        take([&](int plane) { return load_once(chunk + plane * PLANE_BYTES + 16 * row); }, rest, grid);
    }

    DEVICE uint32_t codes(int run, int t) const {
        if constexpr (L::HAS_GRID) return words[t][run];
        else return L::codes(words[t], run);
    }

    // Each span's product with `x`, before the activations' scale.
    DEVICE void multiply(const Encoded& x, float (&products)[Factors::SPANS]) const {
        constexpr int GROUP_RUNS = Factors::GROUP_RUNS;
        Sums sums = x.sums();
        int scaled = 0;
#pragma unroll
        for (int group = 0; group < RUNS / GROUP_RUNS; group++) {
            int dot = 0;
#pragma unroll
            for (int run = group * GROUP_RUNS; run < (group + 1) * GROUP_RUNS; run++) {
                uint4 activations = x.runs[run];
#pragma unroll
                for (int t = 0; t < 4; t++) dot = __dp4a((int)codes(run, t), (int)word_of(activations, t), dot);
            }
            if constexpr (Factors::LARGE) scaled += factors.scale(group) * dot;
            else products[group] = factors.product(group, dot, sums);
        }
        if constexpr (Factors::LARGE) products[0] = factors.product(0, scaled, sums);
    }
};

// Leaves token t's product with row r in lane 8t + r.
template <class L>
DEVICE float multiply_floats(const Matvec& job, const uint8_t* weights, int rows, int first_token, const float* scales) {
    int columns = job.source.columns;
    float result = 0.0f;
#pragma unroll 1
    for (int index = 0; index < rows * job.tokens; index++) {
        int row = index / job.tokens, token = index % job.tokens;
        float sum = 0.0f, scale = scales[token];
#pragma unroll 1
        for (int first = 8 * lane(); first < columns; first += STEP_CHUNKS * CHUNK) {
            Eight loaded[STEP_CHUNKS];
#pragma unroll
            for (int i = 0; i < STEP_CHUNKS; i++)
                loaded[i] = L::load(weights, (size_t)row * columns + min(first + i * CHUNK, columns - 8));
#pragma unroll
            for (int i = 0; i < STEP_CHUNKS; i++)
                if (first + i * CHUNK < columns)
                    sum = loaded[i].dot(job.source.load(first_token + token, first + i * CHUNK, scale), sum);
        }
        sum = sum_lanes(sum);
        if (lane() == token * TILE_ROWS + row) result = sum;
    }
    return result;
}

DEVICE float multiply_floats(const Matvec& job, Format format, const uint8_t* weights, int rows, int first_token, const float* scales) {
    float result = 0.0f;
    with_float_layout(format, [&](auto layout) { result = multiply_floats<decltype(layout)>(job, weights, rows, first_token, scales); });
    return result;
}

DEVICE void encode_tokens(const Matvec& job, int first_token, float* scales) {
    int columns = job.source.columns, chunks = chunks_in(columns);
#pragma unroll 1
    for (int token = 0; token < job.tokens; token++) {
        float scale = job.source.scale(first_token + token);
        if (threadIdx.x == 0) scales[token] = scale;
        if (job.small_at < 0 && job.large_at < 0) continue;
#pragma unroll 1
        for (int chunk = warp(); chunk < chunks; chunk += SOURCE_WARPS) {
            int column = chunk * CHUNK + 8 * lane(), at = token * chunks + chunk;
            Eight x = column < columns ? job.source.load(first_token + token, column, scale) : Eight{};
            if (job.small_at >= 0) encode_chunk<4>(x, column >= columns, encoded_tokens[job.small_at + at]);
            if (job.large_at >= 0) encode_chunk<32>(x, false, encoded_tokens[job.large_at + at]);
        }
    }
}

// Copies the grids, waits for the tokens, and encodes them. `scales` gets the factors of their norms.
DEVICE void fill_shared_memory(const Matvec& job, int first_token, float* scales) {
#pragma unroll 1
    for (int index = 0; index < job.grid_count; index++) job.grids[index].start();
    wait_for_earlier_launches();
    encode_tokens(job, first_token, scales);
    finish_copies();
    __syncthreads();
}

// A warp computes and writes one of all the units. `multiply(operand, weights, rows)` must leave
// token t's product with row r in lane 8t + r.
template <class Multiply> DEVICE void multiply_unit(const Matvec& job, const Choice& choice, int unit, Multiply multiply) {
    const Product& product = job.products[find_product(job.products, unit)];
    int first_row = unit * product.unit_rows, rows = min(product.unit_rows, product.rows - first_row);
    int row = lane() % TILE_ROWS, token = lane() / TILE_ROWS;
    float gate = 0.0f, value = 0.0f;
#pragma unroll 1
    for (int part = 0; part < product.operand_count(); part++) {
        const Operand& operand = product.operands[part];
        gate = value;
        value = multiply(operand, choice.weights(operand, unit), rows);
        value = operand.affine(value, choice.expert, product.rows, first_row + min(row, rows - 1));
    }
    if (row < rows && token < job.tokens) product.write(blockIdx.y + token, first_row + row, gate, value);
}

DEVICE void route_if_last(const Matvec& job) {
    if (!job.route.logits || !arrives_last(job.arrivals, gridDim.x)) return;
#pragma unroll 1
    for (int token = 0; token < job.tokens; token++) choose_experts(job.route, token);
}
