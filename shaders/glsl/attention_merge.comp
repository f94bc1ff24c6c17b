#version 450
// Adds up the splits of attention. A workgroup takes one row, and has an invocation for each split.

#include "loops.glsl"
#include "operands.glsl"
#include "functions.glsl"
#include "attention.glsl"

const uint LANES = THREADS, AT_ONCE = 8;
#include "reduce.glsl"

shared float factors[THREADS];

float part_word(uint row, uint split, uint word) {
    return uintBitsToFloat(WORDS(PARTS)[(row * job.splits + min(split, job.splits - 1)) * PART_WORDS + word]);
}

void main() {
    uint row = workgroup_number(), own = gl_LocalInvocationID.x;
    if (row >= job.rows) return;
    float own_peak = part_word(row, own, E), own_total = part_word(row, own, E + 1), peak = reduce(own_peak, true);
    factors[own] = own < job.splits ? exp(own_peak - origin_of(peak)) : 0;
    float factor = final_factor(row % job.heads, peak, reduce(factors[own] * own_total, false));
    UNROLLED(turn, (E + THREADS - 1) / THREADS) {
        uint column = min(turn * THREADS + own, E - 1);
        float sum = 0;
        LOOP(first, 0, job.splits) {
            UNROLLED(i, AT_ONCE) sum += factors[first + i] * part_word(row, first + i, column);
        } NEXT(first, AT_ONCE, job.splits)
        WORDS(Y)[row * E + column] = floatBitsToUint(sum * factor);
    }
}
