// Carries the tokens of finished waits to one reader, with one wake-up for a whole burst.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "fork.h"

namespace aiotensor {

using Token = std::uint64_t;
using Seconds = std::chrono::duration<double>;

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

  // Sleeps until there is a token, or the time is up.
  void wait(std::optional<Seconds> timeout);

  // The tokens posted since the last call, in order.
  std::vector<Token> take();

 private:
  int read_fd_ = -1, write_fd_ = -1;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<Token> tokens_;
  bool rung_ = false;  // the reader has been told to come, and will see what is posted meanwhile
};

}  // namespace aiotensor
