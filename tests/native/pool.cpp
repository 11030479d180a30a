// Drives the pool for ThreadSanitizer. Tasks share plain memory with the caller and with the next job's tasks, so a
// missing barrier is a reported race.
#include "pool.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>

namespace {

bool each_task_runs_once(int threads, int jobs) {
  tokenleap::Pool pool(threads);
  std::vector<int> before(200), after(200), by_thread(threads);
  int tasks = 0;
  for (int job = 0; job < jobs; ++job) {
    const int count = job * 7 % 200;
    std::fill(after.begin(), after.end(), 0);
    pool.run(count, [&](int index, int thread) {
      after[index] += before[199 - index] + 1;
      ++by_thread[thread];
      if (index % 64 == 1) std::this_thread::yield();  // lets workers in, even on one core
    });
    for (int i = 0; i < 200; ++i) {
      if (after[i] != (i < count ? before[199 - i] + 1 : 0)) return false;
    }
    before.swap(after);
    tasks += count;
    if (job % 100 == 99) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // the workers fall asleep
  }
  std::printf("%d threads: workers ran %d of %d tasks\n", threads, tasks - by_thread[0], tasks);
  return std::accumulate(by_thread.begin(), by_thread.end(), 0) == tasks && (threads == 1 || by_thread[0] < tasks);
}

}  // namespace

int main() {
  for (int threads : {1, 2, 3, 8, 64}) {
    tokenleap::Pool{threads};  // stopped before its workers have started
    if (!each_task_runs_once(threads, 500)) return std::printf("%d threads: wrong\n", threads), 1;
  }
}
