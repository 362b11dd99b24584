// A one-shot outcome, which posts to mailboxes when it is known.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "sync/fork.h"
#include "sync/mailbox.h"
#include "sync/schedule.h"

namespace aiotensor {

// One of the values below, or a positive error code.
using Status = int;
constexpr Status kDone = 0;
constexpr Status kPending = -1;
constexpr Status kInherited = -2;  // was pending at a fork, and this is the child

class StreamWaiter;

// A point in a stream that a latch waits for, with what a waiter needs to poll for it.
struct Fence {
  std::weak_ptr<StreamWaiter> stream;
  Time placed_at;
  Seconds expected;  // a guess at the whole wait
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
