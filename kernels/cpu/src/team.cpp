#include "team.h"

#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace baton {
namespace {

// A waiting thread spins, then offers its core to whoever else is runnable, then sleeps.
constexpr int64_t YIELD_AFTER = 10 * MICROSECOND, SLEEP_AFTER = 250 * MICROSECOND;

#ifdef __x86_64__
// Every thread must round alike, whatever its creator had set. Subnormals are flushed because they are slow.
constexpr unsigned KERNEL_FLOAT_MODE = 0x9fc0;
unsigned swap_float_mode(unsigned mode) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(mode);
    return before;
}
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr unsigned KERNEL_FLOAT_MODE = 0;
unsigned swap_float_mode(unsigned mode) {
    uint64_t before;
    asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(uint64_t(mode)));
    return unsigned(before);
}
void relax() { asm volatile("yield"); }
#else
constexpr unsigned KERNEL_FLOAT_MODE = 0;
unsigned swap_float_mode(unsigned mode) { return mode; }
void relax() {}
#endif

}  // namespace

template <class Ready> void Team::Signal::wait(Ready ready, const std::atomic<bool>& spin) {
    for (int64_t start = now(), waited = 0; waited < SLEEP_AFTER && spin; waited = now() - start) {
        if (ready()) return;
        if (waited < YIELD_AFTER) relax();
        else std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
}

void Team::Signal::notify() {
    if (!sleepers_) return;
    { std::lock_guard<std::mutex> lock(mutex_); }  // a sleeper that has counted itself is now inside its wait
    changed_.notify_all();
}

Team::Team(int threads, Turns* turns) : ranges_(threads), turns_(turns) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Team::work, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Team::~Team() { stop(); }

void Team::stop() {
    stopping_ = true;
    ++round_;
    posted_.notify();
    for (std::thread& worker : workers_) worker.join();
}

Team::Call::Call(Team& team, Kind kind)
    : team_(team), lock_(team.calls_), float_mode_(swap_float_mode(KERNEL_FLOAT_MODE)) {
    team.kind_ = kind;
}

Team::Call::~Call() {
    if (team_.in_turn_) {
        team_.spin_ = team_.in_turn_ = false;
        team_.turns_->leave();
    }
    swap_float_mode(float_mode_);
}

void Team::dispatch(std::ptrdiff_t count, Function function, const void* body) {
    if (count <= 1) {
        if (count == 1) function(body, 0, 0);
        return;
    }
    if (count > INT32_MAX) throw std::invalid_argument("The operation is too large.");
    if (turns_ && kind_ != Call::LOADING) {
        if (!in_turn_) turns_->enter(kind_ == Call::STEP);
        in_turn_ = true;
        if (!turns_->keep()) take_turn();
    }
    function_ = function;
    body_ = body;
    unfinished_ = count;
    spin_ = true;
    const uint64_t threads = ranges_.size();
    for (uint64_t thread = 0; thread < threads; ++thread)
        ranges_[thread].tasks = (count * thread / threads) << 32 | (count * (thread + 1) / threads);
    ++round_;
    posted_.notify();
    drain(0);
    finished_.wait([this] { return unfinished_ == 0; }, spin_);
}

// The workers finish the tasks that they hold, and sleep until the turn is back.
void Team::take_turn() {
    paused_ = true;
    spin_ = false;
    turns_->wait();
    paused_ = false;
    spin_ = true;
    ++round_;
    posted_.notify();
}

// A late thread may claim from a newer round than the one that woke it. That is safe because it reads the function
// only while it holds a task, and no round ends before its tasks are counted.
void Team::drain(int thread) {
    std::ptrdiff_t done = 0;
    for (int step = 0; step < size(); ++step) {
        std::atomic<uint64_t>& range = ranges_[(thread + step) % size()].tasks;
        for (uint64_t tasks = range; tasks >> 32 < uint32_t(tasks) && !paused_; tasks = range) {
            if (!range.compare_exchange_weak(tasks, step ? tasks - 1 : tasks + (uint64_t(1) << 32))) continue;
            function_(body_, step ? uint32_t(tasks) - 1 : tasks >> 32, thread);
            ++done;
            if (thread == 0 && in_turn_ && !turns_->keep()) take_turn();
        }
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
}

void Team::work(int thread) {
    swap_float_mode(KERNEL_FLOAT_MODE);
    for (uint64_t seen = 0;;) {
        posted_.wait([&] { return round_ != seen; }, spin_);
        seen = round_;
        if (stopping_) return;
        drain(thread);
    }
}

}  // namespace baton
