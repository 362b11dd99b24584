// The fences of one stream, and the thread that sleeps on them. There is no CUDA in here.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include "fork.h"
#include "latch.h"

namespace aiotensor {

// What a lane needs of an in-order device queue. Any thread may call anything.
class Stream {
 public:
  using Event = void*;

  virtual ~Stream() = default;
  virtual bool capturing() = 0;
  virtual Status query() = 0;               // of everything queued so far
  virtual Status record(Event& event) = 0;  // gives out an event if it returns kDone
  virtual Status query(Event event) = 0;
  virtual Status wait(Event event) = 0;  // sleeps, and cannot be interrupted
  virtual void release(Event event) = 0;
};

class Lane : public Inheritable, public std::enable_shared_from_this<Lane> {
 public:
  // An event takes a slot in the stream's launch queue, and recording blocks when that is full.
  // So at most `max_events` are in the stream, and the fences beyond them share the next one.
  // The thread ends after `linger` without a fence.
  Lane(std::unique_ptr<Stream> stream, std::size_t max_events, Seconds linger);

  // As `max_events`: only the thread that places a fence ever uses the stream.
  static constexpr std::size_t kNeverLate = -1;

  bool capturing() { return stream_->capturing(); }

  // A latch for the work queued so far, or null if that is done. The stream must not be capturing.
  std::shared_ptr<Latch> place();

  // Finishes what the stream has passed, without waiting for the thread to wake.
  void poll();

  // How many events are in the stream, and how many fences wait for one.
  std::size_t depth();

 private:
  struct Mark {
    Stream::Event event;
    std::shared_ptr<Latch> latch;
  };

  void record(std::unique_lock<std::mutex>& lock);
  void record_late(std::unique_lock<std::mutex>& lock);
  void serve();

  const std::unique_ptr<Stream> stream_;
  const std::size_t max_events_;
  const Seconds linger_;

  // Held from recording an event to queueing its mark, so that marks are in the stream's order.
  // Recording can block, so finishing a mark must not need this lock. Taken before `mutex_`.
  std::mutex recording_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::deque<Mark> marks_;
  std::shared_ptr<Latch> unrecorded_;  // belongs to the next event
  std::size_t sharers_ = 0;            // of that latch
  std::chrono::steady_clock::time_point last_placed_;
  bool in_burst_ = false;
  bool serving_ = false;
};

}  // namespace aiotensor
