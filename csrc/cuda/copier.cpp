#include "cuda/copier.h"

#include <utility>

namespace aiotensor {

Copier::Copier(std::shared_ptr<Device> device, Address stream)
    : device_(std::move(device)), handle_(reinterpret_cast<CUstream>(stream)) {}

void Copier::pack(Address target, const std::vector<Piece>& pieces) {
  const Device::Scope scope(*device_);
  for (const Piece& piece : pieces) {
    pack_rows(target, piece);
    target += piece.width * piece.rows;
  }
}

void Copier::pack_rows(Address target, const Piece& piece) {
  if (piece.rows > 1) {
    const Memcpy2D copy = {Memcpy2D::side(piece.address, piece.pitch),
                           Memcpy2D::side(target, piece.width), piece.width, piece.rows};
    const CUresult result = driver().cuMemcpy2DAsync(&copy, handle_);
    if (result != kCudaInvalidValue) return check(result);
    // The driver refuses a pitch of 2 GiB or more, and its manual lets it refuse others.
  }
  for (std::size_t row = 0; row < piece.rows; ++row) {
    const Address from = piece.address + row * piece.pitch;
    check(driver().cuMemcpyAsync(target + row * piece.width, from, piece.width, handle_));
  }
}

void Copier::upload(Address buffer, const std::vector<Span>& spans) {
  const Device::Scope scope(*device_);
  for (const Span& span : spans) {
    copy_on_host(buffer, span.host, span.size);
    check(driver().cuMemcpyAsync(span.device, buffer, span.size, handle_));
    buffer += span.size;
  }
}

void Copier::stage(Direction direction, const std::vector<Span>& spans,
                   const std::vector<Address>& buffers, std::size_t buffer_size) {
  check(aiotensor::stage(*device_->stream(handle_), direction, spans, buffers, buffer_size));
}

}  // namespace aiotensor
