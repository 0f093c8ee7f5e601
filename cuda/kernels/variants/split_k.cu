// matvec.cu for one token, with split-K, so that a short matrix gives work to every warp. It has the same bits.
//
// A block owns a run of tiles. A *step* is four chunks of a tile, and the warps take the steps in turn.
// They leave each span's product in shared memory, and a thread for each row adds those up in order.
// A warp's first step is on its way to its registers before the token has even been computed.

#include "../matvec.cuh"

// The quantized products come first, and `matvec.units` counts only theirs.
ARGUMENTS SplitK {
    Matvec matvec;
    int float_units;
    // From piece `floats_at` on, shared memory has `unit_floats` for each of the units in a round.
    int floats_at, unit_floats, round_units;
};

// One row of a chunk in any format, as it was loaded. So no format's code has to hold the wait for the token.
struct LoadedRow {
    // Q8_0's rows are the longest.
    static constexpr int MOST_PLANES = Q8_0::CHUNK_BYTES / PLANE_BYTES;
    uint4 planes[MOST_PLANES];
    // From the planes of 8, 4 and 2 bytes.
    uint2 eight;
    uint32_t four, two;

    DEVICE void load(const uint8_t* chunk, int row_bytes, int row) {
#pragma unroll
        for (int plane = 0; plane < MOST_PLANES; plane++)
            if (plane < row_bytes / 16) planes[plane] = load_once(chunk + plane * PLANE_BYTES + 16 * row);
        if (row_bytes & 8) eight = __ldg((const uint2*)(chunk + TILE_ROWS * (row_bytes & ~15)) + row);
        if (row_bytes & 4) four = __ldg((const uint32_t*)(chunk + TILE_ROWS * (row_bytes & ~7)) + row);
        if (row_bytes & 2) two = __ldg((const uint16_t*)(chunk + TILE_ROWS * (row_bytes & ~3)) + row);
    }

    template <class L> DEVICE ChunkRow<L> as(const Grid& grid) const {
        constexpr int BYTES = L::REST_BYTES;
        static_assert(L::CHUNK_BYTES / PLANE_BYTES <= MOST_PLANES);
        Rest<BYTES> rest;
#pragma unroll
        for (int word = 0; word < BYTES / 16 * 4; word++) rest.words[word] = word_of(planes[L::CODE_PLANES + word / 4], word % 4);
        if constexpr (BYTES & 8) rest.words[BYTES / 16 * 4] = eight.x, rest.words[BYTES / 16 * 4 + 1] = eight.y;
        if constexpr (BYTES & 4) rest.words[BYTES / 8 * 2] = four;
        if constexpr (BYTES & 2) rest.words[BYTES / 4] = two;
        ChunkRow<L> row;
        row.take([&](int plane) { return planes[plane]; }, rest, grid);
        return row;
    }
};

// As many units of one product as shared memory has room for. Its steps go by unit, operand and chunk.
struct Round {
    int product = 0, first, units = 0, steps = 0;

    DEVICE static int chunks(const SplitK& job) { return chunks_in(job.matvec.source.columns); }
    DEVICE static int tile_steps(const SplitK& job) { return (chunks(job) + STEP_CHUNKS - 1) / STEP_CHUNKS; }

    // It starts with unit `start` among all, and is empty if that is the block's `end`.
    DEVICE Round(const SplitK& job, int start, int end) : first(start) {
        if (start == end) return;
        product = find_product(job.matvec.products, first);
        units = min(min(end - start, job.round_units), job.matvec.products[product].units - first);
        steps = units * job.matvec.products[product].operand_count() * tile_steps(job);
    }

    // Where an operand's products for one of these units are: by chunk, span and row.
    DEVICE float* products(const SplitK& job, int unit, int part) const {
        int before = part * job.matvec.products[product].operands[0].spans * chunks(job) * TILE_ROWS;
        return (float*)(shared_grids + job.floats_at) + unit * job.unit_floats + before;
    }
};

// A lane's part of a step: lane 8q + r has row r of the step's chunk q, if there is one.
struct Step {
    int unit, part, chunk;

    DEVICE Step(const SplitK& job, const Round& round, int step) {
        int tile = step / Round::tile_steps(job), is_gated = job.matvec.products[round.product].operand_count() - 1;
        unit = tile >> is_gated, part = tile & is_gated;
        chunk = (step - tile * Round::tile_steps(job)) * STEP_CHUNKS + lane() / TILE_ROWS;
    }
};

