#include "latent.h"

namespace baton {

namespace {

constexpr Index SCORE_SLICE = 1 << 21;  // the most of an indexer's scores that are held, unless one token has more

// Each token's whole context. Padding has none.
std::vector<Context> contexts_of(const Batch& batch) {
    std::vector<Context> contexts(batch.tokens, Context{});
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index end = batch.query_starts[sequence + 1], length = batch.context_lengths[sequence];
        for (Index token = batch.query_starts[sequence]; length && token < end; ++token) {
            const Index position = length - (end - token);
            contexts[token] = {batch.table(sequence), nullptr, position + 1, position};
        }
    }
    return contexts;
}

// `x` and `out` start at the first feature that rotates, and may be the same.
void rotate(const Rotation& rotation, Index position, const float* x, float* out) {
    const Index half = rotation.width / 2, step = rotation.interleaved ? 2 : 1, apart = rotation.interleaved ? 1 : half;
    const float *cosines = rotation.table + position * rotation.width, *sines = cosines + half;
    for (Index pair = 0; pair < half; ++pair) {
        const float low = x[pair * step], high = x[pair * step + apart];
        out[pair * step] = low * cosines[pair] - high * sines[pair];
        out[pair * step + apart] = high * cosines[pair] + low * sines[pair];
    }
}

void normalise(const RowNorm& norm, float* x) {
    const float mean = norm.bias ? float(std::accumulate(x, x + norm.length, 0.0) / norm.length) : 0.f;
    double squares = 0;
    for (Index i = 0; i < norm.length; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const float scale = float(1 / std::sqrt(squares / norm.length + norm.eps));
    for (Index i = 0; i < norm.length; ++i) x[i] = (x[i] - mean) * scale * norm.weight[i] + (norm.bias ? norm.bias[i] : 0.f);
}

// An integer that orders as the score does.
uint32_t rank_of(float score) {
    uint32_t bits;
    score += 0.f;  // the two zeros tie
    std::memcpy(&bits, &score, sizeof bits);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
}

// Leaves the positions of the `top_k` largest scores in rising order. The least of those is found byte by byte.
void choose_largest(const float* scores, Index count, Index top_k, int32_t* chosen) {
    uint32_t least = 0, known = 0;
    Index ties = top_k;  // how many are still to be taken from those that match `least` in its known bits
    for (int shift = 24; shift >= 0; shift -= 8) {
        Index counts[256] = {};
        for (Index i = 0; i < count; ++i)
            if (const uint32_t rank = rank_of(scores[i]); (rank & known) == least) ++counts[rank >> shift & 255];
        uint32_t byte = 255;
        for (; counts[byte] < ties; --byte) ties -= counts[byte];
        least |= byte << shift, known |= 255u << shift;
    }
    for (Index i = 0; i < count; ++i)
        if (const uint32_t rank = rank_of(scores[i]); rank > least || (rank == least && ties-- > 0)) *chosen++ = int32_t(i);
}

// Each head's rows through its own matrix, in one pass of the team.
void multiply(Engine& engine, const std::vector<Matrix>& matrices, Index tokens, const float* x, float* out) {
    std::vector<Product> products;
    for (const Matrix& matrix : matrices) {
        products.push_back({x, tokens, &matrix, out});
        x += tokens * matrix.inputs, out += tokens * matrix.outputs;
    }
    engine.ops.matmul(engine.team, products, false);
}

}  // namespace

void RowWriter::check(const Batch& batch) const { check_writes(batch, rotation.positions, pool); }

void RowWriter::run(Engine& engine, const Batch& batch, const float* x) const {
    const Index width = pool.head_size;
    float* rows = engine.team.scratch(engine.team.size() * width);
    engine.team.run(batch.tokens, [&](Index token, int thread) {
        if (batch.slots[token] < 0) return;
        float* row = rows + thread * width;
        std::copy_n(x + token * width, width, row);
        normalise(norm, row);
        rotate(rotation, batch.positions[token], row + rotation.start, row + rotation.start);
        engine.ops.store_row(row, pool, batch.slots[token]);
    });
}

void Indexer::check(const Batch& batch) const {
    require(batch.top_k > 0, "An indexer needs room for its choice.");
    check_writes(batch, rotation.positions, pool);
    check_reads(batch, pool);
}

void Indexer::run(Engine& engine, const Batch& batch, const float* head_weights, const float* queries) const {
    const Index size = pool.head_size, width = heads * size, top_k = batch.top_k;
    std::vector<Context> contexts = contexts_of(batch);
    Index longest = 0;
    for (Index token = 0; token < batch.tokens; ++token) {
        if (contexts[token].count <= top_k) {  // all are chosen, so none needs a score
            std::iota(batch.chosen + token * top_k, batch.chosen + (token + 1) * top_k, 0);
            contexts[token].count = 0;
        }
        longest = std::max(longest, contexts[token].count);
    }
    if (!longest) return;
    const Index slice = std::clamp<Index>(SCORE_SLICE / longest, 1, batch.tokens);
    float *rotated = engine.latent_rows.take(slice * (width + longest)), *scores = rotated + slice * width;
    for (Index first = 0; first < batch.tokens; first += slice) {
        const Index count = std::min(slice, batch.tokens - first);
        const std::vector<Context> own(contexts.begin() + first, contexts.begin() + first + count);
        engine.team.run(count, [&](Index i) {
            float* query = rotated + i * width;
            std::copy_n(queries + (first + i) * width, width, query);
            for (Index at = rotation.start; at < width; at += size) rotate(rotation, batch.positions[first + i], query + at, query + at);
        });
        engine.ops.score_tokens(engine.team, {rotated, head_weights + first * heads, heads, scores, longest}, pool, own);
        engine.team.run(count, [&](Index i) {
            if (own[i].count) choose_largest(scores + i * longest, own[i].count, top_k, batch.chosen + (first + i) * top_k);
        });
    }
}

void LatentHeads::check(const Batch& batch) const {
    require(!top_k || top_k == batch.top_k, "Sparse attention needs an indexer's choice.");
    check_writes(batch, rotation.positions, pool);
    check_reads(batch, pool);
}

void LatentHeads::run(Engine& engine, const Batch& batch, const float* queries, Rows wanted, float* out) const {
    const Index tokens = batch.tokens, heads = into_latent.size(), rotary = rotation.width;
    const Index content = into_latent[0].inputs, rank = into_latent[0].outputs, value = out_of_latent[0].outputs;
    if (!tokens || !wanted.count) return;
    std::vector<Context> contexts = contexts_of(batch);
    for (Index token = 0; top_k && token < tokens; ++token) {
        contexts[token].chosen = batch.chosen + token * top_k;
        contexts[token].count = std::min(contexts[token].count, top_k);
    }
    for (Index token = 0; wanted.count > 0 && token < tokens; ++token)
        if (!std::binary_search(wanted.rows, wanted.rows + wanted.count, token)) contexts[token].count = 0;
    // These lie head by head. `narrow` holds the queries' contents, and later the results.
    float* latents = engine.latent_rows.take(heads * tokens * (rank + rotary + std::max(content, value)));
    float *rotated = latents + heads * tokens * rank, *narrow = rotated + heads * tokens * rotary;
    engine.team.run(tokens, [&](Index token) {
        for (Index head = 0; head < heads; ++head) {
            const float* query = queries + (token * heads + head) * (content + rotary);
            std::copy_n(query, content, narrow + (head * tokens + token) * content);
            rotate(rotation, batch.positions[token], query + content, rotated + (head * tokens + token) * rotary);
        }
    });
    multiply(engine, into_latent, tokens, narrow, latents);
    engine.ops.attend_to_latents(engine.team, {latents, rotated, heads, rank, scale}, pool, contexts);
    multiply(engine, out_of_latent, tokens, latents, narrow);
    engine.team.run(tokens, [&](Index token) {
        for (Index head = 0; head < heads; ++head)
            std::copy_n(narrow + (head * tokens + token) * value, value, out + (token * heads + head) * value);
    });
}

}  // namespace baton
