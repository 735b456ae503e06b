// The native half of simulated_device.py: a device whose memory is host memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {
using at::Tensor, c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream;
using Tensors = std::vector<Tensor>;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2, STREAMS = 33;  // as on CUDA: the default stream and a pool of 32

// Position i of a stream's clock is how much of stream i's work it has waited for.
using Clock = std::array<int64_t, DEVICES * STREAMS>;
struct Write { const char* end; int stream; int64_t tick; };
struct Event { Clock clock; int64_t step; };
std::atomic<int64_t> host_waits, races, step, streams_made;
std::atomic<bool> has_float64{true};
Clock clocks[DEVICES * STREAMS], host_clock;
// Leaked, because tensors can outlive static destructors.
auto& mutex = *new std::recursive_mutex;
auto& writes = *new std::map<const char*, Write>;  // by address: slices of a buffer are distinct
auto& pinned = *new std::map<const void*, const void*>;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[DEVICES] = {};

int slot(Stream s) { return s.device_index() * STREAMS + s.id(); }
Device resolve(Device d) {
  TORCH_CHECK(d.index() < DEVICES, "invalid device ordinal ", d);
  return d.has_index() ? d : Device(SIM, current_device);
}
Stream stream_of(Device d) {
  return Stream(Stream::UNSAFE, resolve(d), current_streams[resolve(d).index()]);
}
void join(Clock& into, const Clock& from) {
  Lock lock(mutex);
  for (size_t i = 0; i < into.size(); i++) into[i] = std::max(into[i], from[i]);
}
void wait_for(Stream s) { host_waits++, join(host_clock, clocks[slot(s)]); }

// Splits the records at both ends, so that the returned ones lie wholly inside.
auto writes_within(const char* begin, const char* end) {
  for (auto at : {begin, end}) {
    auto it = writes.lower_bound(at);
    if (it == writes.begin() || (--it)->second.end <= at) continue;
    writes[at] = it->second;
    it->second.end = at;
  }
  return std::pair(writes.lower_bound(begin), writes.lower_bound(end));
}

// Records that `stream` uses a tensor; true if it has not waited for the last write.
bool touch(const Tensor& t, Stream stream, bool is_write) {
  if (!t.numel() || !t.is_non_overlapping_and_dense()) return false;
  Lock lock(mutex);
  auto begin = static_cast<const char*>(t.const_data_ptr()), end = begin + t.nbytes();
  auto [first, last] = writes_within(begin, end);
  int me = slot(stream);
  bool raced = std::any_of(first, last, [&](auto& record) {
    auto& w = record.second;
    return w.tick > std::max(clocks[me][w.stream], host_clock[w.stream]);
  });
  if (is_write) writes.erase(first, last), writes[begin] = {end, me, ++clocks[me][me]};
  return raced;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {SIM, current_device}; }
  void setDevice(Device d) const override { current_device = resolve(d).index(); }
  void uncheckedSetDevice(Device d) const noexcept override { setDevice(d); }
  Device exchangeDevice(Device d) const override {
    return {SIM, std::exchange(current_device, resolve(d).index())};
  }
  Stream getStream(Device d) const override { return stream_of(d); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, resolve(d)); }
  Stream getNewStream(Device d, int = 0) const override {
    return Stream(Stream::UNSAFE, resolve(d), 1 + streams_made++ % (STREAMS - 1));
  }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d); }
  Stream exchangeStream(Stream s) const override {
    auto old = std::exchange(current_streams[s.device_index()], s.id());
    return Stream(Stream::UNSAFE, s.device(), old);
  }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    delete static_cast<Event*>(std::exchange(*event, new Event{clocks[slot(s)], step}));
  }
  void destroyEvent(void* e, DeviceIndex) const noexcept override { delete static_cast<Event*>(e); }
  void block(void* e, const Stream& s) const override {
    if (e) join(clocks[slot(s)], static_cast<Event*>(e)->clock);
  }
  bool queryEvent(void* e) const override {
    if (e && static_cast<Event*>(e)->step == step) return false;
    if (e) join(host_clock, static_cast<Event*>(e)->clock);
    return true;
  }
  void synchronizeEvent(void* e) const override {
    if (!queryEvent(e)) host_waits++, join(host_clock, static_cast<Event*>(e)->clock);
  }
  bool queryStream(const Stream& s) const override {
    return join(host_clock, clocks[slot(s)]), true;
  }
  void synchronizeStream(const Stream& s) const override { wait_for(s); }
  void synchronizeDevice(DeviceIndex index) const override {
    host_waits++;
    int first = resolve({SIM, index}).index() * STREAMS;
    for (int i = 0; i < STREAMS; i++) join(host_clock, clocks[first + i]);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto data = c10::GetCPUAllocator()->allocate(size);
    data.unsafe_set_device({SIM, current_device});
    Lock lock(mutex);
    auto begin = static_cast<char*>(data.get());
    auto [first, last] = writes_within(begin, begin + size);
    writes.erase(first, last);
    return data;
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} device_memory;

