// Sleeps that are accurate to microseconds. Only Linux has them.
#pragma once

#include <optional>

#include "sync/schedule.h"

namespace aiotensor {

// A timer that an event loop can watch. The loops' own timers round to a millisecond.
class Timer {
 public:
  // Throws std::system_error if there is no descriptor to be had, or this is not Linux.
  Timer();
  Timer(const Timer&) = delete;
  ~Timer();

  // Readable from the end of the delay until the next call of set().
  int fileno() const { return fd_; }

  // With no delay, the timer is off. With zero, a loop finds it readable on every turn.
  void set(std::optional<Seconds> delay);

 private:
  int fd_ = -1;
  std::optional<Seconds> delay_;  // as last set
};

// By default Linux lets a thread's sleep end 50 us late. For this object's lifetime it does not.
class PreciseSleeps {
 public:
  PreciseSleeps();
  PreciseSleeps(const PreciseSleeps&) = delete;
  ~PreciseSleeps();

 private:
  [[maybe_unused]] int previous_slack_ = 0;
};

}  // namespace aiotensor
