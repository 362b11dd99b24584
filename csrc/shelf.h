// Python objects by their number, on their way from one pipeline stage to the next. This is the
// part of a channel that runs for every item; aiotensor/_pipeline/channel.py has the rest.
//
// The GIL is its lock. Nothing here runs Python code, or drops an item, so each call is atomic.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <unordered_map>

#include "latch.h"

namespace aiotensor {

class Shelf {
 public:
  using Number = std::uint64_t;

  // Each number is put once. Returns true if the shelf is full, or the item may be the heaviest.
  bool put(Number number, nanobind::handle item);

  // Takes the item off the shelf, or gives `missing`.
  nanobind::object get(Number number, nanobind::handle missing);

  // Takes up to `limit` items in a row. It stops at a gap, and before `marked`.
  nanobind::list take(Number number, std::size_t limit, nanobind::handle marked);

  // Finishes when that item is there, or at `wake_all`. Null if it is there now.
  std::shared_ptr<Latch> arrival(Number number);

  // Finishes when fewer than `low` are left, or at `wake_all`. Null if the shelf is not full.
  std::shared_ptr<Latch> room();

  void wake_all();
  std::size_t size() const { return count_; }

  // Gives up the items, for the caller to drop.
  nanobind::list clear();

  std::size_t full = 0, low = 0;  // counts of items
  std::size_t heaviest = 0;       // bytes

 private:
  struct Slot {
    nanobind::object item;
    bool taken = false;
  };

  Slot* find(Number number);
  nanobind::object remove(Slot& slot);

  std::deque<Slot> slots_;
  Number first_ = 0;  // the number of the front slot
  std::size_t count_ = 0;
  std::unordered_map<Number, std::shared_ptr<Latch>> readers_;
  std::shared_ptr<Latch> writers_;
};

}  // namespace aiotensor
