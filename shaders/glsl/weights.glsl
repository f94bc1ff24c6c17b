// The weight decoder that all kernels share. The driver's `Format` describes the layout.
//
// A panel interleaves 32 rows, so that invocations which own neighbouring rows read neighbouring
// addresses. `fetch` only loads a group of 32 weights; decoding can then wait until it has arrived.
// It starts with `look_up` and `scales_of`, once for the group.

const uint PANEL_ROWS = 32;

const uint INTEGER = 0, I8 = 1, F32 = 2, F16 = 3, BF16 = 4, LINEAR = 5, IQ4 = 6, FP4 = 7, TRITS = 8,
           IQ1 = 9, IQ2 = 10, IQ3 = 11;
const uint UNSCALED = 0, HALF = 1, SIGN = 2, POWER = 3, BLOCK = 4, BLOCK_AND_OFFSET = 5,
           BYTE_AND_MINIMUM = 6, TWO_BYTES = 7, TWO_NIBBLES_AND_MINIMA = 8, TWO_SHORT_HALVES = 9,
           ODD = 10, TWO_ODDS = 11;

layout(constant_id = 7) const uint CODING = F16;
layout(constant_id = 8) const uint SCALING = UNSCALED;
layout(constant_id = 9) const uint LOW_BITS = 16;
layout(constant_id = 10) const uint HIGH_BITS = 0;
layout(constant_id = 11) const uint ZERO = 0;
layout(constant_id = 12) const uint FINE_GROUPS = 0;
layout(constant_id = 13) const uint COARSE_GROUPS = 0;
layout(constant_id = 14) const uint HIGH_GROUPS = 1;
layout(constant_id = 15) const uint TOP_BITS = 0;

const bool HAS_CODE_BOOK = CODING >= IQ1;
const uint ODD_BITS = CODING == IQ1 ? 3 : 4, ODDS = SCALING == TWO_ODDS ? 2 : 1;
const bool HAS_OFFSET = SCALING == SIGN || SCALING == BLOCK_AND_OFFSET
    || SCALING == BYTE_AND_MINIMUM || SCALING == TWO_NIBBLES_AND_MINIMA;

struct Group {
    uvec4 low[8];
    uvec2 high;
    uint fine;
    uint coarse;
    uint index;
};

// The scale and offset of a group's first 16 weights, and of its last 16.
struct Scales {
    vec2 scale;
    vec2 offset;
};

// Rows and groups past the end repeat the last one.
Group fetch(uint row, uint index) {
    row = min(row, job.n - 1);
    index = min(index, job.groups - 1);
    uint panel = expert_start + row / PANEL_ROWS * job.panel_words, lane = row % PANEL_ROWS;
    uint words = panel + lane;
    Group group;
    group.index = index;
    UNROLLED(i, LOW_BITS / 4) {
        group.low[i] = weight_chunks[panel / 4 + lane + (index * (LOW_BITS / 4) + i) * PANEL_ROWS];
    }
    UNROLLED(i, LOW_BITS % 4) {
        group.low[0][i] = weight_words[words + (index * LOW_BITS + i) * PANEL_ROWS];
    }
    UNROLLED(i, HIGH_BITS) {
        group.high[i] = weight_words[words + job.high_at + (index / HIGH_GROUPS * HIGH_BITS + i) * PANEL_ROWS];
    }
    if (FINE_GROUPS != 0) {
        group.fine = weight_words[words + job.fine_at + index / (2 * FINE_GROUPS) * PANEL_ROWS];
    }
    if (COARSE_GROUPS != 0) {
        group.coarse = weight_words[words + job.coarse_at + index / COARSE_GROUPS * PANEL_ROWS];
    }
    return group;
}

// A power of two that is more than half of any weight in the row.
float row_magnitude(uint row) {
    row = min(row, job.n - 1);
    uint panel = expert_start + row / PANEL_ROWS * job.panel_words;
    return uintBitsToFloat(weight_words[panel + job.magnitude_at + row % PANEL_ROWS]);
}

uint fine_bits(Group group) {
    return FINE_GROUPS == 0 ? 0 : (group.fine >> (group.index / FINE_GROUPS % 2 * 16)) & 0xffff;
}

