#version 460
// Makes each head of each token a matmul column of its own, and lists the columns by head, as buckets.glsl reads
// them: a matrix for each head then runs like a stack of experts. One workgroup per column, one thread per pair.
#include "common.glsl"
#include "activations.glsl"
#include "picks.glsl"

layout(push_constant) uniform Arguments {
    ReadPairs source;  // [token][head][stride], of which the first `width` are taken
    Chunks outputs;
    Words work;        // [head][token], with as many tokens as there are workgroups
    uint tokens, stride, width;
};

void main() {
    const uint head = gl_WorkGroupID.x, token = gl_WorkGroupID.y, column = token * gl_NumWorkGroups.x + head;
    if (THREAD == 0) work.at[head * gl_NumWorkGroups.y + token] = token < tokens ? work_word(head, column) : PADDING;
    const vec2 pair =
        source.at[min(column, tokens * gl_NumWorkGroups.x - 1) * (stride / 2) + min(THREAD, width / 2 - 1)];
    store_pairs_together(token < tokens && THREAD < width / 2, outputs, width, column, THREAD * 2, pair);
}
