#include "sync/latch.h"

#include "sync/counters.h"
#include "sync/stream_waiter.h"

namespace aiotensor {

Latch::~Latch() { counters::pending_waits.add(-static_cast<std::int64_t>(listeners_.size())); }

Status Latch::status() const {
  const Status status = status_.load(std::memory_order_acquire);
  return status == kPending && inherited() ? kInherited : status;
}

void Latch::finish(Status status) {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  if (status_.load(std::memory_order_relaxed) != kPending) return;
  finished_at_ = Clock::now();
  const auto waits = static_cast<std::int64_t>(listeners_.size());
  counters::pending_waits.add(-waits);
  counters::finished_waits.add(waits);
  status_.store(status, std::memory_order_release);
  for (const auto& [token, listener] : listeners_) {
    if (const auto mailbox = listener.lock()) mailbox->post(token);
  }
  for (const auto& follower : followers_) follower->part_finished(status);
  listeners_.clear();
  followers_.clear();
  fences_.clear();
}

void Latch::follow(const std::vector<std::shared_ptr<Latch>>& parts) {
  parts_left_ = parts.size() + 1;  // the extra one is for this call, and covers an empty list
  for (const auto& part : parts) {
    std::unique_lock lock(part->mutex_, std::defer_lock);
    if (!part->inherited()) lock.lock();
    if (const Status status = part->status(); status == kPending) {
      part->followers_.push_back(shared_from_this());
      part->hurry_pollers();
      add_fences(part->fences_);
    } else {
      part_finished(status);
    }
  }
  part_finished(kDone);
}

void Latch::add_fences(const std::vector<Fence>& fences) {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  if (status() == kPending) fences_.insert(fences_.end(), fences.begin(), fences.end());
}

std::vector<Fence> Latch::fences() {
  if (inherited()) return {};
  std::lock_guard lock(mutex_);
  return fences_;
}

// The caller holds `mutex_`.
void Latch::hurry_pollers() const {
  for (const Fence& fence : fences_) {
    if (const std::shared_ptr<StreamWaiter> stream = fence.stream.lock()) stream->hurry();
  }
}

void Latch::part_finished(Status status) {
  if (status != kDone || --parts_left_ == 0) finish(status);
}

void Latch::notify(const std::shared_ptr<Mailbox>& mailbox, Token token) {
  if (!inherited()) {
    std::lock_guard lock(mutex_);
    if (status() == kPending) {
      counters::pending_waits.add(listeners_.emplace(token, mailbox).second);
      hurry_pollers();
      return;
    }
  }
  mailbox->post(token);
}

void Latch::forget(Token token) {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  if (listeners_.erase(token)) counters::pending_waits.add(-1);
}

Seconds Latch::since_finish() const {
  if (status() < kDone) return Seconds(0);
  return Clock::now() - finished_at_;
}

}  // namespace aiotensor
