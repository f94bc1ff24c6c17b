// Takes a row of f32 through several operators while it stays in registers.
//
// The operators are specialisation constants, so the driver's compiler leaves only their own code.
// The driver's `graph/builder/chain.rs` makes them. The includer defines THREADS, the id FIRST_CONSTANT, and
// PARAMETER(index), which is a word of its push constants.

// The invocations that share a row, and the quads of it that each holds.
layout(constant_id = FIRST_CONSTANT) const uint LANES = 1;
layout(constant_id = FIRST_CONSTANT + 1) const uint ITEMS = 1;
// Every row is whole chunks.
layout(constant_id = FIRST_CONSTANT + 2) const bool IS_PACKED = true;
layout(constant_id = FIRST_CONSTANT + 3) const uint TURNED_FLOATS = 1;
// An op's bytes are its kind, its variant, its first operand and its first parameter.
layout(constant_id = FIRST_CONSTANT + 4) const uint OP_0 = 0;
layout(constant_id = FIRST_CONSTANT + 5) const uint OP_1 = 0;
layout(constant_id = FIRST_CONSTANT + 6) const uint OP_2 = 0;
layout(constant_id = FIRST_CONSTANT + 7) const uint OP_3 = 0;
layout(constant_id = FIRST_CONSTANT + 8) const uint OP_4 = 0;
layout(constant_id = FIRST_CONSTANT + 9) const uint OP_5 = 0;
layout(constant_id = FIRST_CONSTANT + 10) const uint OP_6 = 0;
layout(constant_id = FIRST_CONSTANT + 11) const uint OP_7 = 0;
layout(constant_id = FIRST_CONSTANT + 12) const uint OP_8 = 0;
layout(constant_id = FIRST_CONSTANT + 13) const uint OP_9 = 0;

#include "functions.glsl"
#include "reduce.glsl"

// The kinds from LOAD to GATE_CLAMPED read a row of an operand, whose stride is their first parameter.
const uint NOTHING = 0, LOAD = 1, ADD = 2, SUBTRACT = 3, MULTIPLY = 4, DIVIDE = 5, GATE = 6,
           GATE_SHIFTED = 7, GATE_CLAMPED = 8, SCALE = 9, CLAMP = 10, APPLY = 11, NORM = 12, ROPE = 13,
           STORE = 14, STORE_F16 = 15, SCATTER_F16 = 16, PAD_F32 = 17, SCALE_TO_F16 = 18;
// Variants. Those of GATE and APPLY are functions.
const uint ONE_FOR_THE_ROW = 1;
const uint RMS = 0, LAYER = 1, L2 = 2;
const uint HALVES = 1, HAS_FACTORS = 2, HAS_YARN = 4;

#define ROW_LENGTH PARAMETER(0)
#define FLOAT(index) uintBitsToFloat(PARAMETER(index))

shared float turned[TURNED_FLOATS];

vec4 values[ITEMS], fetched[10][ITEMS];
uint row, first_quad;
bool may_store;

uint quad_of(uint item) {
    return first_quad + item * LANES + gl_LocalInvocationID.x % LANES;
}

uvec4 columns_of(uint item) {
    return 4 * quad_of(item) + uvec4(0, 1, 2, 3);
}

// Past the end of a row, invocations hold copies of its last elements.
vec4 zero_past_end(uint item, vec4 value) {
    return mix(vec4(0), value, lessThan(columns_of(item), uvec4(ROW_LENGTH)));
}

// Memory takes longer than all the arithmetic, so every operand is asked for before any is used.
void fetch_row(uint op, uint index) {
    uint kind = op & 0xff, variant = (op >> 8) & 0xff, operand = (op >> 16) & 0xff;
    UNROLLED(item, ITEMS) fetched[index][item] = vec4(0);
    if (kind < LOAD || kind > GATE_CLAMPED) return;
    uint start = row * PARAMETER(op >> 24);
    UNROLLED(item, ITEMS) {
        if (kind <= DIVIDE && variant == ONE_FOR_THE_ROW) {
            fetched[index][item] = vec4(uintBitsToFloat(WORDS(operand)[start]));
        } else if (IS_PACKED) {
            fetched[index][item] = uintBitsToFloat(CHUNKS_OF(operand)[start / 4 + min(quad_of(item), ROW_LENGTH / 4 - 1)]);
        } else {
            uvec4 columns = min(columns_of(item), ROW_LENGTH - 1);
            UNROLLED(i, 4) fetched[index][item][i] = uintBitsToFloat(WORDS(operand)[start + columns[i]]);
        }
    }
}

