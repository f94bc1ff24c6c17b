#version 450
// Many rows of X, on any device. A workgroup decodes a block of the weight into shared memory, and
// each invocation keeps EACH_M by EACH_N sums in registers. Nothing depends on the subgroup size.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "job.glsl"
#include "weights.glsl"
#include "sums.glsl"

const uint THREADS = WORKERS_M * WORKERS_N;
const uint BLOCK_M = WORKERS_M * EACH_M, BLOCK_N = WORKERS_N * EACH_N;
const uint CHUNKS = DEPTH * GROUP_CHUNKS;
const uint X_LOADS = (BLOCK_M * CHUNKS + THREADS - 1) / THREADS;
const uint W_LOADS = (BLOCK_N * DEPTH + THREADS - 1) / THREADS;

// Neighbouring invocations read one chunk of X, and neighbouring chunks of the weight.
shared uvec4 x_block[BLOCK_M * CHUNKS];
shared uvec4 w_block[CHUNKS * BLOCK_N];

void load_blocks(uint first_n, uint index) {
    UNROLLED(load, W_LOADS) {
        uint i = load * THREADS + gl_LocalInvocationID.x, n = i % BLOCK_N, slot = i / BLOCK_N;
        if (slot < DEPTH) {
            Group group = fetch(first_n + n, index + slot);
            look_up(group);
            Scales scales = scales_of(group);
            UNROLLED(chunk, GROUP_CHUNKS) {
                w_block[(slot * GROUP_CHUNKS + chunk) * BLOCK_N + n] = operand(group, scales, chunk);
            }
        }
    }
    UNROLLED(load, X_LOADS) {
        uint i = load * THREADS + gl_LocalInvocationID.x;
        if (BLOCK_M * CHUNKS % THREADS == 0 || i < BLOCK_M * CHUNKS) {
            uint m = input_of(y_row_of(BLOCK_M, i / CHUNKS));
            x_block[i] = x_chunks[m * job.x_pitch + index * GROUP_CHUNKS + i % CHUNKS];
        }
    }
}

void main() {
    uint own_m = gl_LocalInvocationID.x / WORKERS_N, own_n = gl_LocalInvocationID.x % WORKERS_N;
    if (!find_expert(BLOCK_M)) return;
    uint first_n = gl_WorkGroupID.y * BLOCK_N;
    uint sums[EACH_M][EACH_N];
    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) sums[m][n] = 0;

    LOOP(index, 0, job.groups) {
        load_blocks(first_n, index);
        barrier();
        UNROLLED(chunk, CHUNKS) {
            uvec4 w[EACH_N];
            UNROLLED(n, EACH_N) w[n] = w_block[chunk * BLOCK_N + n * WORKERS_N + own_n];
            UNROLLED(m, EACH_M) {
                uvec4 x = x_block[(m * WORKERS_M + own_m) * CHUNKS + chunk];
                UNROLLED(n, EACH_N) sums[m][n] = add_products(sums[m][n], x, w[n]);
            }
        }
        barrier();
    } NEXT(index, DEPTH, job.groups)

    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) {
        uint row = m * WORKERS_M + own_m, column = first_n + n * WORKERS_N + own_n;
        if (has_row(BLOCK_M, row) && column < job.columns) y_words[y_word(y_row_of(BLOCK_M, row), column)] = sums[m][n];
    }
}
