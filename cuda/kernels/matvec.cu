// Matrices times up to four tokens, with `dp4a`: the kernel that decode spends its time in.
//
// One block on each multiprocessor normalizes and encodes the tokens into shared memory, while its
// first weights are on their way to L2. Then each warp takes whole tiles, four chunks at a time:
// lane 8q + r has row r of chunk q. The sums within a span of weights are exact, and the spans are
// folded in ascending order, so a quantized product has the same bits as on the CPU.

#include "matvec.cuh"

// Like `multiply_floats`, this leaves token t's product with row r in lane 8t + r.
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

extern "C" __global__ void __launch_bounds__(SOURCE_THREADS, 1) matvec(const __grid_constant__ Matvec job) {
    __shared__ float scales[MOST_TOKENS];
    let_next_launch_start();
    Choice choice(job);
    if (!choice.is_here) return;
    // Consecutive units go to different multiprocessors. The shuffle shows the compiler that a warp
    // stays together.
    int first_unit = __shfl_sync(ALL_LANES, warp(), 0) * gridDim.x + blockIdx.x;
    if (first_unit >= job.warps) first_unit = job.units;
    if (first_unit < job.units) {
        int unit = first_unit;
        const Operand& operand = job.products[find_product(job.products, unit)].operands[0];
        prefetch(choice.weights(operand, unit), 0, min(job.ahead_bytes, operand.unit_bytes));
    }
    fill_shared_memory(job, choice.first_token, scales);

#pragma unroll 1
    for (int unit = first_unit; unit < job.units; unit += job.warps)
        multiply_unit(job, choice, unit, [&](const Operand& operand, const uint8_t* weights, int rows) {
            float value = 0.0f;
            if (is_float(operand.format)) value = multiply_floats(job, operand.format, weights, rows, choice.first_token, scales);
            else with_layout(operand.format, [&](auto layout) { value = multiply_tile<decltype(layout)>(job, weights, grid_at(operand.grid_at)); });
            return value;
        });
    route_if_last(job);
}
