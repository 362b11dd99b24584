// Large copies between ordinary host memory and a device. There is no CUDA in here.
//
// A device can copy in the background only to and from pinned memory. So the bytes pass through
// pinned buffers, one chunk at a time. The host's half of that is much slower than the device's, so
// several threads share it. Each has two buffers: it works on one while the device has the other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sync/stream_waiter.h"

namespace aiotensor {

using Address = std::uintptr_t;

// A stream that also takes copies. Any thread may call anything.
class CopyStream : public Stream {
 public:
  virtual Status copy(Address to, Address from, std::size_t size) = 0;
};

// The same bytes, on the host and on the device.
struct Span {
  Address host;
  Address device;
  std::size_t size;
  // On the device it follows the span before it, in the same allocation, so one copy serves both.
  bool continues = false;
};

enum class Direction { kUpload, kDownload };

// Blocks until every span has arrived, or a copy has failed. Either way the device has finished
// with the buffers. There is a thread for each two of `buffers`, and the caller is one of them.
Status stage(CopyStream& stream, Direction direction, const std::vector<Span>& spans,
             const std::vector<Address>& buffers, std::size_t buffer_size);

void copy_on_host(Address to, Address from, std::size_t size);

}  // namespace aiotensor
