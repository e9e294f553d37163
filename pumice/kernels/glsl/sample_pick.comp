#version 460
// Samples a token, or reports the likeliest ones. One workgroup per row.
//
// The k-th highest of the threads' maxima is a floor under the k-th highest logit, and few chunks reach it. So the
// usual settings list a few dozen candidates. Other settings read the chunks whose summaries say that they could win.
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
const uint CAPACITY = 1024, MAX_TIES = 256, BINS = 256, OWNED = CHUNKS / WORKGROUP;
const float MASS_UNIT = 1 << 21;  // listed masses are integers, whose sums do not depend on their order

shared Row row;
shared float per_thread[WORKGROUP];
shared uint best_key, best_token, floor_key, live_count, listed, chunk_ties, ties, listed_mass;
shared bool broken;
shared uint live_chunks[CAPACITY], tokens[CAPACITY], masses[CAPACITY];
shared float values[CAPACITY];
shared uint bins[BINS], found_bin;

uint thread, row_index, quad_count, chunk_quads;
uvec2 noise_key;
vec2 owned[OWNED];  // the summaries of chunks thread, thread + WORKGROUP, ...
float highest;

// Keys are ordered as their floats are.
uint to_key(float value) {
    uint bits = floatBitsToUint(value);
    return bits >= 0x80000000u ? -bits : bits | 0x80000000u;
}
float from_key(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : -key); }

vec4 load(uint index) {
    return ban_padding(logits.at[row_index * stride / 4 + min(index, quad_count - 1)], index, vocabulary);
}
float logit_of(uint token) { return load(token / 4)[token % 4]; }

