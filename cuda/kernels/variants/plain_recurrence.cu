// The plain forms of delta.cu and scan.cu: a thread for each column of a head's state, which stays in
// global memory, row after row. Their sums run from first to last, so their last bits are their own.

#include "../recurrence.cuh"

constexpr int LARGEST_DELTA_HEAD = 128;

DEVICE float sum_of_squares(const float* values, int count) {
    float sum = 0.0f;
#pragma unroll 1
    for (int at = 0; at < count; at++) sum = fmaf(values[at], values[at], sum);
    return sum;
}

// x is the value head and y the span. A block has as many threads as a head has dimensions.
extern "C" __global__ void __launch_bounds__(LARGEST_DELTA_HEAD) plain_delta_net(const DeltaNet job) {
    __shared__ float parts[3][LARGEST_DELTA_HEAD], results[LARGEST_DELTA_HEAD];
    await_inputs();
    const float *query = parts[0], *key = parts[1], *value = parts[2];
    int size = blockDim.x, column = threadIdx.x, head = blockIdx.x;
    int key_head = job.tiled ? head % job.key_heads : head / (job.value_heads / job.key_heads);
    Span span = job.spans[blockIdx.y];
    float* cells = job.states + span.sequence * job.sequence_len + (size_t)head * size * (size + 3 * (TAPS - 1)) + column;
#pragma unroll 1
    for (size_t token = span.first; token < span.first + span.tokens; token++) {
#pragma unroll 1
        for (int part = 0; part < 3; part++) {
            int channel = size * (part * job.key_heads + (part == 2 ? head : key_head)) + column;
            float* history = cells + size * (size + part * (TAPS - 1));
            float inputs[TAPS] = {history[0], history[size], history[2 * size], job.channels[token * size * (2 * job.key_heads + job.value_heads) + channel]};
            float sum = 0.0f;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) sum = fmaf(inputs[tap], job.taps[channel * TAPS + tap], sum);
            history[0] = inputs[1], history[size] = inputs[2], history[2 * size] = inputs[3];
            parts[part][column] = silu(sum);
        }
        __syncthreads();

        size_t index = token * job.value_heads + head;
        float query_scale = 1.0f / sqrtf((sum_of_squares(query, size) + job.epsilon) * size);
        float key_scale = 1.0f / sqrtf(sum_of_squares(key, size) + job.epsilon);
        float decay = exponential(job.decay_rates[head] * softplus(job.alphas[index] + job.alpha_biases[head]));
        float recalled = 0.0f, result = 0.0f;
#pragma unroll 1
        for (int row = 0; row < size; row++) recalled = fmaf(cells[row * size] *= decay, key[row] * key_scale, recalled);
        float correction = sigmoid(job.betas[index]) * (value[column] - recalled);
#pragma unroll 1
        for (int row = 0; row < size; row++) result = fmaf(cells[row * size] += correction * (key[row] * key_scale), query[row] * query_scale, result);
        results[column] = result;
        __syncthreads();

        result *= inverse_rms(sum_of_squares(results, size), size, job.epsilon) * job.norm[column];
        job.out[index * size + column] = gated(job.gate, job.gates[index * size + column], result);
    }
}

// x is a run of a head's columns, y the span, and z the head.
extern "C" __global__ void __launch_bounds__(SCAN_COLUMNS) plain_scan(const Scan job) {
    await_inputs();
    int size = job.key_size, column = blockIdx.x * SCAN_COLUMNS + threadIdx.x, head = blockIdx.z;
    if (column >= job.value_size) return;
    Span span = job.spans[blockIdx.y];
    float* cells = job.states + span.sequence * job.sequence_len + (size_t)(head * gridDim.x + blockIdx.x) * SCAN_COLUMNS * size + threadIdx.x;
    bool is_mamba = job.skips;
#pragma unroll 1
    for (size_t token = span.first; token < span.first + span.tokens; token++) {
        size_t index = token * job.heads + head, start = (token * job.key_heads + head / (job.heads / job.key_heads)) * size;
        const float *query = job.queries + start, *key = job.keys + start;
        float query_scale = is_mamba ? 1.0f : 1.0f / sqrtf((sum_of_squares(query, size) + job.epsilon) * size);
        float key_scale = is_mamba ? 1.0f : 1.0f / sqrtf(sum_of_squares(key, size) + job.epsilon);
        float rate = is_mamba ? softplus(job.rates[index] + job.decay_biases[head]) : sigmoid(job.rates[index]);
        float value = job.values[index * job.value_size + column], recalled = 0.0f, result = 0.0f;
#pragma unroll 1
        for (int row = 0; row < size; row++) {
            float logarithm = job.decay_rates[head] * (is_mamba ? rate : job.decays[index * size + row] + job.decay_biases[head * size + row]);
            float decay = exponential(is_mamba ? logarithm : job.lower_bound * sigmoid(-logarithm));
            recalled = fmaf(cells[row * SCAN_COLUMNS] *= decay, key[row] * key_scale, recalled);
        }
        float correction = rate * (is_mamba ? value : value - recalled);
#pragma unroll 1
        for (int row = 0; row < size; row++) result = fmaf(cells[row * SCAN_COLUMNS] += correction * (key[row] * key_scale), query[row] * query_scale, result);
        job.out[index * job.value_size + column] = is_mamba ? fmaf(value, job.skips[head], result) : result;
    }
}
