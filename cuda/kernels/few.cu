// Quantized matrices times 2 to 32 tokens, on the int8 tensor cores, with the bits of matvec.cu.
//
// So few tokens leave the memory as the limit, and a short matrix has too few rows to keep it busy.
// So this is split-K: `splits` warps share each strip of 16 rows. In a round each takes one chunk,
// and leaves its products in shared memory. A thread for each output then adds those up in order.

#include "fragments.cuh"
#include "products.cuh"

constexpr int FEW_WARPS = 8;
// How far L2 is asked to run ahead.
constexpr int AHEAD_ROUNDS = 2;

// A block takes one unit, which has `FEW_WARPS / splits` strips.
ARGUMENTS Few {
    const Encoded* small;
    const Encoded* large;
    Product products[MOST_PRODUCTS];
    // Shared memory holds two stages of tokens, then these, and from piece `floats_at` on, floats.
    GridCopy grids[MOST_GRIDS];
    int grid_count, floats_at;
    // `splits` is 2 to the power of `split_bits`.
    int tokens, columns, split_bits, unused;
};

struct FewBlock {
    const Few& job;
    const Product& product;
    int unit;
    // What follows is worked out anew wherever a `FewBlock` is made, so that it holds no registers meanwhile.
    int thread = opaque(threadIdx.x), chunks = chunks_in(job.columns), strips = FEW_WARPS >> job.split_bits, splits = 1 << job.split_bits;
    // This warp's strip within the unit, and its chunk within a round.
    int strip = thread / 32 >> job.split_bits, slice = thread / 32 & (splits - 1);
    // The outputs that this thread adds up are those of one row, for every `token_step`th token.
    int token_step = 2 * splits, first_token = thread * token_step / (32 * FEW_WARPS), own_row = thread & (strips * WARP_ROWS - 1);
    // The floats are rows of this length, one for each token. Their padding spreads a fragment over all banks.
    int stride = strips * WARP_ROWS + 4;

    // First come each operand's running totals, and then the products by chunk and span.
    DEVICE float* floats(int layer, int token) const { return (float*)(shared_grids + job.floats_at) + (layer * job.tokens + token) * stride; }
    DEVICE float& total(int part, int token) const { return floats(part, token)[own_row]; }
    DEVICE float* products(int span, int token) const { return floats(product.operand_count() + span, token); }

    // A round's tokens, by chunk and then by token.
    DEVICE Encoded* stage(int round) const { return encoded_tokens + round % 2 * splits * job.tokens; }
    DEVICE int chunk_in(int round) const { return round * splits + slice; }

    DEVICE int tile_bytes(const Operand& operand) const { return operand.unit_bytes / (2 * FEW_WARPS) * splits; }

    DEVICE Strip weights(const Operand& operand) const {
        return Strip(operand.weights, product.rows, tile_bytes(operand), unit * strips + strip);
    }

    DEVICE void prefetch_round(const Operand& operand, int round) const {
        if (chunk_in(round) < chunks) weights(operand).prefetch_chunk(chunk_in(round), tile_bytes(operand) / chunks);
    }

    DEVICE void start_stage(const Operand& operand, int round) const {
        if (chunk_in(round) >= chunks || lane() >= ENCODED_PIECES) return;
        const Encoded* input = (operand.spans == 1 ? job.large : job.small) + chunk_in(round);
#pragma unroll 1
        for (int token = strip; token < job.tokens; token += strips)
            start_copy((uint4*)(stage(round) + slice * job.tokens + token) + lane(), (const uint4*)(input + (size_t)token * chunks) + lane());
    }

    template <class Factors> DEVICE void store_products(const Fragments<Factors>& fragments, int round) const {
        const Encoded* staged = stage(round) + slice * job.tokens;
#pragma unroll 1
        for (int first = 0; first < job.tokens; first += 8) {
            auto token_at = [&](int token) -> const Encoded& { return staged[min(first + token, job.tokens - 1)]; };
            multiply_chunk(fragments, token_at, [&](int span, int i, float value) {
                int token = first + fragment_column() + i % 2;
                if (token < job.tokens) products(slice * Factors::SPANS + span, token)[strip * WARP_ROWS + fragment_row(i / 2)] = value;
            });
        }
    }

    DEVICE void multiply(const Operand& operand, int round) const {
        if (unit * product.unit_rows + strip * WARP_ROWS >= product.rows || chunk_in(round) >= chunks) return;
        Strip rows = weights(operand);
        with_layout(operand.format, [&](auto layout) {
            using L = decltype(layout);
            int at = chunk_in(round) * L::CHUNK_BYTES;
            Packed<L, CACHED> packed[2] = {rows.upper + at, rows.lower() + at};
            Fragments<FactorsOf<L>> fragments;
            packed[0].unpack(fragments, 0, grid_at(operand.grid_at));
            packed[1].unpack(fragments, 1, grid_at(operand.grid_at));
            store_products(fragments, round);
        });
    }

    DEVICE void add_up(int part, int round) const {
#pragma unroll 1
        for (int token = first_token; token < job.tokens; token += token_step) {
            Fold fold = {products(0, token) + own_row, job.tokens * stride, stage(round) + token, job.tokens, min(splits, chunks - round * splits)};
            total(part, token) = fold.add_to(round == 0 ? 0.0f : total(part, token), product.operands[part].spans);
        }
    }

    DEVICE void write() const {
        int row = unit * product.unit_rows + own_row, last = product.operand_count() - 1;
        if (row >= product.rows) return;
#pragma unroll 1
        for (int token = first_token; token < job.tokens; token += token_step) {
            auto result = [&](int part) { return product.operands[part].affine(total(part, token), 0, product.rows, row); };
            product.write(token, row, result(0), result(last));
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * FEW_WARPS, 2) matmul_few(const __grid_constant__ Few job) {
    let_next_launch_start();
    int unit = blockIdx.x;
    const Product& product = job.products[find_product(job.products, unit)];
    auto block = [&] { return FewBlock{job, product, unit}; };
#pragma unroll 1
    for (int index = 0; index < product.operand_count() * AHEAD_ROUNDS; index++)
        block().prefetch_round(product.operands[index / AHEAD_ROUNDS], index % AHEAD_ROUNDS);
#pragma unroll 1
    for (int index = 0; index < job.grid_count; index++) job.grids[index].start();
    wait_for_earlier_launches();

#pragma unroll 1
    for (int part = 0; part < product.operand_count(); part++) {
        const Operand& operand = product.operands[part];
        block().start_stage(operand, 0);
#pragma unroll 1
        for (int round = 0; round << job.split_bits < chunks_in(job.columns); round++) {
            FewBlock own = block();
            own.prefetch_round(operand, round + AHEAD_ROUNDS);
            // After this barrier the grids and one stage are full, and the last round has been added up.
            finish_copies();
            __syncthreads();
            own.start_stage(operand, round + 1);
            own.multiply(operand, round);
            __syncthreads();
            block().add_up(part, round);
        }
        __syncthreads();
    }
    block().write();
}
