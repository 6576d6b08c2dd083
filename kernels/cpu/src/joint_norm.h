// An RMSNorm over all the heads of the queries together, and another over those of the keys, in two halves.

template <class Body> void each_joint_row(Team& team, Index rows, const JointNorm& norm, Body body) {
    const Index run = ceil_div(16384, norm.width);
    team.run(ceil_div(rows, run), [&](Index task) {
        for (Index row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
            body(row * norm.width, norm.queries, norm.q_norm, 2 * row);
            body(row * norm.width + norm.queries, norm.keys, norm.k_norm, 2 * row + 1);
        }
    });
}

void joint_squares(Team& team, const float* qkv, Index rows, const JointNorm& norm, Index ranks, float* squares) {
    each_joint_row(team, rows, norm, [&](Index start, Index size, const float*, Index place) {
        squares[place] = sum_squares(qkv + start, size) / float(size * ranks);
    });
}

void joint_norm(Team& team, float* qkv, Index rows, const JointNorm& norm, const float* squares, float eps) {
    each_joint_row(team, rows, norm, [&](Index start, Index size, const float* weight, Index place) {
        const float scale = 1.f / __builtin_sqrtf(squares[place] + eps);
        float* x = qkv + start;
        for (Index i = 0; i < size; i += LANES) store(x + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
    });
}
