#include "timeline.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Use {
  long tick;
  std::string what;
};

// A range of addresses with one history: its last write, and each stream's last read since.
struct Span {
  const char* end;
  std::map<Stream, Use> writes, reads;
};

// Never destroyed, since torch's threads and destructors call in until the process ends.
struct State {
  std::recursive_mutex mutex;
  std::map<Stream, Clock> clocks;
  // All that any thread has waited for, and the part that the script's threads have.
  Clock finished, awaited_by_script;
  // By address and not by tensor, so that memory which the allocator reuses too early shows too.
  std::map<const char*, Span> spans;

  std::string folder;
  int rank = 0, ranks = 1;
  bool finds_races = false;
  std::atomic<long> host_waits{0};
  FILE* log = nullptr;
  void (*locate)(char*, size_t) = nullptr;
  // For each rank, whether its script is blocked in a host wait.
  std::atomic<long>* is_blocked = nullptr;
};

State& state() {
  static State& only = *new State;
  return only;
}

long lookup(const std::map<Stream, long>& ticks, Stream stream) {
  auto found = ticks.find(stream);
  return found == ticks.end() ? 0 : found->second;
}

// The main thread and autograd's take turns, so they are one line of control.
bool is_script_thread() {
  static thread_local bool answer = [] {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return syscall(SYS_gettid) == getpid() || strncmp(name, "pt_autograd", 11) == 0;
  }();
  return answer;
}

// Whatever a thread queues comes after all that it has waited for.
Clock& awaited_by_this_thread() {
  static thread_local Clock& own = *new Clock;
  return is_script_thread() ? state().awaited_by_script : own;
}

// Describes a call in `work` that some rank has not launched. Empty if there is none.
std::string missing_call(const Clock& work) {
  for (auto& [sequence, number] : work.calls)
    for (int rank = 0; rank < sequence->size; rank++)
      if (sequence->launched[rank] < number)
        return sequence->name + "\t" + std::to_string(number);
  return "";
}

bool are_all_ranks_blocked() {
  auto* flags = state().is_blocked;
  return std::all_of(flags, flags + state().ranks, [](auto& flag) { return flag != 0; });
}

void split_span_at(const char* address) {
  auto& spans = state().spans;
  auto after = spans.lower_bound(address);
  if (after == spans.begin()) return;
  Span& before = std::prev(after)->second;
  if (before.end <= address) return;
  spans[address] = before;
  before.end = address;
}

// Spans that cover exactly this range.
std::vector<Span*> spans_of(const void* start, size_t bytes) {
  auto& spans = state().spans;
  const char *at = static_cast<const char*>(start), *end = at + bytes;
  split_span_at(at);
  split_span_at(end);
  std::vector<Span*> found;
  for (; at < end; at = found.back()->end) {
    auto next = spans.lower_bound(at);
    if (next == spans.end() || next->first > at) {
      const char* gap_end = next == spans.end() ? end : std::min(end, next->first);
      next = spans.emplace(at, Span{gap_end, {}, {}}).first;
    }
    found.push_back(&next->second);
  }
  return found;
}

// Describes an earlier use that conflicts with this one and may not have finished, if any does.
std::string conflict(const std::vector<Span*>& spans, const Clock& awaited, bool writes) {
  for (Span* span : spans)
    for (auto* uses : {&span->writes, &span->reads}) {
      if (uses == &span->reads && !writes) continue;
      for (auto& [stream, use] : *uses)
        if (use.tick > lookup(awaited.ticks, stream) &&
            use.tick > lookup(state().finished.ticks, stream))
          return use.what + (uses == &span->reads ? " reads" : " writes") + " it on " + name_of(stream);
    }
  return "";
}

void log_race(const std::string& what, bool writes, const std::string& place,
              const std::string& earlier) {
  if (earlier.empty()) return;
  auto action = what + (writes ? " writes" : " reads") + " memory on " + place;
  log_line({"race", action + " while " + earlier, python_location()});
}

}  // namespace

void Clock::join(const Clock& other) {
  for (auto& [stream, tick] : other.ticks) ticks[stream] = std::max(ticks[stream], tick);
  for (auto& [sequence, number] : other.calls) calls[sequence] = std::max(calls[sequence], number);
}

bool Clock::covers(const Clock& other) const {
  return std::all_of(other.ticks.begin(), other.ticks.end(),
                     [&](auto& entry) { return entry.second <= lookup(ticks, entry.first); });
}

std::recursive_mutex& mutex() { return state().mutex; }

int& current_device() {
  static thread_local int device = 0;
  return device;
}

Stream stream_of(void* handle) { return handle ? Stream(handle) : current_device(); }

