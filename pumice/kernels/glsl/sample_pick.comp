#version 460
// Samples a token, or reports the likeliest ones. One workgroup per row.
//
// The k-th highest of the threads' maxima is a floor under the k-th highest logit, and few chunks reach it. So the
// usual settings list a few dozen candidates and never read the rest of the row; others search the whole row.
// The draw is the highest logit / temperature + Gumbel noise, with noise hashed from seed, position and token: it
// does not depend on the order of candidates, on other rows or on drafts. Tokens that tie at a cut are all kept.
#include "sample.glsl"

layout(buffer_reference, buffer_reference_align = 4) buffer Reports { Report at[]; };

layout(push_constant) uniform Arguments {
    Quads logits;
    Summaries summaries;
    Rows rows;
    Tokens sampled;
    Tokens last_sampled;
    Reports reports;
    uint vocabulary, stride, reporting;
};

const int NOT_FINITE = -1, ALL_BANNED = -2;
const uint CAPACITY = 1024, MAX_TIES = 256, OWNED = CHUNKS / WORKGROUP;
const float MASS_UNIT = 1 << 21;  // listed masses are integers, whose sums do not depend on their order

shared Row row;
shared vec2 per_thread[WORKGROUP];
shared uint best_key, best_token, floor_key, live_count, listed, chunk_ties, ties, listed_mass;
shared bool broken;
shared uint live_chunks[CAPACITY], tokens[CAPACITY], masses[CAPACITY];
shared float values[CAPACITY];

uint thread, row_index, quad_count;
uvec2 noise_key;
vec2 owned[OWNED];  // the summaries of chunks thread, thread + WORKGROUP, ...
float highest;

// Keys are ordered as their floats are.
uint to_key(float value) {
    uint bits = floatBitsToUint(value);
    return bits >= 0x80000000u ? -bits : bits | 0x80000000u;
}
float from_key(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : -key); }

vec4 load(uint index) { return ban_padding(logits.at[row_index * stride / 4 + index], index, vocabulary); }
float logit_of(uint token) { return load(min(token / 4, quad_count - 1))[token % 4]; }