DEVICE const Encoded* token_for(const Matvec& job, const Operand& operand) {
    return encoded_tokens + (operand.spans == 1 ? job.large_at : job.small_at);
}

DEVICE void load_step(const SplitK& job, const Choice& choice, const Round& round, int index, LoadedRow& loaded) {
    if (index >= round.steps) return;
    Step step(job, round, index);
    const Operand& operand = job.matvec.products[round.product].operands[step.part];
    int chunks = Round::chunks(job), chunk_bytes = operand.unit_bytes / chunks;
    const uint8_t* tile = choice.weights(operand, round.first + step.unit);
    loaded.load(tile + min(step.chunk, chunks - 1) * chunk_bytes, chunk_bytes / TILE_ROWS, lane() % TILE_ROWS);
}

DEVICE void multiply_step(const SplitK& job, const Round& round, int index, const LoadedRow& loaded) {
    Step step(job, round, index);
    if (step.chunk >= Round::chunks(job)) return;
    const Operand& operand = job.matvec.products[round.product].operands[step.part];
    const Encoded& x = token_for(job.matvec, operand)[step.chunk];
    float* out = round.products(job, step.unit, step.part) + step.chunk * operand.spans * TILE_ROWS + lane() % TILE_ROWS;
    with_layout(operand.format, [&](auto layout) {
        using L = decltype(layout);
        float products[FactorsOf<L>::SPANS];
        loaded.as<L>(grid_at(operand.grid_at)).multiply(x, products);
#pragma unroll
        for (int span = 0; span < FactorsOf<L>::SPANS; span++) out[span * TILE_ROWS] = products[span];
    });
}

DEVICE void fold_round(const SplitK& job, const Choice& choice, const Round& round) {
    const Product& product = job.matvec.products[round.product];
#pragma unroll 1
    for (int index = threadIdx.x; index < round.units * TILE_ROWS; index += SOURCE_THREADS) {
        int row = round.first * TILE_ROWS + index;
        if (row >= product.rows) break;
        float gate = 0.0f, value = 0.0f;
#pragma unroll 1
        for (int part = 0; part < product.operand_count(); part++) {
            const Operand& operand = product.operands[part];
            const float* products = round.products(job, index / TILE_ROWS, part) + index % TILE_ROWS;
            Fold fold = {products, TILE_ROWS, token_for(job.matvec, operand), 1, Round::chunks(job)};
            gate = value;
            value = operand.affine(fold.add_to(0.0f, operand.spans), choice.expert, product.rows, row);
        }
        product.write(blockIdx.y, row, gate, value);
    }
}

extern "C" __global__ void __launch_bounds__(SOURCE_THREADS, 1) matvec_split(const __grid_constant__ SplitK job) {
    __shared__ float scales[1];
    const Matvec& matvec = job.matvec;
    let_next_launch_start();
    Choice choice(matvec);
    if (!choice.is_here) return;
    // The shuffle shows the compiler that a warp stays together.
    int own_step = __shfl_sync(ALL_LANES, warp(), 0);
    int start = matvec.units * blockIdx.x / gridDim.x, end = matvec.units * (blockIdx.x + 1) / gridDim.x;
    Round round(job, start, end);
    LoadedRow loaded = {};
    load_step(job, choice, round, own_step, loaded);
    fill_shared_memory(matvec, choice.first_token, scales);

#pragma unroll 1
    while (round.units > 0) {
#pragma unroll 1
        for (int step = own_step; step < round.steps; step += SOURCE_WARPS) {
            multiply_step(job, round, step, loaded);
            load_step(job, choice, round, step + SOURCE_WARPS, loaded);
        }
        // The memory stays busy during the fold.
        Round next(job, start += round.units, end);
        load_step(job, choice, next, own_step, loaded);
        __syncthreads();
        fold_round(job, choice, round);
        __syncthreads();
        round = next;
    }

    // Floats are routers and the like, which have few rows.
#pragma unroll 1
    for (int unit = own_step * gridDim.x + blockIdx.x; unit < job.float_units; unit += SOURCE_WARPS * gridDim.x)
        multiply_unit(matvec, choice, matvec.units + unit, [&](const Operand& operand, const uint8_t* weights, int rows) {
            return multiply_floats(matvec, operand.format, weights, rows, choice.first_token, scales);
        });
    route_if_last(matvec);
}
