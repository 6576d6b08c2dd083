// A gated causal convolution. An output is one chain of multiply-adds, from the bias and the oldest token on.

void short_conv(Team& team, const float* x, const Convolution& conv, const Batch& batch, float* out) {
    constexpr Index RUN = 512;  // the channels of a task, which takes them through a sequence's tokens in order
    const Snapshot& ring = conv.ring;
    const Index channels = ring.width, runs = ceil_div(channels, RUN);
    std::fill(out + batch.query_starts[batch.sequences] * channels, out + batch.tokens * channels, 0.f);
    team.run(batch.sequences * runs, [&](Index task) {
        const Index sequence = task / runs, low = task % runs * RUN, high = std::min(low + RUN, channels);
        const Index first = batch.query_starts[sequence], end = batch.query_starts[sequence + 1];
        const Index context = batch.context_lengths[sequence];
        auto each_vector = [&](auto body) INLINED {
            for (Index c = low; c < high; c += LANES) body(c, high - c);
        };
        for (Index row = first; row < end; ++row) {
            const float* gates = x + row * 3 * channels;
            float* sums = out + row * channels;
            if (context == 0) {
                std::fill(sums + low, sums + high, 0.f);
                continue;
            }
            const Index position = context - (end - row);
            float* newest = ring.row(batch.table(sequence), position % ring.rows);
            each_vector([&](Index c, Index count) INLINED {
                store(newest + c, load(gates + c, count) * load(gates + 2 * channels + c, count), count);
                store(sums + c, load(conv.taps + conv.length * channels + c, count), count);
            });
            for (Index k = std::max<Index>(0, conv.length - 1 - position); k < conv.length; ++k) {
                const float* input = ring.row(batch.table(sequence), (position + 1 - conv.length + k) % ring.rows);
                each_vector([&](Index c, Index count) INLINED {
                    store(sums + c, fma(load(conv.taps + k * channels + c, count), load(input + c, count), load(sums + c, count)), count);
                });
            }
            each_vector([&](Index c, Index count) INLINED {
                store(sums + c, load(sums + c, count) * load(gates + channels + c, count), count);
            });
        }
    });
}
