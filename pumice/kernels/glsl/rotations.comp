#version 460
// RoPE's cosines and sines for each token of a step, made once for all layers.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    ReadWordPairs frequencies;  // per pair of a head: turns per position in units of 2^-32, and a float magnitude
    ReadWords positions;
    Pairs rotations;
    uint pairs;
};

void main() {
    const uint pair = gl_WorkGroupID.x * WORKGROUP + THREAD, column = gl_WorkGroupID.y;
    if (pair >= pairs) return;
    // The product wraps at a whole turn, so the angle stays exact at any position, and in the range where sin is.
    const uvec2 frequency = frequencies.at[pair];
    const float angle = float(int(frequency.x * positions.at[column])) * (6.283185307179586 / 4294967296.0);
    rotations.at[column * pairs + pair] = vec2(cos(angle), sin(angle)) * uintBitsToFloat(frequency.y);
}
