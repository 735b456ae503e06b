// NCCL. It moves no data, and logs each call with the calls that must finish before it can start.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "timeline.h"

namespace {

using std::to_string;

constexpr int SUCCESS = 0, NCCL_VERSION = 23007;
// Bytes in an element, by ncclDataType_t.
constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct UniqueId {
  char text[128];
};

struct Communicator : Sequence {
  int splits = 0;
  // By sender and receiver. Only those two ranks take part, so each pair counts its own calls.
  std::map<std::pair<int, int>, Sequence> pairs;
};

struct Call {
  const char* kind;
  Sequence* sequence;
  Stream stream;
  const void* input;
  size_t input_bytes;
  const void* output;
  size_t output_bytes;
};

std::atomic<long> ids_made;
thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;

void wait_until_all_set(std::atomic<long>* flags, int count, const std::string& name) {
  auto is_set = [](auto& flag) { return flag != 0; };
  wait_for_ranks([&] { return std::all_of(flags, flags + count, is_set); }, name + "\t0");
}

// As in NCCL, this blocks the host until every rank of the communicator has come.
Communicator* join(const std::string& name, int size, int rank) {
  auto* made = new Communicator{{name, size, rank, shared_numbers(name, size)}, 0, {}};
  log_line({"open", name, to_string(size), to_string(rank), python_location()});
  auto* has_come = shared_numbers(name + "-joined", size);
  has_come[rank] = 1;
  wait_until_all_set(has_come, size, name);
  return made;
}

Sequence* pair_of(Communicator* all, int sender, int receiver) {
  Lock lock(mutex());
  Sequence& pair = all->pairs[{sender, receiver}];
  if (!pair.launched) {
    auto name = all->name + ":" + to_string(sender) + ">" + to_string(receiver);
    pair = {name, 2, all->rank == receiver, shared_numbers(name, 2)};
  }
  return &pair;
}

// The calls of a group run as one kernel, so none of them waits for another.
void launch(const std::vector<Call>& calls) {
  if (calls.empty()) return;
  std::string location = python_location();
  {
    Lock lock(mutex());
    for (auto& call : calls) enqueue(call.stream);
    for (auto& call : calls) {
      std::string after;
      for (auto& [sequence, number] : clock_of(call.stream).calls)
        after += sequence->name + "#" + to_string(number) + " ";
      long number = ++call.sequence->launched[call.sequence->rank];
      log_line({"call", call.sequence->name, to_string(number), call.kind,
                to_string(std::max(call.input_bytes, call.output_bytes)), name_of(call.stream),
                after, location});
    }
    for (auto& [kind, sequence, stream, in, in_bytes, out, out_bytes] : calls)
      clock_of(stream).calls[sequence] = sequence->launched[sequence->rank];
  }
  for (auto& call : calls) {
    use_memory(call.stream, call.input, call.input_bytes, false, call.kind);
    use_memory(call.stream, call.output, call.output_bytes, true, call.kind);
  }
}

int add(const char* kind, Sequence* sequence, void* stream, int type, const void* input,
        size_t inputs, const void* output, size_t outputs) {
  size_t width = WIDTHS[type];
  Call call{kind, sequence, stream_of(stream), input, inputs * width, output, outputs * width};
  if (group_depth)
    grouped.push_back(call);
  else
    launch({call});
  return SUCCESS;
}

// NCCL lets the two buffers overlap only where the small one is this rank's part of the large one.
void check_in_place(const char* kind, const char* part, const char* full, size_t bytes,
                    Communicator* on) {
  bool overlaps = part + bytes > full && part < full + bytes * on->size;
  if (overlaps && part != full + bytes * on->rank)
    log_line({"race", kind + std::string(" works in place on another rank's part"),
              python_location()});
}

int close(Communicator* communicator) {
  if (communicator) log_line({"close", communicator->name});
  return SUCCESS;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return *version = NCCL_VERSION, SUCCESS; }
const char* ncclGetErrorString(int) { return "null error"; }
const char* ncclGetLastError(void*) { return ""; }

// Communicators.

int ncclGetUniqueId(UniqueId* id) {
  memset(id, 0, sizeof *id);
  snprintf(id->text, sizeof id->text, "%d-%ld", getpid(), ids_made++);
  return SUCCESS;
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  return *made = join(id.text, size, rank), SUCCESS;
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, size, id, rank);
}

