#pragma once

#include <unistd.h>

#include "core/errors.hpp"

namespace shardwise {

/// Remembers which process made an object. A forked child has none of the engine's threads, and would wait for them for
/// ever.
class OwningProcess {
 public:
  bool is_current() const { return getpid() == id_; }

  void require_current() const {
    if (is_current()) return;
    fail(ErrorKind::State, "the model was loaded by process ", id_,
         " and does not survive a fork; load it in the child");
  }

 private:
  pid_t id_ = getpid();
};

}  // namespace shardwise