struct PinnedMemory : DeviceMemory {
  c10::DataPtr allocate(size_t size) override {
    auto data = static_cast<char*>(c10::GetCPUAllocator()->raw_allocate(size + 1));
    Lock lock(mutex);
    pinned[data] = data + size;
    return {data, data, &release, at::kCPU};
  }
  static void release(void* data) {
    Lock lock(mutex);
    pinned.erase(data), c10::GetCPUAllocator()->raw_deallocate(data);
  }
} pinned_memory;

at::Generator generators[DEVICES] =
    {at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(mutex);
    auto it = pinned.upper_bound(data);
    return it != pinned.begin() && data <= (--it)->second;
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
  }
} hooks;

Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype, Device d) {
  TORCH_CHECK_TYPE(has_float64 || dtype != at::kDouble, "this sim device doesn't support float64");
  c10::DeviceGuard guard(resolve(d));
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, dtype);
}

// CPU tensors over sim memory. Those of one storage share one, which torch's overlap checks need.
struct Aliases {
  std::map<c10::StorageImpl*, c10::Storage> storages;
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor of(const Tensor& t) {
    for (auto& [sim, cpu] : pairs) if (sim.is_same(t)) return cpu;
    auto& memory = t.storage();
    auto needed =
        at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
    TORCH_CHECK(!t.numel() || needed <= memory.nbytes(),
        "illegal memory access: storage was freed");
    auto& storage = storages[memory.unsafeGetStorageImpl()];
    if (!storage)
      storage = c10::Storage({}, memory.nbytes(), {memory.mutable_data(), at::kCPU},
          c10::GetCPUAllocator(), true);
    auto cpu = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
        c10::DispatchKey::CPU, t.dtype());
    cpu.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
    cpu._set_conj(t.is_conj()), cpu._set_neg(t.is_neg());
    return pairs.emplace_back(t, cpu).second;
  }
};

// A kernel may have resized the alias of its output.
void follow(const Tensor& sim, const Tensor& cpu) {
  if (auto &from = cpu.storage(), &to = sim.storage(); from.data() != to.data() && from.nbytes()) {
    hooks.resizePrivateUse1Bytes(to, from.nbytes());
    memcpy(to.mutable_data(), from.data(), from.nbytes());
  }
  if (sim.sizes() != cpu.sizes() || sim.strides() != cpu.strides())
    sim.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides(),
        cpu.storage_offset());
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), f));
  return list;
}

// How often CUDA's version of an operator makes the host wait.
int waits_of(const c10::OperatorHandle& op, c10::ArrayRef<IValue> args) {
  auto& name = op.schema().name();
  if (name == "aten::copy_") {
    auto &to = args[0].toTensor(), &from = args[1].toTensor();
    if (!to.numel() || !(to.is_cpu() || from.is_cpu())) return 0;
    return !args[2].toBool() || (to.is_cpu() && !hooks.isPinnedPtr(to.const_data_ptr()));
  }
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    int puts_number = name != "aten::index" && args[2].toTensor().is_cpu();
    int indices = 0, uploads = 0, masks = 0;
    map_tensors(args[1], [&](const Tensor& t) {
      indices++, uploads += t.is_cpu();
      masks += !t.is_cpu() && (t.dtype() == at::kBool || t.dtype() == at::kByte);
      return t;
    });
    bool is_masked_fill = puts_number && indices == 1 && masks && !args[3].toBool();
    return is_masked_fill ? 0 : puts_number + uploads + masks;
  }
  if (name == "aten::masked_fill_" || name == "aten::index_fill_")
    return args.back().isTensor() && !args.back().toTensor().is_cpu();
  if (name == "aten::repeat_interleave") return args.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

