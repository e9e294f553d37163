#version 460
// Sorts picks by expert into buckets of `columns`, in one workgroup. The order within an expert is left to chance:
// no column of a matmul depends on its neighbours.
#include "common.glsl"
#include "picks.glsl"

layout(constant_id = 1) const uint EXPERTS = 8;

layout(push_constant) uniform Arguments {
    ReadWords routed;
    Words work;
    uint picks, columns, buckets;
};

const uint ROUNDS = CEIL_DIV(EXPERTS, WORKGROUP);
const uint BATCH = 4;  // loads in flight

shared uint next_places[EXPERTS], bucket_counts[EXPERTS], filled;

#define EACH_EXPERT(expert)                                                                        \
    [[unroll]] for (uint round = 0, expert = THREAD; round < ROUNDS; round++, expert += WORKGROUP) \
        if (expert < EXPERTS)

void visit_picks(bool placing) {
    for (uint first = THREAD; first < picks; first += BATCH * WORKGROUP) {
        uint words[BATCH];
        UNROLL(i, BATCH) words[i] = routed.at[min(first + i * WORKGROUP, picks - 1)];
        UNROLL(i, BATCH) if (first + i * WORKGROUP < picks) {
            const uint place = atomicAdd(next_places[expert_of(words[i])], 1);
            if (placing) work.at[place] = words[i];
        }
    }
    barrier();
}

void main() {
    EACH_EXPERT(expert) next_places[expert] = 0;
    barrier();
    visit_picks(false);
    EACH_EXPERT(expert) bucket_counts[expert] = CEIL_DIV(next_places[expert], columns);
    barrier();
    uint ends[ROUNDS];
    EACH_EXPERT(expert) {
        uint before = 0;
        for (uint other = 0; other < EXPERTS; other++) before += other < expert ? bucket_counts[other] : 0;
        next_places[expert] = before * columns;
        ends[round] = before + bucket_counts[expert];
        if (expert == EXPERTS - 1) filled = ends[round];
    }
    barrier();
    visit_picks(true);
    EACH_EXPERT(expert) {
        for (uint place = next_places[expert]; place < ends[round] * columns; place++) work.at[place] = PADDING;
    }
    for (uint place = filled * columns + THREAD; place < buckets * columns; place += WORKGROUP)
        work.at[place] = PADDING;
}
