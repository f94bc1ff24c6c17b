#version 450
// Attention in f32, on any device. A workgroup takes one token, a few heads that share their keys,
// and one split of the cache, a block of cells at a time. Nothing depends on the subgroup size.

#include "loops.glsl"
#include "operands.glsl"
#include "functions.glsl"
#include "attention.glsl"

layout(constant_id = 7) const uint HEADS = 1;
layout(constant_id = 8) const uint CELLS = 8;
// The invocations that share a value. It is a power of two, with one for each eight elements.
layout(constant_id = 9) const uint V_LANES = 1;
layout(constant_id = 10) const uint K_TYPE = TYPE_F16;
layout(constant_id = 11) const uint V_TYPE = TYPE_F16;
// Keys and values are whole chunks of f16.
layout(constant_id = 12) const bool IS_PACKED = false;

const uint K_LANES = THREADS / CELLS, K_PIECES = (D + 7) / 8, K_TURNS = (K_PIECES + K_LANES - 1) / K_LANES;
const uint V_SLICES = THREADS / V_LANES, V_TURNS = (CELLS + V_SLICES - 1) / V_SLICES;
const uint ITEMS = (HEADS * CELLS + THREADS - 1) / THREADS;

// Eight elements of a key or a value. If they are packed, only `low` is used.
struct Piece {
    uvec4 low, high;
};

shared vec4 queries[HEADS][2 * K_TURNS * K_LANES];
shared float scores[HEADS][THREADS], logits[HEADS][CELLS], weights[HEADS][CELLS];
shared vec4 slices[2][THREADS];
shared uint last_visible;

uint token, stream, first_head;
vec4 sums[HEADS][2];
float peaks[HEADS], totals[HEADS], masks[ITEMS];

Piece load_piece(uint operand, uint type, uint start, uint piece, uint len) {
    if (IS_PACKED) return Piece(CHUNKS_OF(operand)[start / 8 + min(piece, len / 8 - 1)], uvec4(0));
    Piece loaded;
    UNROLLED(i, 4) {
        loaded.low[i] = load_bits(operand, type, start + min(8 * piece + i, len - 1));
        loaded.high[i] = load_bits(operand, type, start + min(8 * piece + 4 + i, len - 1));
    }
    return loaded;
}

vec4 quad_of(Piece piece, uint type, uint quad) {
    if (IS_PACKED) return vec4(unpackHalf2x16(piece.low[2 * quad]), unpackHalf2x16(piece.low[2 * quad + 1]));
    uvec4 bits = quad == 0 ? piece.low : piece.high;
    return vec4(from_bits(type, bits.x), from_bits(type, bits.y), from_bits(type, bits.z), from_bits(type, bits.w));
}

void load_queries() {
    const uint QUADS = 2 * K_TURNS * K_LANES;
    UNROLLED(turn, (HEADS * QUADS + THREADS - 1) / THREADS) {
        uint item = min(turn * THREADS + gl_LocalInvocationID.x, HEADS * QUADS - 1);
        uint start = start_of(job.q, token, first_head + item / QUADS, stream);
        vec4 quad;
        UNROLLED(i, 4) {
            uint column = item % QUADS * 4 + i;
            float value = load_float(Q, TYPE_F32, start + min(column, D - 1));
            quad[i] = column < D ? value * job.scale : 0;
        }
        queries[item / QUADS][item % QUADS] = quad;
    }
}

// An item is one head's logit for one cell of the block.
uint item_of(uint turn) {
    return min(turn * THREADS + gl_LocalInvocationID.x, HEADS * CELLS - 1);
}

void score_keys(uint first, uint cache_head, uint cache_stream) {
    uint lane = gl_LocalInvocationID.x % K_LANES, cell = min(first + gl_LocalInvocationID.x / K_LANES, job.cells - 1);
    uint start = start_of(job.k, cell, cache_head, cache_stream);
    vec4 products[HEADS];
    UNROLLED(head, HEADS) products[head] = vec4(0);
    UNROLLED(turn, K_TURNS) {
        uint number = turn * K_LANES + lane;
        Piece piece = load_piece(K, K_TYPE, start, number, D);
        UNROLLED(quad, 2) UNROLLED(head, HEADS) {
            products[head] += quad_of(piece, K_TYPE, quad) * queries[head][2 * number + quad];
        }
    }
    UNROLLED(head, HEADS) scores[head][gl_LocalInvocationID.x] = dot(products[head], vec4(1));
}

