// Queues copies on one CUDA stream, by address. It launches no kernel, so it loads no module.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "cuda/device.h"
#include "sync/staging.h"

namespace aiotensor {

// `rows` runs of `width` bytes, each `pitch` bytes after the one before.
struct Piece {
  Address address;
  std::size_t width, rows, pitch;
};

// A failed copy throws std::runtime_error. Any thread may call anything.
class Copier {
 public:
  Copier(std::shared_ptr<Device> device, Address stream);

  // Queues copies that put the rows of `pieces` end to end at `target`. One of the two may be in
  // pinned memory.
  void pack(Address target, const std::vector<Piece>& pieces);

  // Puts the host's side of `spans` end to end in the pinned `buffer`, and queues their uploads.
  void upload(Address buffer, const std::vector<Span>& spans);

  bool has_faulted() { return device_->has_faulted(); }

  // See sync/staging.h.
  void stage(Direction direction, const std::vector<Span>& spans,
             const std::vector<Address>& buffers, std::size_t buffer_size);

 private:
  void pack_rows(Address target, const Piece& piece);

  const std::shared_ptr<Device> device_;
  const CUstream handle_;
};

}  // namespace aiotensor
