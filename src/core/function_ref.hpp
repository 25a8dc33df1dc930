#pragma once

#include <type_traits>
#include <utility>

namespace shardwise {

template <class Signature>
class FunctionRef;

/// A callable passed by reference. Unlike std::function it never allocates, so it suits a hot path.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)  // Implicit, so that a lambda can be passed as it is.
      : object_(&callable), call_([](const void* object, Args... args) -> Result {
          return (*static_cast<const Callable*>(object))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(object_, std::forward<Args>(args)...); }

 private:
  const void* object_;
  Result (*call_)(const void*, Args...);
};

}  // namespace shardwise