// Turns entries of a code book into eight-bit codes: their levels plus 128. The group's details, which
// the driver's `entries.rs` describes, are left in `fine`.
void look_up(inout Group group) {
    if (!HAS_CODE_BOOK) return;
    const uint FINE_SHARE = 16 / max(FINE_GROUPS, 1), EACH_BYTE = 0x01010101;
    uint details = (group.fine >> (group.index * FINE_SHARE % 32)) & ((1u << FINE_SHARE) - 1);
    if (HIGH_BITS != 0) details |= (group.high.x >> (group.index % HIGH_GROUPS * (32 / HIGH_GROUPS))) << FINE_SHARE;
    group.fine = details;

    uvec3 words = group.low[0].xyz;
    uint tops = details >> (ODDS * ODD_BITS), signs = CODING == IQ2 ? words.y : words.z;
    uvec4 quads = uvec4(0, 1, 2, 3);
    UNROLLED(part, 2) {
        // Four entries give the 16 weights of this part in IQ3, and those of both parts in the others.
        uint first = CODING == IQ3 ? part : 0;
        uvec4 entries = ((uvec4(words[first]) >> (8 * quads)) & 0xff)
            | (((uvec4(tops) >> ((4 * first + quads) * TOP_BITS)) & ((1u << TOP_BITS) - 1)) << 8);
        uvec2 runs = part == 0 ? entries.xy : entries.zw;
        if (CODING == IQ1) {
            // In eighths, a level is 8 times its number less 8, and a delta adds 1 or takes it away.
            uvec4 numbers = uvec2(book_words[runs.x], book_words[runs.y]).xxyy;
            uvec4 deltas = uvec4(tops) >> (4 * TOP_BITS + (2 * part + quads / 2) * (ODDS - 1));
            group.low[part] = (((numbers >> uvec4(0, 4, 0, 4)) & (3 * EACH_BYTE)) << 3)
                + mix(uvec4(119 * EACH_BYTE), uvec4(121 * EACH_BYTE), equal(deltas & 1, uvec4(0)));
        } else {
            uvec4 levels;
            if (CODING == IQ2) levels = uvec4(book_pairs[runs.x], book_pairs[runs.y]);
            else UNROLLED(i, 4) levels[i] = book_words[entries[i]];
            // Four bytes at once: level ^ 128 is 128 + level, and (level ^ 127) + 1 is 128 - level.
            uvec4 negative = (uvec4(signs) >> (4 * part + quads)) & EACH_BYTE;
            group.low[part] = (levels ^ (128 * EACH_BYTE - negative)) + negative;
        }
    }
}

Scales scales_of(Group group) {
    if (HAS_CODE_BOOK) {
        uvec2 numbers = (uvec2(group.fine) >> uvec2(0, (ODDS - 1) * ODD_BITS)) & ((1u << ODD_BITS) - 1);
        return Scales(uintBitsToFloat(group.coarse) * vec2(2 * numbers + 1), vec2(0));
    }
    uint fine = fine_bits(group);
    vec2 block = COARSE_GROUPS == 0 ? vec2(0) : unpackHalf2x16(group.coarse);
    uvec2 bytes = uvec2(fine & 0xff, fine >> 8);
    float single = unpackHalf2x16(fine).x;
    if (SCALING == HALF) return Scales(vec2(single), vec2(0));
    if (SCALING == SIGN) return Scales(vec2(2 * single), vec2(-single));
    if (SCALING == POWER) return Scales(vec2(uintBitsToFloat(fine << 16)), vec2(0));
    if (SCALING == BLOCK) return Scales(block.xx, vec2(0));
    if (SCALING == BLOCK_AND_OFFSET) return Scales(block.xx, block.yy);
    if (SCALING == BYTE_AND_MINIMUM) return Scales(block.x * vec2(bytes.x), -block.y * vec2(bytes.y));
    if (SCALING == TWO_BYTES) return Scales(block.x * vec2(ivec2(bytes << 24) >> 24), vec2(0));
    if (SCALING == TWO_NIBBLES_AND_MINIMA) {
        return Scales(block.x * vec2(bytes & 15), -block.y * vec2(bytes >> 4));
    }
    if (SCALING == TWO_SHORT_HALVES) return Scales(unpackHalf2x16((bytes.x << 7) | (bytes.y << 23)), vec2(0));
    return Scales(vec2(1), vec2(0));
}

