// A causal convolution. An output is one chain of multiply-adds, from the bias and the oldest token on.

void short_conv(Team& team, const float* x, const Convolution& conv, const Batch& batch, float* out) {
    constexpr Index RUN = 512;  // the channels of a task, which takes them through a sequence's tokens in order
    const Snapshot& ring = conv.ring;
    const Index channels = ring.parts * ring.width, runs = ceil_div(ring.width, RUN);
    std::fill(out + batch.query_starts[batch.sequences] * channels, out + batch.tokens * channels, 0.f);
    team.run(batch.sequences * ring.parts * runs, [&](Index task) {
        const Index sequence = task / runs / ring.parts, part = task / runs % ring.parts, origin = part * ring.width;
        const Index low = task % runs * RUN, high = std::min(low + RUN, ring.width);
        const float* taps = conv.taps + origin;
        const Index first = batch.query_starts[sequence], end = batch.query_starts[sequence + 1];
        const Index context = batch.context_lengths[sequence];
        auto each_vector = [&](auto body) INLINED {
            for (Index c = low; c < high; c += LANES) body(c, high - c);
        };
        for (Index row = first; row < end; ++row) {
            const float* inputs = x + row * (conv.gated ? 3 : 1) * channels + origin;
            float* sums = out + row * channels + origin;
            if (context == 0) {
                std::fill(sums + low, sums + high, 0.f);
                continue;
            }
            const Index position = context - (end - row);
            float* newest = ring.row(batch.table(sequence), part, position % ring.rows);
            each_vector([&](Index c, Index count) INLINED {
                const Vec input = load(inputs + c, count);
                store(newest + c, conv.gated ? input * load(inputs + 2 * channels + c, count) : input, count);
                store(sums + c, load(taps + conv.length * channels + c, count), count);
            });
            for (Index k = std::max<Index>(0, conv.length - 1 - position); k < conv.length; ++k) {
                const float* input = ring.row(batch.table(sequence), part, (position + 1 - conv.length + k) % ring.rows);
                each_vector([&](Index c, Index count) INLINED {
                    store(sums + c, fma(load(taps + k * channels + c, count), load(input + c, count), load(sums + c, count)), count);
                });
            }
            each_vector([&](Index c, Index count) INLINED {
                const Vec sum = load(sums + c, count);
                store(sums + c, conv.gated ? sum * load(inputs + channels + c, count) : times_sigmoid(sum, sum), count);
            });
        }
    });
}
