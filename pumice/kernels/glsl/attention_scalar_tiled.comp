#version 460
// Attention for many rows without matrix cores: operands are halves in shared memory, and all sums are fp32.
// A quad of rows has LANES threads, which share out first a block's keys and then the head's dimensions.
#include "common.glsl"
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "attention.glsl"
#include "attention_staging.glsl"

const uint ROW_QUADS = BLOCK_ROWS / 4;
const uint LANES = WORKGROUP / ROW_QUADS;
const uint OWN_KEYS = BLOCK_KEYS / LANES, OWN_DIMS = HEAD_SIZE / LANES;

shared uvec4 block_queries[HEAD_CHUNKS * BLOCK_ROWS];  // [chunk][row of the quad][quad]
shared vec4 exchange[BLOCK_KEYS * ROW_QUADS];          // [key or lane][quad]

// Each vector has the quad's four rows.
vec4 sums[OWN_DIMS], largest, weight;

uint own_quad() { return THREAD % ROW_QUADS; }
uint own_lane() { return THREAD / ROW_QUADS; }
uint own_key(uint key) { return key * LANES + own_lane(); }
uint own_dim(uint dim) { return (dim / 2 * LANES + own_lane()) * 2 + dim % 2; }
float element(uvec4 halves, uint index) { return float(unpackFloat2x16(halves[index / 2])[index % 2]); }

vec4 across_lanes(vec4 own, bool add) {
    exchange[THREAD] = own;
    barrier();
    vec4 all = exchange[own_quad()];
    UNROLL(lane, LANES - 1) {
        const vec4 other = exchange[(lane + 1) * ROW_QUADS + own_quad()];
        all = add ? all + other : max(all, other);
    }
    barrier();
    return all;
}

vec4 scores[OWN_KEYS];

void score_keys(uint first_key) {
    UNROLL(key, OWN_KEYS) scores[key] = vec4(0);
    [[dont_unroll]] for (uint first = 0; first < HEAD_CHUNKS; first += 2) UNROLL(turn, 2) {
        uvec4 quad[4];
        UNROLL(row, 4) quad[row] = block_queries[(first + turn) * BLOCK_ROWS + row * ROW_QUADS + own_quad()];
        UNROLL(key, OWN_KEYS) {
            const uvec4 halves = block[own_key(key) * KEY_LINE + first + turn];
            UNROLL(i, 8)
                UNROLL(row, 4) scores[key][row] = fma(element(quad[row], i), element(halves, i), scores[key][row]);
        }
    }
    UNROLL(key, OWN_KEYS) UNROLL(row, 4) scores[key][row] = scaled_score(scores[key][row]);
    if (sees_all(0, BLOCK_ROWS - 1, first_key, BLOCK_KEYS)) return;
    UNROLL(key, OWN_KEYS)
        UNROLL(row, 4)
            scores[key][row] = masked_score(scores[key][row], own_quad() * 4 + row, first_key + own_key(key));
}

void weigh_keys() {
    vec4 top = largest;
    UNROLL(key, OWN_KEYS) top = max(top, scores[key]);
    top = across_lanes(top, false);
    const vec4 keep = exp2(largest - top);
    largest = top;
    weight *= keep;
    UNROLL(dim, OWN_DIMS) sums[dim] *= keep;
    UNROLL(key, OWN_KEYS) {
        const vec4 shares = exp2(scores[key] - top);
        weight += shares;
        exchange[own_key(key) * ROW_QUADS + own_quad()] = shares;
    }
}

void add_values() {
    [[dont_unroll]] for (uint chunk = 0; chunk < KEY_CHUNKS; chunk++) {
        vec4 shares[8];
        UNROLL(i, 8) shares[i] = exchange[(chunk * 8 + i) * ROW_QUADS + own_quad()];
        UNROLL(dim, OWN_DIMS) {
            const uvec4 halves = block[VALUES_AT + own_dim(dim) * VALUE_LINE + chunk];
            UNROLL(i, 8) sums[dim] = fma(shares[i], vec4(element(halves, i)), sums[dim]);
        }
    }
}

void attend(uint first_key) {
    score_keys(first_key);
    weigh_keys();
    barrier();
    add_values();
}

void main() {
    if (!load_item()) return;
    load_block(item.first_page, item.first_key);
    for (uint i = THREAD; i < HEAD_CHUNKS * BLOCK_ROWS; i += WORKGROUP) {
        block_queries[i] = load_query(i % ROW_QUADS * 4 + i / ROW_QUADS % 4, i / BLOCK_ROWS * 8);
    }
    largest = vec4(NOTHING.largest);
    weight = vec4(0);
    UNROLL(dim, OWN_DIMS) sums[dim] = vec4(0);
    attend_blocks();
    barrier();
    weight = across_lanes(weight, true);
    UNROLL(row, 4) UNROLL(pair, OWN_DIMS / 2) {
        const Partial partial = Partial(vec2(sums[pair * 2][row], sums[pair * 2 + 1][row]), largest[row], weight[row]);
        emit_partial(own_quad() * 4 + row, own_dim(pair * 2), partial);
    }
    merge_splits();
}