// A group's codes are 16 pairs, and a pair is the two halves of a word: one mask extracts both.
uint field_pair(uvec4 words[2], uint bits, uint pair) {
    uint word = pair * bits / 16;
    return (words[word / 4][word % 4] >> (pair * bits % 16)) & (((1u << bits) - 1) * 0x10001);
}

// The level that a four-bit code stands for, plus 128.
uint level(uint code) {
    // Not `?:`, which becomes a constant selection that Mesa applies to the first component only.
    uvec4 table = uvec4(0x83828180, 0x8c888684, 0x7d7e7f80, 0x74787a7c);
    if (CODING == IQ4) table = uvec4(0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5);
    uvec2 eight = code < 8 ? table.xy : table.zw;
    return (((code & 4) == 0 ? eight.x : eight.y) >> (code % 4 * 8)) & 0xff;
}

// Ternary bytes are base-3 fractions of 256. Pairs 0 to 14 are the five digits of three pairs of
// bytes, and pair 15 is one digit of two bytes that four groups share.
uint trit_bytes(Group group, uint pair) {
    if (pair < 10) return (group.low[0].x >> (pair / 5 * 8)) & 0x00ff00ff;
    uint both = pair < 15 ? fine_bits(group) : group.coarse >> 16;
    return (both | (both << 8)) & 0x00ff00ff;
}

// Three to the power of the pair's digit.
uint trit_power(Group group, uint pair) {
    uint digit = pair < 15 ? pair % 5 : group.index % 4;
    return digit == 4 ? 81 : (0x1b090301u >> (digit * 8)) & 0xff;
}

uint code_pair(Group group, uint pair) {
    if (CODING == TRITS) {
        uint fractions = (trit_bytes(group, pair) * trit_power(group, pair)) & 0x00ff00ff;
        return ((fractions * 3) >> 8) & 0x00030003;
    }
    uint codes = field_pair(uvec4[2](group.low[0], group.low[1]), HAS_CODE_BOOK ? 8 : min(LOW_BITS, 8), pair);
    if (HAS_CODE_BOOK) return codes;
    if (HIGH_BITS != 0) {
        uvec4 high = group.high.xyxy;
        codes |= field_pair(uvec4[2](high, high), HIGH_BITS, pair) << LOW_BITS;
    }
    return CODING == LINEAR ? codes : level(codes & 0xffff) | (level(codes >> 16) << 16);
}

// As the mantissa of the f16 1024, a code becomes 1024 plus itself with no conversion instruction.
// The shift gives 0, but keeps the bits in a register, where one instruction can both mask and bias.
#define BIAS_BITS (0x64006400 | (job.m >> 31))
const float BIAS = 1024;

// Weights 4 * quad to 4 * quad + 3. Unless `exact`, the bias is folded into the offset, which saves
// an instruction a weight and costs at most 2^-14 of a step.
vec4 decode(Group group, Scales scales, uint quad, bool exact) {
    if (CODING == F32) return uintBitsToFloat(group.low[quad]);
    if (CODING == I8) return vec4(ivec4(uvec4(group.low[quad / 4][quad % 4]) << uvec4(24, 16, 8, 0)) >> 24);
    if (CODING == F16 || CODING == BF16) {
        uvec2 words = quad % 2 == 0 ? group.low[quad / 2].xy : group.low[quad / 2].zw;
        if (CODING == F16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
        return uintBitsToFloat(uvec4(words << 16, words & 0xffff0000).xzyw);
    }
    vec4 biased = vec4(unpackHalf2x16(code_pair(group, 2 * quad) | BIAS_BITS),
                       unpackHalf2x16(code_pair(group, 2 * quad + 1) | BIAS_BITS));
    float scale = scales.scale[quad / 4], offset = scales.offset[quad / 4];
    if (exact || SCALING == POWER) {
        precise vec4 scaled = (biased - (BIAS + ZERO)) * scale;
        return HAS_OFFSET ? scaled + offset : scaled;
    }
    return fma(biased, vec4(scale), vec4(offset - (BIAS + ZERO) * scale));
}
