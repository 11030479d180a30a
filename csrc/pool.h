// A persistent pool that shares out numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenleap {

// A job ends when its tasks are done, not when every thread has turned up, so a worker that is asleep or has lost its
// core delays nobody. Each thread starts on its own contiguous share, which keeps its reads in one stream, and then
// helps with the others'. One caller at a time.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Runs task(index, thread) for each index in [0, count). Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || workers_.empty()) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    share_out(count, &task, [](const void* t, int i, int thread) { (*static_cast<const Task*>(t))(i, thread); });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // From its low bits up, the gate counts the workers inside, the threads that the open job has shares for (0 once it
  // has closed), and the jobs so far.
  static constexpr uint64_t kShare = 1 << 16, kInside = kShare - 1, kJob = 1ull << 32;
  static int shares_at(uint64_t gate) { return int(gate % kJob / kShare); }

  void share_out(int count, const void* task, Call call);
  void work(int thread, int shares);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> gate_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace tokenleap
