// Somebody queries the stream's oldest event until it is done.
//
// Nobody sleeps in the driver, which wakes its sleepers hundreds of microseconds late. Two kinds of
// poller nap between queries instead, and whichever first sees the event done finishes the fence:
//
// - InlinePoller is the waiting loop or thread itself. That saves another thread's wake-up.
// - Poller is one thread for each device. It finishes every fence that nobody else does, so a loop
//   that is blocked or closed delays no other waiter.
//
// Both get their naps from waiter_nap(waited, expected), a pure function. It sleeps until shortly
// before the work may end, gives zero while that is likely, and afterwards a sixteenth of `waited`.
#include "sync/pollers.h"

#include <cerrno>
#include <functional>
#include <iterator>
#include <system_error>
#include <thread>
#include <utility>

#include "sync/counters.h"
#include "sync/stream_waiter.h"

#ifdef __linux__
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <unistd.h>
#endif

namespace aiotensor {

InlinePoller::InlinePoller(bool watchable) {
  if (watchable) timer_.emplace();
}

// A task is about to sleep on `latch`. The timer is a descriptor that its loop watches.
void InlinePoller::watch(Latch& latch) {
  if (inherited()) return;
  for (const Fence& fence : latch.fences()) {
    const std::shared_ptr<StreamWaiter> stream = fence.stream.lock();
    if (!stream) continue;  // it has just finished
    watched_[stream].emplace(fence.placed_at, fence.expected);
    const Seconds nap = waiter_nap(Clock::now() - fence.placed_at, fence.expected);
    if (after(nap) < timer_due_) set_timer(nap);
  }
}

// The loop calls this when the timer fires. After a nap of zero, that is on every turn.
//
// A loop that spins through empty turns keeps the GIL from other threads. So after an empty turn,
// the spinning goes on here for a moment, without the GIL.
void InlinePoller::poll() {
  if (inherited()) return;
  constexpr Seconds kEmptyTurn{10e-6}, kMoment{30e-6};
  const Time stay_until = after(Clock::now() - left_at_ < kEmptyTurn ? kMoment : Seconds(0));
  bool finished_any = query_each();
  while (!finished_any && next_nap() == Seconds(0) && Clock::now() < stay_until) {
    finished_any = query_each();
  }
  set_timer(next_nap());
  left_at_ = Clock::now();
}

// Returns whether any watched fence has finished.
bool InlinePoller::query_each() {
  bool finished_any = false;
  // Finishing 100,000 waits takes many milliseconds. The device's poller does what we leave.
  const Time deadline = after(Seconds(500e-6));
  for (auto entry = watched_.begin(); entry != watched_.end() && Clock::now() < deadline;) {
    auto& [stream, fences] = *entry;
    const Time oldest_pending = stream->poll();
    finished_any |= fences.begin()->first < oldest_pending;
    fences.erase(fences.begin(), fences.lower_bound(oldest_pending));
    if (fences.count(oldest_pending)) stream->promise_poll(oldest_pending, after(nap_for(fences)));
    entry = fences.empty() ? watched_.erase(entry) : std::next(entry);
  }
  return finished_any;
}

// A thread with no loop naps on its mailbox, so that a post from the device's poller wakes it.
void InlinePoller::wait(Mailbox& mailbox, Seconds timeout) {
  const Time deadline = after(timeout);
  if (!watched_.empty()) {
    const PreciseSleeps precise;
    while (const std::optional<Seconds> nap = next_nap()) {
      const Seconds left = deadline - Clock::now();
      if (mailbox.wait(std::min(*nap, left)) || left <= *nap) return;
      if (*nap == Seconds(0)) std::this_thread::yield();
      query_each();
    }
  }
  mailbox.wait(deadline - Clock::now());
}

// A stream passes its fences in order, so only the oldest matters.
Seconds InlinePoller::nap_for(const Fences& fences) {
  const auto& [placed_at, expected] = *fences.begin();
  return waiter_nap(Clock::now() - placed_at, expected);
}

std::optional<Seconds> InlinePoller::next_nap() const {
  std::optional<Seconds> shortest;
  for (const auto& [stream, fences] : watched_) {
    const Seconds nap = nap_for(fences);
    if (!shortest || nap < *shortest) shortest = nap;
  }
  return shortest;
}

void InlinePoller::set_timer(std::optional<Seconds> nap) {
  if (!timer_) return;
  timer_->set(nap);
  timer_due_ = nap ? after(*nap) : Time::max();
}

Poller::Poller(const char* name, Visit visit, Seconds linger)
    : name_(name), visit_(visit), linger_(linger) {}

void Poller::add(std::shared_ptr<StreamWaiter> stream) {
  std::unique_lock lock(mutex_);
  if (!running_) {
    // Detached, because the work may never end and the process must be free to exit.
    std::thread([self = shared_from_this()] { self->run(); }).detach();
    running_ = true;
    counters::waiter_threads.add(1);
  }
  added_.insert(std::move(stream));
  const bool must_wake = std::exchange(idle_, false);
  lock.unlock();
  if (must_wake) woken_.notify_one();
}

void Poller::hurry() {
  std::unique_lock lock(mutex_);
  hurried_ = true;
  lock.unlock();
  woken_.notify_one();
}

void Poller::run() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), name_);
#endif
  const PreciseSleeps precise;
  const auto any_added = [this] { return !added_.empty(); };
  Streams streams;
  std::unique_lock lock(mutex_);
  while (!streams.empty() || any_added()) {
    // A stream that gets a new fence just as its visit drops it is added again, so it is not lost.
    streams.merge(added_);
    added_.clear();
    hurried_ = false;
    lock.unlock();
    const Seconds nap = visit_all(streams);
    lock.lock();
    // It naps even with no streams left, so that a steady flow of short waits never has to wake it.
    woken_.wait_for(lock, nap, [this] { return hurried_; });
    idle_ = streams.empty();
    if (idle_) woken_.wait_for(lock, linger_, any_added);
    idle_ = false;
  }
  running_ = false;
  counters::waiter_threads.add(-1);
}

