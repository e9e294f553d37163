#version 460
// Chooses each token's experts from the router's logits, one workgroup per token. The work list that it writes
// has buckets of one column. Slots past the chosen experts are for the shares of a shared expert.
#include "common.glsl"
#include "picks.glsl"

layout(constant_id = 1) const uint EXPERTS = 8;
layout(constant_id = 2) const uint USED = 2;
layout(constant_id = 3) const uint SLOTS = 2;
layout(constant_id = 4) const uint SPLITS = 1;
layout(constant_id = 5) const bool SIGMOID = false;
layout(constant_id = 6) const bool RENORMALISED = true;
layout(constant_id = 7) const bool BIASED = false;       // the logits
layout(constant_id = 8) const bool STEERED = false;      // a bias on the scores decides the choice, but not the weights
layout(constant_id = 9) const bool SHARED_GATE = false;  // the logit after the experts' gates the shared one
layout(constant_id = 10) const uint GROUPS = 1;          // of consecutive experts, of which a token picks from the best
layout(constant_id = 11) const uint GROUPS_USED = 1;

layout(push_constant) uniform Arguments {
    ReadWords logits, bias, steering, scales;
    Words work;
    Floats slot_weights;  // [token][slot]
    uint logit_width, split_stride;
};

// Renormalising cancels the softmax's sum, so the logits themselves can stand in for the scores.
const bool WHOLE_SOFTMAX = SIGMOID ? false : STEERED ? true : !RENORMALISED;
const uint QUADS = CEIL_DIV(EXPERTS, 4), ROUNDS = CEIL_DIV(QUADS * 4, WORKGROUP);

shared float all_logits[WHOLE_SOFTMAX ? EXPERTS : 1], chosen_scores[USED], chosen_scales[USED];
shared uint keys[QUADS * 4], group_keys[CEIL_DIV(GROUPS, 4) * 4];
shared float all_merits[GROUPS > 1 ? QUADS * 4 : 4];

float float_at(ReadWords words, uint index) { return uintBitsToFloat(words.at[index]); }

float logit(uint row) {
    const uint at = gl_WorkGroupID.x * logit_width + row;
    float sum = float_at(logits, at);  // untouched if it can be: a mat-vec may rank the same bits
    UNROLL(split, SPLITS - 1) sum += float_at(logits, (split + 1) * split_stride + at);
    return BIASED ? sum + float_at(bias, row) : sum;
}

float sigmoid(float value) { return 1 / (1 + exp(min(-value, 80))); }

uint rank_of(uint key) {
    uvec4 ahead = uvec4(0);
    UNROLL(quad, QUADS) UNROLL(i, 4) ahead[i] += uint(keys[quad * 4 + i] > key);
    return ahead.x + ahead.y + ahead.z + ahead.w;
}

uint own_expert(uint round) { return round * WORKGROUP + THREAD; }
uint clamped_expert(uint round) { return min(own_expert(round), EXPERTS - 1); }

// DeepSeek V3 scores a group by its two best experts. V2, which has a softmax, goes by the best alone.
float group_merit(uint group) {
    const uint size = EXPERTS / GROUPS;
    float best = -3e38, second = -3e38;
    for (uint expert = group * size; expert < (group + 1) * size; expert++) {
        second = max(second, min(best, all_merits[expert]));
        best = max(best, all_merits[expert]);
    }
    return SIGMOID ? best + second : best;
}

// Experts of the other groups keep only their numbers, so that they rank last and still no two keys are equal.
void keep_to_the_best_groups(float merits[ROUNDS], inout uint own_keys[ROUNDS]) {
    UNROLL(round, ROUNDS) if (own_expert(round) < EXPERTS) all_merits[own_expert(round)] = merits[round];
    barrier();
    for (uint group = THREAD; group < GROUPS; group += WORKGROUP)
        group_keys[group] = choice_key(group_merit(group), group, GROUPS);
    barrier();
    UNROLL(round, ROUNDS) {
        const uint key = group_keys[clamped_expert(round) / (EXPERTS / GROUPS)];
        uint ahead = 0;
        for (uint group = 0; group < GROUPS; group++) ahead += uint(group_keys[group] > key);
        if (ahead >= GROUPS_USED) own_keys[round] &= number_mask(EXPERTS);
    }
}

void main() {
    const uint token = gl_WorkGroupID.x;
    float own_logits[ROUNDS], scores[ROUNDS], own_scales[ROUNDS];
    UNROLL(round, ROUNDS) {
        scores[round] = own_logits[round] = logit(clamped_expert(round));
        own_scales[round] = float_at(scales, clamped_expert(round));
    }
    const float shared_weight = SHARED_GATE ? sigmoid(logit(EXPERTS)) : 1;
    if (WHOLE_SOFTMAX) {
        UNROLL(round, ROUNDS) if (own_expert(round) < EXPERTS) all_logits[own_expert(round)] = scores[round];
        barrier();
        float largest = all_logits[0], sum = 0;
        for (uint expert = 1; expert < EXPERTS; expert++) largest = max(largest, all_logits[expert]);
        for (uint expert = 0; expert < EXPERTS; expert++) sum += exp(all_logits[expert] - largest);
        UNROLL(round, ROUNDS) scores[round] = exp(scores[round] - largest) / sum;
    }
    uint own_keys[ROUNDS];
    float merits[ROUNDS];
    UNROLL(round, ROUNDS) {
        if (SIGMOID) scores[round] = sigmoid(scores[round]);
        merits[round] = STEERED ? scores[round] + float_at(steering, clamped_expert(round)) : scores[round];
        own_keys[round] = choice_key(STEERED ? merits[round] : own_logits[round], clamped_expert(round), EXPERTS);
    }
    if (GROUPS > 1) keep_to_the_best_groups(merits, own_keys);
    UNROLL(round, ROUNDS) {
        const uint expert = own_expert(round);
        if (expert < QUADS * 4) keys[expert] = expert < EXPERTS ? own_keys[round] : 0;
    }
    barrier();
    UNROLL(round, ROUNDS) if (own_expert(round) < EXPERTS) {
        const uint rank = rank_of(own_keys[round]);
        if (rank < USED) {
            work.at[token * USED + rank] = work_word(own_expert(round), token * SLOTS + rank);
            chosen_scores[rank] = scores[round];
            chosen_scales[rank] = own_scales[round];
        }
    }
    barrier();
    for (uint slot = THREAD; slot < SLOTS; slot += WORKGROUP) {
        float weight = 0, sum = 1e-20;
        UNROLL(i, USED) {
            const float score = SIGMOID || WHOLE_SOFTMAX ? chosen_scores[i] : exp(chosen_scores[i] - chosen_scores[0]);
            if (i == slot) weight = score * chosen_scales[i];
            sum += score;
        }
        slot_weights.at[token * SLOTS + slot] = slot >= USED ? shared_weight : RENORMALISED ? weight / sum : weight;
    }
}
