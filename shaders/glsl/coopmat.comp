#version 450
// Many rows of X, on the device's matrix units. Each subgroup keeps EACH_M by EACH_N matrices of sums.
// While it multiplies one step out of shared memory, the next is on its way into registers.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#ifdef INTEGER_MATRICES
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define Operand int8_t
#define Sum int
const uint OPERAND_BYTES = 1;
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Operand float16_t
#define Sum float
const uint OPERAND_BYTES = 2;
#endif
#include "job.glsl"
#include "weights.glsl"

// The device's matrix shape and subgroup size.
layout(constant_id = 17) const uint MATRIX_M = 16;
layout(constant_id = 18) const uint MATRIX_N = 16;
layout(constant_id = 19) const uint MATRIX_K = 16;
layout(constant_id = 20) const uint SUBGROUP = 32;
layout(constant_id = 21) const uint SHARED_CHUNKS = 1;
// The rows of Y are not whole chunks.
layout(constant_id = 22) const bool IS_RAGGED = false;

// The weight is the left operand, because devices offer narrower matrices on the right.
#define WMatrix coopmat<Operand, gl_ScopeSubgroup, MATRIX_N, MATRIX_K, gl_MatrixUseA>
#define XMatrix coopmat<Operand, gl_ScopeSubgroup, MATRIX_K, MATRIX_M, gl_MatrixUseB>
#define YMatrix coopmat<Sum, gl_ScopeSubgroup, MATRIX_N, MATRIX_M, gl_MatrixUseAccumulator>

const uint THREADS = WORKERS_M * WORKERS_N * WORKERS_K * SUBGROUP;
const uint BLOCK_M = WORKERS_M * EACH_M * MATRIX_M, BLOCK_N = WORKERS_N * EACH_N * MATRIX_N;
const uint GROUP_CHUNKS = 2 * OPERAND_BYTES, CHUNKS = DEPTH * GROUP_CHUNKS;
const uint X_LOADS = (BLOCK_M * CHUNKS + THREADS - 1) / THREADS;
const uint W_LOADS = (BLOCK_N * DEPTH + THREADS - 1) / THREADS;
// A matrix must start at an element of `block`, so rows of 8 bytes get an element each.
const uint SPREAD = MATRIX_K * OPERAND_BYTES == 8 ? 2 : 1;
// An odd pitch puts eight consecutive rows in different banks.
const uint PITCH = CHUNKS * SPREAD + 1, Y_PITCH = BLOCK_N / 4 + 1;
// Rows of X and of the weight are scaled so that their magnitude becomes this.
const float F16_TOP = 16384;

// One step: the rows of X and then those of the weight. The sums leave through it too.
shared uvec4 block[SHARED_CHUNKS];
shared float x_magnitudes[BLOCK_M];

YMatrix sums[EACH_M][EACH_N];
uvec4 next_x[X_LOADS];
Group next_w[W_LOADS];
uint x_starts[X_LOADS];
float w_factors[W_LOADS];

// A matrix that would pass row M slides back to end there. It reads only real rows, and writes the
// same bits as its neighbour to the rows that they share.
uint row_of(uint m) {
#ifdef ROUTED
    return y_row_of(BLOCK_M, m);
#else
    return min(gl_WorkGroupID.x * BLOCK_M + m / MATRIX_M * MATRIX_M, job.m - MATRIX_M) + m % MATRIX_M;
#endif
}

// Which of `items` this invocation loads. Spare ones repeat the last, which is faster than a branch.
uint item(uint load, uint items) {
    uint index = load * THREADS + gl_LocalInvocationID.x;
    return (load + 1) * THREADS <= items ? index : min(index, items - 1);
}

uint x_item(uint load) {
    return item(load, BLOCK_M * CHUNKS);
}

uint w_item(uint load) {
    return item(load, BLOCK_N * DEPTH);
}

