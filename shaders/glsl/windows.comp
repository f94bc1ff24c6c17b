#version 450
// The windows of a convolution or a pool, as dense rows. An invocation takes one element.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint X_TYPE = TYPE_F32;
layout(constant_id = 2) const uint Y_TYPE = TYPE_F32;

const uint X = 0, Y = 1;

// On axis 3 a window has one element, and takes one step.
layout(push_constant) uniform Job {
    uvec4 x_sizes, x_strides, sizes, strides, dilations, before, counts;
    uint x_start, y_start, count;
} job;

void main() {
    uint number = workgroup_number() * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (number >= job.count) return;
    uint len = job.sizes.x * job.sizes.y * job.sizes.z;
    uvec4 position = position_of(number / len, job.counts), tap = position_of(number % len, job.sizes);
    uvec4 from = position * job.strides + tap * job.dilations - job.before;
    uint bits = 0;
    if (all(lessThan(from, job.x_sizes))) bits = load_bits(X, X_TYPE, job.x_start + offset_of(from, job.x_strides));
    store_bits(Y, Y_TYPE, job.y_start + number, X_TYPE == Y_TYPE ? bits : to_bits(Y_TYPE, from_bits(X_TYPE, bits)));
}
