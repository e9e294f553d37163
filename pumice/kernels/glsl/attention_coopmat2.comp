#version 460
// Attention in matrices that the whole workgroup shares. The softmax runs on the matrices themselves.
// Every matrix has BLOCK_ROWS rows and BLOCK_KEYS columns, so a head is several slabs, and a number that belongs
// to a row fills that row.
#include "common.glsl"
#include "matrices.glsl"
#include "attention.glsl"
#include "attention_staging.glsl"

const uint SLABS = HEAD_SIZE / BLOCK_KEYS;
const uint RESULT_LINE = BLOCK_KEYS / 4 + 1;

shared float row_largest[BLOCK_ROWS], row_weights[BLOCK_ROWS];

Left own_queries[SLABS];
Sums sums[SLABS], largest, weights;  // a row's weights are added up only at the end

float larger(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return a + b; }
float raised(const in uint row, const in uint column, const in float a, const in float b) { return max(a, b); }
float share(const in uint row, const in uint column, const in float score, const in float top) {
    return exp2(score - top);
}
float scaled(const in uint row, const in uint column, const in float product) { return scaled_score(product); }

float masked(const in uint row, const in uint column, const in float score, const in uint first_key) {
    return masked_score(score, row, first_key + column);
}

float noted(const in uint row, const in uint column, const in float top, const in float weight) {
    if (column == 0) {
        row_largest[row] = top;
        row_weights[row] = weight;
    }
    return top;
}

void load_queries() {
    UNROLL(slab, SLABS) {
        barrier();
        UNROLL(round, CEIL_DIV(BLOCK_ROWS * KEY_CHUNKS, WORKGROUP)) {
            const uint row = (round * WORKGROUP + THREAD) / KEY_CHUNKS, chunk = THREAD % KEY_CHUNKS;
            if (row < BLOCK_ROWS) block[row * VALUE_LINE + chunk] = load_query(row, slab * BLOCK_KEYS + chunk * 8);
        }
        barrier();
        coopMatLoad(own_queries[slab], block, 0, VALUE_LINE, BY_ROW);
    }
}

void attend(uint first_key) {
    Sums scores = Sums(0), top, keep;
    UNROLL(slab, SLABS) {
        Right key;
        coopMatLoad(key, block, slab * KEY_CHUNKS, KEY_LINE, BY_COLUMN);
        scores = coopMatMulAdd(own_queries[slab], key, scores);
    }
    coopMatPerElementNV(scores, scores, scaled);
    if (!sees_all(0, BLOCK_ROWS - 1, first_key, BLOCK_KEYS)) coopMatPerElementNV(scores, scores, masked, first_key);
    coopMatReduceNV(top, scores, gl_CooperativeMatrixReduceRowNV, larger);
    coopMatPerElementNV(top, top, raised, largest);
    coopMatPerElementNV(keep, largest, share, top);
    coopMatPerElementNV(scores, scores, share, top);
    largest = top;
    weights = weights * keep + scores;
    const Left shares = Left(scores);
    UNROLL(slab, SLABS) {
        Right value;
        coopMatLoad(value, block, VALUES_AT + slab * BLOCK_KEYS * VALUE_LINE, VALUE_LINE, BY_COLUMN);
        sums[slab] = coopMatMulAdd(shares, value, sums[slab] * keep);
    }
}

void emit_rows() {
    Sums totals;
    coopMatReduceNV(totals, weights, gl_CooperativeMatrixReduceRowNV, added);
    coopMatPerElementNV(largest, largest, noted, totals);
    [[dont_unroll]] for (uint slab = 0; slab < SLABS; slab++) {
        barrier();
        UNROLL(i, SLABS) if (i == slab) coopMatStore(sums[i], block, 0, RESULT_LINE, BY_ROW);
        barrier();
        [[dont_unroll]] for (uint task = THREAD; task < BLOCK_ROWS * BLOCK_KEYS / 2; task += WORKGROUP) {
            const uint row = task / (BLOCK_KEYS / 2), pair = task % (BLOCK_KEYS / 2);
            const vec4 quad = uintBitsToFloat(block[row * RESULT_LINE + pair / 2]);
            emit_partial(row, slab * BLOCK_KEYS + pair * 2,
                         Partial(pair % 2 == 0 ? quad.xy : quad.zw, row_largest[row], row_weights[row]));
        }
    }
}

void main() {
    if (!load_item()) return;
    load_block(item.first_page, item.first_key);
    load_queries();
    largest = Sums(NOTHING.largest);
    weights = Sums(0);
    UNROLL(slab, SLABS) sums[slab] = Sums(0);
    attend_blocks();
    emit_rows();
    merge_splits();
}
