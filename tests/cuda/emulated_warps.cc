// Runs a block's threads, warp by warp. Each lane has a stack of its own, so it can wait at a
// shuffle while the others catch up.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "cuda/device.h"

namespace jk::cuda {
namespace {

constexpr size_t kStackBytes = 1 << 19;

[[noreturn]] void Fail(const char* problem) {
  std::fprintf(stderr, "emulator: %s\n", problem);
  std::abort();
}

// swapcontext would make a system call each time. ASan must not take these for exceptions, nor the
// optimizer conclude from their bodies what a call leaves unchanged.
using Saved = void* [5];

[[gnu::noipa, gnu::no_sanitize_address]] void Jump(Saved to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] void Switch(Saved from, Saved to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

[[gnu::noipa, gnu::no_sanitize_address]] void Start(Saved from, const ucontext_t& to) {
  if (!__builtin_setjmp(from)) setcontext(&to);
}

class Warp {
 public:
  static Warp& OfThisThread() {
    static thread_local Warp warp;
    return warp;
  }

  void Run(int first_thread, const ThreadWork& work) {
    if (work_) Fail("only some threads would reach a barrier");
    work_ = &work, first_thread_ = first_thread;
    for (uint32_t ready = UINT32_MAX; ready; ready = Exchange()) {
      for (int i = 0; i < kWarpSize; ++i) {
        current_ = IsReversed() ? kWarpSize - 1 - i : i;
        if (ready >> current_ & 1) Resume(lanes_[current_]);
      }
    }
    work_ = nullptr;
  }

  int current() const { return current_; }

  uint64_t Shuffle(uint32_t mask, uint64_t given, int source) {
    if (!(mask >> current_ & 1) || !(mask >> source & 1)) Fail("a shuffle leaves its mask");
    Lane& lane = lanes_[current_];
    lane.mask = mask, lane.given = given, lane.source = source, waiting_ |= 1u << current_;
    Switch(lane.saved, scheduler_);
    return lane.taken;
  }

 private:
  struct Lane {
    std::unique_ptr<char[]> stack;
    Saved saved;
    uint32_t mask;
    int source;
    uint64_t given, taken;
  };

  static void RunLane() {
    for (Warp& warp = OfThisThread();; Switch(warp.lanes_[warp.current_].saved, warp.scheduler_)) {
      (*warp.work_)(warp.first_thread_ + warp.current_);
    }
  }

  void Resume(Lane& lane) {
    if (lane.stack) return Switch(scheduler_, lane.saved);
    lane.stack.reset(new char[kStackBytes]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = lane.stack.get();
    context.uc_stack.ss_size = kStackBytes - 1088 * current_;  // Their tops share no cache set.
    makecontext(&context, RunLane, 0);
    Start(scheduler_, context);
  }

  // Completes the shuffles at which all lanes of the mask have arrived, and returns those lanes.
  uint32_t Exchange() {
    uint32_t done = 0;
    for (uint32_t unseen = waiting_; unseen;) {
      const uint32_t mask = lanes_[__builtin_ctz(unseen)].mask;
      uint32_t arrived = 0;
      for (uint32_t left = mask & waiting_; left; left &= left - 1) {
        Lane& lane = lanes_[__builtin_ctz(left)];
        if (lane.mask == mask) lane.taken = lanes_[lane.source].given, arrived |= left & -left;
      }
      unseen &= ~arrived, done |= arrived == mask ? mask : 0;
    }
    if (waiting_ && !done) Fail("only some lanes reach a shuffle");
    waiting_ &= ~done;
    return done;
  }

  Lane lanes_[kWarpSize] = {};
  Saved scheduler_;
  const ThreadWork* work_ = nullptr;
  uint32_t waiting_ = 0;
  int first_thread_ = 0, current_ = 0;
};

}  // namespace

void EachThread(const ThreadWork& work) {
  for (int first = 0; first < kThreads; first += kWarpSize) {
    Warp::OfThisThread().Run(IsReversed() ? kThreads - kWarpSize - first : first, work);
  }
}

int LaneInWarp() { return Warp::OfThisThread().current(); }

uint64_t ShuffleBits(uint32_t mask, uint64_t bits, int lane) {
  return Warp::OfThisThread().Shuffle(mask, bits, lane);
}

}  // namespace jk::cuda
