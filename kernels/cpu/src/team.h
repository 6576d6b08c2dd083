// The threads of one kernel set. The caller works too, and never waits for a thread that holds no task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <type_traits>
#include <vector>

#include "scratch.h"
#include "turns.h"

namespace baton {

class Team {
public:
    // `turns` may be null, and outlives the team.
    Team(int threads, Turns* turns);
    ~Team();

    int size() const { return int(ranges_.size()); }
    float* scratch(size_t floats) { return scratch_.take(floats); }  // for the operation in progress

    // Runs body(0) to body(count - 1) in any order, and passes the thread's number to one that takes it. A body does
    // not throw.
    template <class Body> void run(std::ptrdiff_t count, const Body& body) {
        dispatch(count, [](const void* erased, std::ptrdiff_t task, [[maybe_unused]] int thread) {
            if constexpr (std::is_invocable_v<Body, std::ptrdiff_t>) (*static_cast<const Body*>(erased))(task);
            else (*static_cast<const Body*>(erased))(task, thread);
        }, &body);
    }

    // One call from Python. It has the team to itself, takes its turn on the cores at its first operation of more
    // than one task, and gives the turn up at its end.
    class Call {
    public:
        enum Kind { OPERATION, STEP, LOADING };
        Call(Team& team, Kind kind);
        ~Call();

    private:
        Team& team_;
        std::lock_guard<std::mutex> lock_;
        unsigned float_mode_;
    };

private:
    using Function = void (*)(const void*, std::ptrdiff_t task, int thread);

    // Unclaimed tasks, as first << 32 | end. The owner takes from the front, so its weights are one stream in memory
    // that can be prefetched; a thread with nothing left takes from the back of the others.
    struct alignas(128) Range { std::atomic<uint64_t> tasks{0}; };

    // A condition that is watched for a moment and then slept on.
    class Signal {
    public:
        template <class Ready> void wait(Ready ready, const std::atomic<bool>& spin);
        void notify();

    private:
        std::mutex mutex_;
        std::condition_variable changed_;
        std::atomic<int> sleepers_{0};
    };

    void dispatch(std::ptrdiff_t count, Function function, const void* body);
    void take_turn();
    void drain(int thread);
    void work(int thread);
    void stop();

    std::vector<Range> ranges_;
    std::vector<std::thread> workers_;
    Turns* turns_;
    Scratch scratch_;
    std::mutex calls_;
    Call::Kind kind_ = Call::OPERATION;
    bool in_turn_ = false;
    Signal posted_, finished_;

    alignas(128) std::atomic<uint64_t> round_{0};
    Function function_ = nullptr;
    const void* body_ = nullptr;
    std::atomic<bool> spin_{false}, paused_{false}, stopping_{false};
    alignas(128) std::atomic<std::ptrdiff_t> unfinished_{0};
};

}  // namespace baton
