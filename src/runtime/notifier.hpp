#pragma once

#include <atomic>

#include "core/file.hpp"

namespace shardwise {

/// A descriptor that becomes readable when any of many requests has news, so that one event loop can follow them all.
class Bell {
 public:
  Bell();

  int descriptor() const { return descriptor_.get(); }

  /// Makes one system call between two clear() calls, however often it is rung.
  void ring();

  /// Call it before looking at the requests, and no news is missed.
  void clear();

 private:
  Descriptor descriptor_;
  std::atomic<bool> rung_{false};
};

}  // namespace shardwise
