#version 450
// Products of two views, in f32. A workgroup computes 16 by 16 of the dense result.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint A_TYPE = TYPE_F32;
layout(constant_id = 1) const uint B_TYPE = TYPE_F32;

const uint A = 0, B = 1, Y = 2, SIDE = 16;

layout(push_constant) uniform Job {
    uvec4 a_sizes, a_strides, b_sizes, b_strides;
    uint a_start, b_start;
} job;

shared float a_block[SIDE][SIDE + 1], b_block[SIDE][SIDE + 1];

void main() {
    uint k = job.a_sizes.x, n = job.a_sizes.y, m = job.b_sizes.y;
    uint across = gl_LocalInvocationID.x % SIDE, down = gl_LocalInvocationID.x / SIDE;
    uvec2 first = gl_WorkGroupID.xy * SIDE;
    uvec2 b_plane = uvec2(gl_WorkGroupID.z % job.b_sizes.z, gl_WorkGroupID.z / job.b_sizes.z);
    uvec2 a_plane = b_plane / (job.b_sizes.zw / job.a_sizes.zw);
    vec4 sums = vec4(0);
    LOOP(start, 0, k) {
        uint column = min(start + across, k - 1);
        UNROLLED(i, 4) {
            uvec2 rows = min(first + 4 * i + down, uvec2(n, m) - 1);
            float a = load_float(A, A_TYPE, job.a_start + offset_of(uvec4(column, rows.x, a_plane), job.a_strides));
            float b = load_float(B, B_TYPE, job.b_start + offset_of(uvec4(column, rows.y, b_plane), job.b_strides));
            a_block[4 * i + down][across] = start + across < k ? a : 0;
            b_block[4 * i + down][across] = start + across < k ? b : 0;
        }
        barrier();
        UNROLLED(j, SIDE) UNROLLED(i, 4) sums[i] += a_block[across][j] * b_block[4 * i + down][j];
        barrier();
    } NEXT(start, SIDE, k)
    UNROLLED(i, 4) {
        uvec2 at = first + uvec2(across, 4 * i + down);
        if (at.x < n && at.y < m) WORDS(Y)[(gl_WorkGroupID.z * m + at.y) * n + at.x] = floatBitsToUint(sums[i]);
    }
}
