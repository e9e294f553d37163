// What every kernel starts with: buffers are reached by address, and the workgroup size is a constant.
// Keep && and || out of `const` initialisers: the compiler turns them into branches, which makes invalid SPIR-V.
// Size shared variables in whole chunks: some drivers pack them tightly, and then cannot load the next
// one's chunks whole.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint WORKGROUP = 128;

// A chunk is 16 bytes, the widest load.
layout(buffer_reference, buffer_reference_align = 16) buffer Chunks { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer WordPairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Quads { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Pairs { vec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };

// The same for memory that nothing writes during the dispatch, which lets loads move ahead of stores and barriers.
layout(buffer_reference, buffer_reference_align = 16) readonly restrict buffer ReadChunks { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) readonly restrict buffer ReadWordPairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly restrict buffer ReadWords { uint at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly restrict buffer ReadQuads { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) readonly restrict buffer ReadPairs { vec2 at[]; };

#define THREAD gl_LocalInvocationID.x
#define CEIL_DIV(count, unit) (((count) + (unit) - 1) / (unit))
#define UNROLL(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

float sum_of(vec4 v) { return (v.x + v.y) + (v.z + v.w); }

vec4 bytes_of(uint word) { return vec4(uvec4(word, word >> 8, word >> 16, word >> 24) & 255u); }
