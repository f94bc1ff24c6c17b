// What every kernel is given: four buffers, their sizes, and the tile that a workgroup computes.

#include "loops.glsl"
#if defined(ROUTED) || defined(SOURCE)
#include "operands.glsl"
#endif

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
    uint y_start;      // where Y starts, in words
    uint y_pitch;      // words from one row of Y to the next
    uint columns;      // the columns of Y that are written
#ifdef ROUTED
    uint experts;
    uint outputs_per_input;
#endif
#ifdef SOURCE
    uint parameters[20];
#endif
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

#ifdef ROUTED
// Each block of rows is a tile of `routes.comp`: an expert, and the rows of Y that it gives. `job.n`
// is then the rows of one expert.
uint expert_start;

// Returns whether the workgroup has any work.
bool find_expert(uint block_m) {
    uint expert = WORDS(0)[gl_WorkGroupID.x * (block_m + 1)];
    expert_start = expert * (job.n / 32) * job.panel_words;
    return expert < job.experts;
}

bool has_row(uint block_m, uint m) {
    return true;
}

uint y_row_of(uint block_m, uint m) {
    return min(WORDS(0)[gl_WorkGroupID.x * (block_m + 1) + 1 + m], job.m - 1);
}

uint input_of(uint y_row) {
    return y_row / job.outputs_per_input;
}
#else
const uint expert_start = 0;

bool find_expert(uint block_m) {
    return true;
}

bool has_row(uint block_m, uint m) {
    return gl_WorkGroupID.x * block_m + m < job.m;
}

// Rows past the end repeat the last.
uint y_row_of(uint block_m, uint m) {
    return min(gl_WorkGroupID.x * block_m + m, job.m - 1);
}

uint input_of(uint y_row) {
    return y_row;
}
#endif

uint y_word(uint row, uint column) {
    return job.y_start + row * job.y_pitch + column;
}
