// Python objects by their number, on their way from one pipeline stage to the next. This is the
// part of a channel that runs for every item; _pipeline/running/channel.py has the rest.
//
// The GIL is its lock. Nothing here runs Python code, or drops an item, so each call is atomic.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <unordered_map>

#include "sync/latch.h"

namespace aiotensor {

class ReorderBuffer {
 public:
  using Number = std::uint64_t;

  explicit ReorderBuffer(std::size_t floor) : own_floor_(floor) { update_limits(); }

  // Each number is put once. Returns true if the buffer is full, or the item may be the heaviest.
  bool put(Number number, nanobind::handle item);

  // Takes the item off the buffer, or gives `missing`.
  nanobind::object get(Number number, nanobind::handle missing);

  // Takes up to `limit` items in a row. It stops at a gap, and before `marked`.
  nanobind::list take(Number number, std::size_t limit, nanobind::handle marked);

  // The lowest number that has not been taken.
  Number oldest() const { return first_; }

  // Finishes when that item is there, or at `stop_writers`. Null if it is there now, or has been.
  std::shared_ptr<Latch> arrival(Number number);

  // Null if the buffer is not full. Once fewer than `low` items are left, each one that is taken
  // finishes one of these, oldest first. Taking the last finishes all.
  std::shared_ptr<Latch> room();

  // It is full with a chunk of items above its floor. The floor is its own, and what the writer
  // and the reader have each asked for. They change these from their own threads.
  void resize(std::size_t new_chunk);
  void make_room_for(std::size_t count, bool for_reader);

  // From now on it is always full. It wakes every sleeper.
  void stop_writers();

  std::size_t size() const { return count_; }

  // Gives up the items, for the caller to drop.
  nanobind::list clear();

  std::size_t chunk = 1, full = 0, low = 0;  // counts of items
  std::size_t heaviest = 0;                  // bytes

 private:
  struct Slot {
    nanobind::object item;
    bool taken = false;
  };

  void update_limits();
  void wake_writers(std::size_t count = -1);
  Slot* find(Number number);
  nanobind::object remove(Slot& slot);

  std::size_t own_floor_, writers_floor_ = 0, readers_floor_ = 0;
  std::size_t floor_ = 0;  // their sum: with fewer items than this, their weight does not matter
  bool is_stopped_ = false;
  std::deque<Slot> slots_;
  Number first_ = 0;  // the number of the front slot
  std::size_t count_ = 0;
  std::unordered_map<Number, std::shared_ptr<Latch>> readers_;
  std::deque<std::shared_ptr<Latch>> writers_;
};

}  // namespace aiotensor