uint scramble(uint x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

uint hash(uint x) { return scramble(scramble(x ^ noise_key.x) + noise_key.y); }

float exponential(uint x) {
    float v = min((float(hash(x)) + 0.5) * exp2(-32.0), 0.99999994);
    // Winners have tiny v, where log(1 - v) has no precision left.
    return v < 0.02 ? v * (1 + v * (0.5 + v / 3)) : -log(1 - v);
}

// Gumbel noise is -log of an exponential draw. The least of a chunk's draws is made first, then who has it, and the
// others exceed it by fresh draws. They are still independent, and a chunk's best possible score is known unread.
float least_draw(uint chunk) { return exponential(chunk | 1u << 31) / float(4 * chunk_quads); }
float with_noise(float logit, float draw) {
    return row.temperature == 0 ? logit : (logit - highest) / row.temperature - log(draw);
}

float score(float logit, uint token) {
    if (row.temperature == 0) return logit;
    uint chunk = token / 4 % CHUNKS, member = token / (4 * CHUNKS) * 4 + token % 4;
    bool has_least = member == hash(chunk | 1u << 30) % (4 * chunk_quads);
    return with_noise(logit, least_draw(chunk) + (has_least ? 0 : exponential(token)));
}

float sum_over_threads(float value) {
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
    per_thread[thread] = own_highest;
    barrier();
    uint above = 0;
    [[unroll]] for (uint part = 0; part < 16; part++)
        for (uint i = part; i < WORKGROUP; i += 16) above += uint(per_thread[i] > own_highest);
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
    for (uint i = thread; i < min(live_count, CAPACITY) * chunk_quads; i += WORKGROUP) {
        uint index = live_chunks[i / chunk_quads] + i % chunk_quads * CHUNKS;
        vec4 quad = load(index);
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

// A bit for each of this thread's chunks that reaches a key.
uint chunks_from(uint least_key) {
    uint live = 0;
    [[unroll]] for (uint i = 0; i < OWNED; i++) live |= uint(to_key(owned[i].x) >= least_key) << i;
    return live;
}

// The mass of this thread's logits from a key up. With a shift, it also counts them into bins of that many bits.
float tally(uint least_key, int shift) {
    float mass = 0;
    for (uint live = chunks_from(least_key); live != 0; live &= live - 1)
        for (uint start = thread + findLSB(live) * WORKGROUP; start < quad_count; start += LOADS * CHUNKS) {
            vec4 quads[LOADS];
            [[unroll]] for (uint i = 0; i < LOADS; i++) quads[i] = load(start + i * CHUNKS);
            [[unroll]] for (uint i = 0; i < 4 * LOADS; i++) {
                float logit = quads[i / 4][i % 4];
                uint key = to_key(logit);
                mass += key >= least_key ? exp(logit - highest) : 0;
                if (key >= least_key && shift >= 0) atomicAdd(bins[min(key - least_key >> shift, BINS - 1)], 1);
            }
        }
    return mass;
}

float mass_from(uint least_key) { return sum_over_threads(tally(least_key, -1)); }

// The key of the k-th highest logit, found eight bits at a time.
uint kth_key(uint k) {
    uint key = to_key(LOWEST);
    [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
        for (uint bin = thread; bin < BINS; bin += WORKGROUP) bins[bin] = 0;
        barrier();
        if (thread == 0) found_bin = 0;
        tally(key, shift);
        barrier();
        for (uint bin = thread; bin < BINS; bin += WORKGROUP) {
            uint count = 0;
            [[unroll]] for (uint part = 0; part < 16; part++)
                for (uint i = part; i < BINS; i += 16) count += i >= bin ? bins[i] : 0;
            if (count >= k) atomicMax(found_bin, bin);
        }
        barrier();
        key += found_bin << shift;
    }
    return key;
}

// The best score among the logits from a key up. Each thread reads its most promising chunk, then all that could
// beat the best of those.
uint race(uint least_key) {
    float ceilings[OWNED];
    uint unread = chunks_from(least_key), needed = 0, winner;
    [[unroll]] for (uint i = 0; i < OWNED; i++) {
        ceilings[i] = with_noise(max(owned[i].x, LOWEST), least_draw(thread + i * WORKGROUP));
        if ((unread >> i & 1) != 0) needed = max(needed, to_key(ceilings[i]));
    }
    uvec2 best = uvec2(0);
    [[dont_unroll]] for (uint round = 0; round < 2; round++) {
        uint live = 0;
        [[unroll]] for (uint i = 0; i < OWNED; i++) live |= uint(to_key(ceilings[i]) >= needed) << i;
        for (live &= unread, unread &= ~live; live != 0; live &= live - 1)
            for (uint index = thread + findLSB(live) * WORKGROUP; index < quad_count; index += CHUNKS) {
                vec4 quad = load(index);
                [[unroll]] for (uint j = 0; j < 4; j++)
                    if (to_key(quad[j]) >= least_key) consider(best, quad[j], index * 4 + j);
            }
        winner = elect(best);
        needed = best_key;
    }
    return winner;
}

uint draw_from_chunks(uint k, float least, float mass) {
    uint least_key = k > 1 ? kth_key(k) : 0;
    if (k > 1 && row.top_p < 1) mass = mass_from(least_key);
    least_key = max(least_key, to_key(least));
    // A winner outside top-p rules out all that are no likelier. The noise stays the same, so the draw is exact.
    while (true) {
        uint winner = race(least_key);
        if (row.top_p >= 1 || logit_of(winner) >= highest) return winner;
        least_key = to_key(logit_of(winner)) + 1;
        if (mass_from(least_key) < row.top_p * mass) return winner;
    }
}

uint draw(float own_highest, float mass) {
    uint k = row.temperature == 0 ? 1 : row.top_k;
    float least = k == 1 ? highest : row.min_p > 0 ? max(highest + min(log(row.min_p), 0), LOWEST) : LOWEST;
    if (k == 0 || k > WORKGROUP || !list_from(max(floor_for(k, own_highest), LOWEST)))
        return draw_from_chunks(k, least, mass);
    // Top-p weighs the whole top k, even what min-p will cut.
    for (uint i = thread; i < listed; i += WORKGROUP)
        if (listed_above(values[i]).x < k) atomicAdd(listed_mass, masses[i]);
    barrier();
    uvec2 best = uvec2(0);
    for (uint i = thread; i < listed; i += WORKGROUP) {
        uvec2 above = listed_above(values[i]);
        bool kept = above.x < k && (row.top_p >= 1 || above.x == 0 || above.y < row.top_p * listed_mass);
        if (kept && values[i] >= least) consider(best, values[i], tokens[i]);
    }
    return elect(best);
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
    chunk_quads = (quad_count + CHUNKS - 1) / CHUNKS;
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
        if (reporting != 0 || (row.top_k == 0 && row.top_p < 1 && row.temperature != 0)) {
            [[unroll]] for (uint i = 0; i < OWNED; i++) mass += owned[i].y * exp(owned[i].x - highest);
            mass = sum_over_threads(mass);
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
