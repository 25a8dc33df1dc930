#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace shardwise {

/// Joins anything that can be streamed into one string.
template <class... Parts>
std::string str_cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// A byte count as people read it, such as "1.5 GB".
std::string format_bytes(size_t bytes);

/// Who has to act. Each kind has an exception class in Python.
enum class ErrorKind : uint8_t {
  Config,       // The model's description or a load option.
  Checkpoint,   // The weight files.
  Input,        // One request; the model stays usable.
  OutOfMemory,  // The model stays usable if it had loaded.
  Device,       // The hardware, the driver or a library.
  Timeout,      // A rank waited too long for another.
  State,        // The model is closed or has failed.
  Storage,      // Where a model is being saved; what was there stays whole.
  NonFinite,    // The logits hold NaN or infinity; the model stays usable.
  Closed,       // Rank 0 has closed its model, and so this one.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

/// Throws an Error. The message should name the offending value and the fix.
template <class... Parts>
[[noreturn]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, str_cat(parts...));
}

}  // namespace shardwise
