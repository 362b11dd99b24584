// The two kinds of poller, which decide when a stream's oldest event is queried.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "sync/fork.h"
#include "sync/latch.h"
#include "sync/mailbox.h"
#include "sync/schedule.h"
#include "sync/timer.h"

namespace aiotensor {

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
  using Fences = std::map<Time, Seconds>;  // when each was placed, and how long it should take

  static Seconds nap_for(const Fences& fences);
  std::optional<Seconds> next_nap() const;
  void set_timer(std::optional<Seconds> nap);

  std::optional<Timer> timer_;
  Time timer_due_ = Time::max();
  std::map<std::shared_ptr<StreamWaiter>, Fences> watched_;
};

}  // namespace aiotensor
