#version 450
// Decodes the rows of the weight that X lists. An invocation takes one group.

#include "job.glsl"
#include "weights.glsl"

void main() {
    uint m = gl_WorkGroupID.x, index = gl_WorkGroupID.y * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (index >= job.groups) return;
    Group group = fetch(x_words[m], index);
    look_up(group);
    Scales scales = scales_of(group);
    UNROLLED(quad, 8) {
        y_chunks[(m * job.groups + index) * 8 + quad] = floatBitsToUint(decode(group, scales, quad, true));
    }
}
