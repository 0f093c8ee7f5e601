// F32, F16 and BF16.
#pragma once

#include "../warp.cuh"

// A format's number in GGUF. Those of the quantized formats are in formats.cuh.
enum Format : int { F32 = 0, F16 = 1, BF16 = 30 };

DEVICE bool is_float(Format format) { return format == F32 || format == F16 || format == BF16; }

// What one lane takes of 256 floats.
struct Eight {
    float at[8];

    static DEVICE Eight load(const float* values) {
        float4 a = ((const float4*)values)[0], b = ((const float4*)values)[1];
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }

    DEVICE float dot(const Eight& other, float sum) const {
#pragma unroll
        for (int i = 0; i < 8; i++) sum = fmaf(at[i], other.at[i], sum);
        return sum;
    }
};

// Float matrices lie as in the file, row after row.
template <Format FORMAT> struct FloatLayout {
    static DEVICE Eight load(const uint8_t* weights, size_t index) {
        if constexpr (FORMAT == F32) {
            float4 a = __ldg((const float4*)(weights + 4 * index)), b = __ldg((const float4*)(weights + 4 * index) + 1);
            return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        } else {
            uint4 words = __ldg((const uint4*)(weights + 2 * index));
            Eight values;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t bits = word_of(words, i / 2) >> (i % 2 * 16);
                values.at[i] = FORMAT == F16 ? from_half(bits) : __uint_as_float(bits << 16);
            }
            return values;
        }
    }
};

template <class Use> DEVICE void with_float_layout(Format format, Use use) {
    if (format == F32) use(FloatLayout<F32>{});
    else if (format == F16) use(FloatLayout<F16>{});
    else use(FloatLayout<BF16>{});
}
