// Carries the tokens of finished waits to one reader, with one wake-up for a whole burst.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "sync/fork.h"
#include "sync/schedule.h"

namespace aiotensor {

using Token = std::uint64_t;

class Mailbox : public Inheritable {
 public:
  // A watchable mailbox wakes its reader through fileno(), and any other through wait().
  // Throws std::system_error if it can get no descriptor.
  explicit Mailbox(bool watchable);
  ~Mailbox();

  // Readable from when a token is posted until take() finds none.
  int fileno() const { return read_fd_; }

  // Any thread. Never waits for the reader.
  void post(Token token);

  // Sleeps until there is a token, or the time is up. Returns whether there is one.
  bool wait(std::optional<Seconds> timeout);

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

}  // namespace aiotensor
