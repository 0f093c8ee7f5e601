// Queries and keys on their way into attention or an indexer.
#pragma once

#include "math.cuh"
#include "warp.cuh"

// Sparse attention chooses positions in blocks of this many.
constexpr int BLOCK_POSITIONS = 4;

// The size of some heads, and how they are normalized and rotated.
ARGUMENTS Heads {
    // For each token, `rotated` cosines and then as many signed sines.
    const float* rotations;
    float epsilon;
    int size, rotated, adjacent_pairs;

    DEVICE int padded_size() const { return (size + 31) & ~31; }

    // A warp finds the factor of one head's RMSNorm. `raw(at)` gives each of its numbers.
    template <class Raw> DEVICE float norm_scale(Raw raw) const {
        float squares = 0.0f;
#pragma unroll 8
        for (int first = 0; first < size; first += 32) {
            float value = first + lane() < size ? raw(first + lane()) : 0.0f;
            squares = fmaf(value, value, squares);
        }
        return inverse_rms(sum_lanes(squares), size, epsilon);
    }

    // A warp normalizes one head, unless `norm` is null, and rotates it. `store(at, value)` gets
    // each number, and zeros up to the padded size.
    template <class Raw, class Store> DEVICE void prepare(Raw raw, const float* norm, int token, Store store) const {
        float scale = norm ? norm_scale(raw) : 1.0f;
        auto normed = [&](int at) { return norm ? raw(at) * scale * __ldg(norm + at) : raw(at); };
#pragma unroll 4
        for (int at = lane(); at < padded_size(); at += 32) store(at, at < rotated ? turn(normed, token, at) : at < size ? normed(at) : 0.0f);
    }

    // One of the `rotated` dimensions that `head` gives, after RoPE.
    template <class Head> DEVICE float turn(Head head, int token, int at) const {
        const float* table = rotations + (size_t)token * 2 * rotated;
        int pairs = rotated / 2, partner = adjacent_pairs ? at ^ 1 : at < pairs ? at + pairs : at - pairs;
        return fmaf(head(at), __ldg(table + at), head(partner) * __ldg(table + rotated + at));
    }
};

// Reads a head that no kernel is writing.
DEVICE auto head_at(const float* first) {
    return [=](int at) { return __ldg(first + at); };
}

DEVICE const Span& span_of(const Span* spans, int token) {
    while (token >= spans->first + spans->tokens) spans++;
    return *spans;
}
