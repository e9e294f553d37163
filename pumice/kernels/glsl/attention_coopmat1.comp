#version 460
// Attention on matrix cores, for any matrix shape and element order. Each subgroup has its own rows. Their scores
// pass through its tray in shared memory, where a few lanes take each row through the softmax.
#include "common.glsl"
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#include "matrices.glsl"
#include "attention.glsl"
#include "attention_staging.glsl"

// How many of a query's dimensions stay in registers. The rest are parked in shared memory.
layout(constant_id = 64) const uint HELD_SIZE = 32;

const uint TEAM_ROWS = BLOCK_ROWS / TEAMS;
const uint ROW_LANES = TEAM_SIZE / TEAM_ROWS;
const uint LANE_CHUNKS = KEY_CHUNKS / ROW_LANES;
const uint DOWN = TEAM_ROWS / MATRIX_M;
const uint HEAD_DEPTH = HEAD_SIZE / MATRIX_K, HEAD_ACROSS = HEAD_SIZE / MATRIX_N;  // in matrices
const uint PARKED_SIZE = HEAD_SIZE - HELD_SIZE, HELD_DEPTH = HELD_SIZE / MATRIX_K;
const uint TRAY_LINE = BLOCK_KEYS / 4 + 1, PARKED_LINE = PARKED_SIZE / 8 + 1;
// A row's largest score is raised only once a score passes it by this much, so sums are seldom rescaled.
const float SLACK = 4;

shared uvec4 trays[BLOCK_ROWS * TRAY_LINE];
shared uvec4 parked_queries[PARKED_SIZE > 0 ? BLOCK_ROWS * PARKED_LINE : 1];

Left own_queries[DOWN * HELD_DEPTH];
Sums sums[DOWN * HEAD_ACROSS];
float largest, weight;

uint team_row() { return TEAM * TEAM_ROWS; }
uint own_row() { return team_row() + TEAM_LANE % TEAM_ROWS; }
uint own_part() { return TEAM_LANE / TEAM_ROWS; }
uint own_line() { return own_row() * TRAY_LINE; }
uint matrix_line(uint down) { return (team_row() + down * MATRIX_M) * TRAY_LINE; }

void load_queries() {
    for (uint chunk = own_part(); chunk < PARKED_SIZE / 8; chunk += ROW_LANES) {
        parked_queries[own_row() * PARKED_LINE + chunk] = load_query(own_row(), HELD_SIZE + chunk * 8);
    }
    EACH_MATRIX(slab, HELD_SIZE / 32) {
        UNROLL(i, CEIL_DIV(4, ROW_LANES)) {
            const uint chunk = i * ROW_LANES + own_part();
            if (chunk < 4) trays[own_line() + chunk] = load_query(own_row(), slab * 32 + chunk * 8);
        }
        team_barrier();
        UNROLL(down, DOWN) UNROLL(i, 32 / MATRIX_K) {
                coopMatLoad(own_queries[down * HELD_DEPTH + slab * (32 / MATRIX_K) + i], trays,
                            matrix_line(down) + i * MATRIX_K / 8, TRAY_LINE, BY_ROW);
        }
        team_barrier();
    }
}

Left query_matrix(uint down, uint depth) {
    if (PARKED_SIZE == 0 || depth < HELD_DEPTH) return own_queries[down * HELD_DEPTH + min(depth, HELD_DEPTH - 1)];
    const uint line = (team_row() + down * MATRIX_M) * PARKED_LINE;
    Left query;
    coopMatLoad(query, parked_queries, line + (depth - HELD_DEPTH) * MATRIX_K / 8, PARKED_LINE, BY_ROW);
    return query;
}

void score_keys() {
    const uint KEY_MATRICES = BLOCK_KEYS / MATRIX_N;
    Sums products[DOWN * KEY_MATRICES];
    UNROLL(i, DOWN * KEY_MATRICES) products[i] = Sums(0);
    EACH_MATRIX(depth, HEAD_DEPTH) {
        Left queries[DOWN];
        UNROLL(down, DOWN) queries[down] = query_matrix(down, depth);
        EACH_MATRIX(across, KEY_MATRICES) {
            Right key;
            coopMatLoad(key, block, across * MATRIX_N * KEY_LINE + depth * MATRIX_K / 8, KEY_LINE, BY_COLUMN);
            UNROLL(down, DOWN) {
                const uint at = across * DOWN + down;
                products[at] = coopMatMulAdd(queries[down], key, products[at]);
            }
        }
    }
    EACH_MATRIX(across, KEY_MATRICES) UNROLL(down, DOWN) {
            coopMatStore(products[across * DOWN + down], trays, matrix_line(down) + across * MATRIX_N / 4, TRAY_LINE,
                         BY_ROW);
    }
}

