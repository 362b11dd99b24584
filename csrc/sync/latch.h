// A latch is a one-shot outcome. When it is known, the latch posts each waiter's token to that
// waiter's mailbox. None of this needs the GIL.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "sync/fork.h"

namespace aiotensor {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Seconds = std::chrono::duration<double>;

inline Time after(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

using Token = std::uint64_t;

// Carries tokens to one reader, with one wake-up for a whole burst.
class Mailbox : public Inheritable {
 public:
  // A watchable mailbox wakes its reader through fileno(), and any other through wait().
  // Throws std::system_error if it can get no descriptor.
  explicit Mailbox(bool watchable);
  ~Mailbox();

  // Readable from when a token is posted until take() has taken the last.
  int fileno() const { return read_fd_; }

  // Any thread. Never waits for the reader. Returns true if there is no descriptor to signal, and
  // this is the first token since take(). A reader that is not in wait() must then be told.
  bool post(Token token);

  // Sleeps until there is a token, or the time is up. Returns whether there is one.
  bool wait(Seconds timeout);

  // The oldest tokens, in order. A loop that resumed 100,000 tasks in one turn would stall, so
  // each call gives at most kMostPerTake, and the mailbox stays readable for the rest.
  std::vector<Token> take();
  static constexpr std::size_t kMostPerTake = 512;

 private:
  int read_fd_ = -1, write_fd_ = -1;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Token> tokens_;
  bool rung_ = false;  // the reader has been told to come, and will see what is posted meanwhile
};

// One of the values below, or a positive error code.
using Status = int;
constexpr Status kDone = 0;
constexpr Status kPending = -1;
constexpr Status kInherited = -2;  // was pending at a fork, and this is the child

class StreamWaiter;

// A guess at a whole wait: the range of its stream's last few.
struct Guess {
  Seconds shortest{}, longest{};
};

// A point in a stream that a latch waits for, with what a waiter needs to poll for it.
struct Fence {
  std::weak_ptr<StreamWaiter> stream;
  Time placed_at;
  Guess expected;
};

// Any thread may call anything. Locks are taken from a latch to its followers to mailboxes.
class Latch : public Inheritable, public std::enable_shared_from_this<Latch> {
 public:
  Latch() = default;
  explicit Latch(Fence fence) : fences_{std::move(fence)} {}
  ~Latch();

  Status status() const;
  Seconds since_finish() const;  // 0 until then

  // Its own fence, or those of the parts that it follows. None once it has finished.
  std::vector<Fence> fences();

  // The first call decides. When any call returns, the tokens have been posted, so latches that are
  // finished in order post in order, even if two threads race through them.
  void finish(Status status);

  // Finishes when all of `parts` are done, or as the first of them that fails.
  void follow(const std::vector<std::shared_ptr<Latch>>& parts);

  // Posts `token` once finished, which may be now. Tokens are posted in rising order.
  void notify(const std::shared_ptr<Mailbox>& mailbox, Token token);
  void forget(Token token);

 private:
  void add_fences(const std::vector<Fence>& fences);
  void hurry_pollers() const;
  void part_finished(Status status);

  std::atomic<Status> status_{kPending};
  std::atomic<std::size_t> parts_left_{0};
  Time finished_at_;  // written before the status
  std::mutex mutex_;
  std::map<Token, std::weak_ptr<Mailbox>> listeners_;  // weak: a closed loop's descriptor goes
  std::vector<std::shared_ptr<Latch>> followers_;
  std::vector<Fence> fences_;
};

}  // namespace aiotensor