// The ranks of one colour form a communicator, ordered by their keys. A negative colour joins none.
int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made, void*) {
  auto name = parent->name + "." + to_string(parent->splits++);
  auto* has_come = shared_numbers(name, 3 * parent->size);
  auto *colours = has_come + parent->size, *keys = colours + parent->size;
  int me = parent->rank, size = 0, rank = 0;
  colours[me] = colour, keys[me] = key, has_come[me] = 1;
  wait_until_all_set(has_come, parent->size, parent->name);
  for (int other = 0; other < parent->size; other++) {
    if (colours[other] != colour) continue;
    size++;
    rank += keys[other] < key || (keys[other] == key && other < me);
  }
  *made = colour < 0 ? nullptr : join(name + "." + to_string(colour), size, rank);
  return SUCCESS;
}

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS, SUCCESS; }
int ncclCommCount(Communicator* of, int* size) { return *size = of->size, SUCCESS; }
int ncclCommUserRank(Communicator* of, int* rank) { return *rank = of->rank, SUCCESS; }
int ncclCommAbort(Communicator* communicator) { return close(communicator); }
int ncclCommDestroy(Communicator* communicator) { return close(communicator); }

// Calls.

int ncclGroupStart() { return group_depth++, SUCCESS; }

int ncclGroupEnd() {
  if (--group_depth == 0) launch(std::vector<Call>(std::move(grouped)));
  return SUCCESS;
}

int ncclAllReduce(void* in, void* out, size_t count, int type, int, Communicator* on,
                  void* stream) {
  return add("all_reduce", on, stream, type, in, count, out, count);
}

int ncclReduce(void* in, void* out, size_t count, int type, int, int root, Communicator* on,
               void* stream) {
  return add("reduce", on, stream, type, in, count, out, root == on->rank ? count : 0);
}

int ncclBroadcast(void* in, void* out, size_t count, int type, int root, Communicator* on,
                  void* stream) {
  bool is_root = root == on->rank;
  return add("broadcast", on, stream, type, in, is_root ? count : 0, out,
             is_root && in == out ? 0 : count);
}

int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* on, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, on, stream);
}

int ncclAllGather(char* in, char* out, size_t count, int type, Communicator* on, void* stream) {
  check_in_place("all_gather", in, out, count * WIDTHS[type], on);
  return add("all_gather", on, stream, type, in, count, out, count * on->size);
}

int ncclReduceScatter(char* in, char* out, size_t count, int type, int, Communicator* on,
                      void* stream) {
  check_in_place("reduce_scatter", out, in, count * WIDTHS[type], on);
  return add("reduce_scatter", on, stream, type, in, count * on->size, out, count);
}

int ncclAlltoAll(void* in, void* out, size_t count, int type, Communicator* on, void* stream) {
  return add("all_to_all", on, stream, type, in, count * on->size, out, count * on->size);
}

// What a rank sends to itself is a local copy, and no call.

int ncclSend(void* in, size_t count, int type, int peer, Communicator* on, void* stream) {
  if (peer == on->rank) return SUCCESS;
  return add("send", pair_of(on, on->rank, peer), stream, type, in, count, nullptr, 0);
}

int ncclRecv(void* out, size_t count, int type, int peer, Communicator* on, void* stream) {
  if (peer == on->rank) return SUCCESS;
  return add("receive", pair_of(on, peer, on->rank), stream, type, nullptr, 0, out, count);
}

}
