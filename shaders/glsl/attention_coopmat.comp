#version 450
// Attention for many tokens, on the device's matrix units, with keys and values that are whole chunks
// of f16. Each subgroup has one matrix's height of tokens of one head. They go through one split of the
// cache, and share a block of cells while the next is on its way into registers.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "loops.glsl"
#include "operands.glsl"
#include "functions.glsl"
#include "attention.glsl"

// The side of the device's square matrices, and its subgroup size.
layout(constant_id = 7) const uint SIDE = 16;
layout(constant_id = 8) const uint SUBGROUP = 32;
layout(constant_id = 9) const uint CELLS = 32;
// The mask's rows are whole chunks.
layout(constant_id = 10) const bool IS_MASK_PACKED = false;
layout(constant_id = 11) const bool IS_SOFTWARE = false;
// There are several splits, so the results are parts for `attention_merge.comp`.
layout(constant_id = 12) const bool IS_SPLIT = false;

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

// The invocations that share a token's logits, and the cells that each has.
const uint LANES = SUBGROUP / SIDE, OWN = CELLS / LANES, TOKENS = THREADS / LANES;
const uint K_MATRICES = (D + SIDE - 1) / SIDE, V_MATRICES = (E + SIDE - 1) / SIDE;
const uint K_CHUNKS = K_MATRICES * SIDE / 8, V_CHUNKS = V_MATRICES * SIDE / 8;
const uint K_LOADS = (CELLS * K_CHUNKS + THREADS - 1) / THREADS, V_LOADS = (CELLS * V_CHUNKS + THREADS - 1) / THREADS;
// An odd pitch puts eight consecutive rows in different banks.
const uint K_PITCH = K_CHUNKS | 1, V_PITCH = V_CHUNKS | 1, SCORE_PITCH = CELLS / 4 + 1, WEIGHT_PITCH = CELLS / 8 + 1;
// Weights are at most this, so that small ones keep their bits in f16.
const float WEIGHT_TOP = 4096;
// A row's origin moves only when a logit is this far over it, since every sum must then be scaled.
const float SLACK = 2;

shared uvec4 keys[CELLS * K_PITCH], values[CELLS * V_PITCH];
// Queries come in through `weights`, and results leave through `scores`.
shared uvec4 scores[TOKENS * SCORE_PITCH], weights[TOKENS * WEIGHT_PITCH];

// Large logits would show the rounding of a query to f16, so each is the sum of two.
Left queries[2][K_MATRICES];
Sums sums[V_MATRICES];
uvec4 next_keys[K_LOADS], next_values[V_LOADS], next_masks[OWN / 8];
uint thread, own_row, lane, first_row, token, head, stream, split;
vec4 masks[OWN / 4];
float origin, total, slope, score_factor;

// lavapipe counts a subgroup's barrier as the workgroup's, so one that only some subgroups reach lets
// the others run ahead. Its subgroups are single vectors, which need no barrier.
void wait_for_subgroup() {
    if (IS_SOFTWARE) subgroupMemoryBarrierShared();
    else subgroupBarrier();
}

uvec4 narrowed(vec4 low, vec4 high) {
    return uvec4(packFloat2x16(f16vec2(low.xy)), packFloat2x16(f16vec2(low.zw)),
                 packFloat2x16(f16vec2(high.xy)), packFloat2x16(f16vec2(high.zw)));
}

// This invocation's eight elements of one matrix of queries, or the last of them in the row.
vec4 query_quad(uint matrix, uint turn, uint quad) {
    uint start = start_of(job.q, min(token, job.tokens - 1), head, stream);
    return uintBitsToFloat(CHUNKS_OF(Q)[(start + min(matrix * SIDE + 8 * (turn * LANES + lane), D - 8)) / 4 + quad]);
}

// Each query is scaled into the range of f16 by a power of two, which `score_factor` undoes.
void load_queries() {
    vec4 peaks = vec4(0);
    UNROLLED(matrix, K_MATRICES) UNROLLED(turn, SIDE / 8 / LANES) UNROLLED(i, 2) peaks = max(peaks, abs(query_quad(matrix, turn, i)));
    float peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    UNROLLED(step, findMSB(LANES)) peak = max(peak, subgroupShuffleXor(peak, 1u << step));
    float factor = f16_factor(magnitude_of(peak));
    score_factor = job.scale / factor;
    UNROLLED(matrix, K_MATRICES) UNROLLED(term, 2) {
        UNROLLED(turn, SIDE / 8 / LANES) {
            vec4 quads[2];
            UNROLLED(i, 2) {
                precise vec4 whole = query_quad(matrix, turn, i) * factor;
                precise vec4 leading = uintBitsToFloat(floatBitsToUint(whole) & 0xffffe000u);
                quads[i] = term == 0 ? leading : whole - leading;
            }
            uint chunk = turn * LANES + lane;
            weights[own_row * WEIGHT_PITCH + chunk] = matrix * SIDE + 8 * chunk < D ? narrowed(quads[0], quads[1]) : uvec4(0);
        }
        wait_for_subgroup();
        coopMatLoad(queries[term][matrix], weights, first_row * WEIGHT_PITCH, WEIGHT_PITCH, gl_CooperativeMatrixLayoutRowMajor);
        wait_for_subgroup();
    }
}

