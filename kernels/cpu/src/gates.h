// What a matmul's results pass through, as ../../gate.py defines it, and a gate by a sigmoid.

INLINE Vec times_sigmoid(Vec x, Vec argument) {
    return x / (1.f + power_of_two(smaller(splat(127.f), argument * -LOG2_E)));
}

// GELU's tanh form is x times the sigmoid of a cubic.
INLINE Vec gated(int gate, Vec x, Vec up) {
    if (gate == CLAMPED_SILU) {
        constexpr float ALPHA = 1.702f, LIMIT = 7.f;
        x = smaller(splat(LIMIT), x);
        return times_sigmoid(x, x * ALPHA) * (clamp(up, -LIMIT, LIMIT) + 1.f);
    }
    return times_sigmoid(x, gate == GELU_TANH ? x * (1.59576912f + 0.0713548163f * (x * x)) : x) * up;
}

INLINE Vec relu_squared(Vec x) {
    x = larger(Vec{}, x);
    return x * x;
}

void sigmoid_gate(Team& team, float* x, const float* gates, Index rows, Index width, Index gate_width) {
    const Index run = width / gate_width, task_rows = ceil_div(4096, width);
    team.run(ceil_div(rows, task_rows), [&](Index task) {
        const Index first = task * task_rows * gate_width, end = std::min(rows, (task + 1) * task_rows) * gate_width;
        auto scale = [&](Index i, Index count, Vec by) INLINED { store(x + i, times_sigmoid(load(x + i, count), by), count); };
        if (run == 1) {
            for (Index i = first; i < end; i += LANES) scale(i, end - i, load(gates + i, end - i));
            return;
        }
        for (Index gate = first; gate < end; ++gate)
            for (Index i = 0; i < run; i += LANES) scale(gate * run + i, run - i, splat(gates[gate]));
    });
}