void normalise(uint kind, float epsilon) {
    if (kind == LAYER) {
        float sum = 0;
        UNROLLED(item, ITEMS) sum += dot(zero_past_end(item, values[item]), vec4(1));
        float mean = reduce(sum, false) / ROW_LENGTH;
        UNROLLED(item, ITEMS) values[item] -= mean;
    }
    float squares = 0;
    UNROLLED(item, ITEMS) squares += dot(zero_past_end(item, values[item]), zero_past_end(item, values[item]));
    squares = reduce(squares, false);
    float factor = 1 / (kind == L2 ? bounded(vec4(sqrt(squares)), epsilon, -MINUS_INFINITY).x
                                   : sqrt(squares / ROW_LENGTH + epsilon));
    UNROLLED(item, ITEMS) values[item] *= factor;
}

// A device's sine is accurate only within one turn. The first two parts of 2 pi have few bits, and so
// have the two parts of the turns, so their products are exact.
vec4 within_a_turn(vec4 angles) {
    precise vec4 turns = roundEven(angles * 0.15915494), most = 512 * roundEven(turns / 512), few = turns - most;
    precise vec4 rest = (angles - most * 6.28125) - most * 0.00193023681640625;
    rest = ((rest - few * 6.28125) - few * 0.00193023681640625) - turns * 5.0703631e-6;
    return rest;
}

// A device's quotient may be off in its last bits, which at large positions shows. So this corrects it
// by the exact remainder, which it gets from halves of 12 bits.
float divided(float a, float b) {
    precise float quotient = a / b;
    precise vec2 both = vec2(quotient, b), high = uintBitsToFloat(floatBitsToUint(both) & 0xfffff000u), low = both - high;
    precise float rest = (((a - high.x * high.y) - high.x * low.y) - low.x * high.y) - low.x * low.y;
    precise float corrected = quotient + rest / b;
    return corrected;
}

// Its parameters are the first channel, the channels, heads, tokens, the ratio between frequencies,
// the scale, the magnitude, and YaRN's three. Its operands are the positions and the factors.
void rotate(uint variant, uint operand, uint at) {
    uint first = PARAMETER(at), pairs = PARAMETER(at + 1) / 2;
    uint start = gl_LocalInvocationID.x / LANES * LANES * ITEMS * 4;
    float position = int(WORDS(operand)[row / PARAMETER(at + 2) % PARAMETER(at + 3)]);
    UNROLLED(item, ITEMS) UNROLLED(i, 4) turned[start + columns_of(item)[i]] = values[item][i];
    barrier();
    UNROLLED(item, ITEMS) {
        bvec4 turns = lessThan(columns_of(item) - first, uvec4(2 * pairs));
        uvec4 channels = min(columns_of(item) - first, 2 * pairs - 1);
        bool in_halves = (variant & HALVES) != 0;
        uvec4 is_second = in_halves ? uvec4(greaterThanEqual(channels, uvec4(pairs))) : channels % 2;
        uvec4 pair = in_halves ? channels - is_second * pairs : channels / 2;
        uvec4 partners = in_halves ? pair + (1 - is_second) * pairs : channels ^ 1;
        // Each angle is the one before it times a ratio, as in ggml.
        uint least = min(min(pair.x, pair.y), min(pair.z, pair.w));
        precise float angle = position;
        for (uint j = 0; j < least; j++) angle *= FLOAT(at + 4);
        precise vec4 angles = vec4(angle);
        vec4 others;
        UNROLLED(i, 4) {
            for (uint j = least; j < pair[i]; j++) angles[i] *= FLOAT(at + 4);
            if ((variant & HAS_FACTORS) != 0) angles[i] = divided(angles[i], uintBitsToFloat(WORDS(operand + 1)[pair[i]]));
            others[i] = turned[start + first + partners[i]];
        }
        precise vec4 scaled = angles * FLOAT(at + 5);
        if ((variant & HAS_YARN) != 0) {
            vec4 ramp;
            UNROLLED(i, 4) ramp[i] = divided(pair[i] - FLOAT(at + 8), max(FLOAT(at + 9) - FLOAT(at + 8), 0.001));
            precise vec4 share = FLOAT(at + 7) * (1 - clamp(ramp, 0, 1));
            scaled = scaled * (1 - share) + angles * share;
        }
        vec4 radians = within_a_turn(scaled), signs = 2 * vec4(is_second) - 1;
        vec4 rotated = FLOAT(at + 6) * (values[item] * cos(radians) + signs * others * sin(radians));
        values[item] = mix(values[item], rotated, turns);
    }
    barrier();
}

void store_f32(uint operand, uint start) {
    UNROLLED(item, ITEMS) {
        uvec4 columns = columns_of(item), bits = floatBitsToUint(values[item]);
        if (IS_PACKED) {
            if (may_store && columns.x < ROW_LENGTH) CHUNKS_OF(operand)[start / 4 + quad_of(item)] = bits;
        } else {
            UNROLLED(i, 4) if (may_store && columns[i] < ROW_LENGTH) WORDS(operand)[start + columns[i]] = bits[i];
        }
    }
}

