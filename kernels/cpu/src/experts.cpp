#include "experts.h"

namespace baton {

namespace {

// One of a token's experts.
struct Choice {
    Index expert;  // among the mixture's own
    bool absent;  // whether another rank has it, or nobody wants the token's result
    Index row;  // of the rows that are grouped by expert
    float weight;
};

// Calls body(token) on runs of tokens that are long enough to be worth a thread.
template <class Body> void each_token(Team& team, Index count, Body body) {
    constexpr Index RUN = 8;
    team.run(ceil_div(count, RUN), [&](Index task) {
        for (Index token = task * RUN; token < std::min(count, (task + 1) * RUN); ++token) body(token);
    });
}

// Leaves the best `wanted` candidates at the front, from the best down. One passes only those that it beats, so the
// earlier wins a tie, and they stay distinct whatever the ranks hold, NaN included.
void move_best_to_front(Index* candidates, Index count, Index wanted, const float* ranks) {
    for (Index i = 0; i < count; ++i) {
        const Index candidate = candidates[i];
        Index place = std::min(i, wanted);
        for (; place > 0 && ranks[candidate] > ranks[candidates[place - 1]]; --place)
            if (place < wanted) candidates[place] = candidates[place - 1];
        if (place < wanted) candidates[place] = candidate;
    }
}

// Narrows a list of all the experts to those of the best groups, in order, and returns how many they are.
Index keep_best_groups(Index* candidates, Index experts, const Routing& routing, const float* ranks) {
    const Index size = experts / routing.groups;
    Index groups[MAX_EXPERTS];
    float group_ranks[MAX_EXPERTS];
    for (Index group = 0; group < routing.groups; ++group) {
        Index* members = candidates + group * size;
        move_best_to_front(members, size, 2, ranks);
        groups[group] = group;
        group_ranks[group] = ranks[members[0]] + ranks[members[1]];
    }
    move_best_to_front(groups, routing.groups, routing.top_groups, group_ranks);
    std::sort(groups, groups + routing.top_groups);
    for (Index i = 0; i < routing.top_groups; ++i) std::iota(candidates + i * size, candidates + (i + 1) * size, groups[i] * size);
    return routing.top_groups * size;
}

// Leaves one token's choices in order of expert. In double, so that the last bit of the C library's exp is rounded away.
void choose(const Mixture& mixture, const float* logits, Choice* choices) {
    const Routing& routing = mixture.routing;
    const Index experts = mixture.router.outputs, top_k = routing.top_k;
    const bool softmax = routing.scores == Routing::SOFTMAX;
    auto sigmoid = [&](Index expert) { return 1 / (1 + std::exp(-double(logits[expert]))); };

    float ranks[MAX_EXPERTS];
    for (Index i = 0; i < experts; ++i) ranks[i] = softmax ? logits[i] : float(sigmoid(i));
    for (Index i = 0; mixture.correction && i < experts; ++i) ranks[i] += mixture.correction[i];
    Index chosen[MAX_EXPERTS], candidates = experts;
    std::iota(chosen, chosen + experts, 0);
    if (routing.top_groups < routing.groups) candidates = keep_best_groups(chosen, experts, routing, ranks);
    move_best_to_front(chosen, candidates, top_k, ranks);
    const double largest = logits[chosen[0]];
    std::sort(chosen, chosen + top_k);

    auto score = [&](Index expert) { return softmax ? std::exp(logits[expert] - largest) : sigmoid(expert); };
    double total = softmax ? 0 : 1e-20;
    if (routing.normalize) for (Index i = 0; i < top_k; ++i) total += score(chosen[i]);
    else if (softmax) for (Index i = 0; i < experts; ++i) total += score(i);
    else total = 1;
    for (Index i = 0; i < top_k; ++i) {
        const double scale = mixture.scales ? routing.scale * mixture.scales[chosen[i]] : routing.scale;
        choices[i].expert = chosen[i] - mixture.first;
        choices[i].absent = choices[i].expert < 0 || choices[i].expert >= Index(mixture.down.size());
        choices[i].weight = float(score(chosen[i]) / total * scale);
    }
}

void store(const Mixture& mixture, const Choice* choices, Index slot) {
    const ChosenRows& rows = mixture.chosen;
    const Index top_k = mixture.routing.top_k, row = slot / rows.page * rows.page_stride + slot % rows.page * top_k;
    for (Index i = 0; i < top_k; ++i) {
        const Index expert = mixture.first + choices[i].expert;
        if (rows.itemsize == 1) static_cast<uint8_t*>(rows.start)[row + i] = uint8_t(expert);
        else static_cast<int16_t*>(rows.start)[row + i] = int16_t(expert);
    }
}

// Gives each choice its row. Expert e then owns the rows from starts[e] to starts[e + 1].
std::vector<Index> group_by_expert(std::vector<Choice>& choices, Index experts) {
    std::vector<Index> starts(experts + 1);
    for (Choice& choice : choices) if (!choice.absent) choice.row = starts[choice.expert + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Choice& choice : choices) if (!choice.absent) choice.row += starts[choice.expert];
    return starts;
}

// Each active expert's rows through its own matrix, in one pass of the team.
void multiply(Engine& engine, const std::vector<Matrix>& matrices, const std::vector<Index>& starts, const float* x,
              float* out) {
    std::vector<Product> products;
    for (size_t expert = 0; expert < matrices.size(); ++expert) {
        const Matrix& matrix = matrices[expert];
        const Index first = starts[expert], rows = starts[expert + 1] - first;
        if (rows) products.push_back({x + first * matrix.inputs, rows, &matrix, out + first * matrix.results()});
    }
    if (!products.empty()) engine.ops.matmul(engine.team, products, false);
}

}  // namespace

void ChosenRows::check(const int32_t* slots, Index rows) const {
    for (Index row = 0; start && row < rows; ++row)
        require(-1 <= slots[row] && slots[row] < pages * page, "A slot is outside the pool.");
}

void Mixture::run(Engine& engine, const float* router_input, const float* x, Index rows, const int32_t* slots, Rows wanted,
                  float* out) const {
    const Index experts = router.outputs, top_k = routing.top_k, width = gate_up[0].inputs, inner_width = down[0].inputs;
    std::vector<Choice> choices(rows * top_k);
    float* grouped = engine.expert_rows.take(rows * (top_k * (width + inner_width) + experts));
    float* inner = grouped + rows * top_k * width;
    float* logits = inner + rows * top_k * inner_width;

    engine.ops.matmul(engine.team, {{router_input, rows, &router, logits}}, false);
    each_token(engine.team, rows, [&](Index token) {
        Choice* own = &choices[token * top_k];
        choose(*this, logits + token * experts, own);
        if (chosen.start && slots[token] >= 0) store(*this, own, slots[token]);
        if (wanted.count >= 0 && !std::binary_search(wanted.rows, wanted.rows + wanted.count, token))
            for (Index i = 0; i < top_k; ++i) own[i].absent = true;
    });
    const std::vector<Index> starts = group_by_expert(choices, down.size());
    each_token(engine.team, rows, [&](Index token) {
        for (Index i = token * top_k; i < (token + 1) * top_k; ++i)
            if (!choices[i].absent) std::copy_n(x + token * width, width, grouped + choices[i].row * width);
    });

    multiply(engine, gate_up, starts, grouped, inner);
    multiply(engine, down, starts, inner, grouped);

    each_token(engine.team, rows, [&, width](Index token) {
        float* total = out + token * width;
        std::fill_n(total, width, 0.f);
        for (Index i = token * top_k; i < (token + 1) * top_k; ++i) {
            if (choices[i].absent) continue;
            const float *result = grouped + choices[i].row * width, weight = choices[i].weight;
            for (Index feature = 0; feature < width; ++feature) total[feature] += weight * result[feature];
        }
    });
}

}  // namespace baton
