// A process-group backend whose other ranks are copies of this one. See link.py.
// In C++ so that a call costs the host about what NCCL's does.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/extension.h>

#include <thread>
#include <utility>

namespace at::cuda { void sleep(int64_t cycles); }

using Tensors = std::vector<at::Tensor>;
using Done = c10::intrusive_ptr<c10d::Work>;
static double bandwidth = 1e12, cycles = 0, sent = 0, calls = 0;
constexpr double kLatency = 20e-6;

struct Work : c10d::Work {
  c10::intrusive_ptr<c10::ivalue::Future> future;
  Tensors held;  // until the wait, as NCCL holds them
  std::optional<c10::Event> event;

  bool wait(std::chrono::milliseconds) override {
    if (event) {
      c10::impl::VirtualGuardImpl device(event->device_type());
      event->block(device.getStream(device.getDevice()));
    }
    held.clear();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

struct Wire : c10d::Backend {
  using Backend::Backend;
  std::optional<c10::Stream> stream;
  bool is_host = false;  // a gloo group beside the link, whose messages are not counted

  double others() const { return (size_ - 1.0) / size_; }

  // `share` of the first tensor crosses the link.
  Done run(Tensors tensors, double share, std::function<void()> effect = [] {}, bool future = false) {
    const auto first = tensors[0];
    const double bytes = first.nbytes() * share;
    if (!is_host) sent += bytes, calls += 1;
    auto work = c10::make_intrusive<Work>();
    std::vector<c10::Device> devices;
    c10::OptionalStreamGuard guard;
    at::NoGradGuard no_grad;
    if (!first.is_cpu()) {
      c10::impl::VirtualGuardImpl device(first.device().type());
      if (!stream) stream = device.getStreamFromGlobalPool(first.device(), true);
      work->event.emplace(first.device().type());
      work->event->record(device.getStream(first.device()));
      work->event->block(*stream);
      guard.reset_stream(*stream);
      devices.push_back(first.device());
    }
    effect();
    if (work->event) at::cuda::sleep((kLatency + bytes / bandwidth) * cycles);
    if (work->event) work->event->record(*stream);
    if (future) {
      work->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
      work->future->markCompleted(c10::IValue(tensors));
    }
    work->held = std::move(tensors);
    return work;
  }

  Done allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const bool is_sum = options.reduceOp == c10d::ReduceOp::SUM;
    return run(tensors, 2 * others(), [&] { if (is_sum) tensors[0].tensor_data().mul_(size_); }, true);
  }
  Done _allgather_base(at::Tensor& whole, at::Tensor& own, const c10d::AllgatherOptions&) override {
    return run({whole, own}, others(), [&] {
      // In place too: the rest may be fresh memory, whose NaNs would make DeepSpeed skip its update.
      const int first = whole.data_ptr() == own.data_ptr();  // this is rank 0
      if (own.numel()) whole.tensor_data().view({size_, -1}).slice(0, first).copy_(own.reshape({1, -1}));
    });
  }
  Done _reduce_scatter_base(at::Tensor& own, at::Tensor& whole, const c10d::ReduceScatterOptions&) override {
    return run({whole, own}, others(), [&] { own.tensor_data().copy_(whole.narrow(0, 0, own.size(0))); });
  }
  Done alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>&, std::vector<int64_t>&,
                     const c10d::AllToAllOptions&) override {
    return run({in, out}, others(), [&] { out.tensor_data().copy_(in); });
  }
  Done recvAnysource(Tensors&, int) override {  // no other rank ever asks
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  Done allgather(std::vector<Tensors>& all, Tensors& own, const c10d::AllgatherOptions&) override {
    return run(own, size_ - 1, [&] { for (auto& each : all[0]) each.tensor_data().copy_(own[0]); });
  }
  Done broadcast(Tensors& tensors, const c10d::BroadcastOptions&) override { return run(tensors, 1); }
  Done reduce(Tensors& tensors, const c10d::ReduceOptions&) override { return run(tensors, 1); }
  Done barrier(const c10d::BarrierOptions&) override { return run({at::zeros({1})}, 0); }
  const std::string getBackendName() const override { return "wire"; }
  // For its timeout. Not marked as an override, since older versions of torch have no such method.
  c10::intrusive_ptr<Options> getBackendOptions() { return c10::make_intrusive<Options>("wire"); }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("create", [](int rank, int size, bool is_host) -> c10::intrusive_ptr<c10d::Backend> {
    auto wire = c10::make_intrusive<Wire>(rank, size);
    wire->is_host = is_host;
    return wire;
  });
  module.def("set_link", [](double bytes_a_second, double cycles_a_second) {
    bandwidth = bytes_a_second, cycles = cycles_a_second;
  });
  module.def("take_counts", [] { return std::pair(std::exchange(sent, 0), std::exchange(calls, 0)); });
}
