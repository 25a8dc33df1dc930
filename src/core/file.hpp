#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <span>
#include <string>
#include <system_error>
#include <utility>

namespace shardwise {

/// Why the last system call failed, in words.
inline std::string last_error() { return std::generic_category().message(errno); }

/// Owns a file descriptor. It is false if the call that should have made it failed.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// A file that did not exist before. Every failure throws, naming it.
class NewFile {
 public:
  explicit NewFile(std::string path);

  void write(size_t offset, std::span<const std::byte> bytes);

  /// Returns once all is on the disk.
  void flush();

 private:
  [[noreturn]] void refuse() const;

  std::string path_;
  Descriptor descriptor_;
};

}  // namespace shardwise
