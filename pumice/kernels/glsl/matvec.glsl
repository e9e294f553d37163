// What the decode-width kernels share. A workgroup owns a few tiles for a few columns; each team of 32 threads
// takes a run of K, and the teams' sums meet in shared memory. The including kernel sets PARTS to their number.

layout(constant_id = 1) const uint TILE_ROWS = 16;
layout(constant_id = 2) const uint TILE_COLUMNS = 1;
layout(constant_id = 3) const uint AHEAD = 1;  // steps whose loads are in flight at once

#include "inputs.glsl"
#include "matvec_experts.glsl"

const uint TILES = TILE_ROWS / 16;
const uint TEAM_STEPS = CEIL_DIV(STEPS, TEAMS);
const uint LAST_BATCH = (TEAM_STEPS - 1) / AHEAD * AHEAD;  // the turn from which nothing is left to load
const bool RAGGED = STEPS % TEAMS + TEAM_STEPS % AHEAD != 0;
const uint OUTPUT_PAIRS = TILE_ROWS / 2 / TILES_PER_OUTPUT;
const uint SQUARE_PARTS = 8;

shared vec2 partial_sums[PARTS * TILE_COLUMNS * TILE_ROWS / 2];
shared float partial_squares[ENDS_NORM ? TILE_COLUMNS * SQUARE_PARTS : 1];
shared float pair_squares[STARTS_NORM ? WORKGROUP : 1];

const bool MERGES_BIASES = MERGED ? BIASED : false;
shared vec2 pick_biases[MERGES_BIASES ? USED * OUTPUT_PAIRS : 2];

// Tiles, steps and columns past the edges repeat the last one, so that every load is in bounds.
uint row_tile(uint tile) { return min(ROW_GROUP * TILES + tile, rows / 16 - 1); }
uint own_tile(uint tile) { return expert_tile(row_tile(tile)); }
uint tile_column(uint column) { return BUCKETED ? min(column, TILE_COLUMNS - 1) : column; }
uint batch_column(uint column) {
    return first_column + min(COLUMN_GROUP * TILE_COLUMNS + tile_column(column), columns - 1);
}
uint own_column(uint column) { return source_column(batch_column(column)); }
uint unclamped_step(uint turn) { return (MERGED ? THREAD / 32 % TEAMS : THREAD / 32) * TEAM_STEPS + turn; }
uint own_step(uint turn) { return RAGGED ? min(unclamped_step(turn), STEPS - 1) : unclamped_step(turn); }
bool counts(uint turn) { return STEPS % TEAMS == 0 || unclamped_step(turn) < STEPS; }

vec2 own_gains(uint tile) { return load_gains(weights, own_tile(tile), THREAD % 32) * (MERGED ? pick_weight : 1); }

uint partial_index(uint part, uint column, uint tile, uint pair) {
    return ((part * TILE_COLUMNS + column) * TILES + tile) * 8 + pair;
}

// Results are numbered by column, then by pair of output rows.
uint result_tile(uint result) { return result % OUTPUT_PAIRS / 8 * TILES_PER_OUTPUT; }
uint result_row(uint result) { return start_row() + row_tile(result_tile(result)) * 16 + result % 8 * 2; }

// Call between issuing the first weight loads and using them: these loads then cost no time.
Extras begin_epilogue() {
    if (ENDS_NORM) {
        UNROLL(round, CEIL_DIV(TILE_COLUMNS * SQUARE_PARTS, WORKGROUP)) {
            const uint share = round * WORKGROUP + THREAD;
            if (share >= TILE_COLUMNS * SQUARE_PARTS) break;
            vec4 sum = vec4(0);
            UNROLL(i, CEIL_DIV(STEPS, SQUARE_PARTS)) {
                const uint step = i * SQUARE_PARTS + share % SQUARE_PARTS;
                if (step < STEPS) sum += ReadQuads(squares).at[own_column(share / SQUARE_PARTS) * STEPS + step];
            }
            partial_squares[share] = sum_of(sum);
        }
    }
    for (uint pair = THREAD % (32 * TEAMS); MERGES_BIASES && pair < OUTPUT_PAIRS; pair += 32 * TEAMS)
        pick_biases[THREAD / 32 / TEAMS * OUTPUT_PAIRS + pair] = bias.at[bias_row(result_row(pair)) / 2] * pick_weight;
    const uint result = min(THREAD, TILE_COLUMNS * OUTPUT_PAIRS - 1);
    return load_extras(result_row(result), batch_column(result / OUTPUT_PAIRS));
}

vec2 total(uint column, uint tile, uint pair) {
    vec2 sum = vec2(0);
    UNROLL(part, PARTS) sum += partial_sums[partial_index(part, column, tile, pair)];
    if (!ENDS_NORM) return sum;
    float square_sum = 0;
    UNROLL(part, SQUARE_PARTS) square_sum += partial_squares[column * SQUARE_PARTS + part];
    return sum * inversesqrt(square_sum * inverse_depth + epsilon);
}

vec2 merged_bias(uint pair) {
    vec2 sum = vec2(0);
    UNROLL(pick, USED) sum += pick_biases[pick * OUTPUT_PAIRS + pair];
    return sum;
}

void store_squares(bool valid, uint row, uint column, vec2 pair) {
    barrier();
    pair_squares[THREAD] = dot(pair, pair);
    barrier();
    if (!valid || THREAD % 8 != 0) return;
    float sum = 0;
    UNROLL(i, 8) sum += pair_squares[THREAD + i];
    started_squares().at[(column * output_width + row) / 16] = sum;
}

// Call once partial_sums is written, with what begin_epilogue returned.
void end_epilogue(Extras extras) {
    barrier();
    UNROLL(round, CEIL_DIV(TILE_COLUMNS * OUTPUT_PAIRS, WORKGROUP)) {
        const uint result = round * WORKGROUP + THREAD, local_column = result / OUTPUT_PAIRS,
                   tile = result_tile(result);
        const uint word = !BUCKETED ? 0 : round == 0 ? extras.place : word_at(batch_column(local_column));
        const uint row = result_row(result), column = target_column(batch_column(local_column), word);
        const bool valid = local_column < TILE_COLUMNS && COLUMN_GROUP * TILE_COLUMNS + local_column < columns
                        && (ROW_GROUP * TILES + tile) * 16 < rows && !is_padding(word);
        vec2 pair = vec2(0);
        if (valid) {
            if (round > 0) extras = load_extras(row, batch_column(local_column));
            if (MERGES_BIASES) extras.bias = merged_bias(result % OUTPUT_PAIRS);
            const vec2 up = EPILOGUE == GATED ? total(local_column, tile + 1, result % 8) : vec2(0);
            pair = finish_pair(row, column, total(local_column, tile, result % 8), up, extras);
        }
        if (STARTS_NORM) store_squares(valid, row, column, pair);
        if (STARTS_NORM) pair *= extras.norm_weights;
        if (MAKES_INPUT) store_pairs_together(valid, outputs, output_width, column, output_row(row), pair);
    }
}
