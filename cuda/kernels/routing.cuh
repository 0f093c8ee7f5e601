// Choosing experts, and finding their weights. A *choice* is one token's use of one expert.
#pragma once

#include "math.cuh"
#include "warp.cuh"

constexpr int MOST_EXPERTS = 1024;

// How a logit becomes a weight.
enum Gating : int { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

ARGUMENTS Route {
    const float* logits;
    // If not null, experts compete by their weight plus this, and not by their logit.
    const float* bias;
    // If not null, they compete by these, which have the logits' shape and also multiply the weights.
    const float* counts;
    // By token, then rank.
    int* chosen;
    float* weights;
    float logit_scale, weight_sum;
    // `used` and `groups` are at most 32.
    int experts, used, groups, groups_used, unused;
    Gating gating;

    // The weight of a logit, for the gatings that look at no other.
    DEVICE float weigh(float logit) const { return gating == SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit)); }
    DEVICE float count(int token, int expert) const { return counts ? __ldg(counts + (size_t)token * experts + expert) : 1.0f; }
};

// The place of one of some keys, if they were sorted best first and ties by index.
DEVICE int rank_of(const uint32_t* keys, int count, int index) {
    uint32_t key = keys[index];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++) rank += keys[other] > key || (keys[other] == key && other < index);
    return rank;
}

// Groups compete by the sum of their two best scores. The losers' experts get the lowest key.
DEVICE void drop_groups(const Route& route, uint32_t* keys) {
    __shared__ uint32_t group_keys[32];
    int len = route.experts / route.groups;
    if (threadIdx.x < route.groups) {
        uint32_t best = 0, second = 0;
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            uint32_t key = keys[threadIdx.x * len + index];
            second = max(second, min(best, key)), best = max(best, key);
        }
        group_keys[threadIdx.x] = sort_key(from_sort_key(best) + from_sort_key(second));
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < route.experts; expert += blockDim.x)
        if (rank_of(group_keys, route.groups, expert / len) >= route.groups_used) keys[expert] = 0;
    __syncthreads();
}

// Takes one token's best experts, best first and ties by index. The whole block calls it.
DEVICE void choose_experts(const Route& route, int token) {
    __shared__ uint32_t keys[MOST_EXPERTS];
    __shared__ float best[32], counts[32];
    auto logit_of = [&](int expert) { return __ldcg(route.logits + (size_t)token * route.experts + expert) * route.logit_scale; };
    bool damaged = false;
    for (int expert = threadIdx.x; expert < route.experts; expert += blockDim.x) {
        float score = logit_of(expert);
        if (route.bias) score = route.weigh(score) + __ldg(route.bias + expert);
        if (route.counts) score = route.count(token, expert);
        keys[expert] = sort_key(score);
        damaged |= score != score;
    }
    damaged = __syncthreads_or(damaged);
    if (route.groups > 1) drop_groups(route, keys);
    for (int expert = threadIdx.x; expert < route.experts; expert += blockDim.x) {
        float logit = logit_of(expert);
        int rank = rank_of(keys, route.experts, expert);
        if (rank < route.used) {
            route.chosen[token * route.used + rank] = expert;
            best[rank] = logit, counts[rank] = route.count(token, expert);
        }
    }
    __syncthreads();
    if (warp() == 0) {
        float weight = 0.0f;
        if (lane() < route.used)
            weight = counts[lane()] * (route.gating == SOFTMAX ? softmax_weight(best[lane()] - best[0]) : route.weigh(best[lane()]));
        weight /= fmaxf(sum_lanes(weight), 1.0f / 16384);
        if (lane() < route.used) route.weights[token * route.used + lane()] = damaged ? nanf("") : weight * route.weight_sum;
    }
}

// What follows a product, for each expert in turn if the matrix is an expert's.
ARGUMENTS Affine {
    // One factor for all rows, and one number to add to each row. Either may be null.
    const float* scales;
    const float* biases;
    // The result is clamped to these.
    float lowest, highest;

    DEVICE float operator()(float product, int expert, int rows, int row) const {
        if (scales) product *= __ldg(scales + expert);
        if (biases) product += __ldg(biases + (size_t)expert * rows + row);
        return product < lowest ? lowest : product > highest ? highest : product;
    }
};

// Where a layer's experts are.
ARGUMENTS ExpertSlots {
    // Each expert's slot, or -1 to leave it for another launch. Null if expert `e` is in slot `e`.
    const int* slots;
    size_t slot_bytes;
    // The choices that share a row of the input.
    int sharing;
    int experts, capacity, unused;

    // An expert or a slot that does not exist is left out too.
    DEVICE int slot(unsigned expert) const {
        unsigned slot = expert >= experts ? ~0u : slots ? slots[expert] : expert;
        return slot < capacity ? (int)slot : -1;
    }
};
