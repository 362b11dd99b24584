// When to query a fence next. It is pure arithmetic, which tests/waiting/test_schedule.py checks
// alone.
#pragma once

#include <algorithm>
#include <chrono>

namespace aiotensor {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kShortestNap{20e-6};  // going to sleep for less costs more than it saves
constexpr Seconds kLongestNap{1e-3};    // of a poller, so no fence goes unqueried for longer

// How long a waiter sleeps before its next query. Zero means that it does not sleep.
//
// `waited` is the time since the fence was placed, and `expected` is a guess at the whole wait.
// Within a margin of the expected end, the waiter queries without a pause. So a wrong guess costs
// at most two margins of spinning, and a delay of as long again as the work took.
inline Seconds waiter_nap(Seconds waited, Seconds expected) {
  constexpr Seconds kWakeUpTime{60e-6}, kWidestMargin{500e-6}, kFirstNap{200e-6};
  const Seconds margin = std::min(kWakeUpTime + expected / 50, kWidestMargin);

  // Too soon. The naps double in length, in case the work is much shorter than expected.
  const Seconds until_margin = expected - margin - waited;
  if (until_margin >= kShortestNap) return std::min(until_margin, std::max(waited, kFirstNap));

  if (waited < expected + margin) return Seconds(0);

  // Overdue, so the guess says nothing. The delay stays a small share of the wait.
  return std::max(waited / 16, kShortestNap);
}

// The same for a poller's thread, which never spins and never sleeps for long.
inline Seconds poller_nap(Seconds waited, Seconds expected) {
  return std::clamp(waiter_nap(waited, expected), kShortestNap, kLongestNap);
}

inline Time after(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

}  // namespace aiotensor
