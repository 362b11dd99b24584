// A CUDA device: its context, its pool of blocking events, and lanes for its streams.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "driver.h"
#include "fork.h"
#include "lane.h"

namespace aiotensor {

// The driver's name and words for an error.
std::string describe(CUresult error);

class Device : public Inheritable, public std::enable_shared_from_this<Device> {
 public:
  // Retains the primary context for good, so make one only for a device that is in use.
  explicit Device(int ordinal);

  std::shared_ptr<Lane> lane(std::uintptr_t stream, std::size_t max_events, Seconds linger);

  // The handle of a new stream that never waits for the legacy stream. It is never destroyed.
  std::uintptr_t new_stream();

 private:
  class Scope;
  class CudaStream;

  CUresult acquire(CUevent& event);
  void release(CUevent event);

  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::vector<CUevent> spare_events_;  // creating one can stall for milliseconds under load
};

}  // namespace aiotensor
