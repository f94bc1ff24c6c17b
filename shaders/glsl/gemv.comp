#version 450
// A few rows of X. Each invocation streams a slice of its own rows of the weight straight from
// memory, and the workgroup adds the slices at the end. Nothing depends on the subgroup size.
//
// With SOURCE there is one row, which each workgroup computes for itself by a chain of row operators.
// That saves the barrier between the two, which takes longer than the chain.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "job.glsl"
#include "weights.glsl"
#include "sums.glsl"

// X holds the coefficients of `add_trits`.
layout(constant_id = 16) const bool COEFFICIENTS = false;

const uint BLOCK_N = WORKERS_N * EACH_N;

shared uint slices[EACH_M * WORKERS_K * BLOCK_N];

uint sums[EACH_M][EACH_N];
uint x_rows[EACH_M];
Group groups[DEPTH][EACH_N];

#ifdef SOURCE
const uint THREADS = WORKERS_N * WORKERS_K;
#define FIRST_CONSTANT 23
#define PARAMETER(index) job.parameters[index]
#include "chain.glsl"

// A spare chunk after each group puts neighbouring slices in different banks.
shared uvec4 x_row[THREADS * ITEMS / 8 * 9];

void compute_x() {
    row = first_quad = 0;
    may_store = gl_WorkGroupID.y == 0;
    run_chain();
    UNROLLED(item, ITEMS) x_row[quad_of(item) + quad_of(item) / 8] = floatBitsToUint(zero_past_end(item, values[item]));
    barrier();
}

uvec4 x_chunk(uint m, uint index, uint chunk) {
    return x_row[index * 9 + chunk];
}
#else
void compute_x() {}

uvec4 x_chunk(uint m, uint index, uint chunk) {
    return x_chunks[x_rows[m] + index * GROUP_CHUNKS + chunk];
}
#endif

void add_group(uint slot, uint index) {
    Scales scales[EACH_N];
    UNROLLED(n, EACH_N) {
        look_up(groups[slot][n]);
        scales[n] = scales_of(groups[slot][n]);
    }
    UNROLLED(chunk, GROUP_CHUNKS) {
        uvec4 w[EACH_N];
        UNROLLED(n, EACH_N) w[n] = operand(groups[slot][n], scales[n], chunk);
        UNROLLED(m, EACH_M) {
            uvec4 x = x_chunk(m, index, chunk);
            UNROLLED(n, EACH_N) sums[m][n] = add_products(sums[m][n], x, w[n]);
        }
    }
}

// The leading digits of two ternary bytes, up to the pair's own, as balanced ternary numbers:
// floor(3^k * byte / 256) - (3^k - 1) / 2, which is exact in f32.
vec2 leading_digits(Group group, uint pair) {
    vec2 bytes = unpackHalf2x16(trit_bytes(group, pair) | BIAS_BITS) - (BIAS + 128);
    vec2 power = vec2(trit_power(group, pair) * (3.0 / 256));
    // Adding 1.5 * 2^23 rounds to a whole number on the multiplier's own, faster, pipeline. Only the
    // byte 0 could tie, and the driver stores 1 for it.
    const vec2 ROUNDER = vec2(12582912);
    precise vec2 digits = fma(bytes, power, ROUNDER) - ROUNDER;
    return digits;
}

// A digit is its leading digits less three times the previous ones. The host has folded that
// difference into X, so no digit is ever isolated.
void add_trits(uint slot, uint index) {
    uint unscaled[EACH_M][EACH_N];
    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) unscaled[m][n] = 0;
    UNROLLED(chunk, 8) {
        uvec4 w[EACH_N];
        UNROLLED(n, EACH_N) {
            Group group = groups[slot][n];
            w[n] = floatBitsToUint(vec4(leading_digits(group, 2 * chunk), leading_digits(group, 2 * chunk + 1)));
        }
        UNROLLED(m, EACH_M) {
            uvec4 x = x_chunk(m, index, chunk);
            UNROLLED(n, EACH_N) unscaled[m][n] = add_products(unscaled[m][n], x, w[n]);
        }
    }
    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) {
        float scale = scales_of(groups[slot][n]).scale.x;
        sums[m][n] = add_sums(sums[m][n], floatBitsToUint(uintBitsToFloat(unscaled[m][n]) * scale));
    }
}

void fetch_groups(uint first_row, uint index) {
    UNROLLED(slot, DEPTH) UNROLLED(n, EACH_N) groups[slot][n] = fetch(first_row + n * WORKERS_N, index + slot);
}

void main() {
    if (!find_expert(EACH_M)) return;
    uint lane = gl_LocalInvocationID.x % WORKERS_N, slice = gl_LocalInvocationID.x / WORKERS_N;
    uint first_n = gl_WorkGroupID.y * BLOCK_N;
    UNROLLED(m, EACH_M) {
        x_rows[m] = input_of(y_row_of(EACH_M, m)) * job.x_pitch;
        UNROLLED(n, EACH_N) sums[m][n] = 0;
    }

    // The first weights are on their way while X is computed.
    fetch_groups(first_n + lane, slice * DEPTH);
    compute_x();
    LOOP(index, slice * DEPTH, job.groups) {
        UNROLLED(slot, DEPTH) {
            if (COEFFICIENTS) add_trits(slot, index + slot);
            else add_group(slot, index + slot);
        }
        if (index + WORKERS_K * DEPTH < job.groups) fetch_groups(first_n + lane, index + WORKERS_K * DEPTH);
    } NEXT(index, WORKERS_K * DEPTH, job.groups)

    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) {
        slices[(slice * EACH_M + m) * BLOCK_N + n * WORKERS_N + lane] = sums[m][n];
    }
    barrier();
    LOOP(i, gl_LocalInvocationID.x, EACH_M * BLOCK_N) {
        uint sum = 0, m = i / BLOCK_N, n = first_n + i % BLOCK_N;
        UNROLLED(other, WORKERS_K) sum = add_sums(sum, slices[other * EACH_M * BLOCK_N + i]);
        if (has_row(EACH_M, m) && n < job.columns) y_words[y_word(y_row_of(EACH_M, m), n)] = sum;
    } NEXT(i, gl_WorkGroupSize.x, EACH_M * BLOCK_N)
}
