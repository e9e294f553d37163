#version 460
// Applies a row's biases, repetition penalties and DRY penalties in place. One workgroup per row.
#include "sample.glsl"

// Each is left holding the logit that it found, from which the host reports the model's own probabilities.
struct Edit {
    int token;  // among the counts, -1 stands for the slot's last token, which the host has not read yet
    float value;
};
layout(buffer_reference, buffer_reference_align = 8) buffer Edits { Edit at[]; };

layout(push_constant) uniform Arguments {
    Logits logits;
    Rows rows;
    Edits edits;
    Tokens last_sampled;
    uint stride;
};

shared bool unread_counted;
Row row;

void apply(uint index, int token, float value, bool is_count) {
    uint at = gl_WorkGroupID.x * stride + max(token, 0);
    float logit = logits.at[at];
    edits.at[index] = Edit(token, logit);
    if (!is_finite(logit) || logit < LOWEST) return;
    if (is_count) {
        logit = logit <= 0 ? logit * row.repeat_penalty : logit / row.repeat_penalty;
        logit -= value * row.frequency_penalty + row.presence_penalty;
    } else {
        logit += value;
    }
    logits.at[at] = value < LOWEST ? BANNED : clamp(logit, LOWEST, -LOWEST);
}

void finish_phase() {
    memoryBarrierBuffer();
    barrier();
}

void main() {
    row = rows.at[gl_WorkGroupID.x];
    // Indices stay in range even where the value goes unused: a driver may load before it branches.
    uint thread = gl_LocalInvocationID.x, last_count = max(row.edits[2], 1) - 1;
    bool has_unread = row.edits[2] > row.edits[1] && edits.at[last_count].token < 0;
    int unread = has_unread ? last_sampled.at[max(row.slot, 0)] : -1;
    if (thread == 0) unread_counted = false;
    for (uint i = row.edits[0] + thread; i < row.edits[1]; i += WORKGROUP)
        apply(i, edits.at[i].token, edits.at[i].value, false);
    finish_phase();
    for (uint i = row.edits[1] + thread; i < row.edits[2]; i += WORKGROUP) {
        Edit edit = edits.at[i];
        if (edit.token < 0) continue;
        if (edit.token == unread) unread_counted = true;
        apply(i, edit.token, edit.value + float(edit.token == unread), true);
    }
    finish_phase();
    if (thread == 0 && unread >= 0 && !unread_counted) apply(last_count, unread, 1, true);
    finish_phase();
    for (uint i = row.edits[2] + thread; i < row.edits[3]; i += WORKGROUP)
        apply(i, edits.at[i].token, edits.at[i].value, false);
}
