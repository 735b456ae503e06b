// What must finish before what, on a device that runs nothing.
//
// Each stream has a vector clock: for every stream and every communicator, how much of its work
// this stream has waited for. Races and deadlocks are read from the clocks. So a finding holds for
// any speed of kernels and links, and a run need not hit an unlucky timing to show it.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// A device's default stream has the device's number. Any other has its handle.
using Stream = long;
constexpr int DEVICES = 8;

// Calls that some ranks make together and in one order: a communicator's collectives, or the
// messages from one of its ranks to another.
struct Sequence {
  std::string name;  // the same on all its ranks
  int size, rank;
  std::atomic<long>* launched;  // each rank's count of calls, in memory that the ranks share
};

struct Clock {
  std::map<Stream, long> ticks;
  std::map<Sequence*, long> calls;

  void join(const Clock& other);
  bool covers(const Clock& other) const;
};

// One lock guards all the state. It is never held while blocking, or while calling Python.
using Lock = std::lock_guard<std::recursive_mutex>;
std::recursive_mutex& mutex();

int& current_device();
Stream stream_of(void* handle);
std::string name_of(Stream stream);
Clock& clock_of(Stream stream);
Clock whole_device();

// Queues one piece of work on the stream.
void enqueue(Stream stream);
// Says that the stream's latest work uses this memory, and logs a race if that is one.
void use_memory(Stream stream, const void* start, size_t bytes, bool writes,
                const std::string& what);
// The same for the host, whose use is over before it queues anything more.
void use_memory_on_host(const void* start, size_t bytes, bool writes, const std::string& what);

// Makes the host wait for `work`, and logs a host wait as `what` unless that is empty.
void wait_on_host(const Clock& work, const std::string& what);
// What a query of an event or a stream answers.
bool has_finished(const Clock& work);
// Blocks until other ranks have made `is_done` true. `what` explains a job that hangs here.
void wait_for_ranks(const std::function<bool()>& is_done, const std::string& what);

// `count` numbers that start at zero, shared by the ranks that ask for this name.
std::atomic<long>* shared_numbers(const std::string& name, size_t count);
// Appends a line to this rank's log, which report.py reads.
void log_line(const std::vector<std::string>& fields);
// The Python frames of this thread. It takes the GIL, so hold no lock.
std::string python_location();
