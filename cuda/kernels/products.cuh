// The products of one source, as the kernels for a few tokens take them: several in one launch.
#pragma once

#include "activations.cuh"
#include "routing.cuh"

constexpr int MOST_PRODUCTS = 4, MOST_GRIDS = 8;

ARGUMENTS Operand {
    const uint8_t* weights;
    Affine affine;
    Format format;
    // From one unit of rows to the next.
    int unit_bytes;
    // Where its grid is in shared memory, if it has one, and the spans in each of its chunks.
    int grid_at, spans;
};

ARGUMENTS Product {
    // With a gating effect, the first is the gate and the second is multiplied by it.
    Operand operands[2];
    float* out;
    Effect effect;
    float scale;
    // The rows are shared out in units. In matvec.cu that is a tile, or one row if the weights are all floats.
    int rows, unit_rows, units;
    // From one token's outputs to the next one's.
    int out_width;

    DEVICE int operand_count() const { return effect >= GATE_SILU ? 2 : 1; }

    // `gate` counts only if there are two operands.
    DEVICE void write(int output_row, int row, float gate, float value) const {
        float* place = out + (size_t)output_row * out_width + row;
        if (operand_count() == 2) *place = gated(effect, gate, value);
        else apply(effect, scale, value, place);
    }
};

extern __shared__ Encoded encoded_tokens[];

// Turns an index among all units into one within the product whose number it returns.
DEVICE int find_product(const Product (&products)[MOST_PRODUCTS], int& unit) {
    int index = 0;
#pragma unroll 1
    while (unit >= products[index].units) unit -= products[index++].units;
    return index;
}

// The second half of split-K. Other warps have left each span's product in shared memory, `step`
// floats apart. Adding those in ascending order gives the bits of a warp that walks the whole row.
struct Fold {
    const float* products;
    int step;
    // The token's chunks, which are `x_step` apart.
    const Encoded* x;
    int x_step, chunks;

    template <int SPANS> DEVICE float add(float total) const {
#pragma unroll(SPANS == 1 ? 4 : 1)
        for (int chunk = 0; chunk < chunks; chunk++) {
#pragma unroll
            for (int span = 0; span < SPANS; span++)
                total = fmaf(products[(chunk * SPANS + span) * step], x[chunk * x_step].scales[span * 8 / SPANS], total);
        }
        return total;
    }

    DEVICE float add_to(float total, int spans) const { return spans == 1 ? add<1>(total) : spans == 8 ? add<8>(total) : add<16>(total); }
};
