// Choosing experts, and finding their weights. A *choice* is one token's use of one expert.
#pragma once

#include "math.cuh"
#include "warp.cuh"

constexpr int MOST_EXPERTS = 1024;

struct Route {
    const float* logits;
    // By token, then rank.
    int* chosen;
    float* weights;
    // `used` is at most 32.
    int experts, used, sigmoid_gating, unused;
};

// Takes one token's largest logits, best first and ties by index. The whole block calls it.
DEVICE void choose_experts(const Route& route, int token) {
    __shared__ uint32_t keys[MOST_EXPERTS];
    __shared__ float best[32];
    const float* logits = route.logits + (size_t)token * route.experts;
    bool damaged = false;
    for (int expert = threadIdx.x; expert < route.experts; expert += blockDim.x) {
        float logit = __ldcg(logits + expert);
        keys[expert] = sort_key(logit);
        damaged |= logit != logit;
    }
    damaged = __syncthreads_or(damaged);
    for (int expert = threadIdx.x; expert < route.experts; expert += blockDim.x) {
        float logit = __ldcg(logits + expert);
        uint32_t key = keys[expert];
        int rank = 0;
#pragma unroll 8
        for (int other = 0; other < route.experts; other++)
            rank += keys[other] > key || (keys[other] == key && other < expert);
        if (rank < route.used) {
            route.chosen[token * route.used + rank] = expert;
            best[rank] = logit;
        }
    }
    __syncthreads();
    if (warp() == 0) {
        float weight = 0.0f;
        if (lane() < route.used)
            weight = route.sigmoid_gating ? sigmoid(best[lane()]) : softmax_weight(best[lane()] - best[0]);
        weight /= fmaxf(sum_lanes(weight), 1.0f / 16384);
        if (lane() < route.used) route.weights[token * route.used + lane()] = damaged ? nanf("") : weight;
    }
}

// Where a layer's experts are.
struct ExpertSlots {
    // Each expert's slot, or -1 to leave it for another launch. Null if expert `e` is in slot `e`.
    const int* slots;
    size_t slot_bytes;
    // The choices that share a row of the input.
    int sharing, unused;

    DEVICE int slot(int expert) const { return slots ? slots[expert] : expert; }
};