// A matrix loaded with each row's factor in every column lines up with the sums, whatever their order.
void rescale(float keep) {
    weight *= keep;
    for (uint chunk = own_part(); chunk < MATRIX_N / 4; chunk += ROW_LANES)
        trays[own_line() + chunk] = floatBitsToUint(vec4(keep));
    team_barrier();
    UNROLL(down, DOWN) {
        Sums factors;
        coopMatLoad(factors, trays, matrix_line(down), TRAY_LINE, BY_ROW);
        EACH_MATRIX(i, HEAD_ACROSS) sums[down * HEAD_ACROSS + i] *= factors;
    }
    team_barrier();
}

// Replaces the tray's scores with the keys' weights, as halves.
void weigh_keys(uint first_key) {
    const uint first_chunk = own_part() * LANE_CHUNKS;
    float scores[LANE_CHUNKS * 8];
    UNROLL(quad, LANE_CHUNKS * 2) {
        const vec4 products = uintBitsToFloat(trays[own_line() + first_chunk * 2 + quad]);
        UNROLL(i, 4) scores[quad * 4 + i] = scaled_score(products[i]);
    }
    team_barrier();
    if (!sees_all(team_row(), team_row() + TEAM_ROWS - 1, first_key, BLOCK_KEYS)) {
        UNROLL(i, LANE_CHUNKS * 8) scores[i] = masked_score(scores[i], own_row(), first_key + first_chunk * 8 + i);
    }
    float top = largest;
    UNROLL(i, LANE_CHUNKS * 8) top = max(top, scores[i]);
    [[unroll]] for (uint apart = TEAM_ROWS; apart < TEAM_SIZE; apart *= 2)
        top = max(top, subgroupShuffleXor(top, apart));
    if (subgroupOr(top - largest > SLACK)) {
        rescale(exp2(largest - top));
        largest = top;
    }
    UNROLL(chunk, LANE_CHUNKS) {
        uvec4 halves;
        UNROLL(pair, 4) {
            const vec2 shares = exp2(vec2(scores[chunk * 8 + pair * 2], scores[chunk * 8 + pair * 2 + 1]) - largest);
            weight += shares.x + shares.y;
            halves[pair] = packHalf2x16(shares);
        }
        trays[own_line() + first_chunk + chunk] = halves;
    }
}

void add_values() {
    EACH_MATRIX(i, BLOCK_KEYS / MATRIX_K) {
        Left shares[DOWN];
        UNROLL(down, DOWN) coopMatLoad(shares[down], trays, matrix_line(down) + i * MATRIX_K / 8, TRAY_LINE, BY_ROW);
        EACH_MATRIX(across, HEAD_ACROSS) {
            Right value;
            coopMatLoad(value, block, VALUES_AT + across * MATRIX_N * VALUE_LINE + i * MATRIX_K / 8, VALUE_LINE,
                        BY_COLUMN);
            UNROLL(down, DOWN)
                sums[down * HEAD_ACROSS + across] =
                    coopMatMulAdd(shares[down], value, sums[down * HEAD_ACROSS + across]);
        }
    }
}

void attend(uint first_key) {
    if (team_row() >= item.rows || !MASKED && first_key > row_position(team_row() + TEAM_ROWS - 1)) return;
    score_keys();
    team_barrier();
    weigh_keys(first_key);
    team_barrier();
    add_values();
}

void emit_rows() {
    [[unroll]] for (uint apart = TEAM_ROWS; apart < TEAM_SIZE; apart *= 2) weight += subgroupShuffleXor(weight, apart);
    [[dont_unroll]] for (uint across = 0; across < HEAD_ACROSS; across++) {
        team_barrier();
        // Sums stay in registers only while every index into them is a constant.
        EACH_MATRIX(i, HEAD_ACROSS) if (i == across) {
            UNROLL(down, DOWN) coopMatStore(sums[down * HEAD_ACROSS + i], trays, matrix_line(down), TRAY_LINE, BY_ROW);
        }
        team_barrier();
        [[dont_unroll]] for (uint pair = own_part(); pair < MATRIX_N / 2; pair += ROW_LANES) {
            const vec4 quad = uintBitsToFloat(trays[own_line() + pair / 2]);
            emit_partial(own_row(), across * MATRIX_N + pair * 2,
                         Partial(pair % 2 == 0 ? quad.xy : quad.zw, largest, weight));
        }
    }
}

void main() {
    if (!load_item()) return;
    load_block(item.first_page, item.first_key);
    load_queries();
    largest = NOTHING.largest;
    weight = 0;
    UNROLL(i, DOWN * HEAD_ACROSS) sums[i] = Sums(0);
    attend_blocks();
    emit_rows();
    merge_splits();
}
