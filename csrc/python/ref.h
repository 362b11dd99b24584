// How a Python object holds a native one that threads without the GIL share.
#pragma once

#include <memory>

namespace aiotensor {

// nanobind's own shared_ptr support would have the last owner take the GIL, and that can be a
// waiter.
template <class T>
struct Ref {
  std::shared_ptr<T> shared;
  T* operator->() const { return shared.get(); }
};

}  // namespace aiotensor
