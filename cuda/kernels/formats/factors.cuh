// The factors of one row of a chunk, unpacked. Formats with the same kind share all that follows.
//
// A weight is `d * scale * code + m * min`. A *group* is the runs that share a scale, and a *span*
// those that share `d`. `product` gives a span's product before the activations' scale, from the
// exact sum of scale times code times activation.
#pragma once

#include "layout.cuh"

// The activations' sums, in 16 bits: of each pair of runs, and of the first run of each pair.
struct Sums { uint4 pairs, firsts; };

// For activations with a scale for every 32. Each group is a span, and has no scale or min.
template <int GROUP_RUNS_, bool HAS_MIN> struct SmallFactors {
    static constexpr bool LARGE = false, NARROW = false;
    static constexpr int GROUP_RUNS = GROUP_RUNS_, SPANS = RUNS / GROUP_RUNS;
    float d[SPANS], m[HAS_MIN ? SPANS : 1];

    DEVICE float product(int span, int dot, const Sums& sums) const {
        float scaled = d[span] * (float)dot;
        if constexpr (HAS_MIN) return fmaf(m[span], (float)(int16_t)(word_of(sums.pairs, span / 2) >> (span % 2 * 16)), scaled);
        else return scaled;
    }
};

// For activations with one scale for the chunk, which is one span. `NARROW` says that a scale times
// a code fits a byte.
template <int GROUP_RUNS_, bool HAS_MIN, bool NARROW_ = false> struct LargeFactors {
    static constexpr bool LARGE = true, NARROW = NARROW_;
    static constexpr int GROUP_RUNS = GROUP_RUNS_, SPANS = 1, WORDS = RUNS / GROUP_RUNS / 4;
    float d, m;
    // Signed bytes, one for each group. If each run has a min, the first two words hold that of each
    // pair's second run, and the others how much larger the first run's is: that suits `Sums`.
    uint32_t scales[WORDS], mins[WORDS];

    DEVICE int scale(int group) const { return (int8_t)(scales[group / 4] >> (group % 4 * 8)); }

    static DEVICE int add_mins(uint4 sums, const uint32_t* mins, int total) {
        total = __dp2a_lo((int)sums.x, (int)mins[0], __dp2a_hi((int)sums.y, (int)mins[0], total));
        return __dp2a_lo((int)sums.z, (int)mins[1], __dp2a_hi((int)sums.w, (int)mins[1], total));
    }

    DEVICE float product(int, int dot, const Sums& sums) const {
        float scaled = d * (float)dot;
        if constexpr (HAS_MIN) {
            int total = add_mins(sums.pairs, mins, 0);
            if constexpr (GROUP_RUNS == 1) total = add_mins(sums.firsts, mins + 2, total);
            return fmaf(m, (float)total, scaled);
        } else {
            return scaled;
        }
    }
};

using Small = SmallFactors<2, false>;
using SmallMins = SmallFactors<2, true>;
using SmallRuns = SmallFactors<1, false>;
using Large = LargeFactors<2, false>;
using LargeMins = LargeFactors<2, true>;
using LargeRuns = LargeFactors<1, false>;
using Narrow = LargeFactors<1, false, true>;
using NarrowMins = LargeFactors<1, true, true>;

// Which of a chunk's activation scales a span meets.
template <class Factors> DEVICE int scale_index(int span) { return span * Factors::GROUP_RUNS / 2; }

DEVICE float half_of(const uint32_t* halves, int index) { return from_half(halves[index / 2] >> (index % 2 * 16)); }
