#version 460
// Multiplies operands that the host laid out lane by lane, to see whether fragments.glsl's order holds here.
#include "common.glsl"
#include "fragments.glsl"

layout(push_constant) uniform Arguments {
    ReadChunks left;
    ReadWordPairs right;
    Quads product;
};

void main() {
    const vec4 sums = multiply_add(left.at[THREAD].xy, left.at[THREAD].zw, right.at[THREAD], vec4(0));
    product.at[THREAD] = vec4(sums[0], sums[1], sums[2], sums[3]);
}
