// A persistent thread pool that runs numbered tasks, with work stealing.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace tokenleap {

// Where a thread begins to read in a job, at one place or several at once.
struct alignas(128) FirstReads {
  uintptr_t places[4];
  int count = 0;
};

// Each thread starts on its own contiguous share of a job's tasks, which keeps its reads sequential, and then steals
// tasks from the other shares. The caller waits only for workers that have joined the job, so a worker that is asleep
// or descheduled before then delays nothing. A pool takes one caller at a time.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // The trace serves to model a machine with more cores. While it is set, the caller runs every task, and each job that
  // would have been shared leaves its tasks' seconds here.
  std::optional<std::vector<std::vector<float>>> trace;

  // Unless it is null, this has each thread's first reads in a later job. Threads prefetch them while they wait, for
  // the others to finish or for the next job, so that memory does not stand idle between two products.
  alignas(128) const FirstReads* upcoming = nullptr;

  // Of `count` tasks, this is the one that the thread starts with.
  int first_task(int count, int thread) const { return int(int64_t(count) * thread / std::min(count, threads())); }

  // Runs task(index, thread) for each index in [0, count). Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || threads() == 1) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    run_parallel(count, &task, [](const void* t, int i, int thread) { (*static_cast<const Task*>(t))(i, thread); });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // `gate_` packs three counters, so that a worker reads and joins a job in one atomic operation:
  //   bits 0-15   the workers that are in the current job
  //   bits 16-31  the number of shares of that job, or 0 once it accepts no more workers
  //   bits 32-63  the jobs started so far
  static constexpr uint64_t kShare = 1 << 16, kInside = kShare - 1, kJob = 1ull << 32;
  static int shares_at(uint64_t gate) { return int(gate % kJob / kShare); }

  void run_parallel(int count, const void* task, Call call);
  void work(int thread, int shares);
  void serve(int thread);
  void start();
  void stop();
  bool leave_parents_crew();

  // A forked child has a copy of this but none of its threads. There it must be neither used nor destroyed.
  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
    int forks;  // The process had come through this many forks when the threads started.
  };

  alignas(128) std::vector<Share> shares_;
  std::unique_ptr<Crew> crew_;
  alignas(128) std::atomic<uint64_t> gate_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace tokenleap
