// The threads that run a kernel's stages.
//
// A stage is a few tasks, which any thread may take, and it is over when they are done. So nothing ever waits for a
// thread that the system has put aside, unless it is in the middle of a task.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#include <atomic>
#include <new>

namespace {

// kernel.py fills these as rows of 64-bit numbers.
struct Piece {  // units `lo` to `hi` of a fusion, taken `block` at a time
  void (*fusion)(char* const* table, char* scratch, int64_t lo, int64_t hi);
  int64_t lo, hi, block;
};
struct Range {
  int64_t first, end;
};
struct Job {
  const Piece* pieces;
  const Range *tasks, *stages;  // of pieces, and of at most 64 tasks
  int64_t stage_count;
  char* const* table;
  int64_t scratch_bytes, threads;
};

// In nanoseconds. Waking a thread takes longer than most waits, so a thread that waits first spins, then spins but
// lets any other program have its core, and only then sleeps.
constexpr int64_t kYieldAfter = 10'000, kSleepAfter = 300'000;

struct Pool {
  alignas(64) std::atomic<uint64_t> untaken{0};  // a bit for each task of the present stage
  std::atomic<int> task_count{1}, unfinished{0}, threads{1};
  std::atomic<bool> running{false};
  const Job* job = nullptr;  // these two cannot change while a thread holds a task
  int64_t stage = 0;
  alignas(64) std::atomic<int> sleepers{0};
  std::atomic<bool> in_use{false}, out_of_memory{false};
  int started = 1;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
} pool;

// A forked child has none of the threads, so it starts afresh.
const int forks_handled = pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });

struct Scratch {
  char* memory = nullptr;
  int64_t bytes = 0;
  ~Scratch() { free(memory); }
};

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool run_task(const Job& job, int64_t task) {
  thread_local Scratch scratch;
  if (scratch.bytes < job.scratch_bytes) {
    free(scratch.memory);
    scratch.memory = static_cast<char*>(aligned_alloc(64, job.scratch_bytes));
    scratch.bytes = scratch.memory ? job.scratch_bytes : 0;
    if (!scratch.memory) return false;
  }
  for (int64_t index = job.tasks[task].first; index < job.tasks[task].end; ++index) {
    const Piece& piece = job.pieces[index];
    for (int64_t lo = piece.lo; lo < piece.hi; lo += piece.block) {
      piece.fusion(job.table, scratch.memory, lo, lo + piece.block < piece.hi ? lo + piece.block : piece.hi);
    }
  }
  return true;
}

void wake_sleepers() {
  if (pool.sleepers == 0) return;
  pthread_mutex_lock(&pool.mutex);
  pthread_mutex_unlock(&pool.mutex);
  pthread_cond_broadcast(&pool.changed);
}

// Runs the stages from `stage` on that have one task, and offers the tasks of the next to all threads.
void advance(int64_t stage) {
  const Job& job = *pool.job;
  for (; stage < job.stage_count && job.stages[stage].end - job.stages[stage].first == 1; ++stage) {
    if (!run_task(job, job.stages[stage].first)) pool.out_of_memory = true;
  }
  if (stage == job.stage_count) {
    pool.running = false;
  } else {
    const int count = job.stages[stage].end - job.stages[stage].first;
    pool.stage = stage, pool.task_count = count, pool.unfinished = count;
    pool.untaken = ~uint64_t(0) >> (64 - count);
  }
  wake_sleepers();
}

// A thread begins with the same share of every stage, whose memory its core has seen. Then it helps the others.
bool take_task(int thread) {
  const uint64_t untaken = pool.untaken;
  if (!untaken) return false;
  const int count = pool.task_count, threads = pool.threads;
  const int first = thread % threads * count / threads, end = (thread % threads + 1) * count / threads;
  const uint64_t own = end > first ? untaken & (~uint64_t(0) >> (64 - (end - first))) << first : 0;
  const int task = own ? __builtin_ctzll(own) : 63 - __builtin_clzll(untaken);
  if (pool.untaken.fetch_and(~(uint64_t(1) << task)) >> task & 1) {
    if (!run_task(*pool.job, pool.job->stages[pool.stage].first + task)) pool.out_of_memory = true;
    if (--pool.unfinished == 0) advance(pool.stage + 1);
  }
  return true;
}

template <class Condition>
void wait_until(Condition ready) {
  for (const int64_t began = now();;) {
    const int64_t waited = now() - began;
    if (waited > kSleepAfter) break;
    for (int turn = 0; turn < 32; ++turn, relax()) {
      if (ready()) return;
    }
    if (waited > kYieldAfter) sched_yield();
  }
  pthread_mutex_lock(&pool.mutex);
  for (++pool.sleepers; !ready();) pthread_cond_wait(&pool.changed, &pool.mutex);
  --pool.sleepers;
  pthread_mutex_unlock(&pool.mutex);
}

void* help(void* argument) {
  const int thread = reinterpret_cast<intptr_t>(argument);
  for (;;) {
    wait_until([&] { return pool.untaken && thread < pool.threads; });
    take_task(thread);
  }
}

// If the system refuses a thread, those that there are do its tasks. Signals are left to Python's own threads.
void start_threads(int threads) {
  if (pool.started >= threads) return;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t handle; pool.started < threads; ++pool.started) {
    if (!pthread_create(&handle, nullptr, help, reinterpret_cast<void*>(intptr_t(pool.started)))) pthread_detach(handle);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

// Returns false if a thread could not get its scratch memory.
extern "C" bool run_job(const Job* job) {
  if (job->threads == 1 || pool.in_use.exchange(true)) {  // another of Python's threads may have the pool
    for (int64_t task = job->stages[0].first; task < job->stages[job->stage_count - 1].end; ++task) {
      if (!run_task(*job, task)) return false;
    }
    return true;
  }
  start_threads(job->threads);
  pool.job = job, pool.threads = job->threads, pool.running = true;
  advance(0);
  while (pool.running) {
    if (!take_task(0)) wait_until([] { return pool.untaken || !pool.running; });
  }
  const bool done = !pool.out_of_memory.exchange(false);
  pool.in_use = false;
  return done;
}
