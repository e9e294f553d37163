#version 460
// From fp32 queries, keys and values to attention's inputs, where a matmul's epilogue cannot do it: with a norm
// over each head, queries that grow with their position, or a quantised cache.
// One thread per pair, and whole heads in each workgroup.
#include "common.glsl"
#include "cache_store.glsl"

layout(constant_id = 1) const bool HEAD_NORMED = false;
layout(constant_id = 2) const bool BIASED = false;
layout(constant_id = 3) const bool VALUES_NORMED = false;  // as well, but without weights
layout(constant_id = 4) const bool QUERIES_ONLY = false;
layout(constant_id = 5) const bool QUERIES_GROW = false;

layout(push_constant) uniform Arguments {
    ReadPairs shares, bias;
    ReadPairs norm_weights;  // the queries', then the keys'
    ReadPairs rotations;
    ReadWords places, positions;
    Words queries, keys, values;
    uint input_width, split_stride, splits;
    float epsilon, growth;
    uint growth_period;
};

const uint HEAD_PAIRS = HEAD_SIZE / 2;
const uint WORKGROUP_PAIRS = WORKGROUP / HEAD_PAIRS * HEAD_PAIRS;

// A Hadamard transform, eight pairs at a time. Applied to queries and keys alike it leaves their products unchanged,
// and it spreads the keys' few large dimensions over the rest, so that they lose less to quantisation.
vec2 mixed(vec2 pair) {
    const uint run = HEAD_PAIRS & -HEAD_PAIRS, thread = min(THREAD, WORKGROUP_PAIRS - 1);
    UNROLL(stage, 3) {
        const uint stride = 1 << 3 * stage, count = min(run / stride, 8), own = thread / stride % max(count, 1);
        if (count < 2) break;
        share(pair);
        pair = vec2(0);
        UNROLL(i, count) pair += pairs[thread + (i - own) * stride] * (bitCount(i & own) % 2 == 0 ? 1.0 : -1.0);
    }
    return vec2(pair.x + pair.y, pair.x - pair.y) * inversesqrt(2.0 * run);
}

// Summed eight pairs at a time, too.
float head_squares(vec2 pair) {
    const uint thread = min(THREAD, WORKGROUP_PAIRS - 1);
    vec2 eight = vec2(0), all = vec2(0);
    share(pair * pair);
    UNROLL(i, 8) eight += pairs[thread / 8 * 8 + i];
    share(eight);
    UNROLL(i, HEAD_PAIRS / 8) all += pairs[thread / HEAD_PAIRS * HEAD_PAIRS + i * 8];
    return all.x + all.y;
}

void main() {
    const uint row = (gl_WorkGroupID.x * WORKGROUP_PAIRS + THREAD) * 2, column = gl_WorkGroupID.y,
               dim = row % HEAD_SIZE;
    const bool valid = THREAD < WORKGROUP_PAIRS && row < QUERY_WIDTH + (QUERIES_ONLY ? 0 : 2 * KV_WIDTH);
    const bool is_query = row < QUERY_WIDTH, is_value = row >= QUERY_WIDTH + KV_WIDTH;
    const vec2 rotation = rotations.at[(column * HEAD_SIZE + dim) / 2];
    const vec2 factors = HEAD_NORMED ? norm_weights.at[((is_query ? 0 : HEAD_SIZE) + dim) / 2] : vec2(1);
    const uint place = places.at[column];
    vec2 pair = BIASED && valid ? bias.at[row / 2] : vec2(0);
    for (uint split = 0; split < splits && valid; split++) {
        pair += shares.at[(split * split_stride + column * input_width + row) / 2];
    }
    if (HEAD_NORMED) {
        const float inverse_rms = inversesqrt(head_squares(pair) / HEAD_SIZE + epsilon);
        if (!is_value) pair *= factors * inverse_rms;
        else if (VALUES_NORMED) pair *= inverse_rms;
    }
    if (QUERIES_GROW && is_query) pair *= 1 + growth * log(float(1 + positions.at[column] / growth_period));
    if (!is_value) pair = rotated(pair, rotation);
    if (KEY_BITS < 16) pair = mix(mixed(pair), pair, bvec2(is_value));
    share(pair);
    if (!valid) return;
    const uint head = (row - QUERY_WIDTH) / HEAD_SIZE % KV_HEADS;
    if (is_query) queries.at[(column * QUERY_WIDTH + row) / 2] = packHalf2x16(pair);
    else if (is_value) store_cached(values, VALUE_BITS, place, head, dim);
    else store_cached(keys, KEY_BITS, place, head, dim);
}
