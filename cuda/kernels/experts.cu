// The steps around the experts' products: routing a batch, and adding up their outputs.

#include "routing.cuh"

// A block for each token.
extern "C" __global__ void __launch_bounds__(128) route(const Route job) {
    await_inputs();
    choose_experts(job, blockIdx.x);
}

ARGUMENTS Group {
    const int* chosen;
    // For each expert, how many choices it has, and room for `tokens` of them.
    int* counts;
    int* picks;
    int tokens, used;
};

// A warp for each expert lists its choices.
extern "C" __global__ void __launch_bounds__(32) group(const Group job) {
    await_inputs();
    int expert = blockIdx.x, choices = job.tokens * job.used, count = 0;
#pragma unroll 4
    for (int first = 0; first < choices; first += 32) {
        int choice = first + lane();
        bool mine = choice < choices && __ldg(job.chosen + choice) == expert;
        unsigned lanes = __ballot_sync(ALL_LANES, mine);
        // Only a token that names an expert twice could overfill its list.
        int place = count + __popc(lanes & ((1u << lane()) - 1));
        if (mine && place < job.tokens) job.picks[(size_t)expert * job.tokens + place] = choice;
        count += __popc(lanes);
    }
    if (lane() == 0) job.counts[expert] = min(count, job.tokens);
}

ARGUMENTS SetSlots {
    int* table;
    // So many entries first become -1, and then `count` experts get their slots.
    int cleared, count;
    int experts[32], slots[32];
};

// The changes travel as arguments, so the host need not wait for a copy.
extern "C" __global__ void __launch_bounds__(128) set_slots(const __grid_constant__ SetSlots job) {
    await_inputs();
    for (int expert = threadIdx.x; expert < job.cleared; expert += 128) job.table[expert] = -1;
    __syncthreads();
    if (threadIdx.x < job.count) job.table[job.experts[threadIdx.x]] = job.slots[threadIdx.x];
}

ARGUMENTS Combine {
    // One row and one weight for each choice.
    const float* outputs;
    const float* weights;
    // If not null, each choice's row among the outputs from the host, or -1.
    const int* host_rows;
    const float* host_outputs;
    // For each token, the shared expert's output and the logit that gates it. Either may be null.
    const float* shared;
    const float* shared_gates;
    float* out;
    Effect effect;
    float scale;
    int width, used;
};

// A thread for each value adds the experts in the router's order.
extern "C" __global__ void __launch_bounds__(128) combine(const Combine job) {
    await_inputs();
    size_t token = blockIdx.x;
    int column = blockIdx.y * 128 + threadIdx.x;
    if (column >= job.width) return;
    float sum = job.shared ? job.shared[token * job.width + column] : 0.0f;
    if (job.shared_gates) sum *= sigmoid(job.shared_gates[token]);
#pragma unroll 4
    for (int rank = 0; rank < job.used; rank++) {
        size_t choice = token * job.used + rank;
        unsigned row = job.host_rows ? job.host_rows[choice] : -1;
        const float* output = row < gridDim.x * job.used ? job.host_outputs + (size_t)row * job.width : job.outputs + choice * job.width;
        sum = fmaf(output[column], job.weights[choice], sum);
    }
    apply(job.effect, job.scale, sum, job.out + token * job.width + column);
}
