// Stages that share a host's cores take turns on all of them, through a board in a shared file.
//
//   enter ──> wait ──> keep? ──yes──> one task ──> ... ──> leave
//              ^─────────no──┘
//
// The turn only saves time and guards no data, so nothing here is a lock: a stage that shows no sign of life for a
// moment is passed over, and if it comes back it finds that it has to wait.
#pragma once

#include <chrono>
#include <cstdint>

namespace baton {

constexpr int64_t MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND;

inline int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Turns {
public:
    static constexpr int SLOTS = 64;

    Turns(const char* path, int slot, bool urgent);
    ~Turns();

    void enter(bool starts_step);
    bool keep();  // whether this stage has the turn and nobody has a better claim
    void wait();
    void leave();

private:
    struct Board;

    bool alive(int slot, int64_t time) const;
    bool ordinary_waits(int64_t time) const;
    int best(int64_t time) const;
    void pass(uint32_t holder, int64_t time);

    Board* board_;
    const int slot_;
    const bool urgent_;
    int64_t started_ = 0;  // when this call got the turn, or 0
    int64_t looked_ = 0;   // when it last read the board
    int64_t left_ = 0;     // when the last call ended, by the clock that times rests
    int64_t used_ = 0;     // time on the cores since the last rest
};

}  // namespace baton