// Where eight invocations store two rows, those lie four apart, in different banks.
uint x_row(uint load) {
    uint m = x_item(load) / CHUNKS;
    return CHUNKS == 4 ? (m & ~7) | (m % 2 * 4) | (m % 8 / 2) : m;
}

uint w_row(uint load) {
    return gl_WorkGroupID.y * BLOCK_N + w_item(load) % BLOCK_N;
}

#ifdef INTEGER_MATRICES
uvec4 operand(Group group, Scales scales, float factor, uint chunk) {
    return group.low[chunk];
}

uvec4 add_sums(uvec4 a, uvec4 b) {
    return a + b;
}

uvec4 unscale(uvec4 sum, uint m, vec4 magnitudes) {
    return sum;
}
#else
uvec4 operand(Group group, Scales scales, float factor, uint chunk) {
    if (CODING == F16) return group.low[chunk];
    uvec4 halves;
    if (SCALING == UNSCALED) {
        UNROLLED(i, 2) {
            vec4 weights = decode(group, scales, 2 * chunk + i, false) * factor;
            halves[2 * i] = packFloat2x16(f16vec2(weights.xy));
            halves[2 * i + 1] = packFloat2x16(f16vec2(weights.zw));
        }
        return halves;
    }
    // Codes are centred first, so that a large offset does not cancel in f16.
    const uint CENTRE = HAS_OFFSET ? (1 << (LOW_BITS + HIGH_BITS)) / 2 : ZERO;
    float scale = scales.scale[chunk / 2] * factor;
    f16vec2 offset = f16vec2(scales.offset[chunk / 2] * factor + CENTRE * scale);
    UNROLLED(i, 4) {
        precise f16vec2 levels = unpackFloat2x16(code_pair(group, 4 * chunk + i) | BIAS_BITS) - f16vec2(BIAS + CENTRE);
        halves[i] = packFloat2x16(HAS_OFFSET ? fma(levels, f16vec2(scale), offset) : levels * f16vec2(scale));
    }
    return halves;
}

uvec4 add_sums(uvec4 a, uvec4 b) {
    return floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b));
}

// In this order no product leaves the range of f32 needlessly.
uvec4 unscale(uvec4 sum, uint m, vec4 magnitudes) {
    precise vec4 y = uintBitsToFloat(sum) * (1 / (F16_TOP * F16_TOP)) * x_magnitudes[m] * magnitudes;
    return floatBitsToUint(y);
}
#endif

void request(uint index) {
    UNROLLED(load, W_LOADS) next_w[load] = fetch(w_row(load), index + w_item(load) / BLOCK_N);
    UNROLLED(load, X_LOADS) next_x[load] = x_chunks[x_starts[load] + index * GROUP_CHUNKS];
}

void put(uint row, uint chunk, uvec4 value) {
    uint at = row * PITCH + chunk * SPREAD;
    block[at] = value;
    if (SPREAD == 2) block[at + 1] = value.zwzw;
}

void share() {
    UNROLLED(load, X_LOADS) put(x_row(load), x_item(load) % CHUNKS, next_x[load]);
    UNROLLED(load, W_LOADS) {
        look_up(next_w[load]);
        Scales scales = scales_of(next_w[load]);
        UNROLLED(chunk, GROUP_CHUNKS) {
            uvec4 weights = operand(next_w[load], scales, w_factors[load], chunk);
            put(BLOCK_M + w_item(load) % BLOCK_N, w_item(load) / BLOCK_N * GROUP_CHUNKS + chunk, weights);
        }
    }
}

