// A buffer as large as the largest need so far. It is kept, because fresh pages are slow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace baton {

class Scratch {
public:
    static constexpr size_t LINE = 16;  // floats in a cache line

    // Starts at a line, and lasts until the next call.
    float* take(size_t floats) {
        if (floats_.size() < floats + LINE) {
            floats_ = std::vector<float>();
            floats_.resize(floats + LINE);
        }
        return floats_.data() + -reinterpret_cast<uintptr_t>(floats_.data()) / sizeof(float) % LINE;
    }

private:
    std::vector<float> floats_;
};

}  // namespace baton
