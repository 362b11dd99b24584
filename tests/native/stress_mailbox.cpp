// Bursts of tokens to a loop that has no descriptor to watch, and so must be told of each burst.
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "stress.h"
#include "sync/latch.h"

using namespace aiotensor;

namespace {

constexpr Token kPosters = 4, kTokens = 5000;

// Stands for `call_soon_threadsafe`.
class Turns {
 public:
  void ask() {
    std::lock_guard lock(mutex_);
    ++wanted_;
    asked_.notify_one();
  }
  void wait() {
    std::unique_lock lock(mutex_);
    require(asked_.wait_for(lock, Seconds(30), [this] { return wanted_ > 0; }), "a loop is told");
    --wanted_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable asked_;
  long wanted_ = 0;
};

}  // namespace

void stress_mailbox() {
  const auto mailbox = make<Mailbox>(/*watchable=*/false);
  Turns turns;
  std::vector<std::thread> posters;
  for (Token poster = 0; poster < kPosters; ++poster) {
    posters.emplace_back([&, poster] {
      for (Token count = 0; count < kTokens; ++count) {
        if (mailbox->post(count * kPosters + poster)) turns.ask();
        if (count > kTokens / 2) std::this_thread::yield();  // one long burst, and then short ones
      }
    });
  }
  std::vector<Token> counts(kPosters);
  for (Token left = kPosters * kTokens; left > 0;) {
    turns.wait();
    const std::vector<Token> tokens = mailbox->take();
    require(tokens.size() <= Mailbox::kMostPerTake, "a turn is short");
    if (tokens.size() == Mailbox::kMostPerTake) turns.ask();  // as a loop does, for the rest
    for (const Token token : tokens) {
      require(token / kPosters == counts[token % kPosters]++, "each token comes once, in order");
    }
    left -= tokens.size();
  }
  for (std::thread& poster : posters) poster.join();
}
