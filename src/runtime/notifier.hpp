#pragma once

#include <atomic>

#include "core/file.hpp"

namespace shardwise {

/// A descriptor that becomes readable when any of many requests has news, so that one event loop can follow them all.
class Notifier {
 public:
  Notifier();

  int descriptor() const { return descriptor_.get(); }

  /// Makes one system call between two clear() calls, however often it is called.
  void notify();

  /// Call it before looking at the requests, and no news is missed.
  void clear();

 private:
  Descriptor descriptor_;
  std::atomic<bool> notified_{false};
};

}  // namespace shardwise
