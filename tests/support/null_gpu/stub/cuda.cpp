// The CUDA runtime, driver and cuBLAS, as far as torch needs an answer from them.
// build.py makes every other function that torch imports return success.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <cstring>

#include "timeline.h"

namespace {

constexpr int CUDA_VERSION = 13000, MULTIPROCESSORS = 132;
// Ten times an H100's, so that a job which would not fit shows its peak and does not raise.
constexpr size_t DEVICE_BYTES = 800ul << 30;
// A longer copy to the host is taken for weights or state, which nobody looks at.
constexpr size_t MOST_BYTES_ZEROED = 1 << 20;

struct Event {
  Clock clock;
  long step = 0;
  bool was_seen_finished = false;
};

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

std::atomic<long> current_step, streams_made;
std::atomic<unsigned> devices_with_context;
thread_local int last_error = cudaSuccess;
thread_local Launch next_launch;

// From the start of each pinned allocation to its end.
std::map<const void*, const void*>& pinned() {
  static auto& ranges = *new std::map<const void*, const void*>;
  return ranges;
}

bool is_pinned(const void* address) {
  Lock lock(mutex());
  auto after = pinned().upper_bound(address);
  return after != pinned().begin() && address < std::prev(after)->second;
}

void make_context() { devices_with_context |= 1u << current_device(); }

// Addresses only: a page costs nothing until it is written, and no kernel writes. They are never
// given back, so a new allocation has no history.
int reserve(void** start, size_t bytes) {
  make_context();
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *start = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *start == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

Clock work_on(void* stream) {
  Lock lock(mutex());
  return clock_of(stream_of(stream));
}

std::string here(const char* call) { return call + ("\t" + python_location()); }

int succeed() { return cudaSuccess; }

}  // namespace

extern "C" {

// For rank.py.

void null_begin_step() { current_step++; }

void null_use_on_host(const void* start, size_t bytes, bool writes, const char* what) {
  if (is_pinned(start)) use_memory_on_host(start, bytes, writes, what);
}

// Devices: eight H100s.

int cudaGetDeviceCount(int* count) { return *count = DEVICES, cudaSuccess; }
int cudaGetDevice(int* device) { return *device = current_device(), cudaSuccess; }
int cudaSetDevice(int device) { return current_device() = device, make_context(), cudaSuccess; }
int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
int cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }

int cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, "null H100");
  device->major = 9;
  device->totalGlobalMem = DEVICE_BYTES;
  device->warpSize = 32;
  device->multiProcessorCount = MULTIPROCESSORS;
  device->maxThreadsPerBlock = 1024;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->sharedMemPerBlock = 49152;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = 232448;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = 2147483647;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = device.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = device.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = device.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = device.warpSize; break;
    case cudaDevAttrMaxGridDimX: *value = device.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = device.sharedMemPerBlock; break;
    default: *value = 1024;  // the others are limits, which callers may divide by
  }
  return cudaSuccess;
}

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(int error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "null error";
}

const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Memory.

int cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = DEVICE_BYTES, cudaSuccess;
}

int cudaMalloc(void** start, size_t bytes) { return reserve(start, bytes); }

int cudaFree(void* start) {
  // With no location: the allocator holds its lock, and must not wait for the GIL.
  if (start) wait_on_host(whole_device(), "cudaFree\t");
  return cudaSuccess;
}

int cudaHostRegister(void* start, size_t bytes, unsigned) {
  Lock lock(mutex());
  pinned()[start] = static_cast<char*>(start) + bytes;
  return cudaSuccess;
}

int cudaHostUnregister(void* start) {
  Lock lock(mutex());
  pinned().erase(start);
  return cudaSuccess;
}

int cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  int error = reserve(start, bytes);
  return error ? error : cudaHostRegister(*start, bytes, flags);
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  memset(attributes, 0, sizeof *attributes);
  attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  attributes->device = current_device();
  return cudaSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, void* handle) {
  // The driver stages pageable memory before it returns, so no stream uses that later.
  bool from_pageable = kind == cudaMemcpyHostToDevice && !is_pinned(from);
  bool to_pageable = kind == cudaMemcpyDeviceToHost && !is_pinned(to);
  Stream stream = stream_of(handle);
  enqueue(stream);
  if (!from_pageable) use_memory(stream, from, bytes, false, "a copy");
  if (!to_pageable) use_memory(stream, to, bytes, true, "a copy");
  if (kind == cudaMemcpyDeviceToHost && bytes <= MOST_BYTES_ZEROED) memset(to, 0, bytes);
  if (to_pageable) wait_on_host(work_on(handle), here("a copy to pageable memory"));
  return cudaSuccess;
}

int cudaMemsetAsync(void* start, int, size_t bytes, void* handle) {
  enqueue(stream_of(handle));
  use_memory(stream_of(handle), start, bytes, true, "a memset");
  return cudaSuccess;
}

// Streams and events.

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

int cudaStreamCreateWithPriority(Stream* stream, unsigned, int) {
  make_context();
  // Above the devices' numbers, and even, since torch keeps a flag in a handle's lowest bit.
  *stream = 100 + 2 * streams_made++;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void*, int* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* stream, int* status, ...) {
  return cudaStreamIsCapturing(stream, status);
}

int cudaEventCreate(Event** event) { return make_context(), *event = new Event, cudaSuccess; }
int cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }
int cudaEventDestroy(Event* event) { return delete event, cudaSuccess; }

int cudaEventRecord(Event* event, void* stream) {
  Lock lock(mutex());
  *event = {work_on(stream), current_step, false};
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  Lock lock(mutex());
  clock_of(stream_of(stream)).join(event->clock);
  return cudaSuccess;
}

int cudaEventQuery(Event* event) {
  Lock lock(mutex());
  event->was_seen_finished = has_finished(event->clock);
  return event->was_seen_finished ? cudaSuccess : cudaErrorNotReady;
}

int cudaStreamQuery(void* stream) {
  return has_finished(work_on(stream)) ? cudaSuccess : cudaErrorNotReady;
}

int cudaEventSynchronize(Event* event) {
  Event recorded = (Lock(mutex()), *event);
  // Code that asks first has chosen not to wait, so what it queues next does not depend on this.
  if (recorded.was_seen_finished) return cudaSuccess;
  // To wait for an earlier step leaves this step's work queued, so the device does not idle.
  wait_on_host(recorded.clock, recorded.step == current_step ? here("cudaEventSynchronize") : "");
  return cudaSuccess;
}

int cudaStreamSynchronize(void* stream) {
  return wait_on_host(work_on(stream), here("cudaStreamSynchronize")), cudaSuccess;
}

int cudaDeviceSynchronize() {
  return wait_on_host(whole_device(), here("cudaDeviceSynchronize")), cudaSuccess;
}

// Kernels. Their arguments are opaque, so rank.py says which memory they use.

int cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, sizeof *attributes);
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, ...) {
  return *blocks = 2, cudaSuccess;
}

int cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, void* stream) {
  enqueue(stream_of(stream));
  // CUDA refuses these. An empty shard is the likely way to get one.
  unsigned threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || !threads || threads > 1024)
    return last_error = cudaErrorInvalidConfiguration;
  return cudaSuccess;
}

// nvcc turns `kernel<<<...>>>()` into these four.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  return next_launch = {grid, block, shared_bytes, stream}, cudaSuccess;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = next_launch.grid, *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes, *stream = next_launch.stream;
  return cudaSuccess;
}

int __cudaGetKernel(void** kernel, void* function) { return *kernel = function, cudaSuccess; }

int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                       void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// The driver.

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = devices_with_context >> device & 1, cudaSuccess;
}

int cuCtxGetCurrent(void** context) { return *context = &devices_with_context, cudaSuccess; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 0, cudaSuccess; }

// cuBLAS. torch keeps a workspace for each handle, so the handles must differ.

int cublasCreate_v2(void** handle) { return *handle = new char, cudaSuccess; }
int cublasLtCreate(void** handle) { return *handle = new char, cudaSuccess; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms) {
  return *algorithms = 1, cudaSuccess;
}

}
