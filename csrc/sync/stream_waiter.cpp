// A fence becomes an event in the stream, and a latch that says how it ended.
//
// A latch is a one-shot outcome, like a future without a value. A waiter gives it a mailbox and a
// token, and finishing the latch posts the token to that mailbox. None of this needs the GIL.
//
// A StreamWaiter keeps one stream's pending fences in order, as marks. A mark is an event and its
// latch. place() adds a mark. The pollers in pollers.cpp call poll() or poller_visit(), which
// finish the marks that the stream has passed.
//
// The rare case: a mark can be left without an event, because the stream has `max_events` already,
// or memory is short. Later fences share that mark, and it is recorded as soon as it can be, by the
// next place() or else by the recorder's thread. Recording late can only make a wait longer.
#include "sync/stream_waiter.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace aiotensor {
namespace {

// How late a waiter may be with a poll that it promised, before the poller takes over.
constexpr std::chrono::microseconds kGrace{200};

}  // namespace

Pollers::Pollers(Seconds linger)
    : poller(make<Poller>("aiotensor-poll", &StreamWaiter::poller_visit, linger)),
      recorder(make<Poller>("aiotensor-late", &StreamWaiter::recorder_visit, linger)) {}

StreamWaiter::StreamWaiter(std::unique_ptr<Stream> stream, std::size_t max_events, Pollers pollers)
    : stream_(std::move(stream)), max_events_(max_events), pollers_(std::move(pollers)) {}

// Returns null if the stream's work is done already.
std::shared_ptr<Latch> StreamWaiter::place() {
  std::lock_guard in_order(recording_);
  std::unique_lock lock(mutex_);
  const bool was_idle = marks_.empty();
  if (was_idle || marks_.back().event) add_mark();
  const std::shared_ptr<Latch> latch = marks_.back().latch;
  if (marks_.size() <= max_events_) record(lock);
  if (latch->status() == kPending && !marks_.back().event) ++marks_.back().late_fences;

  // A busy stream waiter is with the poller already, and its new fence must not overtake the
  // others.
  if (!was_idle || marks_.empty()) return latch;

  // An event on an idle stream is done at once.
  if (const Stream::Event event = marks_.front().event; event && stream_->query(event) == kDone) {
    finish_oldest(kDone);
    return nullptr;
  }
  try {
    pollers_.poller->add(shared_from_this());
  } catch (const std::system_error&) {
    finish_oldest(kDone);  // nobody else has seen the latch, and the caller gets the exception
    throw;
  }
  // Nobody else has the latch yet, so its hurry() comes after this, and finds the stream waiter
  // added.
  hurried_ = false;
  return latch;
}

// A latch calls this when it gets a listener. Until then the device's poller takes its longest
// naps.
void StreamWaiter::hurry() {
  if (!hurried_.exchange(true)) pollers_.poller->hurry();
}

void StreamWaiter::add_mark() {
  const Time now = Clock::now();
  const auto [shortest, longest] = std::minmax_element(recent_waits_.begin(), recent_waits_.end());
  const Guess expected{*shortest, *longest};
  marks_.push_back({make<Latch>(Fence{weak_from_this(), now, expected}), now, expected});
}

// Tries to give the newest mark its event. The caller holds both locks. While `mutex_` is let go,
// that mark stays the newest, since adding one needs `recording_` and polling stops short of it.
void StreamWaiter::record(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  Stream::Event event = nullptr;
  Status status = stream_->record(event);
  const bool recorded = status == kDone;
  // A healthy stream may refuse an event: memory is short, or the stream is in another context.
  // Only the stream itself can tell that from a fault.
  if (!recorded && max_events_ != kNeverLate) status = stream_->query();
  lock.lock();
  if (recorded) {
    marks_.back().event = event;
  } else if (status > kDone || (status == kDone && marks_.size() == 1)) {
    marks_.back().latch->finish(status);
    marks_.pop_back();
  }
}

// Returns when the oldest fence that is still pending was placed.
Time StreamWaiter::poll() {
  std::lock_guard lock(mutex_);
  finish_passed();
  return marks_.empty() ? Time::max() : marks_.front().placed_at;
}

// The caller holds `mutex_`, so no event is used again while it is being queried.
void StreamWaiter::finish_passed() {
  while (!marks_.empty() && marks_.front().event) {
    const Status status = stream_->query(marks_.front().event);
    if (status == kPending) return;
    if (hurried_) {  // or else the work may have ended long before this query
      recent_waits_[finished_++ % recent_waits_.size()] = Clock::now() - marks_.front().placed_at;
    }
    finish_oldest(status);
  }
}

void StreamWaiter::finish_oldest(Status status) {
  marks_.front().latch->finish(status);
  if (marks_.front().event) stream_->release(marks_.front().event);
  marks_.pop_front();
}

// A loop says that it will poll again at `next_poll`, so the device's poller need not.
void StreamWaiter::promise_poll(Time placed_at, Time next_poll) {
  std::lock_guard lock(mutex_);
  if (marks_.empty() || marks_.front().placed_at != placed_at) return;
  marks_.front().waiter_overdue_at = next_poll + kGrace;
}

std::size_t StreamWaiter::depth() {
  std::lock_guard lock(mutex_);
  if (marks_.empty() || marks_.back().event) return marks_.size();
  return marks_.size() - 1 + marks_.back().late_fences;
}

// Whether all that is left are fences that got no event, and no later fence has recorded one.
bool StreamWaiter::needs_recorder() const {
  return !marks_.empty() && !marks_.front().event && marks_.front().late_fences > 0;
}

// On the device's poller. Returns its next nap, or nothing once the stream has no fence left.
std::optional<Seconds> StreamWaiter::poller_visit() {
  std::lock_guard lock(mutex_);
  finish_passed();
  if (marks_.empty()) return std::nullopt;
  if (needs_recorder()) {
    try {
      pollers_.recorder->add(shared_from_this());
      pollers_.recorder->hurry();
    } catch (const std::system_error&) {  // no thread now, so the next visit tries again
    }
    return kLongestNap;
  }
  if (!hurried_) return kLongestNap;
  const Time now = Clock::now();
  const Mark& oldest = marks_.front();
  const Seconds nap = poller_nap(now - oldest.placed_at, oldest.expected.shortest);
  return std::max<Seconds>(nap, oldest.waiter_overdue_at - now);
}

// One try. Nothing tells of a capture's end or of free memory, so the poller asks for more.
std::optional<Seconds> StreamWaiter::recorder_visit() {
  std::lock_guard in_order(recording_);
  const bool capturing = stream_->capturing();  // an event recorded then would never fire
  std::unique_lock lock(mutex_);
  if (!capturing && needs_recorder()) record(lock);
  return std::nullopt;
}

}  // namespace aiotensor