// Cells past the end repeat the last, and so do chunks: those meet zeros in a query, or are not written.
uvec4 cache_chunk(uint operand, uvec4 view, uint first, uint item, uint chunks, uint len) {
    uint cell = min(first + item / chunks, job.cells - 1);
    uint start = start_of(view, cell, head / job.heads_per_cache, stream / job.streams_per_cache);
    return CHUNKS_OF(operand)[start / 8 + min(item % chunks, len / 8 - 1)];
}

uint item_of(uint load, uint chunks) {
    return min(load * THREADS + thread, CELLS * chunks - 1);
}

void request(uint first) {
    UNROLLED(load, K_LOADS) next_keys[load] = cache_chunk(K, job.k, first, item_of(load, K_CHUNKS), K_CHUNKS, D);
    UNROLLED(load, V_LOADS) next_values[load] = cache_chunk(V, job.v, first, item_of(load, V_CHUNKS), V_CHUNKS, E);
    uint start = mask_start(min(token, job.tokens - 1), head, stream);
    UNROLLED(chunk, OWN / 8) {
        uint cell = first + lane * OWN + 8 * chunk;
        next_masks[chunk] = uvec4(0);
        if (HAS_MASK && IS_MASK_PACKED) {
            next_masks[chunk] = CHUNKS_OF(MASK)[(start + min(cell, job.cells - 8)) / 8];
        } else if (HAS_MASK) {
            UNROLLED(i, 8) {
                uint bits = load_bits(MASK, TYPE_F16, start + min(cell + i, job.cells - 1));
                next_masks[chunk][i / 2] |= bits << (i % 2 * 16);
            }
        }
    }
}

void share() {
    UNROLLED(load, K_LOADS) {
        uint item = item_of(load, K_CHUNKS);
        keys[item / K_CHUNKS * K_PITCH + item % K_CHUNKS] = next_keys[load];
    }
    UNROLLED(load, V_LOADS) {
        uint item = item_of(load, V_CHUNKS);
        values[item / V_CHUNKS * V_PITCH + item % V_CHUNKS] = next_values[load];
    }
}

