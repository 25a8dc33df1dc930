#include "runtime/notifier.hpp"

#include <sys/eventfd.h>

#include "core/errors.hpp"

namespace shardwise {

Notifier::Notifier() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!descriptor_) fail(ErrorKind::State, "cannot open an event descriptor: ", last_error(), "; raise `ulimit -n`");
}

void Notifier::notify() {
  if (!notified_.exchange(true)) eventfd_write(descriptor(), 1);
}

void Notifier::clear() {
  eventfd_t count = 0;
  eventfd_read(descriptor(), &count);
  notified_ = false;
}

}  // namespace shardwise
