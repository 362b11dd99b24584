#include "python/copies.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "cuda/copier.h"
#include "python/interpreter.h"
#include "python/ref.h"

namespace nb = nanobind;

namespace aiotensor {
namespace {

using PieceTuples = std::vector<std::tuple<Address, std::size_t, std::size_t, std::size_t>>;
// Tensors on the host, each as an address and a size, that go end to end at an address on the
// device.
using Runs = std::vector<std::pair<Address, std::size_t>>;
using SpanTuples = std::vector<std::pair<Runs, Address>>;

std::vector<Piece> pieces_of(const PieceTuples& tuples) {
  std::vector<Piece> pieces;
  for (const auto& [address, width, rows, pitch] : tuples) {
    if (width > 0) pieces.push_back({address, width, rows, pitch});
  }
  return pieces;
}

std::vector<Span> spans_of(const SpanTuples& tuples) {
  std::vector<Span> spans;
  for (const auto& [runs, start] : tuples) {
    Address device = start;
    for (const auto& [host, size] : runs) {
      if (size > 0) spans.push_back({host, device, size, /*continues=*/device != start});
      device += size;
    }
  }
  return spans;
}

void unpack(Address buffer, const Runs& targets) {
  constexpr std::size_t kQuickCopy = 256 << 10;  // takes less time than getting the GIL back can
  std::size_t total = 0;
  for (const auto& target : targets) total += target.second;
  std::optional<WithoutGil> released;
  if (total > kQuickCopy) released.emplace();
  for (const auto& [address, size] : targets) {
    copy_on_host(address, buffer, size);
    buffer += size;
  }
}

}  // namespace

void bind_copies(nb::module_& module) {
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<Copier>(module, "Copier")
      .def("__init__", [](Copier* self, Ref<Device>& device,
                          Address stream) { new (self) Copier(device.shared, stream); })
      .def(
          "pack",
          [](Copier& self, Address target, const PieceTuples& pieces) {
            self.pack(target, pieces_of(pieces));
          },
          without_gil)
      .def(
          "upload",
          [](Copier& self, Address buffer, const SpanTuples& spans) {
            self.upload(buffer, spans_of(spans));
          },
          without_gil)
      // It keeps the GIL, so that no other thread delays what its caller does next.
      .def("has_faulted", &Copier::has_faulted)
      .def(
          "stage",
          [](Copier& self, bool upload, const SpanTuples& spans,
             const std::vector<Address>& buffers, std::size_t buffer_size) {
            const Direction direction = upload ? Direction::kUpload : Direction::kDownload;
            self.stage(direction, spans_of(spans), buffers, buffer_size);
          },
          without_gil);
  module.def("unpack", unpack);
}

}  // namespace aiotensor
