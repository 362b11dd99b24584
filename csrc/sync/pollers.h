// The two kinds of poller, which decide when a stream's oldest event is queried, with their
// schedule of naps and their timers.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "sync/fork.h"
#include "sync/latch.h"

namespace aiotensor {

constexpr Seconds kShortestNap{20e-6};  // going to sleep for less costs more than it saves
constexpr Seconds kLongestNap{1e-3};    // of a poller, so no fence goes unqueried for longer

// How long a waiter sleeps before its next query. Zero means that it does not sleep. It is pure
// arithmetic, which tests/waiting/test_schedule.py checks alone.
//
// `waited` is the time since the fence was placed. While the work is likely to end, the waiter
// queries without a pause. So a wrong guess costs at most two margins and a spread of spinning, and
// a delay of as long again as the work took.
inline Seconds waiter_nap(Seconds waited, Guess expected) {
  constexpr Seconds kWakeUpTime{60e-6}, kWidestMargin{500e-6}, kFirstNap{200e-6};
  constexpr Seconds kWidestSpread{1e-3};
  const Seconds margin = std::min(kWakeUpTime + expected.shortest / 50, kWidestMargin);

  // Too soon. The naps double in length, in case the work is much shorter than expected.
  const Seconds until_margin = expected.shortest - margin - waited;
  if (until_margin >= kShortestNap) return std::min(until_margin, std::max(waited, kFirstNap));

  // Uneven work may end anywhere in its range. The waiter spins there for no longer than it slept,
  // and not at all in a wide range, where a nap's delay is small beside the work's own variation.
  const Seconds range = expected.longest - expected.shortest;
  const Seconds spread = range < kWidestSpread ? std::min(range, expected.shortest) : Seconds(0);
  if (waited < expected.shortest + spread + margin) return Seconds(0);

  // Overdue, so the guess says nothing. The delay stays a small share of the wait.
  return std::max(waited / 16, kShortestNap);
}

// The same for a poller's thread, which never spins and never sleeps for long.
inline Seconds poller_nap(Seconds waited, Seconds shortest) {
  return std::clamp(waiter_nap(waited, {shortest, shortest}), kShortestNap, kLongestNap);
}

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

class StreamWaiter;

// A thread that visits busy streams between naps, and sleeps for good when none needs a visit.
class Poller : public Inheritable, public std::enable_shared_from_this<Poller> {
 public:
  // Returns the time until the stream's next visit, or nothing if it needs no more.
  using Visit = std::optional<Seconds> (StreamWaiter::*)();

  // The thread starts with the first stream, and ends after `linger` without any.
  Poller(const char* name, Visit visit, Seconds linger);

  // Has `stream` visited within kLongestNap. Throws std::system_error if no thread can be started.
  void add(std::shared_ptr<StreamWaiter> stream);

  // Cuts the thread's nap short. Any thread may call this and add(), with any lock held.
  void hurry();

 private:
  using Streams = std::set<std::shared_ptr<StreamWaiter>>;

  void run();
  Seconds visit_all(Streams& streams) const;

  const char* const name_;
  const Visit visit_;
  const Seconds linger_;

  std::mutex mutex_;  // guards the rest, and is never held during a visit
  std::condition_variable woken_;
  Streams added_;  // since the thread last looked
  bool running_ = false;
  bool hurried_ = false;  // since the thread last looked
  bool idle_ = false;     // the thread has no streams, and sleeps until it gets one
};

// Lets one event loop or blocked thread query its own fences. It is for one thread at a time.
class InlinePoller : public Inheritable {
 public:
  // A loop calls poll() whenever a watchable one's fileno() is readable. Any other is for wait().
  // Throws std::system_error if it can get no timer.
  explicit InlinePoller(bool watchable);

  int fileno() const { return timer_ ? timer_->fileno() : -1; }

  // Adds the fences that `latch` waits for. It never blocks, and makes no call to the driver.
  void watch(Latch& latch);

  // Finishes the latches of the fences that have been passed, and sets the time of the next poll.
  void poll();

  // Like Mailbox::wait, and polls meanwhile.
  void wait(Mailbox& mailbox, Seconds timeout);

 private:
  using Fences = std::map<Time, Guess>;  // when each was placed, and how long it should take

  bool query_each();
  static Seconds nap_for(const Fences& fences);
  std::optional<Seconds> next_nap() const;
  void set_timer(std::optional<Seconds> nap);

  std::optional<Timer> timer_;
  Time timer_due_ = Time::max();
  Time left_at_;  // when poll() last returned
  std::map<std::shared_ptr<StreamWaiter>, Fences> watched_;
};

}  // namespace aiotensor
