// Functions of one number, with the same bits as the scalar kernels' on the CPU.
#pragma once

#include "ptx.cuh"

#define NEGATIVE_INFINITY __uint_as_float(0xff800000)

// Unlike `fminf` and `fmaxf`, this keeps a NaN, so that damaged weights reach the logits.
DEVICE float clamp(float x, float limit) { return x < -limit ? -limit : x > limit ? limit : x; }

DEVICE float exponential(float x) {
    constexpr float ROUNDER = 12582912.0f;
    x = clamp(x, 87.0f);
    float rounded = fmaf(x, 1.44269504088896340736f, ROUNDER), n = rounded - ROUNDER;
    float rest = fmaf(n, 1.9046542e-9f, fmaf(n, -0.693147180559945309417f, x));
    float series = fmaf(fmaf(1.0f / 720, rest, 1.0f / 120), rest, 1.0f / 24);
    series = fmaf(fmaf(series, rest, 1.0f / 6), rest, 0.5f);
    series = fmaf(fmaf(series, rest, 1.0f), rest, 1.0f);
    return series * __uint_as_float((__float_as_uint(rounded) << 23) + 0x3f800000);
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(0.0f - x)); }
DEVICE float silu(float x) { return x / (1.0f + exponential(0.0f - x)); }
DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(exponential(x)); }

// The weight of a score that is `-x` below the largest.
DEVICE float softmax_weight(float x) { return x <= -60.0f ? 0.0f : exponential(x); }

DEVICE float inverse_rms(float squares, int count, float epsilon) {
    return 1.0f / sqrtf(squares / count + epsilon);
}

// Saturates, because an infinity would turn a masked position into NaN.
DEVICE uint16_t to_finite_half(float x) { return to_half(clamp(x, 65504.0f)); }

// An integer that sorts as `x` does, and gives a NaN a place too.
DEVICE uint32_t sort_key(float x) {
    uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_sort_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// What a kernel does with each value that it computes. The gating effects multiply it by an
// activation of the gate, which is the number that the output already holds.
enum Effect : int { STORE, ADD, SQUARED_RELU, GATE_SILU, GATE_RELU, GATE_SIGMOID, GATE_GELU, GATE_CLAMPED_SWIGLU };

DEVICE float gated(Effect effect, float gate, float value) {
    if (effect == GATE_RELU) return gate <= 0.0f ? 0.0f : value * gate;
    // GELU's tanh approximation is the gate times the sigmoid of this cubic.
    float logit = effect == GATE_GELU ? gate * fmaf(gate * gate, 0.071354814f, 1.5957692f) : gate;
    if (effect == GATE_CLAMPED_SWIGLU) {
        gate = gate > 7.0f ? 7.0f : gate;
        logit = gate * 1.702f;
        value = clamp(value, 7.0f) + 1.0f;
    }
    return value * ((effect == GATE_SIGMOID ? 1.0f : gate) / (1.0f + exponential(0.0f - logit)));
}

DEVICE void apply(Effect effect, float scale, float value, float* out) {
    if (effect == SQUARED_RELU) *out = gated(GATE_RELU, value, value);
    else *out = effect == STORE ? value * scale : effect == ADD ? fmaf(value, scale, *out) : gated(effect, *out, value);
}
