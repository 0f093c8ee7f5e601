// The recurrences of Mamba-2 and of Kimi's delta attention (KDA), between their convolutions and their norms.
//
// A head's state is a matrix from keys to values, whose columns are independent. A block takes 32
// of them for one span, and holds them in registers throughout: four lanes share each column.

#include "recurrence.cuh"

constexpr int SCAN_WARPS = 4, SCAN_ROUND = 16;

template <int SIZE> struct ScanRound {
    float queries[SCAN_ROUND][SIZE], keys[SCAN_ROUND][SIZE], decays[SCAN_ROUND][SIZE], rates[SCAN_ROUND];

    // A warp writes one token's numbers for one head.
    DEVICE void prepare(const Scan& job, int turn, size_t token, int head) {
        size_t index = token * job.heads + head, start = (token * job.key_heads + head / (job.heads / job.key_heads)) * SIZE;
        auto unit_scale = [&](const float* vector) {
            float squares = 0.0f;
            for (int at = lane(); at < SIZE; at += 32) squares = fmaf(vector[at], vector[at], squares);
            return 1.0f / sqrtf(sum_lanes(squares) + job.epsilon);
        };
        bool is_mamba = job.skips;
        float query_scale = is_mamba ? 1.0f : unit_scale(job.queries + start) / sqrtf((float)SIZE);
        float key_scale = is_mamba ? 1.0f : unit_scale(job.keys + start);
        float rate = is_mamba ? softplus(job.rates[index] + job.decay_biases[head]) : sigmoid(job.rates[index]);
        if (lane() == 0) rates[turn] = rate;
        for (int at = lane(); at < SIZE; at += 32) {
            queries[turn][at] = job.queries[start + at] * query_scale;
            keys[turn][at] = job.keys[start + at] * key_scale;
            float logarithm = job.decay_rates[head] * (is_mamba ? rate : job.decays[index * SIZE + at] + job.decay_biases[head * SIZE + at]);
            decays[turn][at] = exponential(is_mamba ? logarithm : job.lower_bound * sigmoid(-logarithm));
        }
    }
};

// x is a run of a head's columns, y the span, and z the head. The last run may have columns to spare.
template <int SIZE> DEVICE void scan(const Scan& job) {
    __shared__ ScanRound<SIZE> round;
    await_inputs();
    Span span = job.spans[blockIdx.y];
    int column = blockIdx.x * SCAN_COLUMNS + threadIdx.x / 4, head = blockIdx.z;
    float* state = job.states + span.sequence * job.sequence_len + (size_t)(head * gridDim.x + blockIdx.x) * SCAN_COLUMNS * SIZE + threadIdx.x;
    auto row = [](int cell) { return 4 * cell + threadIdx.x % 4; };
    float cells[SIZE / 4];
#pragma unroll
    for (int i = 0; i < SIZE / 4; i++) cells[i] = state[i * 32 * SCAN_WARPS];
#pragma unroll 1
    for (int first = 0; first < span.tokens; first += SCAN_ROUND) {
        int tokens = min(span.tokens - first, SCAN_ROUND);
#pragma unroll 1
        for (int turn = warp(); turn < tokens; turn += SCAN_WARPS) round.prepare(job, turn, span.first + first + turn, head);
        __syncthreads();
#pragma unroll 1
        for (int turn = 0; turn < tokens; turn++) {
            size_t at = ((size_t)(span.first + first + turn) * job.heads + head) * job.value_size + column;
            float value = column < job.value_size ? __ldg(job.values + at) : 0.0f, recalled = 0.0f, result = 0.0f;
#pragma unroll
            for (int i = 0; i < SIZE / 4; i++) {
                cells[i] *= round.decays[turn][row(i)];
                recalled = fmaf(cells[i], round.keys[turn][row(i)], recalled);
            }
            float correction = round.rates[turn] * (job.skips ? value : value - sum_lanes<4>(recalled));
#pragma unroll
            for (int i = 0; i < SIZE / 4; i++) {
                cells[i] = fmaf(correction, round.keys[turn][row(i)], cells[i]);
                result = fmaf(cells[i], round.queries[turn][row(i)], result);
            }
            result = sum_lanes<4>(result);
            if (threadIdx.x % 4 == 0 && column < job.value_size) job.out[at] = job.skips ? fmaf(value, job.skips[head], result) : result;
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < SIZE / 4; i++) state[i * 32 * SCAN_WARPS] = cells[i];
}

extern "C" __global__ void __launch_bounds__(32 * SCAN_WARPS) scan_32(const Scan job) { scan<32>(job); }
extern "C" __global__ void __launch_bounds__(32 * SCAN_WARPS) scan_128(const Scan job) { scan<128>(job); }
