#version 450
// Operators on dense rows of any length, which pass over a row in memory. A workgroup takes one.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 1;

const uint SOFTMAX = 0, SUM = 1, SORT_UP = 2, SORT_DOWN = 3;
layout(constant_id = 2) const uint MODE = SOFTMAX;
layout(constant_id = 3) const bool HAS_MASK = false;
layout(constant_id = 4) const uint MASK_TYPE = TYPE_F16;
layout(constant_id = 5) const bool HAS_SINKS = false;

const uint LANES = THREADS;
#include "reduce.glsl"

const uint X = 0, Y = 1, MASK = 2, SINKS = 3;

layout(push_constant) uniform Job {
    uvec4 sizes, mask_sizes, mask_strides;
    uint rows, y_length, mask_start;
    float scale, alibi;
} job;

uint row;

float x_at(uint column) {
    return uintBitsToFloat(WORDS(X)[row * job.sizes.x + column]);
}

float logit(uint column, uvec4 position, float slope) {
    float scaled = x_at(column) * job.scale;
    if (!HAS_MASK) return scaled;
    position.x = column;
    return scaled + slope * load_float(MASK, MASK_TYPE, job.mask_start + offset_of(position % job.mask_sizes, job.mask_strides));
}

void softmax() {
    uvec4 position = position_of(row * job.sizes.x, job.sizes);
    float slope = alibi_slope(job.alibi, position.z, job.sizes.z);
    float sink = HAS_SINKS ? uintBitsToFloat(WORDS(SINKS)[position.z]) : MINUS_INFINITY, peak = sink, sum = 0;
    LOOP(column, gl_LocalInvocationID.x, job.sizes.x) {
        peak = max(peak, logit(column, position, slope));
    } NEXT(column, THREADS, job.sizes.x)
    peak = reduce(peak, true);
    peak = peak == MINUS_INFINITY ? 0 : peak;
    LOOP(column, gl_LocalInvocationID.x, job.sizes.x) {
        sum += exp(logit(column, position, slope) - peak);
    } NEXT(column, THREADS, job.sizes.x)
    sum = reduce(sum, false) + exp(sink - peak);
    float factor = sum == 0 ? 0 : 1 / sum;
    LOOP(column, gl_LocalInvocationID.x, job.sizes.x) {
        WORDS(Y)[row * job.sizes.x + column] = floatBitsToUint(exp(logit(column, position, slope) - peak) * factor);
    } NEXT(column, THREADS, job.sizes.x)
}

void sum() {
    float total = 0;
    LOOP(column, gl_LocalInvocationID.x, job.sizes.x) {
        total += x_at(column);
    } NEXT(column, THREADS, job.sizes.x)
    total = reduce(total, false);
    if (gl_LocalInvocationID.x == 0) WORDS(Y)[row] = floatBitsToUint(total);
}

// An integer that sorts as the float does, with NaN last. The order is total, so every place gets one index.
int sort_key(uint column) {
    int bits = floatBitsToInt(x_at(column));
    int key = bits < 0 ? -(bits & 0x7fffffff) : bits;
    return is_nan(x_at(column)) ? 0x7fffffff : MODE == SORT_DOWN ? -key : key;
}

// Routers' rows are short, so each element just counts those that go before it.
void sort() {
    LOOP(column, gl_LocalInvocationID.x, job.sizes.x) {
        int own = sort_key(column);
        uint place = 0;
        LOOP(other, 0, job.sizes.x) {
            int key = sort_key(other);
            place += uint(key < own || key == own && other < column);
        } NEXT(other, 1, job.sizes.x)
        if (place < job.y_length) WORDS(Y)[row * job.y_length + place] = column;
    } NEXT(column, THREADS, job.sizes.x)
}

void main() {
    row = workgroup_number();
    if (row >= job.rows) return;
    if (MODE == SOFTMAX) softmax();
    else if (MODE == SUM) sum();
    else sort();
}