std::string name_of(Stream stream) {
  return stream < DEVICES ? "the default stream" : "stream " + std::to_string(stream);
}

Clock& clock_of(Stream stream) { return state().clocks[stream]; }

Clock whole_device() {
  Lock lock(mutex());
  Clock all;
  for (auto& [stream, clock] : state().clocks) all.join(clock);
  return all;
}

void enqueue(Stream stream) {
  Lock lock(mutex());
  Clock& clock = clock_of(stream);
  clock.join(awaited_by_this_thread());
  clock.ticks[stream]++;
}

void use_memory(Stream stream, const void* start, size_t bytes, bool writes,
                const std::string& what) {
  if (!state().finds_races) return;
  std::string earlier;
  {
    Lock lock(mutex());
    auto spans = spans_of(start, bytes);
    earlier = conflict(spans, clock_of(stream), writes);
    for (Span* span : spans) {
      if (writes) span->writes.clear(), span->reads.clear();
      (writes ? span->writes : span->reads)[stream] = {clock_of(stream).ticks[stream], what};
    }
  }
  log_race(what, writes, name_of(stream), earlier);
}

void use_memory_on_host(const void* start, size_t bytes, bool writes, const std::string& what) {
  std::string earlier;
  {
    Lock lock(mutex());
    earlier = conflict(spans_of(start, bytes), Clock(), writes);
  }
  log_race(what, writes, "the host", earlier);
}

void wait_for_ranks(const std::function<bool()>& is_done, const std::string& what) {
  if (is_done()) return;
  log_line({"blocked", what});
  while (!is_done()) usleep(500);
  log_line({"resumed", what});
}

void wait_on_host(const Clock& work, const std::string& what) {
  State& s = state();
  bool is_new;
  {
    Lock lock(mutex());
    is_new = !awaited_by_this_thread().covers(work);
  }
  // A blocking copy both copies and synchronises, which is one wait.
  if (!is_new) return;
  if (!what.empty()) s.host_waits++, log_line({"wait", what});

  // The host really blocks until every rank has launched the collectives in `work`. So a rank that
  // first awaits a message from this host hangs, as it would on a cluster. If all ranks are blocked
  // here they go on: their next calls close a cycle, and that says more than a timeout.
  bool is_script = s.is_blocked && is_script_thread();
  for (std::string missing; !(missing = missing_call(work)).empty();) {
    bool gives_up = false;
    if (is_script) s.is_blocked[s.rank] = 1;
    wait_for_ranks(
        [&] {
          gives_up = is_script && are_all_ranks_blocked();
          return gives_up || missing_call(work) != missing;
        },
        missing);
    if (is_script) s.is_blocked[s.rank] = 0;
    if (gives_up) break;
  }
  Lock lock(mutex());
  awaited_by_this_thread().join(work);
  s.finished.join(work);
}

bool has_finished(const Clock& work) {
  Lock lock(mutex());
  // For races, the worst case: nothing has finished until the host has waited for it.
  if (state().finds_races) return state().finished.covers(work);
  return missing_call(work).empty();
}

std::atomic<long>* shared_numbers(const std::string& name, size_t count) {
  std::string path = state().folder + "/shared-" + name;
  size_t bytes = count * sizeof(std::atomic<long>);
  int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  void* memory = MAP_FAILED;
  if (file >= 0 && ftruncate(file, bytes) == 0)
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) perror(path.c_str()), abort();
  close(file);
  return static_cast<std::atomic<long>*>(memory);
}

void log_line(const std::vector<std::string>& fields) {
  Lock lock(mutex());
  if (!state().log) return;
  for (auto& field : fields)
    fprintf(state().log, "%s%c", field.c_str(), &field == &fields.back() ? '\n' : '\t');
  fflush(state().log);  // ranks are killed, and never exit
}

std::string python_location() {
  char text[1024] = "";
  if (state().locate) state().locate(text, sizeof text);
  return text;
}

// For rank.py.
extern "C" {

void null_start(const char* folder, int rank, int ranks, bool finds_races,
                void (*locate)(char*, size_t)) {
  State& s = state();
  s.folder = folder, s.rank = rank, s.ranks = ranks;
  s.finds_races = finds_races, s.locate = locate;
  s.is_blocked = shared_numbers("blocked", ranks);
  s.log = fopen((s.folder + "/log-" + std::to_string(rank)).c_str(), "w");
}

long null_host_waits() { return state().host_waits; }

void null_log(const char* kind, const char* text) { log_line({kind, text}); }

void null_use_memory(Stream stream, const void* start, size_t bytes, bool writes,
                     const char* what) {
  enqueue(stream);
  use_memory(stream, start, bytes, writes, what);
}

}