void add_block(uint first) {
    uint cache_head = first_head / job.heads_per_cache, cache_stream = stream / job.streams_per_cache;
    uint lane = gl_LocalInvocationID.x % V_LANES, slice = gl_LocalInvocationID.x / V_LANES;
    Piece values[V_TURNS];
    UNROLLED(turn, V_TURNS) {
        uint cell = min(first + turn * V_SLICES + slice, job.cells - 1);
        values[turn] = load_piece(V, V_TYPE, start_of(job.v, cell, cache_head, cache_stream), lane, E);
    }
    score_keys(first, cache_head, cache_stream);
    barrier();
    float own[ITEMS];
    UNROLLED(turn, ITEMS) {
        uint head = item_of(turn) / CELLS, cell = item_of(turn) % CELLS;
        float score = 0;
        UNROLLED(i, K_LANES) score += scores[head][cell * K_LANES + i];
        own[turn] = logit_of(score, masks[turn], alibi_slope(job.alibi, first_head + head, job.heads));
        logits[head][cell] = own[turn];
    }
    barrier();
    UNROLLED(head, HEADS) {
        float peak = peaks[head];
        UNROLLED(cell, CELLS) peak = max(peak, logits[head][cell]);
        float factor = exp(peaks[head] - origin_of(peak));
        peaks[head] = peak;
        totals[head] *= factor;
        UNROLLED(quad, 2) sums[head][quad] *= factor;
        UNROLLED(turn, ITEMS) {
            if (item_of(turn) / CELLS == head) weights[head][item_of(turn) % CELLS] = exp(own[turn] - origin_of(peak));
        }
    }
    barrier();
    UNROLLED(turn, V_TURNS) UNROLLED(head, HEADS) {
        uint cell = turn * V_SLICES + slice;
        // A masked value may be NaN, so it cannot be multiplied by 0.
        if (cell < CELLS && logits[head][cell] != MINUS_INFINITY) {
            totals[head] += weights[head][cell];
            UNROLLED(quad, 2) sums[head][quad] += weights[head][cell] * quad_of(values[turn], V_TYPE, quad);
        }
    }
}

// Each slice of the invocations has the sums of its own cells.
void write_head(uint head, uint split) {
    barrier();
    UNROLLED(quad, 2) slices[quad][gl_LocalInvocationID.x] = sums[head][quad];
    scores[0][gl_LocalInvocationID.x] = totals[head];
    barrier();
    float total = 0;
    UNROLLED(slice, V_SLICES) total += scores[0][slice * V_LANES];
    uint row = row_number(first_head + head, token, stream), part = (row * job.splits + split) * PART_WORDS;
    UNROLLED(turn, (E + THREADS - 1) / THREADS) {
        uint column = min(turn * THREADS + gl_LocalInvocationID.x, E - 1);
        float sum = 0;
        UNROLLED(slice, V_SLICES) sum += slices[column / 4 % 2][slice * V_LANES + column / 8][column % 4];
        if (job.splits > 1) WORDS(PARTS)[part + column] = floatBitsToUint(sum);
        else WORDS(Y)[row * E + column] = floatBitsToUint(sum * final_factor(first_head + head, peaks[head], total));
    }
    if (job.splits > 1 && gl_LocalInvocationID.x == 0) {
        WORDS(PARTS)[part + E] = floatBitsToUint(peaks[head]);
        WORDS(PARTS)[part + E + 1] = floatBitsToUint(total);
    }
}

void main() {
    uint head_groups = job.heads / HEADS, split = gl_WorkGroupID.x / head_groups;
    first_head = gl_WorkGroupID.x % head_groups * HEADS;
    token = gl_WorkGroupID.y;
    stream = gl_WorkGroupID.z;
    UNROLLED(head, HEADS) {
        sums[head][0] = sums[head][1] = vec4(0);
        peaks[head] = MINUS_INFINITY;
        totals[head] = 0;
    }
    last_visible = 0;
    load_queries();

    uint end = min((split + 1) * job.cells_per_split, job.cells);
    LOOP(first, split * job.cells_per_split, end) {
        bool is_visible = false;
        UNROLLED(turn, ITEMS) {
            uint cell = first + item_of(turn) % CELLS, start = mask_start(token, first_head + item_of(turn) / CELLS, stream);
            float mask = HAS_MASK ? load_float(MASK, TYPE_F16, start + min(cell, end - 1)) : 0;
            masks[turn] = cell < end ? mask : MINUS_INFINITY;
            is_visible = is_visible || masks[turn] != MINUS_INFINITY;
        }
        barrier();
        if (is_visible) last_visible = first + 1;
        barrier();
        if (last_visible == first + 1) add_block(first);
    } NEXT(first, CELLS, end)
    UNROLLED(head, HEADS) write_head(head, split);
}
