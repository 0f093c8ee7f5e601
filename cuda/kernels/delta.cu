// The gated delta net, from its convolution to its gate, in one launch; and a dilated convolution.
//
// A block takes one value head of one span, and holds the head's matrix in registers throughout:
// four lanes share each column. Every value head keeps its own copy of the history of its query
// and key, so no block reads what another writes.

#include "recurrence.cuh"

constexpr int ROUND_TOKENS = 16;

template <int SIZE> struct DeltaHead {
    static constexpr int THREADS = 4 * SIZE, WARPS = THREADS / 32, QUADS = SIZE / 16, PER_LANE = SIZE / 32;
    enum Part { QUERY, KEY, VALUE, PARTS };

    struct Round {
        alignas(16) float parts[ROUND_TOKENS][PARTS][SIZE];
        float results[ROUND_TOKENS][SIZE];
        float decays[ROUND_TOKENS], rates[ROUND_TOKENS];
    };

    const DeltaNet& job;
    Round& round;
    Span span;
    int head;
    float* state;

    DEVICE int first_channel(int part) const {
        int key_head = job.tiled ? head % job.key_heads : head / (job.value_heads / job.key_heads);
        return SIZE * (part * job.key_heads + (part == VALUE ? head : key_head));
    }

    // `token` counts from the span's start, and is from -3 to -1.
    DEVICE float* history(int part, int token) const { return state + SIZE * (SIZE + (TAPS - 1) * (part + 1) + token); }

    DEVICE const float* inputs(int part, int token) const {
        size_t width = SIZE * (2 * job.key_heads + job.value_heads);
        return token < 0 ? history(part, token) : job.channels + (span.first + token) * width + first_channel(part);
    }

    DEVICE size_t index(int token) const { return (size_t)(span.first + token) * job.value_heads + head; }

    // A warp convolves one part of one token.
    DEVICE void prepare(int part, int token) const {
        float values[PER_LANE], squares = 0.0f;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            int at = 32 * i + lane();
            float4 taps = __ldg((const float4*)job.taps + first_channel(part) + at);
            float sum = fmaf(inputs(part, token - 2)[at], taps.y, fmaf(inputs(part, token - 3)[at], taps.x, 0.0f));
            values[i] = fmaf(inputs(part, token)[at], taps.w, fmaf(inputs(part, token - 1)[at], taps.z, sum));
        }
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            values[i] = silu(values[i]);
            squares = fmaf(values[i], values[i], squares);
        }
        float length = part == QUERY ? 1.0f / sqrtf((float)SIZE) : 1.0f;
        float scale = part == VALUE ? 1.0f : length / sqrtf(sum_lanes(squares) + job.epsilon);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) round.parts[token % ROUND_TOKENS][part][32 * i + lane()] = values[i] * scale;
    }

    DEVICE void prepare_rates(int token) const {
        float step = softplus(job.alphas[index(token)] + job.alpha_biases[head]);
        round.decays[token % ROUND_TOKENS] = exponential(job.decay_rates[head] * step);
        round.rates[token % ROUND_TOKENS] = sigmoid(job.betas[index(token)]);
    }

    static DEVICE void accumulate(float4& sums, float4 a, float4 b) {
        sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z), fmaf(a.w, b.w, sums.w)};
    }

    static DEVICE float column_sum(float4 sums) { return sum_lanes<4>((sums.x + sums.y) + (sums.z + sums.w)); }

    DEVICE void step(float4 (&cells)[QUADS], int turn) const {
        int column = threadIdx.x / 4;
        auto quad = [&](int part, int i) { return ((const float4*)round.parts[turn][part])[4 * i + threadIdx.x % 4]; };
        float4 keys[QUADS], recalled = {}, result = {};
#pragma unroll
        for (int i = 0; i < QUADS; i++) accumulate(recalled, cells[i], keys[i] = quad(KEY, i));
        float decay = round.decays[turn];
        float correction = round.rates[turn] * fmaf(column_sum(recalled), -decay, round.parts[turn][VALUE][column]);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            cells[i] = {cells[i].x * decay, cells[i].y * decay, cells[i].z * decay, cells[i].w * decay};
            accumulate(cells[i], {correction, correction, correction, correction}, keys[i]);
            accumulate(result, cells[i], quad(QUERY, i));
        }
        float sum = column_sum(result);
        if (threadIdx.x % 4 == 0) round.results[turn][column] = sum;
    }

    // A warp normalizes and gates one token's result.
    DEVICE void finish(int token) const {
        const float* results = round.results[token % ROUND_TOKENS];
        float gates[PER_LANE], squares = 0.0f;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            gates[i] = __ldg(job.gates + index(token) * SIZE + 32 * i + lane());
            squares = fmaf(results[32 * i + lane()], results[32 * i + lane()], squares);
        }
        float scale = inverse_rms(sum_lanes(squares), SIZE, job.epsilon);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            int at = 32 * i + lane();
            job.out[index(token) * SIZE + at] = gated(job.gate, gates[i], results[at] * scale * __ldg(job.norm + at));
        }
    }

    DEVICE void run() const {
        float4 cells[QUADS];
#pragma unroll
        for (int i = 0; i < QUADS; i++) cells[i] = ((const float4*)state)[i * THREADS + threadIdx.x];
#pragma unroll 1
        for (int first = 0; first < span.tokens; first += ROUND_TOKENS) {
            int tokens = min(span.tokens - first, ROUND_TOKENS);
#pragma unroll 1
            for (int task = warp(); task < tokens * PARTS; task += WARPS) prepare(task % PARTS, first + task / PARTS);
            if (warp() == WARPS - 1 && lane() < tokens) prepare_rates(first + lane());
            __syncthreads();
#pragma unroll 1
            for (int turn = 0; turn < tokens; turn++) step(cells, turn);
            __syncthreads();
#pragma unroll 1
            for (int turn = warp(); turn < tokens; turn += WARPS) finish(first + turn);
        }
#pragma unroll
        for (int i = 0; i < QUADS; i++) ((float4*)state)[i * THREADS + threadIdx.x] = cells[i];

        int part = threadIdx.x / SIZE, at = threadIdx.x % SIZE;
        if (part >= PARTS) return;
        float latest[TAPS - 1];
#pragma unroll
        for (int age = 1; age < TAPS; age++) latest[age - 1] = inputs(part, span.tokens - age)[at];
#pragma unroll
        for (int age = 1; age < TAPS; age++) history(part, -age)[at] = latest[age - 1];
    }
};

