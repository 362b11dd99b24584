#include "cuda.h"

#include <stdexcept>
#include <utility>

#include "counters.h"

namespace aiotensor {
namespace {

constexpr std::size_t kMaxSpareEvents = 1024;
constexpr std::uintptr_t kStreamPerThread = 0x2;

Status status_of(CUresult result) { return result == kCudaNotReady ? kPending : result; }

void check(CUresult result) {
  if (result != kCudaSuccess) throw std::runtime_error(describe(result));
}

}  // namespace

std::string describe(CUresult error) {
  const char *name = nullptr, *text = nullptr;
  driver().cuGetErrorName(error, &name);
  driver().cuGetErrorString(error, &text);
  if (!name || !text) return "CUDA error " + std::to_string(error);
  return std::string(text) + " (" + name + ")";
}

// Surrounds every driver call. It makes our context current, since stream 0 means the current
// context's, and relaxes the thread's capture mode, since a query would otherwise ruin a graph
// capture on any thread. It leaves the thread as it found it.
class Device::Scope {
 public:
  explicit Scope(const Device& device) {
    CUcontext current = nullptr;
    driver().cuCtxGetCurrent(&current);
    pushed_ = current != device.context_ && !driver().cuCtxPushCurrent(device.context_);
    relaxed_ = !driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Scope() {
    CUcontext popped;
    if (relaxed_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
    if (pushed_) driver().cuCtxPopCurrent(&popped);
  }
  Scope(const Scope&) = delete;

 private:
  bool pushed_, relaxed_;
  int mode_ = kCaptureModeRelaxed;
};

class Device::CudaStream : public Stream {
 public:
  CudaStream(std::shared_ptr<Device> device, CUstream handle)
      : device_(std::move(device)), handle_(handle) {}

  bool capturing() override {
    const Scope scope(*device_);
    int capture = kCaptureStatusNone;
    const CUresult result = driver().cuStreamIsCapturing(handle_, &capture);
    return result == kCudaSuccess ? capture != kCaptureStatusNone
                                  : result == kCudaStreamCaptureImplicit;
  }
  Status query() override {
    const Scope scope(*device_);
    const CUresult result = driver().cuStreamQuery(handle_);
    // Another thread may have begun a capture since we asked, which is no fault of the device.
    const bool captured =
        result >= kCudaStreamCaptureUnsupported && result <= kCudaStreamCaptureImplicit;
    return captured ? kPending : status_of(result);
  }
  Status record(Event& event) override {
    const Scope scope(*device_);
    if (const CUresult error = device_->acquire(event)) return error;
    const CUresult result = driver().cuEventRecord(event, handle_);
    if (result != kCudaSuccess) device_->release(event);
    return result;
  }
  Status query(Event event) override {
    const Scope scope(*device_);
    return status_of(driver().cuEventQuery(event));
  }
  Status wait(Event event) override {
    const Scope scope(*device_);
    return driver().cuEventSynchronize(event);
  }
  void release(Event event) override { device_->release(event); }

 private:
  const std::shared_ptr<Device> device_;
  const CUstream handle_;
};

Device::Device(int ordinal) {
  CUdevice device;
  check(driver().cuDeviceGet(&device, ordinal));
  check(driver().cuDevicePrimaryCtxRetain(&context_, device));
}

std::shared_ptr<Lane> Device::lane(std::uintptr_t stream, std::size_t max_events, Seconds linger) {
  // On the waiter's thread this handle would name another stream, so nothing is recorded late.
  if (stream == kStreamPerThread) max_events = Lane::kNeverLate;
  const auto handle = reinterpret_cast<CUstream>(stream);
  return make<Lane>(std::make_unique<CudaStream>(shared_from_this(), handle), max_events, linger);
}

std::uintptr_t Device::new_stream() {
  const Scope scope(*this);
  CUstream stream;
  check(driver().cuStreamCreate(&stream, kStreamNonBlocking));
  return reinterpret_cast<std::uintptr_t>(stream);
}

CUresult Device::acquire(CUevent& event) {
  if (std::lock_guard lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
    counters::pooled_events.add(-1);
    return kCudaSuccess;
  }
  // A wait for any other kind of event spins.
  return driver().cuEventCreate(&event, kEventBlockingSync | kEventDisableTiming);
}

void Device::release(CUevent event) {
  if (std::lock_guard lock(mutex_); spare_events_.size() < kMaxSpareEvents) {
    spare_events_.push_back(event);
    counters::pooled_events.add(1);
    return;
  }
  const Scope scope(*this);
  driver().cuEventDestroy(event);
}

}  // namespace aiotensor
