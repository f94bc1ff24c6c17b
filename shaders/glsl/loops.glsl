// The two kinds of loop that kernels use.

#extension GL_EXT_control_flow_attributes : require

#define UNROLLED(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

// Loops that touch a buffer test at the end. lavapipe runs the rest of a loop's body after the last
// invocation has left, and under GPU-assisted validation that follows a null pointer.
#define LOOP(index, first, end) { uint index = (first); if (index < (end)) [[dont_unroll]] do
#define NEXT(index, step, end) while ((index += (step)) < (end)); }
