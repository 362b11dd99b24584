// The pending fences of one stream, in order. There is no CUDA in here.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "sync/fork.h"
#include "sync/latch.h"
#include "sync/pollers.h"

namespace aiotensor {

// What a stream waiter needs of an in-order device queue. Any thread may call anything.
class Stream {
 public:
  using Event = void*;

  virtual ~Stream() = default;

  // These can block while another thread's launch is blocked on the stream's full queue.
  virtual bool capturing() = 0;
  virtual Status query() = 0;               // of everything queued so far
  virtual Status record(Event& event) = 0;  // gives out an event if it returns kDone

  // These do not.
  virtual Status query(Event event) = 0;
  virtual void release(Event event) = 0;
};

// The threads that the stream waiters of one device share. Each ends after `linger` without work.
struct Pollers {
  explicit Pollers(Seconds linger);

  // Queries the oldest event of each busy stream waiter.
  const std::shared_ptr<Poller> poller;

  // Records events for the fences that got none when they were placed, which is rare. Recording
  // can block, and on the poller's thread that would delay the waiters of every other stream.
  const std::shared_ptr<Poller> recorder;
};

// Any thread may call anything.
class StreamWaiter : public Inheritable, public std::enable_shared_from_this<StreamWaiter> {
 public:
  // At most `max_events` are in the stream. The fences beyond them share the next one.
  StreamWaiter(std::unique_ptr<Stream> stream, std::size_t max_events, Pollers pollers);

  // As `max_events`: only the thread that places a fence ever uses the stream.
  static constexpr std::size_t kNeverLate = -1;

  bool capturing() { return stream_->capturing(); }

  // A latch for the work queued so far, or null if that is done. The stream must not be capturing.
  std::shared_ptr<Latch> place();

  // Finishes the fences that the stream has passed. Returns when the oldest of the others was
  // placed, or Time::max() if there is none.
  Time poll();

  // Says that somebody sleeps until a pending fence finishes. Until then the poller is only a
  // backstop, with the longest naps. It takes none of the stream waiter's locks, so a latch may
  // call it.
  void hurry();

  // Says that a waiter will poll again at `next_poll`, for the fence that was placed at
  // `placed_at`. The poller saves its own wake-ups until that waiter is overdue.
  void promise_poll(Time placed_at, Time next_poll);

  // How many events are in the stream, and how many fences wait for one.
  std::size_t depth();

 private:
  friend Pollers;

  // One event, and the latch of every fence that it stands for.
  struct Mark {
    std::shared_ptr<Latch> latch;
    Time placed_at;
    Guess expected;
    Stream::Event event = nullptr;  // only the newest mark can be without one
    std::size_t late_fences = 0;    // that were placed while it could not be recorded
    Time waiter_overdue_at = {};
  };

  void add_mark();
  void record(std::unique_lock<std::mutex>& lock);
  void finish_passed();
  void finish_oldest(Status status);
  bool needs_recorder() const;
  std::optional<Seconds> poller_visit();
  std::optional<Seconds> recorder_visit();

  const std::unique_ptr<Stream> stream_;
  const std::size_t max_events_;
  const Pollers pollers_;

  // Held from adding a mark to recording its event, so that marks are in the stream's order.
  // Recording can block, so finishing a mark must not need this lock. Taken before `mutex_`.
  std::mutex recording_;

  std::atomic<bool> hurried_{false};  // since the stream waiter was last idle

  std::mutex mutex_;  // guards the rest
  std::deque<Mark> marks_;
  std::array<Seconds, 4> recent_waits_{};  // a ring
  std::size_t finished_ = 0;
};

}  // namespace aiotensor
