#version 460
// Prepares a matmul's input from fp32 rows, one workgroup per token. Each part is optional:
// add a pending matmul's splits to the row (normalised first, for a post-norm), RMS-normalise, change form.
#include "common.glsl"
#include "activations.glsl"

layout(constant_id = 1) const uint WIDTH = 64;  // padded
layout(constant_id = 2) const bool NORMALISED = true;
layout(constant_id = 3) const uint SPLITS = 0;
layout(constant_id = 4) const bool BIASED = false;
layout(constant_id = 5) const bool POST_NORMED = false;
layout(constant_id = 6) const bool GATHERED = false;
// The shares are experts' results, [column][share], each with a weight.
layout(constant_id = 7) const bool MIXED = false;
layout(constant_id = 8) const bool FRESH = false;  // the row starts at zero

layout(push_constant) uniform Arguments {
    Pairs source;
    ReadPairs shares, bias, post_norm_weights, norm_weights;
    ReadWords picks;  // if gathered, the source row of each output column
    Chunks outputs;
    ReadWords share_weights;
    uint split_stride;
    float inverse_depth, epsilon;
    float stream_scale;  // of the sum, after a post-norm
};

const uint ROUNDS = CEIL_DIV(WIDTH / 2, WORKGROUP);

shared float thread_sums[WORKGROUP], team_sums[16];

vec2 row[ROUNDS], addend[ROUNDS];

uint own_pair(uint round) { return round * WORKGROUP + THREAD; }
bool inside(uint round) { return WIDTH / 2 % WORKGROUP == 0 || own_pair(round) < WIDTH / 2; }

float inverse_rms(float own_squares) {
    thread_sums[THREAD] = own_squares;
    barrier();
    float sum = 0;
    if (THREAD < 16) {
        UNROLL(i, WORKGROUP / 16) sum += thread_sums[i * 16 + THREAD];
        team_sums[THREAD] = sum;
    }
    barrier();
    sum = 0;
    UNROLL(i, 16) sum += team_sums[i];
    return inversesqrt(sum * inverse_depth + epsilon);
}

vec2 share(uint split, uint first_pair, uint pair) {
    if (!MIXED) return shares.at[split * (split_stride / 2) + first_pair + pair];
    const uint pick = gl_WorkGroupID.x * SPLITS + split;
    return shares.at[pick * (WIDTH / 2) + pair] * uintBitsToFloat(share_weights.at[pick]);
}

void add_shares(uint first_pair) {
    float own_squares = 0;
    UNROLL(round, ROUNDS) if (inside(round)) {
        addend[round] = BIASED ? bias.at[own_pair(round)] : vec2(0);
        UNROLL(split, SPLITS) addend[round] += share(split, first_pair, own_pair(round));
        own_squares += dot(addend[round], addend[round]);
    }
    const float scale = POST_NORMED ? inverse_rms(own_squares) : 1;
    UNROLL(round, ROUNDS) if (inside(round)) {
        row[round] += POST_NORMED ? addend[round] * scale * post_norm_weights.at[own_pair(round)] : addend[round];
        if (POST_NORMED) row[round] *= stream_scale;
        source.at[first_pair + own_pair(round)] = row[round];
    }
}

void main() {
    const uint column = gl_WorkGroupID.x, first_pair = (GATHERED ? picks.at[column] : column) * (WIDTH / 2);
    vec2 factors[ROUNDS];
    UNROLL(round, ROUNDS) {
        row[round] = !FRESH && inside(round) ? source.at[first_pair + own_pair(round)] : vec2(0);
        factors[round] = NORMALISED && inside(round) ? norm_weights.at[own_pair(round)] : vec2(1);
    }
    if (SPLITS > 0) add_shares(first_pair);
    float own_squares = 0;
    UNROLL(round, ROUNDS) own_squares += dot(row[round], row[round]);
    const float scale = NORMALISED ? inverse_rms(own_squares) : 1;
    UNROLL(round, ROUNDS) {
        store_pairs_together(inside(round), outputs, WIDTH, column, own_pair(round) * 2,
                             row[round] * scale * factors[round]);
    }
}
