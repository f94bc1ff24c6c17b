// What the kernels of attention are given. Starts and strides are in elements, and the result is dense.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 64;
// The lengths of a key and of a value.
layout(constant_id = 2) const uint D = 8;
layout(constant_id = 3) const uint E = 8;
layout(constant_id = 4) const bool HAS_MASK = false;
layout(constant_id = 5) const bool HAS_SINKS = false;
layout(constant_id = 6) const bool HAS_CAP = false;

// A split of the cache leaves each row as E sums, the logit that its weights are measured from, and the
// sum of the weights. Two spare words keep the next part on a whole chunk.
const uint PART_WORDS = E + 4;
const uint Q = 0, K = 1, V = 2, Y = 3, MASK = 4, SINKS = 5, FLAGS = 6, PARTS = 7;

layout(push_constant) uniform Job {
    // The start of each, and then its strides along axes 1 to 3.
    uvec4 q, k, v, mask;
    uint mask_heads, mask_streams;
    uint tokens, heads, cells, heads_per_cache, streams_per_cache;
    uint splits, cells_per_split, rows;
    float scale, cap, alibi;
} job;

uint start_of(uvec4 view, uint a, uint b, uint c) {
    return offset_of(uvec4(1, a, b, c), view);
}

uint mask_start(uint token, uint head, uint stream) {
    return start_of(job.mask, token, head % job.mask_heads, stream % job.mask_streams);
}

uint row_number(uint head, uint token, uint stream) {
    return (stream * job.tokens + token) * job.heads + head;
}

// A cell that is masked may hold anything, so its score is not looked at.
float logit_of(float score, float mask, float slope) {
    if (HAS_CAP) score = job.cap * safe_tanh(vec4(score / job.cap)).x;
    return mask == MINUS_INFINITY ? mask : score + slope * mask;
}

// What logits are measured from. A row that has seen nothing yet has weights of 0.
float origin_of(float peak) {
    return peak == MINUS_INFINITY ? 0 : peak;
}

// What multiplies a row's sums to finish them.
float final_factor(uint head, float peak, float total) {
    float sink = HAS_SINKS ? uintBitsToFloat(WORDS(SINKS)[head]) : MINUS_INFINITY;
    float origin = origin_of(max(peak, sink)), factor = exp(peak - origin);
    total = total * factor + exp(sink - origin);
    return total == 0 ? 0 : factor / total;
}