void run_on_aliases(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto count = schema.arguments().size();
  bool is_copy = schema.name() == "aten::copy_", raced = false;
  int waits = waits_of(op, torch::jit::last(*stack, count));
  std::optional<Device> device;
  Aliases aliases;
  Tensors written;
  for (size_t i = 0; i < count; i++) {
    auto& formal = schema.arguments()[i];
    auto& name = formal.name();
    auto& value = torch::jit::peek(*stack, i, count);
    bool is_write = formal.alias_info() && formal.alias_info()->isWrite();
    bool is_index = name == "indices" && value.isList();
    bool takes_scalar = !is_write && !value.isList() && name != "grad_scale" && name != "found_inf";
    if (value.isDevice()) device = resolve(value.toDevice()), value = Device(at::kCPU);
    if (name == "generator" && value.isNone())
      value = generators[device ? device->index() : current_device];
    value = map_tensors(value, [&](const Tensor& t) {
      bool fits = t.is_cpu() ? is_index || (takes_scalar && !t.dim())
                             : device.value_or(t.device()) == t.device();
      TORCH_CHECK(fits || is_copy, "Expected all tensors to be on the same device, but ",
                  schema.name(), " got ", name, " on ", t.device());
      if (t.is_cpu()) return t;
      if (device && device != t.device()) {  // a copy between devices orders their streams
        auto &a = clocks[slot(stream_of(*device))], &b = clocks[slot(stream_of(t.device()))];
        join(a, b), join(b, a);
      }
      if (!device) device = t.device();
      if (is_write) written.push_back(t);
      return aliases.of(t);
    });
  }
  auto stream = stream_of(device.value_or(Device(SIM)));
  for (auto& [sim, cpu] : aliases.pairs) raced |= touch(sim, stream, false);
  races += raced;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto& t : written)
    for (auto& [sim, cpu] : aliases.pairs) if (sim.is_same(t)) follow(sim, cpu);
  // A download returns its CPU target as it is.
  for (size_t i = 0, n = is_copy && written.empty() ? 0 : schema.returns().size(); i < n; i++) {
    auto& value = torch::jit::peek(*stack, i, n);
    value = map_tensors(value, [&](const Tensor& t) {
      for (auto& [sim, cpu] : aliases.pairs) if (cpu.is_same(t)) return sim;
      auto result = allocate(t.sizes(), t.strides(), t.scalar_type(), stream.device());
      Aliases().of(result).copy_(t);
      return written.emplace_back(result);
    });
  }
  for (auto& t : written) touch(t, stream, true);
  while (waits--) wait_for(stream);
}

// For CPU kernels that only edit metadata or use the storage's own allocator.
void run_directly(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::DeviceGuard guard(torch::jit::peek(*stack, 0,
      op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

template <class T> using Maybe = std::optional<T>;
Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<Device> device, Maybe<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  return allocate(sizes, strides, c10::dtype_or_default(dtype), device.value_or(Device(SIM)));
}
Tensor empty(c10::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout> layout,
             Maybe<Device> device, Maybe<bool> pin, Maybe<at::MemoryFormat> format) {
  auto shape = at::detail::empty_meta(sizes, at::kByte, format);
  return empty_strided(sizes, shape.strides(), dtype, layout, device, pin);
}
Tensor& clear(Tensor& t) { return t.set_(at::empty({0}, t.options())); }
void record_stream(Tensor&, Stream) {}
// torch lets `.data =` cross between the CPU and its built-in accelerators only.
bool can_swap_data(const Tensor& a, const Tensor& b) {
  return a.layout() == b.layout() && !a.is_meta() && !b.is_meta();
}

void register_kernels(std::vector<std::string> direct, std::vector<std::string> aliased) {
  using torch::CppFunction;
  c10::SetAllocator(SIM, &device_memory);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  at::globalContext().lazyInitDevice(SIM);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
      __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  aten.impl("set_", clear).impl("record_stream", record_stream);
  auto& any = *new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1})
    any.impl("_has_compatible_shallow_copy_type", torch::dispatch(key, can_swap_data));
  for (auto& name : direct) aten.impl(name.c_str(),
      CppFunction::makeFromBoxedFunction<&run_directly>());
  for (auto& name : aliased) aten.impl(name.c_str(),
      CppFunction::makeFromBoxedFunction<&run_on_aliases>());
}

using namespace c10d;
using WorkPtr = c10::intrusive_ptr<Work>;