uint scramble(uint x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

float score(float logit, uint token) {
    if (row.temperature == 0) return logit;
    float v = min((float(scramble(scramble(token ^ noise_key.x) + noise_key.y)) + 0.5) * exp2(-32.0), 0.99999994);
    // Winners have tiny v, where log(1 - v) has no precision left.
    float exponential = v < 0.02 ? v * (1 + v * (0.5 + v / 3)) : -log(1 - v);
    return (logit - highest) / row.temperature - log(exponential);
}

vec2 sum_over_threads(vec2 value) {
    barrier();
    per_thread[thread] = value;
    for (uint width = WORKGROUP / 2; width > 0; width /= 2) {
        barrier();
        if (thread < width) per_thread[thread] += per_thread[thread + width];
    }
    barrier();
    return per_thread[0];
}

// A thread's best score as a key, and its token. Of equal scores the lowest token wins.
void consider(inout uvec2 best, float logit, uint token) {
    uint key = to_key(score(logit, token));
    if (key > best.x || (key == best.x && token < best.y)) best = uvec2(key, token);
}

uint elect(uvec2 best) {
    barrier();
    if (thread == 0) best_key = 0, best_token = ~0u;
    barrier();
    if (best.x != 0) atomicMax(best_key, best.x);
    barrier();
    if (best.x == best_key) atomicMin(best_token, best.y);
    barrier();
    return best_token;
}

// The k-th highest of the threads' maxima.
float floor_for(uint k, float own_highest) {
    if (k <= 1) return highest;
    barrier();
    per_thread[thread].x = own_highest;
    barrier();
    uint above = 0;
    [[unroll]] for (uint part = 0; part < 16; part++)
        for (uint i = part; i < WORKGROUP; i += 16) above += uint(per_thread[i].x > own_highest);
    if (above < k) atomicMin(floor_key, to_key(own_highest));
    barrier();
    return from_key(floor_key);
}

// Lists the logits from `least` up. False if there are too many.
bool list_from(float least) {
    [[unroll]] for (uint i = 0; i < OWNED; i++) {
        if (owned[i].x < least || (owned[i].x == least && atomicAdd(chunk_ties, 1) >= MAX_TIES)) continue;
        uint at = atomicAdd(live_count, 1);
        if (at < CAPACITY) live_chunks[at] = thread + i * WORKGROUP;
    }
    barrier();
    uint chunk_quads = (quad_count + CHUNKS - 1) / CHUNKS;
    for (uint i = thread; i < min(live_count, CAPACITY) * chunk_quads; i += WORKGROUP) {
        uint index = live_chunks[i / chunk_quads] + i % chunk_quads * CHUNKS;
        vec4 quad = index < quad_count ? load(index) : vec4(BANNED);
        [[unroll]] for (uint j = 0; j < 4; j++) {
            if (quad[j] < least || (quad[j] == least && atomicAdd(ties, 1) >= MAX_TIES)) continue;
            uint at = atomicAdd(listed, 1);
            if (at >= CAPACITY) continue;
            tokens[at] = index * 4 + j;
            values[at] = quad[j];
            masses[at] = uint(exp(quad[j] - highest) * MASS_UNIT + 0.5);
        }
    }
    barrier();
    return max(live_count, listed) <= CAPACITY && max(chunk_ties, ties) <= MAX_TIES;
}

// How many listed logits are higher, and their mass.
uvec2 listed_above(float value) {
    uvec2 above = uvec2(0);
    for (uint i = 0; i < listed; i++) above += values[i] > value ? uvec2(1, masses[i]) : uvec2(0);
    return above;
}

// How many logits of the row reach a key, and their mass.
vec2 measure(uint least_key) {
    vec2 found = vec2(0);
    for (uint index = thread; index < quad_count; index += WORKGROUP) {
        vec4 quad = load(index);
        [[unroll]] for (uint j = 0; j < 4; j++)
            if (to_key(quad[j]) >= least_key) found += vec2(1, exp(quad[j] - highest));
    }
    return sum_over_threads(found);
}

uint draw_from_row(uint k, float least, float mass) {
    uint least_key = to_key(least);
    if (k > 1) {
        uint kth = 0;
        for (uint bit = 1u << 31; bit != 0; bit >>= 1)
            if (measure(kth | bit).x >= k) kth |= bit;
        mass = measure(kth).y;
        least_key = max(least_key, kth);
    }
    // A winner outside top-p rules out all that are no likelier. The noise stays the same, so the draw is exact.
    while (true) {
        uvec2 best = uvec2(0);
        for (uint index = thread; index < quad_count; index += WORKGROUP) {
            vec4 quad = load(index);
            [[unroll]] for (uint j = 0; j < 4; j++)
                if (to_key(quad[j]) >= least_key) consider(best, quad[j], index * 4 + j);
        }
        uint winner = elect(best);
        if (row.top_p >= 1 || logit_of(winner) >= highest) return winner;
        least_key = to_key(logit_of(winner)) + 1;
        if (measure(least_key).y < row.top_p * mass) return winner;
    }
}

uint draw(float own_highest, float mass) {
    uint k = row.temperature == 0 ? 1 : row.top_k;
    float least = k == 1 ? highest : row.min_p > 0 ? max(highest + min(log(row.min_p), 0), LOWEST) : LOWEST;
    bool listable = k == 0 ? row.top_p < 1 || row.min_p > 0 : k <= WORKGROUP;
    if (listable) {
        // Top-p weighs the whole top k, even what min-p will cut.
        float list_floor = max(floor_for(k == 0 ? WORKGROUP / 2 : k, own_highest), k == 0 ? least : LOWEST);
        if (list_from(list_floor)) {
            for (uint i = thread; i < listed; i += WORKGROUP)
                if (k == 0 || listed_above(values[i]).x < k) atomicAdd(listed_mass, masses[i]);
            barrier();
            float nucleus = row.top_p * (k == 0 ? mass * MASS_UNIT : listed_mass);
            if (k != 0 || list_floor <= least || (row.top_p < 1 && listed_mass >= nucleus)) {
                uvec2 best = uvec2(0);
                for (uint i = thread; i < listed; i += WORKGROUP) {
                    uvec2 above = listed_above(values[i]);
                    bool kept = (k == 0 || above.x < k) && (row.top_p >= 1 || above.x == 0 || above.y < nucleus);
                    if (kept && values[i] >= least) consider(best, values[i], tokens[i]);
                }
                return elect(best);
            }
        }
    }
    return draw_from_row(k, least, mass);
}

void report(float own_highest, float mass) {
    if (thread == 0) reports.at[row_index].log_sum = highest + log(mass);
    if (row.top_logprobs == 0) return;
    list_from(max(floor_for(row.top_logprobs, own_highest), LOWEST));
    uint count = min(listed, CAPACITY);
    for (uint i = thread; i < count; i += WORKGROUP) {
        uint rank = 0;
        for (uint j = 0; j < count; j++)
            rank += uint(values[j] > values[i] || (values[j] == values[i] && tokens[j] < tokens[i]));
        if (rank >= row.top_logprobs) continue;
        reports.at[row_index].tokens[rank] = int(tokens[i]);
        reports.at[row_index].logits[rank] = values[i];
    }
}

void main() {
    thread = gl_LocalInvocationID.x, row_index = gl_WorkGroupID.x, quad_count = (vocabulary + 3) / 4;
    [[unroll]] for (uint i = 0; i < OWNED; i++) owned[i] = summaries.at[row_index * CHUNKS + thread + i * WORKGROUP];
    if (thread == 0) {
        row = rows.at[row_index];
        best_key = live_count = listed = chunk_ties = ties = listed_mass = 0, floor_key = ~0u, broken = false;
    }
    barrier();
    if (reporting != 0 && row.top_logprobs < 0) return;
    float own_highest = BANNED;
    [[unroll]] for (uint i = 0; i < OWNED; i++) {
        own_highest = max(own_highest, owned[i].x);
        if (owned[i].y < 0) broken = true;
    }
    atomicMax(best_key, to_key(own_highest));
    barrier();
    highest = from_key(best_key);

    int token = broken ? NOT_FINITE : highest < LOWEST ? ALL_BANNED : 0;
    if (token == 0) {
        float mass = 0;
        if (reporting != 0 || (row.top_k == 0 && row.temperature != 0)) {
            [[unroll]] for (uint i = 0; i < OWNED; i++) mass += owned[i].y * exp(owned[i].x - highest);
            mass = sum_over_threads(vec2(mass)).x;
        }
        uint moment = scramble(row.position + 0x9E3779B9u);
        noise_key = uvec2(scramble(scramble(row.seed_low) + moment), scramble(row.seed_high ^ moment));
        if (reporting != 0) report(own_highest, mass);
        else token = row.given >= 0 ? row.given : int(draw(own_highest, mass));
    }
    if (thread != 0 || reporting != 0) return;
    sampled.at[row_index] = token;
    if (row.slot >= 0) last_sampled.at[row.slot] = max(token, 0);
    if (row.top_logprobs >= 0) reports.at[row_index].logit = logit_of(max(token, 0));
}