void multiply(uvec3 worker) {
    const uint STEPS = 32 * DEPTH / MATRIX_K / WORKERS_K;
    UNROLLED(step, STEPS) {
        uint at = (worker.z * STEPS + step) * (MATRIX_K * OPERAND_BYTES * SPREAD / 16);
        WMatrix w[EACH_N];
        UNROLLED(n, EACH_N) {
            uint row = BLOCK_M + (worker.y * EACH_N + n) * MATRIX_N;
            coopMatLoad(w[n], block, at + row * PITCH, PITCH, gl_CooperativeMatrixLayoutRowMajor);
        }
        UNROLLED(m, EACH_M) {
            XMatrix x;
            uint row = (worker.x * EACH_M + m) * MATRIX_M;
            coopMatLoad(x, block, at + row * PITCH, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            UNROLLED(n, EACH_N) sums[m][n] = coopMatMulAdd(w[n], x, sums[m][n]);
        }
    }
}

// One matrix's height of every subgroup at a time: adds the slices of K, and undoes the scaling.
void write_sums(uvec3 worker) {
    const uint ROWS = WORKERS_M * MATRIX_M, QUADS = BLOCK_N / 4;
    uint quad = gl_LocalInvocationID.x % QUADS, column = gl_WorkGroupID.y * BLOCK_N + 4 * quad;
    vec4 magnitudes;
    UNROLLED(i, 4) magnitudes[i] = row_magnitude(column + i);
    UNROLLED(m, EACH_M) {
        if (m > 0) barrier();
        UNROLLED(n, EACH_N) {
            uint at = (worker.z * ROWS + worker.x * MATRIX_M) * Y_PITCH + (worker.y * EACH_N + n) * MATRIX_N / 4;
            coopMatStore(sums[m][n], block, at, Y_PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        }
        barrier();
        // A real loop here would keep the outer one rolled, and the sums out of registers.
        UNROLLED(turn, (ROWS * QUADS + THREADS - 1) / THREADS) {
            uint i = (turn * THREADS + gl_LocalInvocationID.x) / QUADS;
            if (i >= ROWS || column >= job.columns) continue;
            uvec4 sum = block[i * Y_PITCH + quad];
            UNROLLED(slice, WORKERS_K - 1) sum = add_sums(sum, block[((slice + 1) * ROWS + i) * Y_PITCH + quad]);
            uint row = (i / MATRIX_M * EACH_M + m) * MATRIX_M + i % MATRIX_M;
            uvec4 y = unscale(sum, row, magnitudes);
            uint word = y_word(row_of(row), column);
            if (!IS_RAGGED) y_chunks[word / 4] = y;
            else UNROLLED(j, 4) if (column + j < job.columns) y_words[word + j] = y[j];
        }
    }
}

void main() {
    if (!find_expert(BLOCK_M)) return;
    uvec3 worker = uvec3(gl_SubgroupID % WORKERS_M, gl_SubgroupID / WORKERS_M % WORKERS_N,
                         gl_SubgroupID / (WORKERS_M * WORKERS_N) % WORKERS_K);
    UNROLLED(m, EACH_M) UNROLLED(n, EACH_N) sums[m][n] = YMatrix(0);
    UNROLLED(load, X_LOADS) x_starts[load] = input_of(row_of(x_row(load))) * job.x_pitch + x_item(load) % CHUNKS;
    // A row of X ends with its magnitude.
    LOOP(m, gl_LocalInvocationID.x, BLOCK_M) {
        x_magnitudes[m] = uintBitsToFloat(x_words[4 * (input_of(row_of(m)) + 1) * job.x_pitch - 1]);
    } NEXT(m, THREADS, BLOCK_M)
    // Both are powers of two, so subtracting exponents divides exactly.
    UNROLLED(load, W_LOADS) {
        w_factors[load] = uintBitsToFloat(floatBitsToUint(F16_TOP) + floatBitsToUint(1.0) - floatBitsToUint(row_magnitude(w_row(load))));
    }

    request(0);
    LOOP(index, 0, job.groups) {
        share();
        request(index + DEPTH < job.groups ? index + DEPTH : index);
        barrier();
        multiply(worker);
        barrier();
    } NEXT(index, DEPTH, job.groups)
    write_sums(worker);
}
