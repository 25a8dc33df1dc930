#include "core/file.hpp"

#include <fcntl.h>

#include "core/errors.hpp"

namespace shardwise {

NewFile::NewFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (!descriptor_) refuse();
}

void NewFile::write(size_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pwrite(descriptor_.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse();
    done += count;
  }
}

void NewFile::flush() {
  if (fsync(descriptor_.get()) != 0) refuse();
}

void NewFile::refuse() const {
  fail(ErrorKind::Storage, "cannot write ", path_, ": ", last_error(), "; free some space, or choose another folder");
}

}  // namespace shardwise
