#include "lane.h"

#include <thread>
#include <utility>

#include "counters.h"

#ifdef __linux__
#include <pthread.h>
#endif

namespace aiotensor {
namespace {

// Waking the thread costs the caller more than the rest of a fence. So while fences come closer
// together than this, the thread naps for as long between batches, and needs no waking.
constexpr std::chrono::microseconds kBurst{50};

}  // namespace

Lane::Lane(std::unique_ptr<Stream> stream, std::size_t max_events, Seconds linger)
    : stream_(std::move(stream)), max_events_(max_events), linger_(linger) {}

std::shared_ptr<Latch> Lane::place() {
  std::lock_guard in_order(recording_);
  std::unique_lock lock(mutex_);
  // The shortcut is for an empty lane only, so that no fence overtakes an earlier one.
  if (marks_.empty() && !unrecorded_ && stream_->query() == kDone) return nullptr;

  sharers_ = unrecorded_ ? sharers_ + 1 : 1;
  if (!unrecorded_) unrecorded_ = make<Latch>();
  std::shared_ptr<Latch> latch = unrecorded_;
  if (marks_.size() < max_events_) record(lock);
  const auto now = std::chrono::steady_clock::now();
  in_burst_ = now - std::exchange(last_placed_, now) < kBurst;
  if (!serving_) {
    // Detached, because its wait cannot be interrupted and the process must be free to exit.
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
    serving_ = true;
    counters::waiter_threads.add(1);
  }
  lock.unlock();
  changed_.notify_one();
  return latch;
}

// Tries to give `unrecorded_` its event. The caller holds both locks.
void Lane::record(std::unique_lock<std::mutex>& lock) {
  Mark mark{nullptr, std::exchange(unrecorded_, nullptr)};
  lock.unlock();
  Status status = stream_->record(mark.event);
  const bool recorded = status == kDone;
  // A healthy device may have no memory for an event. Only the stream can tell that from a fault.
  if (!recorded && max_events_ != kNeverLate) status = stream_->query();
  lock.lock();
  if (recorded) {
    marks_.push_back(std::move(mark));
  } else if (status == kPending || (status == kDone && !marks_.empty())) {
    unrecorded_ = std::move(mark.latch);
  } else {
    mark.latch->finish(status);
  }
}

// For the fences that got no event, if no later fence has recorded one for them.
void Lane::record_late(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  {
    std::lock_guard in_order(recording_);
    const bool capturing = stream_->capturing();  // an event recorded then would never fire
    lock.lock();
    if (!capturing && unrecorded_ && marks_.empty()) record(lock);
  }
  // Nothing tells of a capture's end, or of free memory.
  if (unrecorded_ && marks_.empty()) changed_.wait_for(lock, std::chrono::milliseconds(1));
}

void Lane::serve() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "aiotensor-wait");
#endif
  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, linger_, [this] { return !marks_.empty() || unrecorded_; })) {
    if (marks_.empty()) {
      record_late(lock);
      continue;
    }
    const Mark mark = marks_.front();
    lock.unlock();
    mark.latch->finish(stream_->wait(mark.event));
    lock.lock();
    marks_.pop_front();  // only now, so that neither place() nor poll() gets ahead of it
    stream_->release(mark.event);
    if (marks_.empty() && std::exchange(in_burst_, false)) {
      lock.unlock();
      std::this_thread::sleep_for(kBurst);
      lock.lock();
    }
  }
  serving_ = false;
  counters::waiter_threads.add(-1);
}

void Lane::poll() {
  std::lock_guard lock(mutex_);
  for (const Mark& mark : marks_) {
    if (mark.latch->status() != kPending) continue;
    const Status status = stream_->query(mark.event);
    if (status == kPending) return;
    mark.latch->finish(status);
  }
}

std::size_t Lane::depth() {
  std::lock_guard lock(mutex_);
  return marks_.size() + (unrecorded_ ? sharers_ : 0);
}

}  // namespace aiotensor
