// Matrices times up to four tokens, with `dp4a`: the kernel that decode spends its time in.
//
// One block on each multiprocessor normalizes and encodes the tokens into shared memory, while its
// first weights are on their way to L2. Then each warp takes whole tiles, four chunks at a time:
// lane 8q + r has row r of chunk q. The sums within a span of weights are exact, and the spans are
// folded in ascending order, so a quantized product has the same bits as on the CPU.

#include "activations.cuh"
#include "routing.cuh"

constexpr int STEP_CHUNKS = 4, MOST_TOKENS = 4, MOST_PRODUCTS = 4, MOST_GRIDS = 8;

ARGUMENTS Operand {
    const uint8_t* weights;
    Affine affine;
    Format format;
    // From one unit of rows to the next.
    int unit_bytes;
    // Where its grid is in shared memory, if it has one.
    int grid_at, unused;
};

ARGUMENTS Product {
    // With a gating effect, the first is the gate and the second is multiplied by it.
    Operand operands[2];
    float* out;
    Effect effect;
    float scale;
    // A warp takes a unit at a time: a tile, or one row if the weights are all floats.
    int rows, unit_rows, units;
    // From one token's outputs to the next one's.
    int out_width;
};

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

extern __shared__ Encoded encoded_tokens[];

// One row of a chunk, in registers. Codes from a grid are looked up once for all tokens, and the
// others stay packed.
template <class L> struct ChunkRow {
    using Factors = FactorsOf<L>;
    uint32_t words[4][L::HAS_GRID ? RUNS : L::CODE_PLANES];
    Factors factors;

    DEVICE void load(const uint8_t* chunk, int row, const Grid& grid) {
        CodeWords<L> packed[4];
#pragma unroll
        for (int plane = 0; plane < L::CODE_PLANES; plane++) {
            uint4 loaded = load_once(chunk + plane * PLANE_BYTES + 16 * row);
#pragma unroll
            for (int t = 0; t < 4; t++) (L::HAS_GRID ? packed[t][plane] : words[t][plane]) = word_of(loaded, t);
        }
        Rest<L::REST_BYTES> rest;
        rest.template load<true>(chunk + L::CODE_PLANES * PLANE_BYTES, row);
        factors = L::factors(rest.words);
        if constexpr (L::HAS_GRID) {
#pragma unroll
            for (int index = 0; index < 4 * RUNS; index++)
                words[index % 4][index / 4] = L::look_up(grid, packed[index % 4], rest.words, index / 4, index % 4);
        }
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

// This and `multiply_floats` leave token t's product with row r in lane 8t + r.
template <class L> DEVICE float multiply_tile(const Matvec& job, const uint8_t* tile, const Grid& grid) {
    using Factors = FactorsOf<L>;
    constexpr int SPANS = Factors::SPANS, STEP_BYTES = STEP_CHUNKS * L::CHUNK_BYTES;
    int row = lane() % TILE_ROWS, quarter = lane() / TILE_ROWS, chunks = chunks_in(job.source.columns);
    ChunkRow<L> weights = {};
    float result = 0.0f;
    // One loop over steps and tokens. Out of an inner loop the compiler would lift the unpacking,
    // which then fills the registers that keep the loads from shared memory in flight.
#pragma unroll 1
    for (int first = 0, token = 0; first < chunks;) {
        int chunk = min(first + quarter, chunks - 1), done = first * L::CHUNK_BYTES;
        if (token == 0) {
            prefetch(tile, done + max(STEP_BYTES, job.ahead_bytes),
                     min(done + STEP_BYTES + job.ahead_bytes, chunks * L::CHUNK_BYTES));
            weights.load(tile + chunk * L::CHUNK_BYTES, row, grid);
        }
        const Encoded& x = encoded_tokens[(Factors::LARGE ? job.large_at : job.small_at) + token * chunks + chunk];
        float products[SPANS], scales[SPANS];
        weights.multiply(x, products);
#pragma unroll
        for (int span = 0; span < SPANS; span++) scales[span] = x.scales[scale_index<Factors>(span)];

        // The running total passes through the four quarters in turn.
        float total = __shfl_sync(ALL_LANES, result, token * TILE_ROWS + row);
#pragma unroll
        for (int turn = 0; turn < STEP_CHUNKS; turn++) {
            float advanced = total;
#pragma unroll
            for (int span = 0; span < SPANS; span++) advanced = fmaf(products[span], scales[span], advanced);
            advanced = __shfl_sync(ALL_LANES, advanced, turn * TILE_ROWS + row);
            if (first + turn < chunks) total = advanced;
        }
        if (quarter == token) result = total;
        token = opaque(token + 1 < job.tokens ? token + 1 : 0);
        first += token == 0 ? STEP_CHUNKS : 0;
    }
    return result;
}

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

// Turns an index among all units into one within the product that it returns.
DEVICE const Product& find_product(const Matvec& job, int& unit) {
    int index = 0;
#pragma unroll 1
    while (unit >= job.products[index].units) unit -= job.products[index++].units;
    return job.products[index];
}

extern "C" __global__ void __launch_bounds__(SOURCE_THREADS, 1) matvec(const __grid_constant__ Matvec job) {
    __shared__ float scales[MOST_TOKENS];
    int choice = blockIdx.y, first_token = 0;
    size_t offset = 0;
    if (job.chosen) {
        int slot = job.experts.slot(job.chosen[choice]);
        if (slot < 0) return;
        offset = slot * job.experts.slot_bytes;
        first_token = choice / job.experts.sharing;
    }
    // Consecutive units go to different multiprocessors. The shuffle shows the compiler that a warp
    // stays together.
    int first_unit = __shfl_sync(ALL_LANES, warp(), 0) * gridDim.x + blockIdx.x;
    if (first_unit >= job.warps) first_unit = job.units;
    if (first_unit < job.units) {
        int unit = first_unit;
        const Operand& operand = find_product(job, unit).operands[0];
        prefetch(operand.weights + offset + (size_t)unit * operand.unit_bytes, 0, min(job.ahead_bytes, operand.unit_bytes));
    }
#pragma unroll 1
    for (int index = 0; index < job.grid_count; index++) job.grids[index].start();
    encode_tokens(job, first_token, scales);
    finish_copies();
    __syncthreads();

#pragma unroll 1
    for (int index = first_unit; index < job.units; index += job.warps) {
        int unit = index;
        const Product& product = find_product(job, unit);
        int first_row = unit * product.unit_rows, rows = min(product.unit_rows, product.rows - first_row);
        bool has_gate = product.effect >= GATE_SILU;
        float gate = 0.0f, value = 0.0f;
#pragma unroll 1
        for (int part = 0; part <= has_gate; part++) {
            const Operand& operand = product.operands[part];
            const uint8_t* weights = operand.weights + offset + (size_t)unit * operand.unit_bytes;
            gate = value;
            if (is_float(operand.format))
                with_float_layout(operand.format, [&](auto layout) {
                    value = multiply_floats<decltype(layout)>(job, weights, rows, first_token, scales);
                });
            else
                with_layout(operand.format, [&](auto layout) {
                    value = multiply_tile<decltype(layout)>(job, weights, grid_at(operand.grid_at));
                });
            int expert = job.chosen ? min((unsigned)job.chosen[choice], job.experts.experts - 1u) : 0;
            value = operand.affine(value, expert, product.rows, first_row + min(lane() % TILE_ROWS, rows - 1));
        }
        int row = lane() % TILE_ROWS, token = lane() / TILE_ROWS;
        if (row < rows && token < job.tokens) {
            float* out = product.out + (size_t)(choice + token) * product.out_width + first_row + row;
            if (has_gate) *out = gated(product.effect, gate, value);
            else apply(product.effect, product.scale, value, out);
        }
    }

    if (job.route.logits && arrives_last(job.arrivals, gridDim.x)) {
#pragma unroll 1
        for (int token = 0; token < job.tokens; token++) choose_experts(job.route, token);
    }
}