void score_keys() {
    Sums products[CELLS / SIDE];
    UNROLLED(part, CELLS / SIDE) products[part] = Sums(0);
    UNROLLED(matrix, K_MATRICES) UNROLLED(part, CELLS / SIDE) {
        Right key;
        coopMatLoad(key, keys, part * SIDE * K_PITCH + matrix * SIDE / 8, K_PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        UNROLLED(term, 2) products[part] = coopMatMulAdd(queries[term][matrix], key, products[part]);
    }
    UNROLLED(part, CELLS / SIDE) {
        coopMatStore(products[part], scores, first_row * SCORE_PITCH + part * SIDE / 4, SCORE_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    }
    wait_for_subgroup();
}

// Multiplies each row of the sums by its own factor.
void scale_sums(float factor) {
    wait_for_subgroup();
    UNROLLED(turn, SIDE / 4 / LANES) scores[own_row * SCORE_PITCH + turn * LANES + lane] = uvec4(floatBitsToUint(factor));
    wait_for_subgroup();
    Sums by_row;
    coopMatLoad(by_row, scores, first_row * SCORE_PITCH, SCORE_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    UNROLLED(matrix, V_MATRICES) sums[matrix] *= by_row;
    wait_for_subgroup();
}

void weigh() {
    vec4 logits[OWN / 4];
    float peak = MINUS_INFINITY;
    UNROLLED(quad, OWN / 4) {
        vec4 products = uintBitsToFloat(scores[own_row * SCORE_PITCH + lane * OWN / 4 + quad]) * score_factor;
        UNROLLED(i, 4) {
            logits[quad][i] = logit_of(products[i], masks[quad][i], slope);
            peak = max(peak, logits[quad][i]);
            // A score that is not finite would be lost in a cap, or pass for a mask.
            if (masks[quad][i] != MINUS_INFINITY) total += is_finite(products[i]) ? 0 : -MINUS_INFINITY;
        }
    }
    UNROLLED(step, findMSB(LANES)) peak = max(peak, subgroupShuffleXor(peak, 1u << step));
    if (subgroupAny(peak > origin + SLACK)) {
        float factor = exp(origin - origin_of(max(origin, peak)));
        origin = max(origin, peak);
        total *= factor;
        scale_sums(factor);
    }
    UNROLLED(chunk, OWN / 8) {
        vec4 low = WEIGHT_TOP * exp(logits[2 * chunk] - origin_of(origin));
        vec4 high = WEIGHT_TOP * exp(logits[2 * chunk + 1] - origin_of(origin));
        total += dot(low + high, vec4(1));
        weights[own_row * WEIGHT_PITCH + lane * OWN / 8 + chunk] = narrowed(low, high);
    }
    wait_for_subgroup();
}

void add_values() {
    UNROLLED(part, CELLS / SIDE) {
        Left weight;
        coopMatLoad(weight, weights, first_row * WEIGHT_PITCH + part * SIDE / 8, WEIGHT_PITCH, gl_CooperativeMatrixLayoutRowMajor);
        UNROLLED(matrix, V_MATRICES) {
            Right value;
            coopMatLoad(value, values, part * SIDE * V_PITCH + matrix * SIDE / 8, V_PITCH, gl_CooperativeMatrixLayoutRowMajor);
            sums[matrix] = coopMatMulAdd(weight, value, sums[matrix]);
        }
    }
}

// A masked value that is NaN spoils the sums too. The host then repeats the run by other means.
void write_rows() {
    UNROLLED(step, findMSB(LANES)) total += subgroupShuffleXor(total, 1u << step);
    float factor = (IS_SPLIT ? 1 : final_factor(head, origin, total / WEIGHT_TOP)) / WEIGHT_TOP, probe = total;
    uint row = row_number(head, token, stream), start = IS_SPLIT ? (row * job.splits + split) * PART_WORDS : row * E;
    UNROLLED(matrix, V_MATRICES) {
        coopMatStore(sums[matrix], scores, first_row * SCORE_PITCH, SCORE_PITCH, gl_CooperativeMatrixLayoutRowMajor);
        wait_for_subgroup();
        UNROLLED(turn, SIDE / 4 / LANES) {
            uint quad = turn * LANES + lane, column = matrix * SIDE + 4 * quad;
            vec4 y = uintBitsToFloat(scores[own_row * SCORE_PITCH + quad]) * factor;
            probe += dot(y, vec4(1));
            if (token < job.tokens && column < E) CHUNKS_OF(IS_SPLIT ? PARTS : Y)[(start + column) / 4] = floatBitsToUint(y);
        }
        wait_for_subgroup();
    }
    if (IS_SPLIT && token < job.tokens && lane == 0) {
        CHUNKS_OF(PARTS)[(start + E) / 4] = floatBitsToUint(vec4(origin, total / WEIGHT_TOP, 0, 0));
    }
    if (!is_finite(probe)) atomicOr(WORDS(FLAGS)[0], FLAG_IMPRECISE);
}

void main() {
    thread = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
    own_row = thread / LANES;
    lane = thread % LANES;
    first_row = gl_SubgroupID * SIDE;
    head = gl_WorkGroupID.x % job.heads;
    split = gl_WorkGroupID.x / job.heads;
    token = gl_WorkGroupID.y * TOKENS + own_row;
    stream = gl_WorkGroupID.z;
    slope = alibi_slope(job.alibi, head, job.heads);
    origin = MINUS_INFINITY;
    total = 0;
    UNROLLED(matrix, V_MATRICES) sums[matrix] = Sums(0);
    uint start = split * job.cells_per_split, end = min(start + job.cells_per_split, job.cells);
    request(start);
    load_queries();

    LOOP(first, start, end) {
        share();
        bool is_visible = false;
        UNROLLED(quad, OWN / 4) {
            uvec2 halves = quad % 2 == 0 ? next_masks[quad / 2].xy : next_masks[quad / 2].zw;
            uvec4 cells = first + lane * OWN + 4 * quad + uvec4(0, 1, 2, 3);
            masks[quad] = vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
            masks[quad] = mix(vec4(MINUS_INFINITY), masks[quad], lessThan(cells, uvec4(job.cells)));
            is_visible = is_visible || any(notEqual(masks[quad], vec4(MINUS_INFINITY)));
        }
        request(first + CELLS);
        barrier();
        if (subgroupAny(is_visible)) {
            score_keys();
            weigh();
            add_values();
        }
        barrier();
    } NEXT(first, CELLS, end)
    write_rows();
}
