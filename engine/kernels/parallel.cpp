#include "engine/kernels/parallel.hpp"

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "gradsan/ops.hpp"

namespace gradsan {
namespace detail {
namespace {

constexpr double elements_per_chunk = 16384;
constexpr int64_t chunks_per_thread = 4;
constexpr int max_threads = 256;

int default_thread_count() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  if (const long count = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0; count > 0) {
    return static_cast<int>(std::min<long>(count, max_threads));
  }
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return std::min(CPU_COUNT(&allowed), max_threads);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, max_threads);
}

std::atomic<int>& thread_count() {
  static std::atomic<int> count{default_thread_count()};
  return count;
}

/// Waking a sleeping thread takes longer than the gap between two ops, so threads poll briefly first.
template <class Condition>
void poll_briefly(const Condition& condition) {
  for (int i = 0; i < 200 && !condition(); ++i) std::this_thread::yield();
}

struct Job {
  RangeTask task;
  const void* context;
  int64_t count, chunks;
  int open_seats;
  std::atomic<int64_t> next_chunk{0};
  std::atomic_flag failed;
  std::exception_ptr failure;

  int64_t boundary(int64_t chunk) const { return count / chunks * chunk + std::min(chunk, count % chunks); }

  void work() {
    try {
      for (int64_t i = next_chunk++; i < chunks; i = next_chunk++)
        task(context, boundary(i), boundary(i + 1));
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
};

/// The caller works too and waits only for workers that have joined, so a job ends even if none can start.
class Workers {
 public:
  /// False if another job is running.
  bool try_run(Job& job) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    post(job);
    job.work();
    withdraw();
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void post(Job& job) {
    const std::lock_guard lock(mutex_);
    try {
      for (; started_ < job.open_seats; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      job.open_seats = started_;
    }
    job_ = &job;
    ++posted_;
    wake_.notify_all();
  }

  void withdraw() {
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    lock.unlock();
    poll_briefly([this] { return working_ == 0; });
    lock.lock();
    done_.wait(lock, [this] { return working_ == 0; });
  }

  void serve() {
    thread_state.in_kernel = true;
    for (std::uint64_t seen = 0;;) {
      poll_briefly([&] { return posted_ != seen; });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return posted_ != seen; });
      seen = posted_;
      Job* job = job_;
      if (job == nullptr || job->open_seats == 0) continue;
      --job->open_seats;
      ++working_;
      lock.unlock();
      job->work();
      lock.lock();
      if (--working_ == 0) done_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, done_;
  Job* job_ = nullptr;
  int started_ = 0;
  std::atomic<int> working_{0};
  std::atomic<std::uint64_t> posted_{0};
  std::atomic<bool> busy_{false};
};

}  // namespace

void run_in_parallel(int64_t count, int64_t cost, RangeTask task, const void* context) {
  if (count <= 0) return;
  const double worthwhile = static_cast<double>(count) * static_cast<double>(cost) / elements_per_chunk;
  const int threads = count > 1 && worthwhile >= 2 ? get_num_threads() : 1;
  if (threads > 1) {
    static Workers& workers = *new Workers;  // Never destroyed: its threads outlive main.
    const int64_t most = std::min(count, threads * chunks_per_thread);
    Job job{task, context, count, static_cast<int64_t>(std::min<double>(worthwhile, most)), threads - 1};
    if (workers.try_run(job)) {
      if (job.failure) std::rethrow_exception(job.failure);
      return;
    }
  }
  task(context, 0, count);
}

}  // namespace detail

void set_num_threads(int count) {
  detail::require(count > 0, "set_num_threads: expected a positive count, got ", count);
  detail::thread_count() = std::min(count, detail::max_threads);
}

int get_num_threads() { return detail::thread_count().load(std::memory_order_relaxed); }

}  // namespace gradsan