// Only for packed rows.
void store_f16(uint operand, uint start) {
    UNROLLED(item, ITEMS) UNROLLED(i, 2) {
        uint bits = f16_bits(values[item][2 * i]) | (f16_bits(values[item][2 * i + 1]) << 16);
        if (may_store && columns_of(item).x < ROW_LENGTH) WORDS(operand)[start / 2 + 2 * quad_of(item) + i] = bits;
    }
}

// Its parameters are the stride and number of the rows that the device stores, and how many of the
// chain's rows make one of those. Its operands are the output, the ids, and a dense copy for the host.
void scatter_f16(uint operand, uint at) {
    uint parts = PARAMETER(at + 2), id = WORDS(operand + 1)[row / parts];
    if (id < PARAMETER(at + 1)) store_f16(operand, id * PARAMETER(at) + row % parts * ROW_LENGTH);
    store_f16(operand + 2, row * ROW_LENGTH);
}

// These two write X as the products want it: see the driver's `stage.rs`. `pitch` is in chunks, and
// the last eight of those are not padding.
void pad_f32(uint operand, uint pitch) {
    UNROLLED(item, ITEMS) {
        uvec4 bits = floatBitsToUint(zero_past_end(item, values[item]));
        if (may_store && quad_of(item) < pitch - 8) CHUNKS_OF(operand)[row * pitch + quad_of(item)] = bits;
    }
}

void scale_to_f16(uint operand, uint pitch) {
    vec4 peaks = vec4(0);
    UNROLLED(item, ITEMS) peaks = max(peaks, abs(zero_past_end(item, values[item])));
    float peak = reduce(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), true);
    uint magnitude = magnitude_of(peak);
    float factor = f16_factor(magnitude);
    UNROLLED(item, ITEMS) UNROLLED(i, 2) {
        vec4 scaled = zero_past_end(item, values[item]) * factor;
        uint word = 2 * quad_of(item) + i, bits = f16_bits(scaled[2 * i]) | (f16_bits(scaled[2 * i + 1]) << 16);
        if (may_store && word < 4 * (pitch - 8)) WORDS(operand)[4 * row * pitch + word] = bits;
    }
    if (may_store && quad_of(0) == 0) WORDS(operand)[4 * (row + 1) * pitch - 1] = magnitude;
}

vec4 by_element(uint kind, uint variant, uint at, vec4 x, vec4 b) {
    if (kind == LOAD) return b;
    if (kind == ADD) return x + b;
    if (kind == SUBTRACT) return x - b;
    if (kind == MULTIPLY) return x * b;
    if (kind == DIVIDE) return x / b;
    if (kind == GATE) return apply(variant, x) * b;
    if (kind == SCALE) return x * FLOAT(at) + FLOAT(at + 1);
    if (kind == CLAMP) return bounded(x, FLOAT(at), FLOAT(at + 1));
    if (kind == APPLY) return apply(variant, x);
    float limit = FLOAT(at + 1);
    vec4 a = bounded(x, MINUS_INFINITY, limit), c = bounded(b, -limit, limit);
    return kind == GATE_CLAMPED ? apply(SILU, a) * c : a * sigmoid(FLOAT(at + 2) * a) * (c + 1);
}

void run_op(uint op, uint index) {
    uint kind = op & 0xff, variant = (op >> 8) & 0xff, operand = (op >> 16) & 0xff, at = op >> 24;
    if (kind == NOTHING) return;
    if (kind < NORM) UNROLLED(item, ITEMS) values[item] = by_element(kind, variant, at, values[item], fetched[index][item]);
    if (kind == NORM) normalise(variant, FLOAT(at));
    if (kind == ROPE) rotate(variant, operand, at);
    if (kind == STORE) store_f32(operand, row * PARAMETER(at));
    if (kind == STORE_F16) store_f16(operand, row * PARAMETER(at));
    if (kind == SCATTER_F16) scatter_f16(operand, at);
    if (kind == PAD_F32) pad_f32(operand, PARAMETER(at));
    if (kind == SCALE_TO_F16) scale_to_f16(operand, PARAMETER(at));
}

#define EACH_OP(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9)
#define FETCH_OP(index) if (OP_##index != 0) fetch_row(OP_##index, index);
#define RUN_OP(index) if (OP_##index != 0) run_op(OP_##index, index);

// Leaves the result in `values`. `row`, `first_quad` and `may_store` have been set.
void run_chain() {
    UNROLLED(item, ITEMS) values[item] = vec4(0);
    EACH_OP(FETCH_OP)
    EACH_OP(RUN_OP)
}
