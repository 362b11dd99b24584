// A forked child inherits our objects but not the threads that may hold their locks.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace aiotensor {

// Raised by one in each forked child.
inline std::atomic<int> fork_depth{0};

class Inheritable {
 public:
  bool inherited() const { return born_ != fork_depth.load(std::memory_order_relaxed); }

 private:
  const int born_ = fork_depth.load(std::memory_order_relaxed);
};

// Like make_shared, but a child leaks what it inherited: destroying a condition variable that one
// of the parent's threads was waiting on never returns.
template <class T, class... Args>
std::shared_ptr<T> make(Args&&... args) {
  return std::shared_ptr<T>(new T(std::forward<Args>(args)...), [](T* object) {
    if (!object->inherited()) delete object;
  });
}

}  // namespace aiotensor
