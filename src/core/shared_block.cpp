#include "core/shared_block.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>

#include "core/arithmetic.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"

namespace shardwise {
namespace {

std::string name_for(uint64_t token) { return str_cat("shardwise-", token); }

flock lock_on(int number) { return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = number, .l_len = 1}; }

}  // namespace

SharedBlock::SharedBlock(size_t bytes) {
  std::random_device random;
  const uint64_t token = uint64_t{random()} << 32 | random();
  descriptor_ = Descriptor(memfd_create(name_for(token).c_str(), MFD_CLOEXEC));
  if (!descriptor_ || fchmod(descriptor_.get(), S_IRUSR | S_IWUSR) != 0) {
    fail(ErrorKind::Device, "cannot create shared memory: ", last_error());
  }
  handle_ = {getpid(), descriptor_.get(), token, max_of<size_t>(bytes, 1)};
  if (!Host().has_room_for(bytes) || ftruncate(descriptor_.get(), static_cast<off_t>(handle_.bytes)) != 0) {
    fail(ErrorKind::OutOfMemory, "cannot allocate ", format_bytes(bytes),
         " of shared memory; free some, or send less at once");
  }
  map();
}

SharedBlock::SharedBlock(const Handle& handle) : handle_(handle) {
  const std::string path = str_cat("/proc/", handle.process, "/fd/", handle.descriptor);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error).string().starts_with("/memfd:" + name_for(handle.token))) {
    descriptor_ = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
  }
  if (!descriptor_) {
    fail(ErrorKind::Device, "cannot reach the shared memory of process ", handle.process,
         "; if it is still running, start all ranks as one user, in one container");
  }
  map();
}

void SharedBlock::map() {
  const size_t bytes = handle_.bytes;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_.get(), 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::OutOfMemory, "cannot map ", format_bytes(bytes), " of shared memory: ", last_error());
  }
  mapping_ = {data, [bytes](std::byte* pointer) { munmap(pointer, bytes); }};
}

void SharedBlock::claim(int number) const {
  flock lock = lock_on(number);
  if (fcntl(descriptor_.get(), F_OFD_SETLK, &lock) != 0) {
    fail(ErrorKind::Config, "cannot take place ", number, " in shared memory (", last_error(),
         "); give each process a rank of its own");
  }
}

bool SharedBlock::is_claimed_by_another(int number) const {
  flock lock = lock_on(number);
  return fcntl(descriptor_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace shardwise
