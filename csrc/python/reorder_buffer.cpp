#include "python/reorder_buffer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace nb = nanobind;

namespace aiotensor {
namespace {

// As in weight.py, which weighs what this cannot.
constexpr std::size_t kOverhead = 64, kTracked = 2048;
constexpr int kMaxNesting = 2;

// Whether `item` is plain data of at most `budget` bytes, which it takes from `budget`.
bool fits(PyObject* item, std::size_t& budget, int depth = 0) {
  const bool is_list = PyList_CheckExact(item), is_sequence = is_list || PyTuple_CheckExact(item);
  std::size_t size = is_list ? kTracked : kOverhead;
  if (PyUnicode_CheckExact(item)) {
    size += PyUnicode_GetLength(item);
  } else if (PyBytes_CheckExact(item)) {
    size += PyBytes_Size(item);
  } else if (!(PyLong_CheckExact(item) || PyFloat_CheckExact(item) || PyBool_Check(item) ||
               item == Py_None || (is_sequence && depth < kMaxNesting))) {
    return false;
  }
  if (size > budget) return false;
  budget -= size;
  for (Py_ssize_t i = 0; is_sequence && i < Py_SIZE(item); ++i) {
    PyObject* part = is_list ? PyList_GetItem(item, i) : PyTuple_GetItem(item, i);
    if (!fits(part, budget, depth + 1)) return false;
  }
  return true;
}

void wake(std::shared_ptr<Latch>& sleepers) {
  if (sleepers) std::exchange(sleepers, nullptr)->finish(kDone);
}

}  // namespace

bool ReorderBuffer::put(Number number, nb::handle item) {
  if (number < first_ || find(number)) throw std::invalid_argument("that number has been used");
  while (slots_.size() <= number - first_) slots_.emplace_back();
  slots_[number - first_].item = nb::borrow(item);
  ++count_;
  if (!readers_.empty()) {
    if (auto reader = readers_.extract(number)) wake(reader.mapped());
  }
  std::size_t budget = heaviest;
  return count_ >= full || (count_ >= floor_ && !fits(item.ptr(), budget));
}

nb::object ReorderBuffer::get(Number number, nb::handle missing) {
  Slot* slot = find(number);
  return slot ? remove(*slot) : nb::borrow(missing);
}

nb::list ReorderBuffer::take(Number number, std::size_t limit, nb::handle marked) {
  nb::list items;
  for (Slot* slot; limit-- && (slot = find(number++)) && !slot->item.is(marked);) {
    items.append(remove(*slot));
  }
  return items;
}

std::shared_ptr<Latch> ReorderBuffer::arrival(Number number) {
  if (number < first_ || find(number)) return nullptr;
  std::shared_ptr<Latch>& latch = readers_[number];
  return latch ? latch : latch = make<Latch>();
}

std::shared_ptr<Latch> ReorderBuffer::room() {
  if (count_ < full) return nullptr;
  return writers_.emplace_back(make<Latch>());
}

void ReorderBuffer::resize(std::size_t new_chunk) {
  chunk = std::max<std::size_t>(new_chunk, 1);
  update_limits();
}

void ReorderBuffer::make_room_for(std::size_t count, bool for_reader) {
  const std::size_t before = std::exchange(for_reader ? readers_floor_ : writers_floor_, count);
  update_limits();
  if (count > before) wake_writers();
}

void ReorderBuffer::update_limits() {
  floor_ = own_floor_ + writers_floor_ + readers_floor_;
  low = floor_ + (chunk - 1) / 2;
  full = is_stopped_ ? 0 : floor_ + chunk - 1;
}

void ReorderBuffer::stop_writers() {
  is_stopped_ = true;
  update_limits();
  wake_writers();
  for (auto& reader : readers_) wake(reader.second);
  readers_.clear();
}

nb::list ReorderBuffer::clear() {
  nb::list items;
  for (Slot& slot : slots_) {
    if (slot.item) items.append(nb::object(std::move(slot.item)));
  }
  count_ = 0;
  return items;
}

void ReorderBuffer::wake_writers(std::size_t count) {
  for (; count > 0 && !writers_.empty(); --count) {
    wake(writers_.front());
    writers_.pop_front();
  }
}

ReorderBuffer::Slot* ReorderBuffer::find(Number number) {
  if (number < first_ || number - first_ >= slots_.size()) return nullptr;
  Slot& slot = slots_[number - first_];
  return slot.item ? &slot : nullptr;
}

nb::object ReorderBuffer::remove(Slot& slot) {
  nb::object item = std::move(slot.item);
  slot.taken = true;
  for (; !slots_.empty() && slots_.front().taken; ++first_) slots_.pop_front();
  if (--count_ < low) wake_writers(count_ == 0 ? writers_.size() : 1);
  return item;
}

}  // namespace aiotensor
