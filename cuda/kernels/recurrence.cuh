// The arguments of the recurrent layers, for delta.cu, scan.cu and their plain forms.
#pragma once

#include "math.cuh"
#include "warp.cuh"

constexpr int TAPS = 4, SCAN_COLUMNS = 32;

ARGUMENTS DeltaNet {
    // For each token: the queries, keys and values; the gates; and one alpha and beta for each head.
    const float* channels;
    const float* gates;
    const float* alphas;
    const float* betas;
    float* out;
    const float* taps;
    const float* decay_rates;
    const float* alpha_biases;
    const float* norm;
    const Span* spans;
    // Within a sequence, each head's matrix and then its history.
    float* states;
    size_t sequence_len;
    float epsilon;
    int key_heads, value_heads, tiled;
    // The activation of the output gate.
    Effect gate;
    int unused;
};

ARGUMENTS Scan {
    const float* queries;
    const float* keys;
    const float* values;
    // For each token and head, the logit of its decay and of its rate. KDA has a decay for each dimension of a key.
    const float* decays;
    const float* rates;
    float* out;
    const float* decay_rates;
    const float* decay_biases;
    // Mamba-2 adds this much of each head's value to its result. KDA has none.
    const float* skips;
    const Span* spans;
    float* states;
    size_t sequence_len;
    // KDA's least logarithm of a decay, and the epsilon in the lengths of its queries and keys.
    float lower_bound, epsilon;
    int heads, key_heads, key_size, value_size;
};