// Drops the streams that need no more visits, and returns the time to nap for.
Seconds Poller::visit_all(Streams& streams) const {
  Seconds shortest = kLongestNap;
  for (auto stream = streams.begin(); stream != streams.end();) {
    if (const std::optional<Seconds> nap = std::invoke(visit_, *stream)) {
      shortest = std::min(shortest, *nap);
      ++stream;
    } else {
      stream = streams.erase(stream);
    }
  }
  return shortest;
}

// Sleeps that are accurate to microseconds. Only Linux has them.
#ifdef __linux__

Timer::Timer() : fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
  if (fd_ < 0) throw std::system_error(errno, std::generic_category());
}

Timer::~Timer() { close(fd_); }

void Timer::set(std::optional<Seconds> delay) {
  const bool is_steady = !delay || *delay == Seconds(0);  // off, or readable for good
  if (is_steady && delay == delay_) return;
  delay_ = delay;
  itimerspec when{};  // all zeros turn it off, so a delay is rounded up
  if (delay) {
    const auto nanoseconds = static_cast<long long>(delay->count() * 1e9) + 1;
    when.it_value.tv_sec = static_cast<time_t>(nanoseconds / 1'000'000'000);
    when.it_value.tv_nsec = static_cast<long>(nanoseconds % 1'000'000'000);
  }
  timerfd_settime(fd_, 0, &when, nullptr);
}

PreciseSleeps::PreciseSleeps() : previous_slack_(prctl(PR_GET_TIMERSLACK)) {
  prctl(PR_SET_TIMERSLACK, 1000UL);  // nanoseconds
}

PreciseSleeps::~PreciseSleeps() {
  if (previous_slack_ > 0) prctl(PR_SET_TIMERSLACK, static_cast<unsigned long>(previous_slack_));
}

#else

Timer::Timer() { throw std::system_error(std::make_error_code(std::errc::not_supported)); }
Timer::~Timer() = default;
void Timer::set(std::optional<Seconds>) {}

PreciseSleeps::PreciseSleeps() = default;
PreciseSleeps::~PreciseSleeps() = default;

#endif

}  // namespace aiotensor