// x is the value head and y the span.
template <int SIZE> DEVICE void delta_net(const DeltaNet& job) {
    __shared__ typename DeltaHead<SIZE>::Round round;
    await_inputs();
    Span span = job.spans[blockIdx.y];
    float* state = job.states + span.sequence * job.sequence_len + (size_t)blockIdx.x * SIZE * (SIZE + 3 * (TAPS - 1));
    DeltaHead<SIZE>{job, round, span, (int)blockIdx.x, state}.run();
}

extern "C" __global__ void __launch_bounds__(128, 1) delta_net_32(const DeltaNet job) { delta_net<32>(job); }
extern "C" __global__ void __launch_bounds__(256, 1) delta_net_64(const DeltaNet job) { delta_net<64>(job); }
extern "C" __global__ void __launch_bounds__(512, 1) delta_net_128(const DeltaNet job) { delta_net<128>(job); }

ARGUMENTS Convolve {
    const float* values;
    const float* taps;
    // One for each channel, or null.
    const float* biases;
    float* out;
    const Span* spans;
    // Within a sequence, the last inputs by position modulo the dilation, then age, then channel.
    float* states;
    size_t sequence_len;
    int channels, dilation;
};

// A thread for each channel, in x, of each span, in y. Positions that are `dilation` apart make an
// ordinary convolution of their own.
extern "C" __global__ void __launch_bounds__(128) convolve(const Convolve job) {
    await_inputs();
    int channel = blockIdx.x * 128 + threadIdx.x;
    if (channel >= job.channels) return;
    Span span = job.spans[blockIdx.y];
    float4 taps = __ldg((const float4*)job.taps + channel);
    float bias = job.biases ? __ldg(job.biases + channel) : 0.0f;
#pragma unroll 1
    for (int first = 0; first < min(job.dilation, span.tokens); first++) {
        size_t phase = (span.position + first) % job.dilation, step = job.channels;
        float* history = job.states + span.sequence * job.sequence_len + phase * (TAPS - 1) * step + channel;
        float oldest = history[0], older = history[step], old = history[2 * step];
#pragma unroll 4
        for (int token = first; token < span.tokens; token += job.dilation) {
            size_t at = (span.first + token) * step + channel;
            float value = __ldg(job.values + at);
            job.out[at] = silu(fmaf(value, taps.w, fmaf(old, taps.z, fmaf(older, taps.y, fmaf(oldest, taps.x, bias)))));
            oldest = older, older = old, old = value;
        }
        history[0] = oldest, history[step] = older, history[2 * step] = old;
    }
}
