#include "sync/mailbox.h"

#include "sync/counters.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#ifndef _WIN32
#include <fcntl.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/eventfd.h>
#endif

namespace aiotensor {
namespace {

#ifdef _WIN32
std::pair<int, int> open_bell() {
  throw std::system_error(std::make_error_code(std::errc::not_supported));
}
void ring(int) {}
void silence(int) {}
void close(int) {}
#else
// Returns the end to read and the end to write.
std::pair<int, int> open_bell() {
#ifdef __linux__
  if (const int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); fd >= 0) return {fd, fd};
#else
  if (int ends[2]; pipe(ends) == 0) {
    for (const int fd : ends) {
      fcntl(fd, F_SETFD, FD_CLOEXEC);
      fcntl(fd, F_SETFL, O_NONBLOCK);
    }
    return {ends[0], ends[1]};
  }
#endif
  throw std::system_error(errno, std::generic_category());
}

// Neither end blocks. A write can fail only if the pipe is full, and then it is readable already.
void ring(int fd) {
  const std::uint64_t one = 1;
  [[maybe_unused]] const auto written = write(fd, &one, sizeof one);
}
void silence(int fd) {
  std::uint64_t rings[8];
  [[maybe_unused]] const auto got = read(fd, rings, sizeof rings);
}
#endif

}  // namespace

Mailbox::Mailbox(bool watchable) {
  if (watchable) std::tie(read_fd_, write_fd_) = open_bell();
}

Mailbox::~Mailbox() {
  if (read_fd_ >= 0) close(read_fd_);
  if (write_fd_ != read_fd_) close(write_fd_);
}

void Mailbox::post(Token token) {
  {
    std::lock_guard lock(mutex_);
    tokens_.push_back(token);
    if (std::exchange(rung_, true)) return;
  }
  counters::wake_ups.add(1);
  write_fd_ >= 0 ? ring(write_fd_) : posted_.notify_one();
}

bool Mailbox::wait(std::optional<Seconds> timeout) {
  std::unique_lock lock(mutex_);
  const auto any = [this] { return !tokens_.empty(); };
  if (!timeout) {
    posted_.wait(lock, any);
  } else if (*timeout > Seconds(0)) {
    posted_.wait_for(lock, *timeout, any);
  }
  return any();
}

std::vector<Token> Mailbox::take() {
  std::lock_guard lock(mutex_);
  // The descriptor stays readable until a call finds nothing. That keeps the system call out of the
  // time to wake a task, and spares a steady flow of tokens any. A ring that comes late, after its
  // token was taken, only causes one more empty call.
  if (read_fd_ < 0 || tokens_.empty()) {
    if (read_fd_ >= 0) silence(read_fd_);
    rung_ = false;
  }
  const auto count = static_cast<std::ptrdiff_t>(std::min(tokens_.size(), kMostPerTake));
  std::vector<Token> taken(tokens_.begin(), tokens_.begin() + count);
  tokens_.erase(tokens_.begin(), tokens_.begin() + count);
  return taken;
}

}  // namespace aiotensor
