// Running sums for the kernels without cooperative matrices: i32 for i8 operands, and otherwise f32.
// Both travel as bits, so that one kernel serves both.

const uint GROUP_CHUNKS = CODING == INTEGER ? 2 : 8;

// One chunk of a group, in the type of X.
uvec4 operand(Group group, Scales scales, uint chunk) {
    return CODING == INTEGER ? group.low[chunk] : floatBitsToUint(decode(group, scales, chunk, false));
}

int dot_bytes(int a, int b) {
#ifdef INTEGER_DOT
    return dotPacked4x8EXT(a, b);
#else
    ivec4 products = ((ivec4(a) << ivec4(24, 16, 8, 0)) >> 24) * ((ivec4(b) << ivec4(24, 16, 8, 0)) >> 24);
    return products.x + products.y + products.z + products.w;
#endif
}

uint add_products(uint sum, uvec4 a, uvec4 b) {
    UNROLLED(i, 4) {
        sum = CODING == INTEGER
            ? sum + uint(dot_bytes(int(a[i]), int(b[i])))
            : floatBitsToUint(fma(uintBitsToFloat(a[i]), uintBitsToFloat(b[i]), uintBitsToFloat(sum)));
    }
    return sum;
}

uint add_sums(uint a, uint b) {
    return CODING == INTEGER ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b));
}
