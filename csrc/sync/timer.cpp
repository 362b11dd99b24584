#include "sync/timer.h"

#include <cerrno>
#include <system_error>

#ifdef __linux__
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <unistd.h>
#endif

namespace aiotensor {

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
