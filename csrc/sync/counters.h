// What the core counts. Reading a counter never blocks, and needs no GIL.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace aiotensor {

class Counter {
 public:
  void add(std::int64_t amount) { value_.fetch_add(amount, std::memory_order_relaxed); }
  std::int64_t operator()() const { return value_.load(std::memory_order_relaxed); }
  void reset() { value_.store(0, std::memory_order_relaxed); }

 private:
  std::atomic<std::int64_t> value_{0};
};

namespace counters {

inline Counter pending_waits, finished_waits, wake_ups, pooled_events, waiter_threads;

inline const std::pair<const char*, Counter*> kAll[] = {{"pending_waits", &pending_waits},
                                                        {"finished_waits", &finished_waits},
                                                        {"wake_ups", &wake_ups},
                                                        {"pooled_events", &pooled_events},
                                                        {"waiter_threads", &waiter_threads}};

}  // namespace counters
}  // namespace aiotensor