struct SimWork : Work {
  WorkPtr transfer;  // an unfinished send or receive
  Aliases aliases;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  bool wait(std::chrono::milliseconds timeout) override {
    if (transfer) std::exchange(transfer, {})->wait(timeout);
    future->wait();  // orders the current stream after the backend's
    return true;
  }
  bool isCompleted() override { return !transfer; }
  Tensors result() override { return future->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

struct Simccl : Backend {
  c10::intrusive_ptr<Backend> gloo;
  c10::StreamId stream_id = Guard().getNewStream(Device(SIM)).id();
  explicit Simccl(c10::intrusive_ptr<Backend> g) : Backend(g->getRank(), g->getSize()), gloo(g) {}
  const std::string getBackendName() const override { return "simccl"; }

  // As in NCCL, the data moves on the backend's own stream, which first waits for the caller's.
  WorkPtr launch(Tensors out, Tensors in, std::function<WorkPtr(Tensors&, Tensors&)> start,
      bool waits = true) {
    auto work = c10::make_intrusive<SimWork>();
    auto device = (out.empty() ? in : out).at(0).device();
    Tensors cpu_out, cpu_in;
    for (auto [from, to] : {std::pair(&out, &cpu_out), std::pair(&in, &cpu_in)})
      for (auto& t : *from) {
        TORCH_CHECK_VALUE(t.is_privateuseone() && t.device() == device,
            "Tensors must be on one sim device");
        TORCH_CHECK_VALUE(t.is_non_overlapping_and_dense(),
            "Tensors must be non-overlapping and dense");
        to->push_back(work->aliases.of(t));
      }
    Stream stream(Stream::UNSAFE, device, stream_id);
    join(clocks[slot(stream)], clocks[slot(stream_of(device))]);
    bool raced = false;
    for (auto& t : in) raced |= touch(t, stream, false);
    for (auto& t : out) raced |= touch(t, stream, true);
    races += raced;
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    work->transfer = start(cpu_out, cpu_in);
    if (waits) std::exchange(work->transfer, {})->wait();
    c10::StreamGuard guard(stream);
    work->future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    work->future->markCompleted(out.empty() ? in : out);
    return work;
  }
#define VIA_GLOO(call) [&](Tensors& o, Tensors& i) { return gloo->call; }
  WorkPtr allreduce(Tensors& t, const AllreduceOptions& options) override {
    return launch(t, {}, VIA_GLOO(allreduce(o, options)));
  }
  WorkPtr broadcast(Tensors& t, const BroadcastOptions& options) override {
    return launch(t, {}, VIA_GLOO(broadcast(o, options)));
  }
  WorkPtr reduce(Tensors& t, const ReduceOptions& options) override {
    return launch(t, {}, [&](Tensors& o, Tensors&) {
      if (options.rootRank != rank_) o[0] = o[0].clone();  // gloo would leave partial sums in it
      return gloo->reduce(o, options);
    });
  }
  WorkPtr allgather(std::vector<Tensors>& out, Tensors& in,
      const AllgatherOptions& options) override {
    return launch(out.at(0), in, [&](Tensors& o, Tensors& i) {
      std::vector<Tensors> lists{o};
      return gloo->allgather(lists, i, options);
    });
  }
  WorkPtr _allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& options) override {
    return launch({out}, {in},
        VIA_GLOO(_allgather_base(o[0] = o[0].view(-1), i[0] = i[0].view(-1), options)));
  }
  WorkPtr _reduce_scatter_base(Tensor& out, Tensor& in,
      const ReduceScatterOptions& options) override {
    return launch({out}, {in},
        VIA_GLOO(_reduce_scatter_base(o[0] = o[0].view(-1), i[0] = i[0].view(-1), options)));
  }
  WorkPtr alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& out_sizes,
                        std::vector<int64_t>& in_sizes, const AllToAllOptions& options) override {
    return launch({out}, {in}, VIA_GLOO(alltoall_base(o[0], i[0], out_sizes, in_sizes, options)));
  }
  WorkPtr barrier(const BarrierOptions& options) override {
    return launch({allocate({1}, {1}, at::kByte, Device(SIM))}, {}, VIA_GLOO(barrier(options)));
  }
  // These finish in wait(): two ranks that both send first would otherwise deadlock.
  WorkPtr send(Tensors& t, int peer, int tag) override {
    return launch({}, t, VIA_GLOO(send(i, peer, tag)), false);
  }
  WorkPtr recv(Tensors& t, int peer, int tag) override {
    return launch(t, {}, VIA_GLOO(recv(o, peer, tag)), false);
  }
};
}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("register_kernels", register_kernels);
  m.def("counts", [] { return std::tuple(host_waits.load(), races.load()); });
  m.def("begin_step", [] { step++; });
  m.def("allow_float64", [](bool allowed) { return has_float64.exchange(allowed); });
  m.def("generator", [](int index) { return generators[resolve(Device(SIM, index)).index()]; });
  py::class_<Simccl, Backend, c10::intrusive_ptr<Simccl>>(m, "Simccl")
      .def(py::init<c10::intrusive_ptr<Backend>>())
      .def_property_readonly("options",
          [](Simccl& self) { return self.gloo->getBackendOptions(); });
}
