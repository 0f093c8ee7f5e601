// The list of quantized formats. Each is a struct in formats/, with the members that `Layout` names.
#pragma once

#include <type_traits>

#include "formats/floats.cuh"
#include "formats/grids.cuh"
#include "formats/large.cuh"
#include "formats/small.cuh"

// A format's struct, its number in GGUF, and its kind of factors.
#define FOR_EACH_LAYOUT(USE) \
    USE(Q4_0, 2, Small) \
    USE(Q4_1, 3, SmallMins) \
    USE(Q5_0, 6, Small) \
    USE(Q5_1, 7, SmallMins) \
    USE(Q8_0, 8, Small) \
    USE(Q2_K, 10, NarrowMins) \
    USE(Q3_K, 11, Narrow) \
    USE(Q4_K, 12, LargeMins) \
    USE(Q5_K, 13, LargeMins) \
    USE(Q6_K, 14, LargeRuns) \
    USE(IQ2_XXS, 16, Large) \
    USE(IQ2_XS, 17, LargeRuns) \
    USE(IQ3_XXS, 18, Large) \
    USE(IQ1_S, 19, Large) \
    USE(IQ4_NL, 20, Small) \
    USE(IQ3_S, 21, Large) \
    USE(IQ2_S, 22, LargeRuns) \
    USE(IQ4_XS, 23, Large) \
    USE(IQ1_M, 29, LargeRuns) \
    USE(MXFP4, 39, Small) \
    USE(NVFP4, 40, SmallRuns) \
    USE(Q2_0, 42, Small)

template <class L> using FactorsOf = decltype(L::factors(nullptr));

// No kernel reads these variables. They put the list in the PTX, where a test of the host's own
// list finds it without a GPU.
#define DECLARE(LAYOUT, NUMBER, FACTORS) \
    static_assert(std::is_same_v<FactorsOf<LAYOUT>, FACTORS>); \
    __device__ int matmul_##FACTORS##_takes_##LAYOUT = NUMBER;
FOR_EACH_LAYOUT(DECLARE)
#undef DECLARE

// Calls `use` with the layout of a quantized format, which must have `Factors` unless that is void.
template <class Factors = void, class Use> DEVICE void with_layout(Format format, Use use) {
#define CASE(LAYOUT, NUMBER, FACTORS) \
    if constexpr (std::is_void_v<Factors> || std::is_same_v<Factors, FACTORS>) \
        if (format == NUMBER) return use(LAYOUT{});
    FOR_EACH_LAYOUT(CASE)
#undef CASE
    __builtin_unreachable();
}
