// Brings scattered runs of memory into the cache, a little at a time, between the arithmetic on what came before them.
// It walks STREAMS distant runs at once: memory serves those faster than one run after another.

struct Prefetcher {
    static constexpr Index STREAMS = 4, LINE = 64;
    using Runs = const char* [STREAMS];

    const Runs *at = nullptr, *end = nullptr;
    Index run_bytes = 0, offset = 0;
    Index pace = 1, wait = 1;  // one call of `fetch` in `pace` counts

    Prefetcher() = default;

    // `room` takes `count` runs in the order of the walk, and the last few again to fill its last row.
    template <class T> Prefetcher(const T* const* runs, Index count, Index bytes, Runs* room) : at(room), run_bytes(bytes) {
        const Index each = ceil_div(count, STREAMS);
        for (Index i = 0; i < each; ++i)
            for (Index stream = 0; stream < STREAMS; ++stream)
                room[i][stream] = reinterpret_cast<const char*>(runs[std::min(stream * each + i, count - 1)]);
        end = room + each;
    }

    // Fetches about BYTES more. A loop that calls this works on a copy of the prefetcher, which stays in registers.
    template <Index BYTES> INLINE void fetch() {
        if (at == end || --wait) return;
        wait = pace;
        constexpr Index STEP = std::min(BYTES / STREAMS, LINE);
        UNROLLED for (Index done = 0; done < BYTES; done += STEP * STREAMS) {
            if (at == end) return;
            UNROLLED for (const char* run : *at) __builtin_prefetch(run + offset, 0, 2);
            if ((offset += STEP) >= run_bytes) ++at, offset = 0;
        }
    }

    // Reads what is left. With no arithmetic between them, most prefetches would be dropped.
    void finish() {
        for (; at != end; ++at, offset = 0)
            for (Index byte = offset; byte < run_bytes; byte += LINE)
                UNROLLED for (const volatile char* run : *at) (void)run[byte];
    }
};
