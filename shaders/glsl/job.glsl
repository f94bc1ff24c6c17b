// What every kernel is given: four buffers, their sizes, and the tile that a workgroup computes.

#extension GL_EXT_control_flow_attributes : require

#define UNROLLED(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

// Loops that touch a buffer test at the end. lavapipe runs the rest of a loop's body after the last
// invocation has left, and under GPU-assisted validation that follows a null pointer.
#define LOOP(index, first, end) { uint index = (first); if (index < (end)) [[dont_unroll]] do
#define NEXT(index, step, end) while ((index += (step)) < (end)); }

layout(local_size_x_id = 0) in;

// The driver's `Tile`: workers along each axis, and what each of them takes.
layout(constant_id = 1) const uint WORKERS_M = 1;
layout(constant_id = 2) const uint WORKERS_N = 1;
layout(constant_id = 3) const uint WORKERS_K = 1;
layout(constant_id = 4) const uint EACH_M = 1;
layout(constant_id = 5) const uint EACH_N = 1;
layout(constant_id = 6) const uint DEPTH = 1;

layout(push_constant) uniform Job {
    uint m;            // rows of X and Y
    uint n;            // rows of the weight and columns of Y: whole panels
    uint groups;       // groups of 32 along K
    uint x_pitch;      // chunks from one row of X to the next
    uint panel_words;  // words from one panel of the weight to the next
    uint high_at;      // where a panel's planes start, in words
    uint fine_at;
    uint coarse_at;
    uint magnitude_at;
} job;

// A chunk is 16 bytes. Rows of X are padded with zeros to a multiple of 32 chunks, so a kernel may
// run past the last group if it reads any real group of the weight in its place.
layout(binding = 0) readonly buffer WeightWords { uint weight_words[]; };
layout(binding = 0) readonly buffer WeightChunks { uvec4 weight_chunks[]; };
layout(binding = 1) readonly buffer XWords { uint x_words[]; };
layout(binding = 1) readonly buffer XChunks { uvec4 x_chunks[]; };
layout(binding = 2) writeonly buffer YWords { uint y_words[]; };
layout(binding = 2) writeonly buffer YChunks { uvec4 y_chunks[]; };
layout(binding = 3) readonly buffer BookWords { uint book_words[]; };
layout(binding = 3) readonly buffer BookPairs { uvec2 book_pairs[]; };
