// How a mat-vec finds its expert. With buckets of one column it can do the work of the dispatch before it or after it.

// Buckets of one column are the fast axis: picks of the same expert then share its weights in the cache.
const bool COLUMNS_FIRST = BUCKETED ? TILE_COLUMNS == 1 : false;
#define ROW_GROUP (COLUMNS_FIRST ? gl_WorkGroupID.y : gl_WorkGroupID.x)
#define COLUMN_GROUP (COLUMNS_FIRST ? gl_WorkGroupID.x : gl_WorkGroupID.y)

const uint TEAMS = WORKGROUP / 32 / (MERGED ? USED : 1);  // those that share a row's K

shared uint best_keys[RANKED ? USED : 1];
float pick_weight;

// The word that route.comp is meanwhile writing for this column. `places` are the router's logits.
uint ranked_word(uint column) {
    const uint token = column / USED, rank = column % USED, rounds = CEIL_DIV(RANKED_EXPERTS, WORKGROUP);
    uint keys[RANKED ? rounds : 1], best = ~0u;
    UNROLL(round, rounds) {
        const uint expert = min(round * WORKGROUP + THREAD, RANKED_EXPERTS - 1);
        keys[round] = choice_key(uintBitsToFloat(places.at[token * split_stride + expert]), expert, RANKED_EXPERTS);
    }
    for (uint i = THREAD; i < USED; i += WORKGROUP) best_keys[i] = 0;
    barrier();
    for (uint i = 0; i <= rank; i++) {
        uint own = 0;
        UNROLL(round, rounds) own = max(own, keys[round] < best ? keys[round] : 0);
        atomicMax(best_keys[i], own);
        barrier();
        best = best_keys[i];
    }
    return work_word(expert_of_key(best, RANKED_EXPERTS), token * PICKS_PER_INPUT + rank);
}

// Whether the workgroup has anything to do.
bool begin_experts() {
    if (RANKED) return take_word(ranked_word(COLUMN_GROUP));
    if (!MERGED) return find_expert(COLUMN_GROUP * TILE_COLUMNS);
    const uint rank = THREAD / 32 / TEAMS;
    take_word(places.at[COLUMN_GROUP * USED + rank]);
    pick_weight = Floats(rotations).at[COLUMN_GROUP * (USED + uint(SHARED)) + rank];
    return true;
}
