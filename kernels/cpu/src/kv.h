// Norms, RoPE and the pool's layout.
//
// One head's page of values is [token][head_size]. Its keys are stored in strips of LANES tokens, each
// [head_size][LANES], so that a vector holds one feature of many keys. Integers are multiplied in pairs, so a lane holds
// two neighbouring features of a key, or one feature of two neighbouring values. A page that is no multiple of LANES
// keeps plain rows of both, and attention forms the strips as it reads.

INLINE bool has_strips(const Pool& pool) { return pool.page % LANES == 0; }

// One token's key and value for one head.
template <class T> struct Entry {
    static constexpr Index PAIR = std::is_same_v<T, int16_t> ? 2 : 1;
    T *key, *value;
    bool in_strips;

    // Both of these take the key and the value as plain rows.
    INLINE void fill(const T* key_row, const T* value_row, Index size) const {
        each_run(size, [&](T* own, bool of_key, Index d, Index count) INLINED {
            std::memcpy(own, (of_key ? key_row : value_row) + d, count * sizeof(T));
        });
    }
    INLINE void read(T* key_row, T* value_row, Index size) const {
        each_run(size, [&](T* own, bool of_key, Index d, Index count) INLINED {
            std::memcpy((of_key ? key_row : value_row) + d, own, count * sizeof(T));
        });
    }

    // Calls copy(where, whether of the key, first feature, count) for the features that lie together.
    template <class Copy> INLINE void each_run(Index size, Copy copy) const {
        T *const keys = key, *const values = value;
        if (!in_strips) return copy(keys, true, 0, size), copy(values, false, 0, size);
        for (Index first = 0; first < size; first += 16) {
            UNROLLED for (Index d = 0; d < 16; d += PAIR) copy(keys + (first + d) * LANES, true, first + d, PAIR);
            if constexpr (PAIR == 1) copy(values + first, false, first, 16);
            else UNROLLED for (Index d = 0; d < 16; ++d) copy(values + (first + d) * 2, false, first + d, 1);
        }
    }
};

template <class T> INLINE Entry<T> entry_in(T* keys, T* values, Index offset, Index size, bool in_strips) {
    const Index lane = in_strips ? offset % LANES : 0, in_pair = lane % Entry<T>::PAIR;
    return {keys + (offset - lane) * size + lane * Entry<T>::PAIR, values + (offset - in_pair) * size + in_pair, in_strips};
}

template <class T> INLINE Entry<T> entry_at(const Pool& pool, Index layer, Index block, Index head, Index offset) {
    const Index start = pool.page_start(layer, block, head);
    return entry_in(reinterpret_cast<T*>(pool.keys) + start, reinterpret_cast<T*>(pool.values) + start, offset, pool.head_size,
                    has_strips(pool));
}

void normalise(const float* x, Index size, const float* weight, float eps, float* out) {
    const float scale = 1.f / __builtin_sqrtf(sum_squares(x, size) / float(size) + eps);
    for (Index i = 0; i < size; i += LANES) store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

void rms_norm(Team& team, float* hidden, const float* delta, Index rows, Index size, const float* weight, float eps,
              float* out) {
    const Index run = ceil_div(16384, size);
    team.run(ceil_div(rows, run), [&](Index task) {
        for (Index row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
            float* x = hidden + row * size;
            if (delta)
                for (Index i = 0; i < size; ++i) x[i] += delta[row * size + i];
            normalise(x, size, weight, eps, out + row * size);
        }
    });
}

void rotate(const float* head, Index size, const float* norm, const Rope& rope, const float* angles, float* __restrict out) {
    float normalised[MAX_HEAD_SIZE];
    if (norm) {
        normalise(head, size, norm, rope.eps, normalised);
        head = normalised;
    }
    if (rope.width < size) std::memcpy(out, head, size * sizeof(float));
    const Index half = rope.width / 2;
    for (Index i = 0; i < half; i += LANES) {
        const Index count = half - i;
        const Vec low = load(head + i, count), high = load(head + rope.distance + i, count);
        const Vec cosine = load(angles + i, count), sine = load(angles + half + i, count);
        store(out + i, low * cosine - high * sine, count);
        store(out + rope.distance + i, high * cosine + low * sine, count);
    }
}

template <class T> void write_kv(const Pool& pool, Index layer, Index slot, Index head, const float* key, const float* value) {
    T narrow_key[MAX_HEAD_SIZE], narrow_value[MAX_HEAD_SIZE];
    if constexpr (std::is_same_v<T, int16_t>) round_kv(key, value, pool.head_size, narrow_key, narrow_value);
    else
        for (Index i = 0; i < pool.head_size; i += LANES) store(narrow_key + i, load(key + i)), store(narrow_value + i, load(value + i));
    entry_at<T>(pool, layer, slot / pool.page, head, slot % pool.page).fill(narrow_key, narrow_value, pool.head_size);
}

void rope_write(Team& team, const float* qkv, Index heads, const Rope& rope, const Pool& pool, Index layer,
                const Batch& batch, float* queries) {
    const Index size = pool.head_size, first_value = rope.keys_as_values ? heads : heads + pool.heads;
    const Index run = batch.tokens > 4 * batch.sequences ? 16 : 2;  // a prompt's neighbours write to the same lines
    team.run(ceil_div(batch.tokens, run), [&](Index task) {
        for (Index row = task * run; row < std::min(batch.tokens, (task + 1) * run); ++row) {
            const float* from = qkv + row * (first_value + pool.heads) * size;
            const float* angles = rope.table + batch.positions[row] * rope.width;
            for (Index head = 0; head < heads; ++head)
                rotate(from + head * size, size, rope.q_norm, rope, angles, queries + (row * heads + head) * size);
            if (rope.query_scales) {
                const float scale = rope.query_scales[batch.positions[row]];
                for (Index i = row * heads * size; i < (row + 1) * heads * size; ++i) queries[i] *= scale;
            }
            for (Index head = 0; batch.slots[row] >= 0 && head < pool.heads; ++head) {
                float key[MAX_HEAD_SIZE], normalised[MAX_HEAD_SIZE];
                rotate(from + (heads + head) * size, size, rope.k_norm, rope, angles, key);
                const float* value = from + (first_value + head) * size;
                if (rope.v_norm) {
                    normalise(value, size, rope.v_norm, rope.eps, normalised);
                    value = normalised;
                }
                with_kv_element(pool.format, [&](auto element) {
                    write_kv<decltype(element)>(pool, layer, batch.slots[row], head, key, value);
                });
            }
        }
    });
}

template <class T, bool INTO_POOL> void copy_elements(const Pool& pool, const Piece& piece) {
    const Index size = pool.head_size;
    const Index plane = piece.count * (piece.end_head - piece.first_head) * size;
    T* flat = reinterpret_cast<T*>(piece.data);
    for (Index layer = piece.first_layer; layer < piece.end_layer; ++layer, flat += plane)
        for (Index i = 0; i < piece.count; ++i) {
            const Index block = piece.slots[i] / pool.page, offset = piece.slots[i] % pool.page;
            for (Index head = piece.first_head; head < piece.end_head; ++head, flat += size) {
                const Entry<T> entry = entry_at<T>(pool, layer, block, head, offset);
                if constexpr (INTO_POOL) entry.fill(flat, flat + plane, size);
                else entry.read(flat, flat + plane, size);
            }
        }
}

void copy_piece(const Pool& pool, const Piece& piece, bool into_pool) {
    with_kv_element(pool.format, [&](auto element) {
        using T = decltype(element);
        (into_pool ? copy_elements<T, true> : copy_elements<T, false>)(pool, piece);
    });
}
