#version 460
// Summarises each chunk of each row, and applies grammar masks. The only pass that must read every logit.
#include "sample.glsl"

layout(buffer_reference, buffer_reference_align = 4) readonly buffer Masks { uint at[]; };

layout(push_constant) uniform Arguments {
    Quads logits;
    Summaries summaries;
    Rows rows;
    Masks masks;
    uint vocabulary, stride, mask_words;  // no row is masked if mask_words is 0
};

void main() {
    uint row = gl_WorkGroupID.y, chunk = gl_GlobalInvocationID.x, quad_count = (vocabulary + 3) / 4;
    uint first = row * stride / 4;
    bool masked = mask_words != 0 && rows.at[row].masked != 0, finite = true;
    float highest = BANNED, sum = 0;
    for (uint start = chunk; start < quad_count; start += LOADS * CHUNKS) {
        vec4 quads[LOADS];
        uint words[LOADS];
        [[unroll]] for (uint i = 0; i < LOADS; i++) {
            uint index = min(start + i * CHUNKS, quad_count - 1);
            quads[i] = logits.at[first + index];
            words[i] = masked ? masks.at[row * mask_words + index / 8] : 0;
        }
        [[unroll]] for (uint i = 0; i < LOADS; i++) {
            uint index = start + i * CHUNKS;
            if (index >= quad_count) continue;
            vec4 quad = ban_padding(quads[i], index, vocabulary);
            finite = finite && is_finite(quad.x) && is_finite(quad.y) && is_finite(quad.z) && is_finite(quad.w);
            if (masked) {
                quad = mix(vec4(BANNED), quad, bvec4(uvec4(words[i] >> index % 8 * 4) & uvec4(1, 2, 4, 8)));
                logits.at[first + index] = quad;
            }
            float higher = max(highest, max(max(quad.x, quad.y), max(quad.z, quad.w)));
            sum = sum * exp(highest - higher) + dot(exp(quad - higher), vec4(1));
            highest = higher;
        }
    }
    summaries.at[row * CHUNKS + chunk] = finite ? vec2(highest, sum) : vec2(BANNED, -1);
}
