// The buffers of a graph's kernels, and the types of their elements.

layout(binding = 4) buffer OperandWords { uint words[]; } operand_words[8];
layout(binding = 4) buffer OperandChunks { uvec4 chunks[]; } operand_chunks[8];

#define WORDS(operand) operand_words[operand].words
#define CHUNKS_OF(operand) operand_chunks[operand].chunks

const uint TYPE_F32 = 0, TYPE_F16 = 1, TYPE_BF16 = 2, TYPE_I32 = 3;
// What a kernel may tell the host, in the one word that a run has for that.
const uint FLAG_INDEX = 1, FLAG_IMPRECISE = 2;

#define MINUS_INFINITY uintBitsToFloat(0xff800000u)

bool is_narrow(uint type) {
    return type == TYPE_F16 || type == TYPE_BF16;
}

// By its bits, since a compiler may assume that floats are finite.
bool is_finite(float value) {
    return (floatBitsToUint(value) & 0x7f800000u) != 0x7f800000u;
}

bool is_nan(float value) {
    return (floatBitsToUint(value) & 0x7fffffffu) > 0x7f800000u;
}

uint load_bits(uint operand, uint type, uint element) {
    if (!is_narrow(type)) return WORDS(operand)[element];
    return (WORDS(operand)[element / 2] >> (element % 2 * 16)) & 0xffff;
}

// Not every device can store half of a word, and another invocation may have the other half.
void store_bits(uint operand, uint type, uint element, uint bits) {
    if (is_narrow(type)) {
        uint shift = element % 2 * 16;
        atomicAnd(WORDS(operand)[element / 2], ~(0xffffu << shift));
        atomicOr(WORDS(operand)[element / 2], bits << shift);
    } else {
        WORDS(operand)[element] = bits;
    }
}

float from_bits(uint type, uint bits) {
    if (type == TYPE_F16) return unpackHalf2x16(bits).x;
    if (type == TYPE_I32) return float(int(bits));
    return uintBitsToFloat(type == TYPE_BF16 ? bits << 16 : bits);
}

uint rounded_shift(uint bits, uint shift) {
    return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

// The rounding of `packHalf2x16` is up to the device. A cache must get the bits that the CPU would write.
uint f16_bits(float value) {
    uint bits = floatBitsToUint(value), size = bits & 0x7fffffffu, exponent = size >> 23;
    uint normal = min(rounded_shift(size - (112u << 23), 13), 0x7c00u);
    uint tiny = rounded_shift((size & 0x7fffffu) | 0x800000u, clamp(126 - min(exponent, 126u), 1u, 25u));
    return ((bits >> 16) & 0x8000u) | (is_nan(value) ? 0x7e00u : exponent > 112 ? normal : tiny);
}

// The bits of the power of two at or below a row's peak, and what scales that row into the range of f16.
// See the driver's `range.rs`.
uint magnitude_of(float peak) {
    return clamp(floatBitsToUint(peak) >> 23, 15u, 254u) << 23;
}

float f16_factor(uint magnitude) {
    return uintBitsToFloat(floatBitsToUint(16384.0) + floatBitsToUint(1.0) - magnitude);
}

uint to_bits(uint type, float value) {
    uint bits = floatBitsToUint(value);
    if (type == TYPE_F16) return f16_bits(value);
    if (type == TYPE_BF16) return is_nan(value) ? (bits >> 16) | 0x40 : rounded_shift(bits, 16);
    if (type == TYPE_F32) return bits;
    return is_nan(value) ? 0 : value >= 2147483648.0 ? 0x7fffffffu : uint(int(max(value, -2147483648.0)));
}

float load_float(uint operand, uint type, uint element) {
    return from_bits(type, load_bits(operand, type, element));
}

// An axis has at most 65,535 workgroups, so a long list of them is folded into two.
uint workgroup_number() {
    return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}

// Where element `number` of an array of these sizes is.
uvec4 position_of(uint number, uvec4 sizes) {
    uint row = number / sizes.x, plane = row / sizes.y;
    return uvec4(number % sizes.x, row % sizes.y, plane % sizes.z, plane / sizes.z);
}

uint offset_of(uvec4 position, uvec4 strides) {
    uvec4 offsets = position * strides;
    return offsets.x + offsets.y + offsets.z + offsets.w;
}

// What multiplies the mask of one of `heads`. See `Softmax::slope`.
float alibi_slope(float alibi, uint head, uint heads) {
    uint whole = 1u << findMSB(heads);
    float rank = head < whole ? head + 1.0 : head - whole + 0.5;
    return alibi == 0 ? 1 : exp2(-alibi * rank / whole);
}
